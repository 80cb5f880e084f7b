"""From files and data frames to one Arrow table."""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from batchline._errors import EmptyError, FormatError
from batchline._formats.arrow_messages import STREAM_START
from batchline._formats.csv.file import read_cells
from batchline._formats.csv.options import CsvOptions
from batchline._formats.csv.values import Cells
from batchline._formats.table_fields import Fields
from batchline._formats.table_format import read_as
from batchline._formats.table_paths import TablePath
from batchline._formats.table_types import plain
from batchline._io.reading import open_stream
from batchline._io.storage_options import Options

if TYPE_CHECKING:
    import pandas as pd

_STREAM_END = STREAM_START + bytes(4)

RowCounts = Sequence[tuple[str, int]]  # each file's name, and its number of rows


def read_files(
    files: list[TablePath], fields: Fields, options: CsvOptions, storage: Options
) -> tuple[pa.Table, RowCounts]:
    """The chosen columns of CSV files and local Parquet and Arrow files, and how many rows each gave."""
    csv_files = [file for file in files if file.format == "csv"]
    if not csv_files:
        refuse_options(options)
    csv_tables = iter(_read_csv(csv_files, fields, options, storage))
    parts = []
    for file in files:
        table = next(csv_tables) if file.format == "csv" else _read_typed(file, fields)
        if table is None:
            continue
        for name, value in file.partition.items():
            if name not in table.column_names:
                table = table.append_column(name, pa.repeat(value, len(table)))
        parts.append((file.name, table.select(fields.choose(table.column_names, file.name))))
    return join(parts), [(path, len(table)) for path, table in parts]


def describe_row(files: RowCounts, index: int) -> str:
    for path, rows in files:
        if index < rows:
            return f"row {index} (counting from 0) of {path}"
        index -= rows
    return f"row {index} (counting from 0)"


def free_scratch_memory() -> None:
    """Arrow keeps what reading took, several times the table's size, for a reuse that will not come."""
    pa.default_memory_pool().release_unused()


def join(parts: Sequence[tuple[str, pa.Table]]) -> pa.Table:
    """Named parts as one table, whose columns have the types that hold all their values."""
    first_name, first = parts[0]
    for name, table in parts[1:]:
        if odd := set(table.column_names) ^ set(first.column_names):
            raise FormatError(f"only one of {first_name} and {name} has the columns {sorted(odd)}")
    columns = [_join_column(column, [(name, table[column]) for name, table in parts]) for column in first.column_names]
    return pa.table(columns, first.column_names)


def _join_column(column: str, parts: list[tuple[str, pa.ChunkedArray]]) -> pa.ChunkedArray:
    if len({part.type for _, part in parts}) == 1:
        return pa.chunked_array([chunk for _, part in parts for chunk in part.chunks], parts[0][1].type)
    # A part with no values has whatever type its writer fell back on.
    arrays = [pa.nulls(len(part)) if part.null_count == len(part) else plain(part) for _, part in parts]
    schema = pa.schema([(column, pa.null())])
    for (name, _), array in zip(parts, arrays, strict=True):
        try:
            schema = pa.unify_schemas([schema, pa.schema([(column, array.type)])], promote_options="permissive")
        except pa.ArrowException as error:
            raise FormatError(f"the columns of {name} do not fit those of the files before it: {error}") from None
    kinds = [schema.types[0]]
    if pa.types.is_timestamp(kinds[0]):  # nanoseconds reach only from 1677 to 2262
        kinds.append(pa.timestamp("us", kinds[0].tz))
    for kind in kinds:
        try:
            tables = [pa.table({column: array if len(kinds) == 1 else array.cast(kind)}) for array in arrays]
            return pa.concat_tables(tables, promote_options="permissive")[column]
        except pa.ArrowException as error:
            cause = str(error)
    raise FormatError(f"column {column!r} of the files from {parts[0][0]} to {parts[-1][0]} cannot be joined: {cause}")


def refuse_options(options: CsvOptions) -> None:
    if options.given:
        raise ValueError(f"{' and '.join(options.given)} can be used only with CSV files, and there is none")


def read_frame(source: object, fields: Fields) -> pa.Table:
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        names = [str(name) for name in source.columns]
        chosen = fields.choose(names, "the table")
        return pa.table({name: _from_series(source.iloc[:, names.index(name)], name) for name in chosen})
    if isinstance(source, pa.Table | pa.RecordBatch | dict) or hasattr(source, "__arrow_c_stream__"):
        table = pa.table(source)
        return table.select(fields.choose(table.column_names, "the table"))
    hint = "; give an HDF5 file's arrays to Arrays" if type(source).__module__.startswith("h5py") else ""
    raise TypeError(f"Table takes paths, an Arrow table or a DataFrame, not {type(source).__name__}{hint}")


def _from_series(series: "pd.Series", name: str) -> pa.Array:
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise FormatError(f"column {name!r} has no Arrow type ({error}); convert it, or leave it out") from None


def _read_csv(files: list[TablePath], fields: Fields, options: CsvOptions, storage: Options) -> list[pa.Table | None]:
    """Parts that are laid out alike get their types together, as their joined file would. An empty one gives None."""
    alike: dict[tuple[str, frozenset[str]], list[tuple[int, pa.Table]]] = {}
    for at, file in enumerate(files):
        try:
            with open_stream(file.path, storage) as reader:
                table, delimiter = read_cells(file.name, reader.read(), options)
        except EmptyError as error:
            if at == len(files) - 1 and not alike:
                raise
            warnings.warn(f"{error}, and is left out", stacklevel=2)
            continue
        alike.setdefault((delimiter, frozenset(table.column_names)), []).append((at, table))
    tables: list[pa.Table | None] = [None] * len(files)
    for (delimiter, _), parts in alike.items():
        text = join([(files[at].name, table) for at, table in parts])
        place = functools.partial(describe_row, [(files[at].name, len(table)) for at, table in parts])
        typed = Cells(text, delimiter, options.decimal, place).typed(fields)
        for at, table in parts:
            tables[at], typed = typed[: len(table)], typed[len(table) :]
    return tables


def _read_typed(file: TablePath, fields: Fields) -> pa.Table:
    def choose(stored: list[str]) -> list[str]:
        names = fields.choose([*stored, *(name for name in file.partition if name not in stored)], file.path)
        return [name for name in names if name in stored] or stored[:1]  # one is needed, to count the rows

    # Not mapped: columns would stay views of the file, and saving over it would change them or end the process.
    with read_as(str(file.format).title(), file.path), pa.OSFile(file.path) as opened:
        if file.format == "arrow":
            return _read_arrow(file.path, opened, choose)
        from batchline._formats.parquet import read_parquet  # pyarrow.parquet is slow to import

        return read_parquet(opened, choose)


def _read_arrow(path: str, file: pa.NativeFile, choose: Callable[[list[str]], list[str]]) -> pa.Table:
    is_stream = file.read_at(4, 0) == STREAM_START
    # A stream that is cut between two batches would read as a shorter one.
    if is_stream and file.read_at(8, max(0, file.size() - 8)) != _STREAM_END:
        raise FormatError(f"{path} is cut short: it lacks the mark that ends an Arrow stream")
    reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file
    file.seek(0)
    schema = reader(file).schema
    chosen = [schema.get_field_index(name) for name in choose(schema.names)]
    file.seek(0)
    table = reader(file, options=pa.ipc.IpcReadOptions(included_fields=chosen)).read_all()
    table.validate(full=True)
    return table
