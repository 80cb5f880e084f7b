"""An array in a mapped file, read so that a change to the file is an error and not SIGBUS."""

import functools
import math
import mmap
import operator
import os
from collections.abc import Callable, Sequence
from typing import BinaryIO, Literal, TypeAlias

import numpy as np

from batchline._errors import FormatError
from batchline._native.core import Gather
from batchline._types import Sample

# Bytes that must stay at an offset in the mapping. Comparing them takes no system call, as asking for the size would.
Marker: TypeAlias = tuple[int, bytes]
_MARKER_BYTES = 32


class MappedArray:
    """Indexing gives a copy. It pickles as its place in the file, so that the bytes themselves do not travel."""

    def __init__(self, array: np.ndarray, markers: Sequence[Marker] = (), name: str = "") -> None:
        self.array, self._markers, self.name, self._root = np.asarray(array), markers, name, _root(array)
        self._path = self._root.filename if isinstance(self._root, np.memmap) else None
        mapping = np.ndarray(len(self._root.base), np.uint8, self._root.base)  # type: ignore[arg-type]
        # A user's own map may be changed on purpose, so its last byte need only be there.
        watched = [(mapping[offset:], expected) for offset, expected in markers] or [(mapping[-1:], b"")]
        self.guard = watched, functools.partial(changed, name or self._path or "the mapped file of an array")
        self._gather = Gather([self.array], [self.guard])

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Sample) -> Sample:
        if type(index) is int or isinstance(index, np.integer):
            return self._gather.row(operator.index(index))
        if isinstance(index, slice):
            return self._gather(np.arange(*index.indices(len(self))))[0]
        if type(index) is np.ndarray and index.ndim == 1 and index.dtype == np.int64 and index.min(initial=0) >= 0:
            return self._gather(index)[0]
        self._gather(np.arange(0))  # only checks the file
        return self.array[index].copy()

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        root, view = self._root, self.array
        if not (isinstance(root, np.memmap) and root.mode != "c" and self._path and os.path.exists(self._path)):
            return np.asarray, (self[:],)
        layout = view.shape, view.dtype, view.ctypes.data - root.ctypes.data, view.strides
        return _map_again, (self._path, root.offset, root.nbytes, self._markers, *layout, self.name)


def changed(path: object) -> FormatError:
    return FormatError(f"{path} has changed since the dataset was opened, or can no longer be read")


def guard_if_mapped(array: np.ndarray, markers: Sequence[Marker] = (), name: str = "") -> np.ndarray | MappedArray:
    plain = type(array) in (np.ndarray, np.memmap, np.recarray) and not array.dtype.hasobject
    mapped = plain and array.ndim and array.size and isinstance(_root(array).base, mmap.mmap)
    return MappedArray(array, markers, name) if mapped else array


def map_npy(path: str | os.PathLike[str]) -> np.ndarray | MappedArray:
    # Imported here, since arrays in memory should not wait for them.
    from batchline._formats.arrays import read_npy_layout
    from batchline._io.locations import local_only

    with open(local_only(path), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        try:
            header, shape, dtype, fortran, _ = layout = read_npy_layout(file)
            if dtype.hasobject:
                raise ValueError("it holds Python objects, which cannot be mapped")
            layout.check_size(size)
        except ValueError as error:
            raise FormatError(f"{os.fspath(path)} is not a whole .npy file of plain values: {error}") from None
        return map_values(file, len(header), shape, dtype, "F" if fortran else "C", len(header))


def map_values(
    file: BinaryIO,
    offset: int,
    shape: tuple[int, ...],
    dtype: np.dtype,
    order: Literal["C", "F"] = "C",
    header: int = 0,
    name: str = "",
) -> np.ndarray | MappedArray:
    """The array at `offset`. Its first and last bytes are watched, and the `header` bytes before it."""
    size = offset + dtype.itemsize * math.prod(shape)
    if os.fstat(file.fileno()).st_size < size:
        raise FormatError(f"{name or file.name} is damaged or cut short: its values would end at offset {size}")
    # A file that is cut reads as zeros up to the end of a page, so the end marker must not be zeros.
    first, last_page = offset - header, (size - 1) // mmap.PAGESIZE * mmap.PAGESIZE
    end = last_page + max(1, len(os.pread(file.fileno(), size - last_page, last_page).rstrip(b"\0")))
    spans = (first, min(size, offset + _MARKER_BYTES)), (min(max(first, end - _MARKER_BYTES), end - 1), end)
    markers = [(start, os.pread(file.fileno(), stop - start, start)) for start, stop in spans]
    whole = np.memmap(file, np.uint8, "r", shape=size)
    return guard_if_mapped(np.ndarray(shape, dtype, whole, offset, None, order), markers, name)


def _root(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _map_again(
    path: str,
    start: int,
    size: int,
    markers: Sequence[Marker],
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: int,
    strides: tuple[int, ...],
    name: str = "",
) -> MappedArray:
    if os.path.getsize(path) < start + size:
        raise changed(name or path)
    whole = np.memmap(path, np.uint8, "r", start, size)
    return MappedArray(np.ndarray(shape, dtype, whole, offset, strides), markers, name)
