"""A `TableFormat` as a `Format`: each chunk is read, converted as the options say, and kept as columns to map."""

import contextlib
import json
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from batchline._errors import FormatError
from batchline._formats import column_file
from batchline._formats.protocol import ChunkPlace, ChunkReader, Format, Scan
from batchline._formats.table_columns import Column, InnerShapes
from batchline._formats.table_fields import Categories, Fields, Keys
from batchline._formats.table_format import Rows, TableFormat, TableScan, read_as
from batchline._formats.table_list import pack_schema, unpack_schema
from batchline._formats.table_schema import conform
from batchline._io.cache import EntryWriter
from batchline._io.file import File, LocalFile
from batchline._io.fork_gate import delaying_fork
from batchline._sources.table_reader import TableReader
from batchline._types import Indices, Sample

_MOST_RETRIES = 16  # rows of a chunk that may fail to convert before the whole chunk does
_MOST_ROWS = 2**40
_LARGE_CHUNK = 2**24


@dataclass
class TableChunks(Format):
    """It can scan as soon as it is made. The other fields follow from the scans, and reading needs them."""

    format: TableFormat
    fields: Fields
    partitions: Mapping[str, Mapping[str, pa.Scalar]]  # by a file's name
    schema: pa.Schema = None
    keys: Keys = field(default_factory=dict)
    decoders: Mapping[Hashable, Callable[[bytes], Sample]] = field(default_factory=dict)
    categories: Categories = field(default_factory=dict)
    shapes: InnerShapes = field(default_factory=dict)
    settings: str = ""
    suffix: str = "data"

    def __post_init__(self) -> None:
        # A column that is converted is a copy, which is better made once in the cache than by each process.
        self._maps = self.format.maps and not self.fields.converts
        self.name = f"{self.format.name} {column_file.VERSION}{' mapped' * self._maps}"

    def may_read_in_place(self, url: str) -> bool:
        return self._maps

    def scan(self, file: File) -> Scan:
        file.version()  # before any download, after which the server would not be asked whether it has ranges
        with self._reading(file):
            found = self.format.scan(file)
            header = json.dumps([pack_schema(found.schema), found.column_bytes, found.mappable])
        if not all(0 <= span.rows < _MOST_ROWS and 0 <= span.size < 2**60 for span in found.spans):
            raise FormatError(f"{file.name} is damaged: the size of one of its chunks is out of range")
        spans = [span._replace(size=max(span.size, 1)) for span in found.spans]
        return Scan(spans, header, found.index, found.mappable and self._maps and isinstance(file, LocalFile))

    def unpack(self, place: ChunkPlace, out: EntryWriter) -> tuple[int, bytes]:
        columns, faults = self.decode(place)
        with delaying_fork():
            description = column_file.write_columns(columns, faults, out)
            del columns
            if place.span.size > _LARGE_CHUNK:  # else each thread that has decoded one would keep as much
                pa.default_memory_pool().release_unused()
        return place.span.rows, description

    def reader(self, starts: Indices) -> ChunkReader:
        return TableReader(self, starts)

    def read(self, place: ChunkPlace, schema: pa.Schema) -> Rows:
        """The columns of `schema`, in its types, and not yet converted."""
        name, constants = place.file.name, self.partitions.get(place.file.name, {})
        with self._reading(place.file):
            table, faults = self.format.read(place, schema)
            if (found := len(table) + len(faults)) != place.span.rows:
                raise FormatError(
                    f"{name} is damaged, or has changed since it was counted: it has {found} rows there, and not "
                    f"{place.span.rows}"
                )
            return Rows(conform(table, schema, constants, self.fields, name), faults)

    def decode(self, place: ChunkPlace) -> tuple[list[Column], Mapping[int, str]]:
        """The sample's fields for the sound rows, and a message for each of the others."""
        table, found = self.read(place, self.schema)
        faults, named = dict(found), []

        def where(at: int) -> str:
            named.append((at, row := int(np.delete(np.arange(place.span.rows), list(faults))[at])))
            return f"row {place.first + row} (counting from 0) of {place.file.name}"

        with self._reading(place.file):
            while True:
                named.clear()
                try:
                    columns = self.fields.convert(table, where, self.categories, self.keys, self.shapes)
                    return list(columns.values()), faults
                except ValueError as error:
                    if not named:
                        raise FormatError(f"{place.file.name}: {error}") from None
                    if len(faults) - len(found) == _MOST_RETRIES:
                        raise
                    at, row = named[-1]
                    faults[row], table = str(error), pa.concat_tables([table[:at], table[at + 1 :]])

    @contextlib.contextmanager
    def _reading(self, file: File) -> Iterator[None]:
        with delaying_fork(), read_as(self.format.name, file.name):
            yield


def table_scans(scans: list[Scan]) -> list[TableScan]:
    """What `TableChunks.scan` was given, without the indices."""
    headers = [json.loads(scan.header) for scan in scans]
    schemas = {text: unpack_schema(text) for text in {header[0] for header in headers}}
    return [
        TableScan(schemas[text], scan.spans, b"", *rest) for scan, (text, *rest) in zip(scans, headers, strict=True)
    ]
