"""Rows from the decoded chunks of an array that one process has mapped. A batch takes one native call."""

import errno
import itertools
import json
import weakref
from collections.abc import Sequence

import numpy as np

from batchline._errors import FormatError
from batchline._formats.protocol import Chunk, ChunkReader, Field, StoredChunk, Unreadable
from batchline._native.columns import map_file, take_rows, take_sparse, take_strings
from batchline._native.core import empty
from batchline._types import Indices, Sample

_SPARSE_TYPES = "?bBhHiIlLqQfdFD"


def check_sparse(name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if len(shape) != 2 or not 0 <= shape[1] < 2**31 or dtype.char not in _SPARSE_TYPES:
        raise FormatError(
            f"{name} must be a matrix of fewer than 2**31 columns, with integers or 32- or 64-bit floats, not "
            f"{shape} of {dtype}"
        )


def dense_rows(matrices: Sequence[Sample], which: Indices, rows: Indices, width: int, dtype: np.dtype) -> np.ndarray:
    """Row i is row `rows[i]` of `matrices[which[i]]`, which is `int64` row starts, 32-bit columns, and values."""
    result = empty((len(rows), width), dtype)
    take_sparse(list(matrices), which, rows, result.reshape(-1).view(np.uint8), dtype.kind, dtype.itemsize)
    return result


class ArrayChunk(Chunk):
    def __init__(self, reader: "ArrayReader", number: int, nbytes: int) -> None:
        self._reader, self._number, self.nbytes = weakref.proxy(reader), number, nbytes

    def read(self, rows: Indices) -> list[Sample]:
        return self._reader.read_samples(rows + self._reader.starts[self._number])

    def close(self) -> None:
        self._reader.buffers.pop(self._number, None)


class ArrayReader(ChunkReader):
    """A sample is a tuple of one row."""

    def __init__(self, starts: Indices, label: str, row_shape: tuple[int, ...], dtype: np.dtype, sparse: bool) -> None:
        self.starts, self._label, self._row_shape, self._dtype, self._sparse = starts, label, row_shape, dtype, sparse
        self.buffers: dict[int, Sample] = {}  # of each open chunk, as the native call takes them

    def open(self, number: int, stored: StoredChunk) -> Chunk:
        with open(stored.path, "rb", buffering=0) as file:
            content = map_file(file.fileno(), stored.status.st_size).data
        ends = itertools.accumulate(json.loads(stored.index.body()), initial=0)
        parts = [content[start:stop] for start, stop in itertools.pairwise(ends)]
        self.buffers[number] = (*parts, b"") if self._dtype.hasobject else parts if self._sparse else parts[0]
        return ArrayChunk(self, number, len(content))

    def read_samples(self, indices: list[int] | Indices) -> list[Sample]:
        return list(zip(self.take(np.asarray(indices, np.int64))))

    def read_fields(self, indices: Indices) -> tuple[Field]:
        return (self.take(indices),)

    def describe(self, index: int, name: str, row: int) -> str:
        return f"row {row} of {self._label}"

    def take(self, indices: Indices) -> np.ndarray | list[Sample]:
        owners = self.starts.searchsorted(indices, "right") - 1
        numbers = sorted(set(owners.tolist()))
        try:
            chunks = [self.buffers[number] for number in numbers]
        except KeyError as missing:
            raise Unreadable(missing.args[0], errno.ENOENT) from None
        which, rows = np.array(numbers, np.int64).searchsorted(owners), indices - self.starts[owners]
        if self._dtype.hasobject:
            return take_strings(chunks, which, rows, self._dtype.kind == "T")
        if self._sparse:
            return dense_rows(chunks, which, rows, self._row_shape[0], self._dtype)
        result = empty((len(rows), *self._row_shape), self._dtype)
        take_rows(chunks, which, rows, result.reshape(-1).view(np.uint8))
        return result.tolist() if result.ndim == 1 and self._dtype.kind in "SU" else result
