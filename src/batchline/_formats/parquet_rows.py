"""Reading Parquet row groups so that every value survives."""

from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.parquet as pq


def read_parquet(file: pa.NativeFile, choose: Callable[[list[str]], list[str]]) -> pa.Table:
    """All the rows, of the columns that `choose` picks from the file's."""
    whole = pq.ParquetFile(file)
    return read_groups(file, whole.metadata, range(whole.num_row_groups), choose(whole.schema_arrow.names))


def read_groups(file: pa.NativeFile, footer: pq.FileMetaData, groups: Sequence[int], columns: list[str]) -> pa.Table:
    table = _read(file, footer, groups, columns, "ns")
    # Spark's timestamps have no limit, and Arrow lets those outside the years 1677 to 2262 wrap round as nanoseconds.
    leaves = [leaf.path for leaf in footer.schema if leaf.physical_type == "INT96"]
    if times := [name for name in columns if any(f"{leaf}.".startswith(f"{name}.") for leaf in leaves)]:
        coarse = _read(file, footer, groups, times, "us")
        for name in times:
            try:
                coarse[name].cast(table[name].type)
            except pa.ArrowInvalid:
                table = table.set_column(table.schema.get_field_index(name), name, coarse[name])
    return table


def _read(
    file: pa.NativeFile, footer: pq.FileMetaData, groups: Sequence[int], columns: list[str], unit: str
) -> pa.Table:
    reader = pq.ParquetFile(file, metadata=footer, page_checksum_verification=True, coerce_int96_timestamp_unit=unit)
    for rows in (None, 256, 1):  # Arrow cannot read more than 2 GiB of nested text or bytes at once
        try:
            if rows is None:
                return reader.read_row_groups(groups, columns) if groups else reader.read(columns)
            return pa.Table.from_batches(reader.iter_batches(rows, groups, columns))
        except pa.ArrowException as error:
            too_large = isinstance(error, pa.ArrowNotImplementedError | pa.ArrowCapacityError) or "overflow" in str(
                error
            )
            if rows == 1 or not too_large:
                raise
