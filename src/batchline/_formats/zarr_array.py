"""An array in a Zarr store, version 2 or 3. zarr parses and unpacks what `ZarrFiles` reads for it."""

import contextlib
import errno
import time
from collections.abc import Iterator

import numcodecs.errors
import numpy as np
import zarr
from zarr.core.metadata import ArrayMetadata
from zarr.storage import StorePath

from batchline._errors import Error, FormatError
from batchline._formats.array_format import ArrayFormat, Member, listing
from batchline._formats.array_paths import ZARR_METADATA, zarr_root
from batchline._formats.protocol import ChunkPlace
from batchline._formats.zarr_files import ZarrFiles, ZarrStore
from batchline._formats.zarr_rows import read_rows
from batchline._io.file import File
from batchline._io.folders import hashed
from batchline._io.fork_gate import ForkGate
from batchline._io.locations import is_remote, redact
from batchline._io.storage_options import Options

_gate = ForkGate()  # made after the hooks of the libraries that zarr uses, so that a fork waits here first


class ZarrArray(ArrayFormat):
    """The file that stands for it, `metadata_url`, says nothing of its values. So a chunk's version is its files'."""

    def __init__(self, url: str, options: Options) -> None:
        super().__init__(redact(url))
        self._url, self._options, self._opened = url, options, time.time()
        self._metadata: dict[str, ArrayMetadata] = {}
        with self._reading(files := ZarrFiles(url, options)):
            if (node := _open(files)) is not None:
                self.set_up(node, _is_group, self._describe)
            elif (root := zarr_root(url)) != url and _is_group(whole := _open(ZarrFiles(root, options))):
                raise FormatError(f"there is no array {self.label}; in {redact(root)}, {listing(whole, _is_group)}")
        if node is None:
            raise FileNotFoundError(errno.ENOENT, "No HDF5 file or Zarr array has this name", self.label)
        self.metadata_url = files.url_of(next(key for key in ZARR_METADATA if files.versions.get(key)))
        self.name = f"Zarr {hashed(repr((self.shape, [each.to_dict() for each in self._metadata.values()])))}"

    def _describe(self, name: str, array: zarr.Array) -> Member:
        self._metadata[name] = array.metadata
        return Member(array.shape, array.dtype, array.chunks)

    def origin(self, file: File) -> ZarrFiles:
        return ZarrFiles(self._url, self._options, self._opened)

    def read(self, place: ChunkPlace, member: str, start: int, stop: int) -> np.ndarray:
        assert isinstance(place.origin, ZarrFiles)
        with self._reading(place.origin):
            if not is_remote(self._url):  # for which zarr makes its requests side by side
                with contextlib.suppress(Exception):  # then zarr reads it, or says why it cannot
                    if (rows := read_rows(place.origin, member, self._metadata[member], start, stop)) is not None:
                        return rows
            array = zarr.Array(zarr.AsyncArray(self._metadata[member], StorePath(ZarrStore(place.origin), member)))
            return np.asarray(array[start:stop])

    @contextlib.contextmanager
    def _reading(self, files: ZarrFiles) -> Iterator[None]:
        try:
            with _gate.held():
                yield
        except Exception as error:  # each codec has its own
            if files.error or isinstance(error, Error | ImportError | MemoryError):
                raise files.error or error from None
            if isinstance(error, zarr.errors.UnknownCodecError | numcodecs.errors.UnknownCodecError):
                raise ModuleNotFoundError(f"{self.label} needs a codec that is not installed: {error}") from None
            raise FormatError(f"{self.label} is damaged, or is not Zarr that zarr reads: {error!r}") from error


def _open(files: ZarrFiles) -> zarr.Array | zarr.Group | None:
    try:
        return zarr.open(ZarrStore(files), mode="r")
    except zarr.errors.GroupNotFoundError:
        return None


def _is_group(node: object) -> bool:
    return isinstance(node, zarr.Group)
