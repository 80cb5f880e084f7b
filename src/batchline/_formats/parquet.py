"""Parquet, by row group. Only the footer and the chosen columns are fetched."""

import functools
from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchline._errors import FormatError
from batchline._formats import table_format as base
from batchline._formats.table_format import ChunkPlace, File, FileReader, Rows, Span, TableScan
from batchline._io.file import LocalFile

_TAIL = 2**14  # most footers fit in it, which spares a request
_TOO_LARGE = (pa.ArrowNotImplementedError, pa.ArrowCapacityError)
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # at least; the other types take 8


class Parquet(base.TableFormat):
    name = "Parquet"

    def scan(self, file: File) -> TableScan:
        footer = _parse(stored := _read_footer(file))
        schema, owners = footer.schema.to_arrow_schema(), _owners(footer)
        groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        spans, column_bytes = [], dict.fromkeys(schema.names, 0)
        for number, group in enumerate(groups):
            sizes = [_decoded_size(group.column(leaf)) for leaf in range(len(owners))]
            spans.append(Span(group.num_rows, number, number + 1, sum(sizes)))
            for owner, size in zip(owners, sizes, strict=True):
                column_bytes[owner] += size
        for leaf, owner in enumerate(owners):
            is_flat, parts = footer.schema.column(leaf).path == owner, [group.column(leaf) for group in groups]
            if is_flat and all(c.statistics and c.statistics.null_count == c.num_values for c in parts):
                column_bytes[owner] = 0
            elif is_flat and isinstance(file, LocalFile) and any(map(_has_long_repeats, parts)):
                coded = read_groups(FileReader(file), footer, range(len(groups)), [owner], [owner])[owner]
                column_bytes[owner] = max(column_bytes[owner], _repeated_size(coded))
        if times := _spark_times(footer):  # whose unit follows from their values
            looked_at = range(len(groups))[: None if isinstance(file, LocalFile) else 1]
            for found in read_groups(FileReader(file), footer, looked_at, times).schema:
                schema = schema.set(schema.get_field_index(found.name), found)
        return TableScan(schema, spans, stored, column_bytes)

    def read(self, place: ChunkPlace, schema: pa.Schema) -> Rows:
        footer, name, wanted = _parse(place.index()), place.file.name, set(schema.names)
        group = footer.row_group(place.span.start)
        leaves = [(owner, group.column(leaf)) for leaf, owner in enumerate(_owners(footer)) if owner in wanted]
        base.check_chunk_size(sum(_decoded_size(leaf) for _, leaf in leaves), name)
        reader = FileReader(place.file)
        reader.prefetch(_byte_range(leaf) for _, leaf in leaves)
        # A long value that the dictionary repeats makes a small file huge, so such a column is measured first.
        coded = [owner for owner, leaf in leaves if leaf.path_in_schema == owner and _may_be_huge(leaf)]
        table = read_groups(reader, footer, [place.span.start], schema.names, coded)
        base.check_chunk_size(sum(_repeated_size(table[owner]) for owner in coded), name)
        return Rows(table)

    def describe(self, span: Span) -> str:
        return f"row group {span.start}"


def read_parquet(file: pa.NativeFile, choose: Callable[[list[str]], list[str]]) -> pa.Table:
    """All the rows, of the columns that `choose` picks from the file's."""
    whole = pq.ParquetFile(file)
    return read_groups(file, whole.metadata, range(whole.num_row_groups), choose(whole.schema_arrow.names))


def read_groups(
    file: object, footer: pq.FileMetaData, groups: Sequence[int], columns: list[str], coded: Sequence[str] = ()
) -> pa.Table:
    threads = isinstance(file, pa.NativeFile)  # Arrow's threads must not call Python
    settings = {"metadata": footer, "read_dictionary": coded, "pre_buffer": False, "page_checksum_verification": True}

    def read(names: list[str], unit: str, rows: int | None = None) -> pa.Table:
        reader = pq.ParquetFile(file, coerce_int96_timestamp_unit=unit, **settings)
        try:
            if rows is None:
                return reader.read_row_groups(groups, names, threads) if groups else reader.read(names, threads)
            return pa.Table.from_batches(reader.iter_batches(rows, groups, names, threads))
        except pa.ArrowException as error:  # Arrow cannot read more than 2 GiB of nested text or bytes at once
            if rows == 1 or not (isinstance(error, _TOO_LARGE) or "overflow" in str(error)):
                raise
        return read(names, unit, 1 if rows else 256)

    table = read(columns, "ns")
    # Spark's timestamps have no limit, and Arrow lets those outside the years 1677 to 2262 wrap round as nanoseconds.
    for name in set(_spark_times(footer)).intersection(columns):
        coarse = read([name], "us")[name]
        try:
            coarse.cast(table[name].type)
        except pa.ArrowInvalid:
            table = table.set_column(table.schema.get_field_index(name), name, coarse)
    return table


def _read_footer(file: File) -> bytes:
    size = file.size()
    tail = file.read(max(size - _TAIL, 0), size)
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith((b"PAR1", b"PARE")) or length > min(size, base.MOST_ROW_BYTES):
        raise FormatError(f"{file.name} is cut short, or is not Parquet: it lacks the footer that lists its row groups")
    return tail[-length:] if length <= len(tail) else file.read(size - length, size - len(tail)) + tail


@functools.lru_cache(16)
def _parse(footer: bytes) -> pq.FileMetaData:
    return pq.read_metadata(pa.BufferReader(b"PAR1" + footer))


def _owners(footer: pq.FileMetaData) -> list[str]:
    """The column that each stored leaf is part of."""
    return [path[0] for path in pq.ParquetFile(pa.BufferReader(b""), metadata=footer).reader.column_paths]


def _spark_times(footer: pq.FileMetaData) -> list[str]:
    leaves = [at for at, leaf in enumerate(footer.schema) if leaf.physical_type == "INT96"]
    return list(dict.fromkeys(map(_owners(footer).__getitem__, leaves))) if leaves else []


def _byte_range(leaf: pq.ColumnChunkMetaData) -> tuple[int, int]:
    start = min(filter(None, (leaf.dictionary_page_offset, leaf.data_page_offset)), default=0)
    return start, start + leaf.total_compressed_size


def _decoded_size(leaf: pq.ColumnChunkMetaData) -> int:
    return max(leaf.total_uncompressed_size, leaf.num_values * _VALUE_BYTES.get(leaf.physical_type, 8))


def _may_be_huge(leaf: pq.ColumnChunkMetaData) -> bool:
    if leaf.physical_type != "BYTE_ARRAY" or leaf.num_values * leaf.total_uncompressed_size <= base.MOST_CHUNK_BYTES:
        return False
    dictionary = leaf.data_page_offset - _byte_range(leaf)[0]
    return dictionary > 0 and leaf.total_compressed_size - dictionary < 4 * leaf.num_values + 2**10


def _has_long_repeats(leaf: pq.ColumnChunkMetaData) -> bool:
    """Writers leave out the least and greatest value if they are long."""
    return _may_be_huge(leaf) and not (leaf.statistics and leaf.statistics.has_min_max)


def _repeated_size(column: pa.ChunkedArray) -> int:
    parts = column.chunks if pa.types.is_dictionary(column.type) else ()
    return sum(pc.sum(pc.binary_length(part.dictionary).take(part.indices), min_count=0).as_py() for part in parts)
