"""Arrow's file and stream formats, by record batch. Hugging Face's `save_to_disk` writes streams."""

import json
import struct
from collections.abc import Mapping

import pyarrow as pa

from batchline._errors import FormatError
from batchline._formats import table_format as base
from batchline._formats.arrow_messages import BATCH, DICTIONARY, FlatTable, Message, find_messages
from batchline._formats.table_format import ChunkPlace, File, FileReader, ListedFile, Rows, Span, TableScan
from batchline._io.file import MappedFile
from batchline._types import Sample

_TEXT_AS_BYTES = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}


class Arrow(base.TableFormat):
    """A scan's index has the places of the dictionaries, and the schema. A span's mark counts those before it."""

    name = "Arrow"
    maps = True

    def scan(self, file: File) -> TableScan:
        spans: list[Span] = []
        dictionaries, packed = [], False
        try:
            schema, messages = find_messages(file)
            owners = [column.name for column in schema for _ in range(_buffer_count(column.type))]
            column_bytes = dict.fromkeys(schema.names, 1)
            for message in messages:
                header = message.header
                if message.kind == DICTIONARY:
                    base.check_chunk_size(sum(_buffer_sizes(file, message, header.table(1))), file.name)
                    dictionaries.append([message.start, message.stop, header.number(0), header.number(2, "B")])
                elif message.kind == BATCH:
                    sizes, packed = _buffer_sizes(file, message, header), packed or header.has(3)
                    spans.append(Span(header.number(0), message.start, message.stop, sum(sizes), len(dictionaries)))
                    for owner, size in zip(owners, sizes, strict=True) if len(owners) == len(sizes) else ():
                        column_bytes[owner] += size
        except struct.error as error:
            raise FormatError(f"{file.name} is damaged at record batch {len(spans)}: {error}") from None
        index = json.dumps(dictionaries).encode() + b"\n" + schema.serialize().to_pybytes()
        return TableScan(schema, spans, index, column_bytes, mappable=not packed and not dictionaries)

    def read(self, place: ChunkPlace, schema: pa.Schema) -> Rows:
        places, _, stored_schema = place.index().partition(b"\n")
        own, file, span = pa.ipc.read_schema(pa.py_buffer(stored_schema)), place.file, place.span
        wanted = set(schema.names)
        chosen = [at for at, name in enumerate(own.names) if name in wanted] or [0]
        if isinstance(file, MappedFile):
            table = pa.table(
                pa.ipc.read_record_batch(pa.py_buffer(file.read(span.start, span.stop)), own).select(chosen)
            )
            # Text is checked as its rows are read, so that opening a chunk does not read all of it.
            table.cast(pa.schema([c.with_type(_TEXT_AS_BYTES.get(c.type, c.type)) for c in table.schema])).validate(
                full=True
            )
            return Rows(table)
        base.check_chunk_size(span.size, file.name)
        ranges = [*_in_force(json.loads(places)[: span.mark]), (span.start, span.stop)]
        stream = b"".join([stored_schema, *(file.read(*each) for each in ranges)])
        options = pa.ipc.IpcReadOptions(included_fields=chosen, use_threads=False)
        table = pa.ipc.open_stream(stream, options=options).read_all()
        table.validate(full=True)
        return Rows(table)

    def list_files(self, document: Mapping[str, Sample], name: str) -> list[ListedFile] | None:
        return [ListedFile(each["filename"]) for each in document.get("_data_files", ())] or None


def _buffer_sizes(file: File, message: Message, batch: FlatTable) -> list[int]:
    """Once unpacked. A compressed buffer opens with that size, or with -1 if it was left as it is."""
    buffers = batch.structs(2, "<QQ")
    if not batch.has(3):
        return [size for _, size in buffers]
    reader = FileReader(file)
    reader.prefetch([(message.body, message.stop)])
    starts = [(message.body + start, size) for start, size in buffers]
    return [size and max(size, *struct.unpack("<q", reader.read_range(at, at + 8))) for at, size in starts]


def _buffer_count(kind: pa.DataType) -> int:
    if isinstance(kind, pa.BaseExtensionType):
        return _buffer_count(kind.storage_type)
    own = 0 if pa.types.is_null(kind) else kind.num_buffers
    return own + sum(_buffer_count(kind.field(at).type) for at in range(kind.num_fields))


def _in_force(dictionaries: list[list[int]]) -> list[tuple[int, int]]:
    """A dictionary replaces the earlier ones with its number, unless it is a delta."""
    latest = {number: start for start, _, number, is_delta in dictionaries if not is_delta}
    return [(start, stop) for start, stop, number, _ in dictionaries if start >= latest.get(number, 0)]
