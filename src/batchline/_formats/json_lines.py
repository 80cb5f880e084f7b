"""JSON Lines. A chunk is a run of lines, or the whole of a file that is compressed or holds one JSON array."""

import codecs
import itertools
import json
from collections.abc import Iterator, Sequence

import pyarrow as pa

from batchline._errors import FormatError
from batchline._formats import table_format as base
from batchline._formats.json_types import as_arrow, column_spec, surveyed_columns
from batchline._formats.table_format import ChunkPlace, File, Rows, Span, TableScan
from batchline._native.columns import JsonSurvey, parse_json

_RUN_BYTES = 2**22  # a run ends with the line that reaches this; the order of a shuffle depends on it
_MOST_ARRAY_BYTES = 2**30  # Python's parser holds several times as much
_OF_FOLDERS = {pa.int32(): pa.int64(), pa.string(): pa.large_string()}  # the types of columns such as year=2024/


class JsonLines(base.TableFormat):
    """A span's mark is the number of lines before it."""

    name = "JSON Lines"
    sparse = True

    def scan(self, file: File) -> TableScan:
        survey, spans, start, line = JsonSurvey(), [], 0, 0
        is_whole, runs = _runs(file)
        for run in runs:
            rows, lines = survey.add(run)
            spans.append(Span(rows, start, start + len(run), len(run), line))
            start, line = start + len(run), line + lines
        rows = sum(span.rows for span in spans)
        schema, column_bytes = surveyed_columns(survey, rows, file.name)
        return TableScan(schema, [Span(rows, size=start)] if is_whole else spans, b"", column_bytes)

    def read(self, place: ChunkPlace, schema: pa.Schema) -> Rows:
        file, span = place.file, place.span
        record = pa.field(
            "", pa.struct([column.with_type(_OF_FOLDERS.get(column.type, column.type)) for column in schema])
        )
        spec, tables, faults, row, line = column_spec(record), [], {}, 0, span.mark
        for run in _runs(file)[1] if span.stop < 0 else [file.read(span.start, span.stop)]:
            buffers, rows, lines, found = parse_json(run, spec)
            tables.append(pa.Table.from_struct_array(as_arrow(buffers, record)))
            for at, at_line, fault in found:
                faults[row + at] = f"{file.name}, line {line + at_line + 1} (row {place.first + row + at}): {fault}"
            row, line = row + rows, line + lines
        return Rows(pa.concat_tables(tables or [schema.empty_table()]), faults)

    def describe(self, span: Span) -> str:
        return f"from line {span.mark + 1}"


def _runs(file: File) -> tuple[bool, Iterator[bytes]]:
    """Whether the file is one chunk, and its text in runs of whole lines."""
    packing, pieces = base.unpacked(file)
    start = bytearray()
    while len(start) < 2**12 and (piece := next(pieces, None)) is not None:
        start += piece
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise FormatError(f"{file.name} is in UTF-16, but JSON Lines must be in UTF-8; convert it with iconv")
    text, pieces = start.removeprefix(codecs.BOM_UTF8).lstrip(), itertools.chain([bytes(start)], pieces)
    if text.partition(b"\n")[0].rstrip() == b"{":
        raise FormatError(f"{file.name} spreads an object over many lines; give each row one line, as `jq -c` does")
    if text.startswith(b"["):
        return True, _cut(_array_as_lines(pieces, file.name), file.name)
    return bool(packing), _cut(pieces, file.name)


def _cut(pieces: Iterator[bytes | memoryview], name: str) -> Iterator[bytes]:
    held, searched, lines = bytearray(), 0, 0
    for piece in pieces:
        held += piece
        while end := held.find(b"\n", max(searched, _RUN_BYTES - 1)) + 1:
            yield (run := bytes(memoryview(held)[:end]))
            del held[:end]
            searched, lines = 0, lines + run.count(b"\n")
        if (searched := len(held)) > base.MOST_ROW_BYTES:
            line = lines + held.count(b"\n") + 1
            raise FormatError(f"{name}, line {line}: a row is past the limit of {base.MOST_ROW_BYTES >> 20} MiB")
    if held:
        yield bytes(held)


def _array_as_lines(pieces: Iterator[bytes | memoryview], name: str) -> Iterator[bytes]:
    text, advice = bytearray(), "give each row one line, as an object"
    for piece in pieces:
        text += piece
        if len(text) > _MOST_ARRAY_BYTES:
            raise FormatError(f"{name} is one JSON array, past the limit of {_MOST_ARRAY_BYTES >> 30} GiB; {advice}")
    try:
        rows: Sequence[object] = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{name} opens with [, but is not one JSON array ({error}); {advice}") from None
    del text
    return (json.dumps(row).encode() + b"\n" for row in rows)
