"""Opening an HDF5 file, local or remote, for one call. No handle outlives the call, so none crosses a fork."""

import contextlib
import importlib
import io
import os
from collections.abc import Iterator, Sequence

import h5py

from batchline._errors import Error, FormatError
from batchline._io.file import File, LocalFile
from batchline._io.fork_gate import ForkGate

_BLOCK = 2**15
_MOST_BLOCKS = 512

_gate = ForkGate()  # made after h5py's own hook, so that a fork waits here before it takes h5py's lock

Held = Sequence[tuple[int, bytes]]  # bytes that were read already, each with its offset


@contextlib.contextmanager
def opened(file: File, blocks: dict[int, bytes], held: Held = ()) -> Iterator[h5py.File]:
    """`blocks` keeps what a remote file's small reads fetched, for the next call."""
    reader = _RemoteReader(file, blocks, held)
    try:
        with _gate.held(), h5py.File(file.path if isinstance(file, LocalFile) else reader, "r") as handle:
            yield handle
    except (OSError, RuntimeError, KeyError, TypeError, OverflowError, UnicodeError) as error:
        if reader.error or isinstance(error, Error) or (isinstance(error, OSError) and error.errno):
            raise reader.error or error from None
        raise FormatError(f"{file.name} is damaged or cut short, or is not HDF5: {error}") from None
    finally:
        if isinstance(file, LocalFile):
            file.check_unchanged()


def find(handle: h5py.File, path: str, file: File) -> h5py.Dataset | h5py.Group | None:
    node = handle
    for name in filter(None, path.split("/")):
        if not isinstance(node, h5py.Group):
            return None
        if not isinstance(file, LocalFile) and isinstance(link := node.get(name, getlink=True), h5py.ExternalLink):
            raise FormatError(f"in {file.name}, {path} is a link to {link.filename}; give the URL of that file")
        node = node[name] if name in node else None  # noqa: SIM401  (`get` would hide damage)
    return node if isinstance(node, h5py.Dataset | h5py.Group) else None


def linked_files(dataset: h5py.Dataset, handle: h5py.File, file: File) -> list[str]:
    """The other files that hold a dataset's values. HDF5 would take a missing source for the fill value."""
    sources = (
        [each.file_name for each in dataset.virtual_sources() if each.file_name != "."] if dataset.is_virtual else []
    )
    raw = [os.path.abspath(name) for name, _, _ in dataset.external or ()]
    if not isinstance(file, LocalFile):
        if sources or raw:
            raise FormatError(
                f"in {file.name}, {dataset.name} lies in other files, which are read only if all are local"
            )
        return []
    own = os.path.abspath(dataset.file.filename)
    beside = [os.path.join(os.path.dirname(own), name) for name in sources]
    found = [
        path if os.path.exists(path) else os.path.abspath(name) for path, name in zip(beside, sources, strict=True)
    ]
    return sorted({*found, *raw, own} - {os.path.abspath(handle.filename)})


def load_filters(filters: list[int], label: str) -> None:
    if all(map(h5py.h5z.filter_avail, filters)):
        return
    advice = f"{label} is packed with the HDF5 filters {filters}, of which h5py lacks one"
    try:
        importlib.import_module("hdf5plugin")
    except ModuleNotFoundError:
        raise ModuleNotFoundError(f"{advice}: install hdf5plugin", name="hdf5plugin") from None
    if not all(map(h5py.h5z.filter_avail, filters)):
        raise ModuleNotFoundError(f"{advice}, as does hdf5plugin: name its folder in HDF5_PLUGIN_PATH")


def read_ranges(file: File, ranges: list[tuple[int, int]]) -> list[tuple[int, bytes]]:
    """Each (offset, size), with one request if they lie close together."""
    first, last = min(ranges, default=(0, 0))[0], sum(max(ranges, default=(0, 0)))
    if last > file.size():
        raise FormatError(f"{file.name} is damaged or cut short: a chunk ends at {last}, past its {file.size()} bytes")
    if len(ranges) < 2 or last - first > 2 * sum(size for _, size in ranges) + _BLOCK:
        return [(offset, file.read(offset, offset + size)) for offset, size in ranges]
    content = file.read(first, last)
    return [(offset, content[offset - first : offset - first + size]) for offset, size in ranges]


class _RemoteReader(io.RawIOBase):
    def __init__(self, file: File, blocks: dict[int, bytes], held: Held) -> None:
        self._file, self._blocks, self._held, self._position = file, blocks, dict(held), 0
        self._size = file.size()
        self.error: Exception | None = None  # the server's, which h5py may report as damage

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (self._size if whence == io.SEEK_END else self._position if whence else 0)
        return self._position

    def readinto(self, target: memoryview, /) -> int:  # type: ignore[override]
        start, stop = self._position, self._position + len(target)
        try:
            if len(content := self._held.get(start, b"")) != len(target):
                content = self._file.read(start, stop) if len(target) > _BLOCK else self._from_blocks(start, stop)
        except Exception as error:
            self.error = error
            raise
        memoryview(target).cast("B")[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _from_blocks(self, start: int, stop: int) -> bytes:
        if len(self._blocks) > _MOST_BLOCKS:
            self._blocks.clear()
        offsets = range(start - start % _BLOCK, stop, _BLOCK)
        for offset in offsets:
            if offset not in self._blocks:
                self._blocks[offset] = self._file.read(offset, offset + _BLOCK)
        return b"".join(map(self._blocks.__getitem__, offsets))[start % _BLOCK :][: stop - start]
