"""A table whose rows are read where they lie, chunk by chunk."""

import base64
import contextlib
import functools
import itertools
import json
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchline._errors import EmptyError, FormatError
from batchline._formats.nested_lists import has_fixed_shape, inner_shapes, join_shapes, nested_types
from batchline._formats.protocol import Scan
from batchline._formats.table_columns import Column, Encoded, InnerShapes, Objects
from batchline._formats.table_fields import Categories, Fields, Keys, join_categories, listed
from batchline._formats.table_file import describe_row
from batchline._formats.table_format import Rows, TableFormat, TableScan
from batchline._formats.table_paths import TablePath
from batchline._formats.table_schema import FileSchema, join_schemas
from batchline._io.file import File
from batchline._io.folders import hashed
from batchline._io.locations import is_remote
from batchline._io.memory import check_fits
from batchline._io.remote import is_telling
from batchline._io.storage_options import Options
from batchline._sources.chunk_store import ChunkStore
from batchline._sources.chunked import ChunkedSource, scanned_files
from batchline._sources.table_chunks import TableChunks, table_scans
from batchline._types import Sample


class Storage(NamedTuple):
    cache_dir: "str | os.PathLike[str] | None" = None
    cache_size: float | None = None
    options: Options = None


def scan_files(store: ChunkStore, files: Sequence[TablePath]) -> list[TableScan]:
    """From a list where there is one, and else from the cache or the files."""
    unknown = [number for number, file in enumerate(files) if file.scan is None]
    found = iter(table_scans(store.scan_all(unknown, "Counting rows")))
    for number, (url, _, _, scan, size) in enumerate(files):
        if scan:
            store.expect(number, size, scan.mappable and not is_remote(url) and store.format.may_read_in_place(url))
    return [file.scan or next(found) for file in files]


