"""Rows of Parquet, Arrow, JSON Lines, CSV and other files, and of data frames."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from batchline._errors import choice, require
from batchline._sources.dataset import BuiltinDataset
from batchline._sources.protocol import Source
from batchline._types import Batch, Indices, Sample


class Table(BuiltinDataset):
    """A sample is a row, as a dict.

    `source` is a file, folder, glob, brace pattern or URL, or a list of them; or an Arrow table, or a pandas or Polars
    DataFrame. `format` names the files' format where their names do not. `columns` is a list of the names to keep, or a
    dict such as `{"x": [names], "y": name}`, where each list is stacked into one array.

    CSV files, and local Parquet and Arrow files, are read into memory when the table is opened. All others are read
    chunk by chunk, through `cache_dir`, which holds up to `cache_size` bytes of chunks. `in_memory` chooses outright.
    `storage_options` go to obstore. Pickled cells need `allow_pickle`.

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
        in_memory: bool | None = None,
        format: str | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        header: int | Sequence[str] | None = None,
        quotechar: str | None = None,
        cache_dir: "str | os.PathLike[str] | None" = None,
        cache_size: int | float | None = None,
        storage_options: Mapping[str, object] | None = None,
        allow_pickle: bool = False,
    ) -> None:
        # Imported here, so that merely naming the class does not need Arrow.
        require("pyarrow", "table")
        from batchline._formats.csv.options import CsvOptions
        from batchline._formats.table_fields import Fields
        from batchline._formats.table_file import free_scratch_memory
        from batchline._sources.table_open import open_rows
        from batchline._sources.table_source import Storage

        self._rows, categories = open_rows(
            source,
            Fields(columns, dtypes, nulls),
            CsvOptions(encoding, delimiter, decimal, header, quotechar),
            None if choice("in_memory", in_memory, None, True, False) is None else bool(in_memory),
            format,
            allow_pickle,
            Storage(cache_dir, cache_size, storage_options),
        )
        self._categories = {key: values.to_pylist() for key, values in categories.items()}
        free_scratch_memory()

    @property
    def categories(self) -> dict[Hashable, list[Sample]]:
        """For each key whose type is `"category"`, the sorted values that its codes stand for."""
        return self._categories

    @property
    def counts(self) -> Indices:
        """The number of rows in each chunk. A table in memory is one chunk."""
        return self._rows.counts.view()

    def column(self, name: Hashable) -> Batch:
        """A copy of what all the rows have under one key: an array, or a list where NumPy has no type for it."""
        keys = self._rows.keys
        if name not in keys and str(name) not in keys:
            raise ValueError(f"a sample has no key {name!r}; it has {', '.join(map(repr, keys))}")
        column = self._rows.column(name if name in keys else str(name))
        return column.copy() if isinstance(column, np.ndarray) else column.take(np.arange(len(self)))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Sample:
        return self._rows.read(index)

    def __getitems__(self, indices: Iterable[int]) -> list[Sample]:
        return self._rows.read_samples(list(indices))

    def __getbatch__(self, indices: ArrayLike) -> Batch:
        return self._rows.read_batch(indices)  # type: ignore[arg-type]

    def _as_source(self) -> Source:
        return self._rows

    def __repr__(self) -> str:
        return f"<Table: {len(self)} rows of {', '.join(map(str, self._rows.keys))}>"
