"""Rows of Parquet, Arrow, CSV and data frames."""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from batchline._errors import require
from batchline._sources.dataset import BuiltinDataset
from batchline._sources.protocol import Source
from batchline._types import Batch, Sample


class Table(BuiltinDataset):
    """A sample is a row, as a dict.

    `source` is a Parquet, Arrow or CSV file (or a folder, glob or list of them), an Arrow table, or a pandas or Polars
    DataFrame. `columns` is a list of the names to keep, or a dict such as `{"x": [names], "y": name}`, where each list
    is stacked into one array. The chosen columns are read into memory when the table is opened.

    `dtypes` maps a sample's keys to NumPy types, to `str`, or to `"category"` for `int64` codes whose values are in
    `.categories`. `nulls` is a value, or a dict of them by column, to put in place of nulls. Any other null is NaN
    among floats, `None` among strings, and otherwise an error that names its column.

    `encoding`, `delimiter`, `decimal`, `header` and `quotechar` say outright what a CSV file leaves open. `header` is
    `False`, the names, or the number of their line, counting from 1. `quotechar=""` turns quoting off.
    """

    def __init__(
        self,
        source: object,
        columns: str | Iterable[str | int] | Mapping[Sample, str | int | Iterable[str | int]] | None = None,
        *,
        dtypes: Mapping[Sample, DTypeLike] | None = None,
        nulls: object = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        header: int | Sequence[str] | None = None,
        quotechar: str | None = None,
    ) -> None:
        # Imported here, so that merely naming the class does not need Arrow.
        require("pyarrow", "table")
        from batchline._formats.csv.options import CsvOptions
        from batchline._formats.table_fields import Fields
        from batchline._formats.table_file import describe_row, free_scratch_memory, read_table
        from batchline._sources.table_rows import TableRows

        fields = Fields(columns, dtypes, nulls)
        table, files = read_table(source, fields, CsvOptions(encoding, delimiter, decimal, header, quotechar))
        place = functools.partial(describe_row, files)
        categories = fields.categories([table])
        self._categories = {key: values.to_pylist() for key, values in categories.items()}
        self._rows = TableRows(fields.convert(table, place, categories), len(table), place)
        del table
        free_scratch_memory()

    @property
    def categories(self) -> dict[Hashable, list[Sample]]:
        """For each key whose type is `"category"`, the sorted values that its codes stand for."""
        return self._categories

    def column(self, name: Hashable) -> Batch:
        """A copy of what all the rows have under one key: an array, or a list where NumPy has no type for it."""
        columns = self._rows.columns
        if (column := columns.get(name, columns.get(str(name)))) is None:
            raise ValueError(f"a sample has no key {name!r}; it has {', '.join(map(repr, columns))}")
        return column.copy() if isinstance(column, np.ndarray) else column.take(np.arange(len(self)))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Sample:
        return self._rows.read(index)

    def __getitems__(self, indices: ArrayLike) -> list[Sample]:
        return self._rows.samples(indices)

    def __getbatch__(self, indices: ArrayLike) -> Batch:
        return self._rows.batch(indices)

    def _as_source(self) -> Source:
        return self._rows

    def __repr__(self) -> str:
        return f"<Table: {len(self)} rows of {', '.join(map(str, self._rows.columns))}>"
