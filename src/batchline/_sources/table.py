"""Rows of Parquet, Arrow, CSV and data frames."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchline._collate.default import collate_at
from batchline._native.core import Gather
from batchline._sources.dataset import BuiltinDataset


class Table(BuiltinDataset):
    """A sample is a row, as a dict.

    `source` is a Parquet, Arrow or CSV file (or a folder, glob or list of them), an Arrow table, or a pandas or Polars
    DataFrame. `columns` is a list of the names to keep, or a dict such as `{"x": [names], "y": name}`, where each list
    is stacked into one array. The chosen columns are read into memory when the table is opened.

    A null is NaN among floats, `None` among strings, and otherwise an error that names its column.
    """

    def __init__(self, source: Any, columns: str | Iterable[Any] | Mapping[Any, Any] | None = None) -> None:
        # Imported here, so that merely naming the class does not need Arrow.
        from batchline._formats.table_columns import convert, stack
        from batchline._formats.table_file import free_scratch_memory, read_table

        fields = None if columns is None else _fields(columns)
        wanted, stacked = None, set()
        if fields is not None:
            groups = [[names] if isinstance(names, str) else names for names in fields.values()]
            wanted = list(dict.fromkeys(name for group in groups for name in group))
            stacked = {name for names in fields.values() if isinstance(names, list) for name in names}
        table, self._files = read_table(source, wanted, stacked)
        if not table.num_columns:
            raise ValueError("the table has no columns")
        self._length = len(table)
        self._columns: dict[Any, Any] = {
            key: convert(table[names], names, self._describe)
            if isinstance(names, str)
            else stack(table, names, self._describe)
            for key, names in (fields or {name: name for name in table.column_names}).items()
        }
        self._set_up()
        del table
        free_scratch_memory()

    def _set_up(self) -> None:
        self._numeric = [key for key, column in self._columns.items() if isinstance(column, np.ndarray)]
        self._gather = Gather([self._columns[key] for key in self._numeric])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[Any, Any]:
        return Table.__getitems__(self, [operator.index(index)])[0]

    def __getitems__(self, indices: ArrayLike) -> list[dict[Any, Any]]:
        rows = self._rows(indices)
        columns = [c[rows] if isinstance(c, np.ndarray) else c.take(rows) for c in self._columns.values()]
        return [dict(zip(self._columns, values, strict=True)) for values in zip(*columns, strict=True)]

    def __getbatch__(self, indices: ArrayLike) -> dict[Any, Any]:
        numbers = dict(zip(self._numeric, self._gather(indices), strict=True))
        if len(numbers) == len(self._columns):
            return numbers
        rows = self._rows(indices)
        return {
            key: numbers[key] if key in numbers else collate_at((key,), column.take(rows))
            for key, column in self._columns.items()
        }

    def _rows(self, indices: ArrayLike) -> NDArray[np.int64]:
        rows = np.array(
            [operator.index(index) for index in indices] if isinstance(indices, list) else indices, np.int64
        )
        outside = (rows < -self._length) | (rows >= self._length)
        if outside.any():
            raise IndexError(f"index {rows[outside][0]} is out of range for {self._length} rows")
        return rows % self._length

    def _describe(self, index: int) -> str:
        for path, rows in self._files:
            if index < rows:
                return f"row {index} (counting from 0) of {path}"
            index -= rows
        return f"row {index} (counting from 0)"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_gather"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set_up()

    def __repr__(self) -> str:
        return f"<Table: {self._length} rows of {', '.join(map(str, self._columns))}>"


def _fields(columns: Any) -> dict[Any, str | list[str]]:
    """A sample's keys, each with its column's name or the names to stack."""
    if not isinstance(columns, Mapping):
        names = _names([columns] if isinstance(columns, str) else columns)
        return dict(zip(names, names, strict=True))
    if not columns:
        raise ValueError("columns must name at least one column")
    return {key: str(names) if _is_name(names) else _names(names) for key, names in columns.items()}


def _is_name(value: Any) -> bool:
    return isinstance(value, str | int | np.integer)  # pandas numbers the columns that have no name


def _names(given: Any) -> list[str]:
    if isinstance(given, set | frozenset):
        raise TypeError("columns needs a list of names, not a set, whose order changes from run to run")
    names = list(given) if isinstance(given, Iterable) else [None]
    if not all(map(_is_name, names)):
        raise TypeError(f"columns needs names, as in ['a', 'b'] or {{'x': ['a', 'b'], 'y': 'c'}}, not {given!r}")
    if not names:
        raise ValueError("columns must name at least one column")
    return [str(name) for name in names]
