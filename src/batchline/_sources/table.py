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
    """The rows of Parquet, Arrow, JSON Lines, CSV, MDS or TFRecord files, or of a data frame. A sample is a dict.

    CSV files, and local Parquet and Arrow files, are read into memory when the table is opened. All others are read
    chunk by chunk, such as a row group at a time, and may be larger than memory. A row is the same either way.

    Args:
        source: A file, folder, glob, brace pattern or URL, or a list of them. Or an Arrow table, or a pandas or Polars
            DataFrame.
        columns: The names of the columns to keep; by default all. Or a dict such as `{"x": ["a", "b"], "y": "c"}`,
            which gives a sample these keys and stacks each list of columns into one array.
        dtypes: For a sample's key, a NumPy type, `str`, or `"category"` for `int64` codes whose values are in
            `categories`.
        nulls: A value to put in place of nulls, or a dict of them by column. Any other null is NaN among floats,
            `None` among strings, and otherwise an error that names its column.
        in_memory: `True` reads all rows now, and `False` reads them chunk by chunk. A table that cannot fit in memory
            is refused before it is read.
        format: `"parquet"`, `"arrow"`, `"jsonl"`, `"csv"`, `"mds"` or `"tfrecord"`, where the files' names do not tell.
        encoding: A CSV file's text encoding, such as `"cp1252"`. This and the next four are found from the file by
            default, with a warning or an error where it allows two readings.
        delimiter: The character between a CSV file's values. `" "` reads columns that are aligned with spaces.
        decimal: A CSV file's decimal mark, `"."` or `","`. The other one then sets off thousands.
        header: The number of a CSV file's line of names, counting from 1. For a file without one, the names or `False`.
        quotechar: The character around a CSV file's quoted values, or `""` if quote marks are plain text.
        cache_dir: The folder for row counts and decoded chunks, which a machine's processes share. By default
            `$BATCHLINE_CACHE`, or else `~/.cache/batchline`.
        cache_size: How many bytes of chunks the cache may hold. By default 1 GiB for local files, and half of the free
            disk for remote ones.
        storage_options: Settings for a bucket or server, such as its keys or endpoint, as obstore takes them.
        allow_pickle: Whether to unpickle the cells of an MDS file that are pickles. Unpickling can run any code.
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
