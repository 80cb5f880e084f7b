"""From a CSV file's bytes to its columns of text."""

import contextlib
import functools
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from batchline._errors import FormatError
from batchline._formats.csv.layout import NO_DELIMITER, Layout, find_layout, is_tsv, line_start, rows_of
from batchline._formats.csv.options import CsvOptions
from batchline._formats.csv.text import to_utf8

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)

Texts = list[pa.ChunkedArray]


def read_cells(name: str, data: bytes, options: CsvOptions) -> tuple[pa.Table, str]:
    """A file's columns, all as text, and its delimiter."""
    data = to_utf8(name, data, options.encoding)
    layout = find_layout(name, data, options)
    tabs = layout.delimiter == "\t" or (layout.delimiter == NO_DELIMITER and is_tsv(name))
    if options.quotechar is None and tabs and b'"' in data:
        columns = _split_tabs(name, data, layout)
    else:
        columns = _split(name, data, layout, options.quote)
    if layout.padded:
        columns = [pc.utf8_trim(column, " ") for column in columns]
    columns = _without_filler(columns, layout.names)
    kept = [at for at, each in enumerate(layout.names) if each or pc.any(pc.invert(_is_blank(columns[at]))).as_py()]
    if len(kept) > 1 and len(first := columns[kept[0]]) > 1 and _TOTAL.fullmatch(last := first[-1].as_py().strip()):
        warnings.warn(f"the last row of {name} starts with {last!r}; remove it if it is not a sample", stacklevel=2)
    names = [each or f"column_{at}" for at, each in enumerate(layout.names)]
    for each, count in Counter(names[at] for at in kept).items():
        if count > 1:
            raise FormatError(f"{name} has {count} columns named {each!r}; give each its own name")
    return pa.table(columns, names).select(kept), layout.delimiter


def _split_tabs(name: str, data: bytes, layout: Layout) -> Texts:
    """Between tabs, some programs put quotes around values, and to others a quote mark is text like any other."""
    start = line_start(data, layout.lines)
    readings = []
    for quote in ("", '"') if _is_well_quoted(data, start, "\t", '"') else ("",):
        with contextlib.suppress(FormatError):
            readings.append(_split(name, data, layout, quote))
    if len(readings) < 2:
        return readings[0] if readings else _split(name, data, layout, '"')
    plain, quoted = readings
    merges = len(quoted[0]) < len(plain[0])
    if merges or (b'"' not in data[:start] and b'""' not in data):  # either shows a writer that quotes
        line = len(data[: data.find(b'"', start) + 1].splitlines())
        warnings.warn(
            f"the quote marks of {name}, as on line {line}, are taken as {'text' if merges else 'quoting'}. Give "
            "quotechar='' if they are part of the text, or quotechar='\"' if they stand around values",
            stacklevel=2,
        )
    return plain if merges else quoted


def _is_well_quoted(data: bytes, start: int, delimiter: str, quote: str) -> bool:
    """Whether every quote mark stands around a whole value, or is doubled within one."""
    ends, q = rf"\x{ord(delimiter):02x}\r\n", rf"\x{ord(quote):02x}"
    value = f"(?:{q}(?:[^{q}]|{q}{q})*{q}|[^{q}{ends}]*)"
    body = pa.scalar(memoryview(data)[start:], pa.large_binary())  # Arrow's patterns are faster than Python's
    return pc.match_substring_regex(body, f"^{value}(?:[{ends}]{value})*$").as_py()


def _split(name: str, data: bytes, layout: Layout, quote: str) -> Texts:
    start, keys = line_start(data, layout.lines), [str(at) for at in range(len(layout.names))]
    quoted = bool(quote) and data.find(quote.encode(), start) >= 0
    # Arrow is the faster, but lets an open quote swallow the rows after it, and drops those of `"Yes" she said`.
    if layout.delimiter != " " and (not quoted or _is_well_quoted(data, start, layout.delimiter, quote)):
        with contextlib.suppress(pa.ArrowInvalid):
            return arrow_csv.read_csv(
                pa.py_buffer(data)[start:],
                arrow_csv.ReadOptions(column_names=keys),
                arrow_csv.ParseOptions(
                    delimiter=layout.delimiter, quote_char=quoted and quote, newlines_in_values=quoted
                ),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.large_string()), check_utf8=False),
            ).columns
    rows = _checked_rows(name, data[start:], layout, quote)
    chunks: list[list[pa.Array]] = [[] for _ in keys]
    while block := list(itertools.islice(rows, 10_000)):
        for chunk, cells in zip(chunks, zip(*block, strict=True), strict=True):
            chunk.append(pa.array(cells, pa.large_string()))
    return [pa.chunked_array(chunk, pa.large_string()) for chunk in chunks]


def _checked_rows(name: str, body: bytes, layout: Layout, quote: str) -> Iterator[list[str]]:
    width = len(layout.names)
    named = max((at + 1 for at, each in enumerate(layout.names) if each), default=width)
    if layout.padded and quote and layout.delimiter != " ":  # the strict reader allows no space after a closing quote
        body = re.sub(rf"(?<={re.escape(quote)}) +(?=[{re.escape(layout.delimiter)}\r\n]|\Z)".encode(), b"", body)
    for cells, line, _ in rows_of(name, body, layout.lines, layout.delimiter, quote, layout.padded, strict=True):
        if len(cells) >= named and not "".join(cells[width:]).strip():
            yield (cells + [""] * width)[:width]
        elif "".join(cells).strip() and not (len(cells) == 1 and re.match("#+ ", cells[0])):
            raise FormatError(
                f"{name}: line {line} has {len(cells)} values, but the header has {width}: {cells!s:.80}. The row is "
                f"cut short, is a note that should be removed, or needs quotes around a value with {layout.delimiter!r}"
                f". If the columns are not {layout.names!s:.80}, give delimiter= or header="
            )


def _is_blank(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.or_(pc.equal(column, ""), pc.utf8_is_space(column))


def _without_filler(columns: Texts, names: list[str]) -> Texts:
    """Drop blank rows, and the header where files were joined."""
    if len(columns) == 1:  # the parsers skip empty lines, so an empty value here was written as "", and is a row
        return [columns[0].filter(pc.invert(pc.utf8_is_space(columns[0])))]
    if pc.any(filler := _is_blank(columns[0])).as_py():
        filler = functools.reduce(pc.and_, map(_is_blank, columns))
    if pc.any(pc.equal(columns[0], names[0])).as_py():
        repeated = (pc.equal(pc.utf8_trim_whitespace(c), name) for c, name in zip(columns, names, strict=True))
        filler = pc.or_(filler, functools.reduce(pc.and_, repeated))
    return [column.filter(pc.invert(filler)) for column in columns] if pc.any(filler).as_py() else columns
