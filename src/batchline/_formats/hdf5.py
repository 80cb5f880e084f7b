"""An array in an HDF5 file. h5py has one lock for all calls, so gzip chunks are found once and read without it."""

import contextlib
import io
import math
from typing import NamedTuple

import h5py
import numpy as np
from isal import isal_zlib  # twice as fast as zlib

from batchline._errors import FormatError
from batchline._formats import hdf5_file
from batchline._formats.array_format import ArrayFormat, Member, listing
from batchline._formats.protocol import ChunkPlace, Scan
from batchline._io.file import File, LocalFile, changed_error
from batchline._io.folders import hashed
from batchline._io.locations import redact

_GzipError: type[Exception] = isal_zlib.error  # type: ignore[assignment]  # its stub has an instance
_GZIP, _SHUFFLE = h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE


class _DatasetStorage(NamedTuple):
    filters: list[int]
    plain: bool  # whether its bytes, once unpacked, are those of its NumPy type
    offset: int | None  # if it is contiguous
    fill: np.ndarray


class Hdf5Array(ArrayFormat):
    """A scan's index has a table for each member, with a row for each chunk: its corner, offset, size and mask."""

    def __init__(self, url: str, path: str) -> None:
        super().__init__(f"{redact(url)}/{path}".rstrip("/"))
        self._path, self._tables = path or "/", dict[str, np.ndarray]()
        self._storage: dict[str, _DatasetStorage] = {}
        self._linked: dict[str, str] = {}  # the version of each other file that holds its values
        self._blocks: dict[int, bytes] = {}  # of a remote file's structure

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_tables": {}, "_blocks": {}}

    def inspect(self, file: File) -> None:
        with hdf5_file.opened(file, self._blocks) as opened:
            if opened.mode != "r" and isinstance(file, LocalFile):
                raise ValueError(f"{file.name} is open for writing, so its values may not be on the disk; close it")
            if (node := hdf5_file.find(opened, self._path, file)) is None:
                raise FormatError(f"{file.name} has no array {self._path!r}; {listing(opened, _is_group)}")
            self.set_up(node, _is_group, lambda name, dataset: self._describe(name, dataset, opened, file))
        self.name = f"HDF5 {self._path} {hashed(repr((file.version().tag, self._linked)))}"

    def _describe(self, name: str, dataset: h5py.Dataset, opened: h5py.File, file: File) -> Member:
        options, dtype = dataset.id.get_create_plist(), dataset.dtype
        filters = [options.get_filter(at)[0] for at in range(options.get_nfilters())]
        hdf5_file.load_filters(filters, self.label)
        linked = hdf5_file.linked_files(dataset, opened, file)
        self._linked |= {path: LocalFile(path, path).version().tag for path in linked}
        if dtype.kind == "O" and not h5py.check_string_dtype(dtype):
            raise FormatError(f"{self.label} has values of varying size; give the open h5py.Dataset instead")
        plain = not (linked or dataset.is_virtual or dtype.hasobject or dtype.subdtype)
        plain = plain and dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True)
        plain = plain and not (dataset.chunks and opened.userblock_size)  # versions differ on where offsets then start
        fill = np.array(dataset.fillvalue if plain else 0, dtype if plain else None)
        self._storage[name] = _DatasetStorage(filters, plain, dataset.id.get_offset(), fill)
        return Member((dataset.shape or ()) + dtype.shape, dtype.base, dataset.chunks)

    @property
    def offset(self) -> int | None:
        """Where the file has the whole array as NumPy would have it, if it does."""
        storage = self._storage.get("")
        return storage.offset if storage and storage.plain and self.members[""].chunks is None else None

    def scan(self, file: File) -> Scan:
        tables: dict[str, list[tuple[int, ...]]] = {}
        with hdf5_file.opened(file, self._blocks) as opened:
            for name, storage in self._storage.items():
                found = tables[name] = []
                if storage.plain and self.members[name].chunks:
                    self._dataset(opened, name).id.chunk_iter(
                        lambda each, add=found.append: add(
                            (*each.chunk_offset, each.byte_offset, each.size, each.filter_mask)
                        )
                    )
        index = io.BytesIO()
        for name, found in tables.items():
            np.save(index, np.array(sorted(found), np.uint64).reshape(-1, len(self.members[name].shape) + 3))
        return Scan(super().scan(file).spans, index=index.getvalue())

    def read(self, place: ChunkPlace, member: str, start: int, stop: int) -> np.ndarray:
        (shape, dtype, chunks), storage = self.members[member], self._storage[member]
        if changed := [path for path, tag in self._linked.items() if LocalFile(path, path).version().tag != tag]:
            raise changed_error(changed[0])
        held: list[tuple[int, bytes]] = []
        if storage.plain and chunks:
            table, is_simple = self._chunks_of(place, member, start, stop), set(storage.filters) <= {_GZIP, _SHUFFLE}
            if is_simple or not isinstance(place.file, LocalFile):
                held = hdf5_file.read_ranges(place.file, [(row[-3], row[-2]) for row in table])
            with contextlib.suppress(_GzipError, ValueError):  # then h5py reads it, or says why it cannot
                if is_simple:
                    return self._assemble(member, start, stop, table, held)
        elif storage.plain and storage.offset is not None:
            size = dtype.itemsize * math.prod(shape[1:])
            content = place.file.read(storage.offset + start * size, storage.offset + stop * size)
            if len(content) == (stop - start) * size:
                return np.frombuffer(content, dtype).reshape(stop - start, *shape[1:])
        with hdf5_file.opened(place.file, self._blocks, held) as opened:
            return self._dataset(opened, member)[start:stop]

    def _chunks_of(self, place: ChunkPlace, member: str, start: int, stop: int) -> list[list[int]]:
        if not self._tables:
            index = io.BytesIO(place.index())
            self._tables = {name: np.asfortranarray(np.load(index)) for name in self._storage}
        table, (height, *_) = self._tables[member], self.members[member].chunks or (1,)
        return table[slice(*table[:, 0].searchsorted(np.array([start - start % height, stop], np.uint64)))].tolist()

    def _assemble(
        self, member: str, start: int, stop: int, table: list[list[int]], held: list[tuple[int, bytes]]
    ) -> np.ndarray:
        (shape, dtype, chunks), storage = self.members[member], self._storage[member]
        assert chunks is not None
        result = np.full((stop - start, *shape[1:]), storage.fill, dtype)
        for (top, *corner, _, _, mask), (_, content) in zip(table, held, strict=True):
            filters = [each for at, each in enumerate(storage.filters) if not mask >> at & 1]
            chunk = _unpacked(content, filters, dtype, chunks)[max(start - top, 0) :]
            target = result[tuple(slice(at, None) for at in (max(top - start, 0), *corner))]
            overlap = tuple(map(slice, map(min, chunk.shape, target.shape)))
            target[overlap] = chunk[overlap]
        return result

    def _dataset(self, opened: h5py.File, member: str) -> h5py.Dataset:
        hdf5_file.load_filters(self._storage[member].filters, self.label)
        return opened[self._path][member] if member else opened[self._path]


def _is_group(node: object) -> bool:
    return isinstance(node, h5py.Group)


def _unpacked(content: bytes, filters: list[int], dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    size, data = dtype.itemsize * math.prod(shape), np.frombuffer(content, np.uint8)
    for each in reversed(filters):
        if each == _GZIP:
            data = np.frombuffer((state := isal_zlib.decompressobj()).decompress(data.data, size + 1), np.uint8)
            if not state.eof:
                raise _GzipError("the chunk does not end where it should")
        elif dtype.itemsize > 1:
            data = np.stack(list(data.reshape(dtype.itemsize, -1)), axis=1).reshape(-1)
    return data.view(dtype).reshape(shape)
