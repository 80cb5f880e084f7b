"""From the arguments of a `Table` to its rows: in memory, or in chunks."""

import contextlib
import functools
import os
from collections.abc import Sequence

import pyarrow as pa

from batchline._errors import FormatError
from batchline._formats.csv.options import CsvOptions
from batchline._formats.table_fields import Categories, Fields
from batchline._formats.table_file import RowCounts, describe_row, read_files, read_frame, refuse_options
from batchline._formats.table_format import ListedFile, TableFormat, read_as
from batchline._formats.table_list import FileList, list_document
from batchline._formats.table_paths import TablePath, find_tables
from batchline._formats.table_registry import FORMATS
from batchline._io.file import LocalFile
from batchline._io.locations import is_remote
from batchline._io.memory import check_fits
from batchline._io.storage_options import Options
from batchline._io.urls import Urls
from batchline._sources.chunk_store import ChunkStore
from batchline._sources.table_chunks import TableChunks
from batchline._sources.table_rows import TableRows
from batchline._sources.table_source import Storage, TableSource, scan_files

_CHUNKED = "give in_memory=False to read it chunk by chunk, or choose fewer columns"


def open_rows(
    source: object,
    fields: Fields,
    csv: CsvOptions,
    in_memory: bool | None,
    format: str | TableFormat | None,
    allow_pickle: bool,
    storage: Storage,
) -> tuple[TableRows | TableSource, Categories]:
    if not isinstance(source, str | os.PathLike | list | tuple):
        if in_memory is False or format is not None:
            raise ValueError(f"in_memory=False and format= are for files, and not for a {type(source).__name__}")
        refuse_options(csv)
        return _converted(read_frame(source, fields), [], fields)
    files = find_tables(source, fields, storage.options, format)
    if in_memory is not False and all(map(_is_read_whole, files)):
        _check_fits(files, fields)
        return _converted(*read_files(files, fields, csv, storage.options), fields)
    format = _format_of(files, allow_pickle)
    refuse_options(csv)
    chunked = TableSource(files, format, fields, storage)
    if not in_memory:
        return chunked, chunked.categories
    columns = chunked.whole_columns(chunked.keys, _CHUNKED)
    return TableRows(columns, len(chunked), chunked.row_names(), chunked.runs_user_code), chunked.categories


def table_list(source: Urls, options: Options, folder: str, format: str | None = None) -> dict[str, object]:
    """What to write as JSON into `folder`, so that a `Table` of these files opens without touching them."""
    fields = Fields(None)
    files = find_tables(source, fields, options, format)
    chunks = TableChunks(_format_of(files, False), fields, {})
    store = ChunkStore([file.path for file in files], chunks, options=options)
    scans = scan_files(store, files)

    def entry(number: int) -> ListedFile:
        with contextlib.closing(store.open(number)) as file:
            return ListedFile(files[number].path, scans[number], files[number].size or file.version().size)

    entries = store.for_each(entry, list(range(len(files))), None)
    partitions = [{name: value.cast("string").as_py() for name, value in file.partition.items()} for file in files]
    return list_document(FileList(str(files[0].format), entries, partitions), folder)


def _is_read_whole(file: TablePath) -> bool:
    return file.format == "csv" or (file.format in ("parquet", "arrow") and not is_remote(file.path) and not file.scan)


def _format_of(files: Sequence[TablePath], allow_pickle: bool) -> TableFormat:
    first = files[0]
    if csv := next((file for file in files if file.format == "csv"), None):
        raise ValueError(
            f"{csv.name} is taken for CSV, which has no chunks: it is read into memory, alone or with local Parquet "
            "and Arrow files. If it is in another format, give format="
        )
    if other := next((file for file in files if file.format != first.format), None):
        raise ValueError(
            f"{first.name} and {other.name} are in different formats; open a Table for each, and join them with Concat"
        )
    return FORMATS[first.format].load(allow_pickle) if isinstance(first.format, str) else first.format


def _converted(table: pa.Table, files: RowCounts, fields: Fields) -> tuple[TableRows, Categories]:
    place, categories = functools.partial(describe_row, files), fields.categories([table])
    return TableRows(fields.convert(table, place, categories), len(table), place), categories


def _check_fits(files: Sequence[TablePath], fields: Fields) -> None:
    """Files that cannot be measured are left to the reader, which says what is wrong with them."""
    size = 0
    for path, _, kind, _, _ in files:
        if not is_remote(path) and os.path.isfile(path):
            with contextlib.suppress(FormatError), contextlib.closing(LocalFile(path, path)) as file, read_as("", path):
                sizes = {"": file.size()} if kind == "csv" else FORMATS[str(kind)].load().scan(file).column_bytes
                size += sum(sizes.get(name, 0) for name in {"", *(fields.wanted or sizes)})
    is_csv = any(file.format == "csv" for file in files)
    check_fits(size, files[0].name, "convert it to Parquet, and give in_memory=False" if is_csv else _CHUNKED)