class TableSource(ChunkedSource):
    def __init__(self, files: Sequence[TablePath], format: TableFormat, fields: Fields, storage: Storage) -> None:
        self._chunks = chunks = TableChunks(format, fields, {file.name: file.partition for file in files})
        store = ChunkStore([file.path for file in files], chunks, *storage)
        scans = scan_files(store, files)
        chunks.schema = join_schemas(_schemas(files, scans, format.sparse), fields, format.sparse)
        chunks.keys = fields.keys(chunks.schema.names)
        chunks.decoders = fields.decoders(chunks.schema, format.decoder)
        self._column_bytes = {name: sum(s.column_bytes.get(name, 0) for s in scans) for name in chunks.schema.names}
        if fields.wanted is None and not any(scan.column_bytes for scan in scans):
            self._column_bytes[""] = sum(span.size for scan in scans for span in scan.spans)
        numbers, spans = scanned_files([Scan(scan.spans) for scan in scans])
        spans[:, 3] = np.maximum(spans[:, 3], 1)
        super().__init__(store, numbers, spans, runs_user_code=bool(format.allow_pickle and chunks.decoders))

        chunks.settings = hashed(f"{fields.settings} {chunks.schema.serialize().hex()!r}")
        if fields.categorical:
            chunks.categories = self._find_categories()
        self._check_options()
        chunks.shapes = self._find_shapes()
        chunks.settings += hashed(repr([*map(_packed, chunks.categories.values()), chunks.shapes]))

    @property
    def keys(self) -> Keys:
        return self._chunks.keys

    @property
    def categories(self) -> Categories:
        return self._chunks.categories

    def identity(self) -> str | None:
        """The same in every process, and another whenever the rows would be. `None` if a change could go unseen."""

        def version(number: int) -> str | None:
            with contextlib.closing(self.store.open(number)) as file:
                tag = file.version().tag
                return f"{file.key} {tag}" if is_telling(tag) else None

        versions = self.store.for_each(version, list(range(len(self.store.urls))), None)
        return None if None in versions else hashed(repr([self._chunks.name, self._chunks.settings, versions]))

    def column(self, key: Hashable) -> Column:
        return self.whole_columns({key: self.keys[key]}, "read it in batches, with a DataLoader")[key]

    def whole_columns(self, keys: Keys, advice: str) -> dict[Hashable, Column]:
        """These fields of every row, in memory. They do not pass through the cache."""
        chunks, schema = self._chunks, self._schema_of(name for names in keys.values() for name in listed(names))
        unknown = self._column_bytes.get("", 0) if keys == self.keys else 0
        check_fits(sum(self._column_bytes[name] for name in schema.names) + unknown, self.store.name(0), advice)
        held = 0

        def read(number: int) -> pa.Table:
            nonlocal held
            table, faults = self._read_chunk(number, schema)
            if faults:
                raise FormatError(faults[min(faults)])
            held += (size := table.get_total_buffer_size())
            check_fits(size, self.store.name(0), advice, held)  # as the scans may have known too little
            return table

        tables = self.store.for_each(read, np.flatnonzero(self.counts).tolist(), "Reading", "chunk")
        table = pa.concat_tables(tables or [schema.empty_table()], promote_options="permissive")
        columns = chunks.fields.convert(table, self.row_names(), chunks.categories, keys)
        for key, column in columns.items():
            if key in chunks.decoders and isinstance(column, Objects):
                columns[key] = Encoded(column.array, chunks.decoders[key])
        return columns

    def row_names(self) -> "functools.partial[str]":
        rows = np.bincount(self._files, self.counts, len(self.store.urls)).astype(np.int64).tolist()
        return functools.partial(describe_row, [(self.store.name(at), count) for at, count in enumerate(rows)])

    def _read_chunk(self, number: int, schema: pa.Schema) -> Rows:
        file_number, span, first = self._place(number)
        with self._naming(number), contextlib.closing(self.store.open(file_number)) as file:
            return self._chunks.read(self.store.place(file_number, file, span, first), schema)

    def _schema_of(self, names: Iterable[str]) -> pa.Schema:
        return pa.schema([self._chunks.schema.field(name) for name in dict.fromkeys(names)])

    def _check_options(self) -> None:
        """Refuse now what no chunk could be converted by. Whether lists suit depends on their lengths."""
        chunks = self._chunks
        nested = {column.name for column in chunks.schema if pa.types.is_nested(column.type)}
        nested |= {column.name for column in chunks.schema if isinstance(column.type, pa.BaseExtensionType)}
        if flat := {key: names for key, names in self.keys.items() if nested.isdisjoint(listed(names))}:
            empty = self._schema_of(name for names in flat.values() for name in listed(names)).empty_table()
            chunks.fields.convert(empty, str, chunks.categories, flat)

    def _find_categories(self) -> Categories:
        fields = self._chunks.fields
        schema = self._schema_of(map(fields.category_column, fields.categorical))

        def summarize(own: Iterable[Callable[[], pa.Table]]) -> object:
            found = fields.categories(itertools.chain([schema.empty_table()], (read() for read in own)))
            return [_packed(found[key]) for key in fields.categorical]

        parts = zip(*self._survey("categories", schema, summarize), strict=True)
        return {
            key: join_categories(list(map(_unpacked, each)))
            for key, each in zip(fields.categorical, parts, strict=True)
        }

    def _find_shapes(self) -> InnerShapes:
        chunks, fields = self._chunks, self._chunks.fields
        names = [name for name in self.keys.values() if isinstance(name, str)]
        schema = self._schema_of(name for name in names if nested_types(name, chunks.schema.field(name).type))
        if not schema or not len(self):
            return {}

        def of_chunk(read: Callable[[], pa.Table]) -> InnerShapes:
            with contextlib.suppress(FormatError):  # which reading its rows will raise
                return inner_shapes(read(), fields.fill)
            return {}

        # The first chunk is enough if its lists are uneven already, or if their type or `dtypes` rules that out.
        first = of_chunk(lambda: self._read_chunk(int(self._numbers(0)), schema).table)
        if all(
            path in first and (first[path] is None or path in fields.typed or has_fixed_shape(kind))
            for column in schema
            for path, kind in nested_types(column.name, column.type).items()
        ):
            return first
        return join_shapes(self._survey("the shapes of lists", schema, lambda own: join_shapes(map(of_chunk, own))))

    def _survey(
        self, what: str, schema: pa.Schema, summarize: Callable[[Iterable[Callable[[], pa.Table]]], object]
    ) -> list[Sample]:
        """The distinct summaries of the files, which are cached as JSON. Each gets a function to read each chunk."""
        chunks = self._chunks

        def of_file(number: int, file: File) -> str:
            def read(chunk: int) -> pa.Table:
                with self._naming(chunk):
                    return chunks.read(self.store.place(number, file, *self._place(chunk)[1:]), schema).table

            own = filter(self.counts.__getitem__, range(*self._files.searchsorted([number, number + 1])))
            return json.dumps(summarize(functools.partial(read, chunk) for chunk in own))

        texts = self.store.summaries(f"{what} {chunks.name} {chunks.settings}", of_file, f"Finding {what}")
        return list(map(json.loads, set(texts)))

    def _open_chunk(self, number: int, pins: contextlib.ExitStack) -> None:
        with self._naming(number):
            super()._open_chunk(number, pins)

    @contextlib.contextmanager
    def _naming(self, number: int) -> Iterator[None]:
        """Adds which rows an error about a file concerns."""
        try:
            yield
        except FormatError as error:
            _, span, first = self._place(number)
            own = f" ({words})" if (words := self._chunks.format.describe(span)) else ""
            raise FormatError(f"cannot read rows {first} to {first + span.rows - 1}{own}: {error}") from None


def _schemas(files: Sequence[TablePath], scans: Sequence[TableScan], sparse: bool) -> list[FileSchema]:
    """Of files that are alike, only the first."""
    found: dict[Hashable, FileSchema] = {}
    for file, scan in zip(files, scans, strict=True):
        empty = frozenset(name for name, size in scan.column_bytes.items() if not size)
        key = (id(scan.schema), empty, *((name, value.is_valid) for name, value in file.partition.items()))
        if key not in found and (not sparse or any(span.rows for span in scan.spans)):
            constants = [pa.field(name, value.type, not value.is_valid) for name, value in file.partition.items()]
            columns = [*scan.schema, *(each for each in constants if each.name not in scan.schema.names)]
            found[key] = FileSchema(file.name, pa.schema(columns), empty)
    if not found:
        raise EmptyError(f"there is no row in {files[0].name}{' or the files after it' * (len(files) > 1)}")
    return list(found.values())


def _packed(values: pa.Array) -> str:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, (table := pa.table([values], [""])).schema) as writer:
        writer.write_table(table)
    return base64.b64encode(sink.getvalue()).decode()


def _unpacked(text: str) -> pa.Array:
    return pa.ipc.open_stream(base64.b64decode(text)).read_all().column(0).combine_chunks()
