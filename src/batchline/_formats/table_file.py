"""From files and data frames to one Arrow table."""

import contextlib
import difflib
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from batchline._errors import EmptyError, FormatError, require
from batchline._formats.csv.file import read_csv
from batchline._formats.find_files import find_files

pa = require("pyarrow", "table")

_PARQUET = (".parquet", ".pq")
_ARROW = (".arrow", ".feather", ".ipc", ".arrows")
_CSV = tuple(kind + packing for kind in (".csv", ".tsv") for packing in ("", ".gz", ".bz2", ".xz", ".zst"))
_STREAM_START = b"\xff\xff\xff\xff"
_STREAM_END = _STREAM_START + bytes(4)


def read_table(
    source: Any, wanted: Sequence[str] | None, numbers: Collection[str]
) -> tuple[Any, list[tuple[str, int]]]:
    """The `wanted` columns, or all, and each file's path and row count. CSV columns in `numbers` must be numbers."""
    if not isinstance(source, str | os.PathLike | list | tuple):
        return _select(_from_memory(source, wanted), wanted, "the table"), []
    paths, tables = zip(*_read_all(source, wanted, numbers), strict=True)
    files = [(path, len(table)) for path, table in zip(paths, tables, strict=True)]
    schema = tables[0].schema
    for path, table in zip(paths[1:], tables[1:], strict=True):
        if odd := set(table.column_names) ^ set(schema.names):
            raise FormatError(f"only one of {paths[0]} and {path} has the columns {sorted(odd)}")
        try:
            schema = pa.unify_schemas([schema, table.schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise FormatError(f"the columns of {path} do not fit those of the files before it: {error}") from None
    try:
        return pa.concat_tables(tables, promote_options="permissive"), files
    except pa.ArrowException as error:
        raise FormatError(f"the files from {paths[0]} to {paths[-1]} cannot be joined: {error}") from None


def free_scratch_memory() -> None:
    """Arrow keeps what reading took, several times the table's size, for a reuse that will not come."""
    pa.default_memory_pool().release_unused()


def _from_memory(source: Any, wanted: Sequence[str] | None) -> Any:
    if hasattr(source, "iloc") and hasattr(source, "columns"):  # pandas
        names = [str(name) for name in source.columns]
        wanted = _check_names(names, wanted, "the table")
        return pa.table({name: _from_series(source.iloc[:, names.index(name)], name) for name in wanted})
    if isinstance(source, pa.Table | pa.RecordBatch | dict) or hasattr(source, "__arrow_c_stream__"):
        return pa.table(source)
    raise TypeError(f"Table takes paths, an Arrow table or a DataFrame, not {type(source).__name__}")


def _from_series(series: Any, name: str) -> Any:
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise FormatError(f"column {name!r} has no Arrow type ({error}); convert it, or leave it out") from None


def _read_all(source: Any, wanted: Sequence[str] | None, numbers: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Each file's path, with its `wanted` columns."""
    listed = source if isinstance(source, list | tuple) else [source]
    if not listed:
        raise EmptyError("the list of files is empty")
    for given in listed:
        if isinstance(given, str | os.PathLike) and _is_partitioned(folder := os.path.expanduser(given)):
            yield from _read_partitions(folder, wanted)
            continue
        for path in find_files([given], _PARQUET + _ARROW + _CSV):
            if os.path.isdir(path):  # Spark's "file" is a folder of parts
                yield from _read_partitions(path, wanted)
            else:
                yield path, _select(_read_file(path, wanted, numbers), wanted, path)


def _is_partitioned(path: str) -> bool:
    """Whether this is a folder of Parquet files that keeps columns in the names of subfolders, as in year=2024."""
    if not os.path.isdir(path):
        return False
    return any("=" in name and os.path.isdir(os.path.join(path, name)) for name in os.listdir(path))


@contextlib.contextmanager
def _read_as(kind: str, path: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError):
            raise
        raise FormatError(f"{path} is damaged, or is not {kind}: {error}") from None


def _read_partitions(folder: str, wanted: Sequence[str] | None) -> Iterator[tuple[str, Any]]:
    """File by file, since Arrow would silently bring them all to the columns and types of the first."""
    with _read_as("Parquet", folder):
        dataset = require("pyarrow.parquet", "table").ParquetDataset(folder, page_checksum_verification=True)
    if not (fragments := dataset.fragments):
        raise EmptyError(f"the folder {folder} holds no Parquet file")
    stored = fragments[0].physical_schema.names
    from_names = [field for field in dataset.schema if field.name not in stored]
    for fragment in fragments:
        with _read_as("Parquet", fragment.path):
            own = fragment.physical_schema
            schema = pa.schema([*own, *(field for field in from_names if field.name not in own.names)])
            table = fragment.to_table(schema=schema, columns=_data_columns(schema, wanted, fragment.path))
        yield fragment.path, table


def _read_file(path: str, wanted: Sequence[str] | None, numbers: Collection[str]) -> Any:
    head = b""
    if os.path.isfile(path):  # and not a pipe, which can be read only once
        with open(path, "rb") as file:
            head = file.read(8)
    if head.startswith(b"PAR1\x15") or path.lower().endswith(_PARQUET):
        with _read_as("Parquet", path):
            return _read_parquet(path, wanted)
    if head.startswith((b"ARROW1\0\0", _STREAM_START)) or path.lower().endswith(_ARROW):
        with _read_as("Arrow", path):
            return _read_arrow(path, head, wanted)
    return read_csv(path, wanted, numbers)


def _read_parquet(path: str, wanted: Sequence[str] | None) -> Any:
    with require("pyarrow.parquet", "table").ParquetFile(path, page_checksum_verification=True) as file:
        return file.read(_data_columns(file.schema_arrow, wanted, path))


def _read_arrow(path: str, head: bytes, wanted: Sequence[str] | None) -> Any:
    # Not mapped: columns would stay views of the file, and saving over it would change them or end the process.
    with pa.OSFile(path) as file:
        is_stream = head.startswith(_STREAM_START)
        # A stream that is cut between two batches would read as a shorter one.
        if is_stream and file.read_at(8, max(0, file.size() - 8)) != _STREAM_END:
            raise FormatError(f"{path} is cut short: it lacks the mark that ends an Arrow stream")
        reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file
        file.seek(0)
        schema = reader(file).schema
        chosen = [schema.get_field_index(name) for name in _data_columns(schema, wanted, path)]
        file.seek(0)
        table = reader(file, options=pa.ipc.IpcReadOptions(included_fields=chosen)).read_all()
    table.validate(full=True)
    return table


def _data_columns(schema: Any, wanted: Sequence[str] | None, where: str) -> list[str]:
    """The unnamed index that pandas saves with a filtered frame is not one of the user's columns."""
    names = [name for name in schema.names if not name.startswith("__index_level_") or name in (wanted or ())]
    return _check_names(names, wanted, where)


def _select(table: Any, wanted: Sequence[str] | None, where: str) -> Any:
    return table.select(_data_columns(table.schema, wanted, where))


def _check_names(names: list[str], wanted: Sequence[str] | None, where: str) -> list[str]:
    counts = Counter(names)
    for name in names if wanted is None else wanted:
        if counts[name] > 1:
            raise FormatError(f"{where} has {counts[name]} columns named {name!r}; give each its own name")
        if not counts[name]:
            by_case = {other.lower(): other for other in names}
            close = difflib.get_close_matches(name.lower(), by_case, 1)
            raise ValueError(
                f"{where} has no column {name!r}{f' (is it {by_case[close[0]]!r}?)' if close else ''}; it has "
                f"{', '.join(map(repr, names[:20]))}{' …' * (len(names) > 20)}"
            )
    return names if wanted is None else list(wanted)
