"""Rows of fixed size, numbered through many files."""

import bisect
import itertools
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from batchline._errors import checked_index
from batchline._formats.mapped_array import changed
from batchline._native.core import empty
from batchline._native.rows import RowGather

# Half of what Linux allows a process by default. Files past this are opened and closed for each read.
MOST_MAPPED = 32_000
_INDEX = np.dtype(np.int64)


class RowField(NamedTuple):
    """Row r of file f is an array of `shape` and `dtype`, at byte `offsets[f] + r * stride`."""

    dtype: np.dtype
    shape: tuple[int, ...]
    stride: int
    offsets: Sequence[int]


class FileRows:
    """Gathers rows, floats as `float32` and integers as `int64`. Files are mapped on first use, not kept open."""

    def __init__(
        self, paths: Sequence[str], sizes: Sequence[int], rows: Sequence[int], fields: Sequence[RowField]
    ) -> None:
        self._arguments = (paths, sizes, rows, fields)
        self._paths = paths
        self.starts = [0, *itertools.accumulate(rows)]
        self._outputs = [(f.shape, np.dtype(np.float32 if f.dtype.kind == "f" else np.int64)) for f in fields]
        layouts = [(f.dtype.str[1:], math.prod(f.shape), f.stride, f.offsets) for f in fields]
        self._native = RowGather([os.fsencode(path) for path in paths], sizes, rows, layouts, MOST_MAPPED)

    def __reduce__(self) -> tuple[object, ...]:
        return FileRows, self._arguments

    def __len__(self) -> int:
        return self.starts[-1]

    def gather(self, indices: ArrayLike) -> list[np.ndarray]:
        """One batch array for each field."""
        rows = np.asarray(indices)
        if rows.ndim != 1 or (rows.dtype.kind not in "iu" and rows.size):
            raise TypeError(f"indices must be a row of integers, not {rows.dtype} of shape {rows.shape}")
        count = (len(rows),)
        outs = [empty(count + shape, dtype) for shape, dtype in self._outputs]
        if failure := self._native.gather(np.ascontiguousarray(rows, _INDEX), outs):
            raise self._error(*failure)
        return outs

    def row(self, index: int) -> list[np.ndarray]:
        """One row of each field, in ordinary memory."""
        outs = [np.empty(shape, dtype) for shape, dtype in self._outputs]
        if failure := self._native.gather(np.array([checked_index(index, len(self))], _INDEX), outs):
            raise self._error(*failure)
        return [out if out.ndim else out[()] for out in outs]

    def place(self, index: int) -> tuple[str, int]:
        """The file of a row, and its number there."""
        index %= len(self)
        file = bisect.bisect_right(self.starts, index) - 1
        return self._paths[file], index - self.starts[file]

    def _error(self, file: int, code: int) -> Exception:
        return OSError(code, os.strerror(code), self._paths[file]) if code else changed(self._paths[file])
