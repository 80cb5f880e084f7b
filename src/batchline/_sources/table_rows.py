"""A table's converted columns, read by row."""

import operator
from collections.abc import Callable, Hashable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from batchline._collate.default import collate_at
from batchline._formats.table_columns import Column, Objects, Struct
from batchline._native.core import Gather
from batchline._sources.protocol import ReadBatch, ReadSamples, Source
from batchline._types import Batch, Indices, Sample


class TableRows(Source):
    """Rows in memory."""

    def __init__(
        self, columns: Mapping[Hashable, Column], length: int, place: Callable[[int], str], runs_user_code: bool = False
    ) -> None:
        self.keys, self.counts, self.runs_user_code = list(columns), np.array([length], np.int64), runs_user_code
        self.counts.flags.writeable = False
        self.columns, self._length, self._place = columns, length, place
        arrays = {key: column for key, column in columns.items() if isinstance(column, np.ndarray)}
        self._numeric, self._gather = list(arrays), Gather(list(arrays.values()))

    # Not attributes, which would make a cycle and keep a dropped table's memory until the next collection.
    @property
    def read_samples(self) -> ReadSamples:  # type: ignore[override]
        return self.samples

    @property
    def read_batch(self) -> ReadBatch:  # type: ignore[override]
        return self.batch

    def __reduce__(self) -> tuple[type["TableRows"], tuple[object, ...]]:
        return TableRows, (self.columns, self._length, self._place, self.runs_user_code)

    def column(self, key: Hashable) -> Column:
        return self.columns[key]

    def __len__(self) -> int:
        return self._length

    def read(self, index: int, /) -> Sample:
        return self.samples([index])[0]

    def describe(self, index: int, /) -> str:
        return self._place(index)

    def samples(self, indices: ArrayLike) -> list[Sample]:
        rows = self._rows(indices)
        columns = [c[rows] if isinstance(c, np.ndarray) else c.take(rows) for c in self.columns.values()]
        return [dict(zip(self.columns, values, strict=True)) for values in zip(*columns, strict=True)]

    def batch(self, indices: ArrayLike) -> Batch:
        numbers = dict(zip(self._numeric, self._gather(indices), strict=True))
        if len(numbers) == len(self.columns):
            return numbers
        rows = self._rows(indices)
        return {
            key: numbers[key] if key in numbers else _batch((key,), column, rows)
            for key, column in self.columns.items()
        }

    def _rows(self, indices: ArrayLike) -> Indices:
        rows = np.array(list(map(operator.index, indices)) if isinstance(indices, list) else indices, np.int64)
        outside = (rows < -self._length) | (rows >= self._length)
        if outside.any():
            raise IndexError(f"index {rows[outside][0]} is out of range for {self._length} rows")
        return rows % self._length


def _batch(path: tuple[Hashable, ...], column: Column, rows: Indices) -> Batch:
    if isinstance(column, np.ndarray):
        return column[rows]
    if isinstance(column, Struct):
        return {name: _batch((*path, name), field, rows) for name, field in column.fields.items()}
    if isinstance(column, Objects) and column.holds_lists:
        return column.values(rows)
    return collate_at(path, column.take(rows))
