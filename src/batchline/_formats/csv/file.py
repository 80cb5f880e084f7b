"""CSV as people save it."""

import csv
import functools
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from batchline._errors import FormatError, require
from batchline._formats.csv.layout import Layout, find_layout, rows_of
from batchline._formats.csv.text import read_text
from batchline._formats.csv.values import Cells

pa = require("pyarrow", "table")
pc = require("pyarrow.compute", "table")
arrow_csv = require("pyarrow.csv", "table")

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)


def _read_cells(path: str) -> tuple[dict[str, Any], str]:
    """A file's columns, all as text, and its delimiter."""
    data = read_text(path)
    layout = find_layout(path, data)
    columns = _split_fast(data, layout) or _split_carefully(path, data, layout)
    if layout.padded:
        columns = [pc.utf8_trim(column, " ") for column in columns]
    columns = _without_filler(columns, layout.names)
    named = [
        (name or f"column_{at}", column)
        for at, (name, column) in enumerate(zip(layout.names, columns, strict=True))
        if name or not pc.all(_is_blank(column), min_count=0).as_py()
    ]
    name, count = Counter(name for name, _ in named).most_common(1)[0]
    if count > 1:
        raise FormatError(f"{path} has {count} columns named {name!r} on line {layout.lines}; give each its own name")
    if len(named) > 1 and len(first := named[0][1]) > 1 and _TOTAL.fullmatch(last := first[-1].as_py().strip()):
        warnings.warn(f"the last row of {path} starts with {last!r}; remove it if it is not a sample", stacklevel=2)
    return dict(named), layout.delimiter


def read_csv(path: str, wanted: Collection[str] | None, numbers: Collection[str]) -> Any:
    """An Arrow table. Only the `wanted` columns are given a type, and those in `numbers` must be numbers."""
    columns, delimiter = _read_cells(path)
    cells = Cells(path, list(columns.values()), delimiter)
    return pa.table(
        {
            name: cells.typed(at, name, name in numbers) if wanted is None or name in wanted else column
            for at, (name, column) in enumerate(columns.items())
        }
    )


def _split_fast(data: bytes, layout: Layout) -> list[Any] | None:
    """Arrow's parser, or None for what it refuses or may misread."""
    if layout.padded and b'"' in data:
        return None
    ends = list(itertools.islice(re.finditer(rb"\r\n?|\n", data), layout.lines))
    if len(ends) < layout.lines:
        return None
    start, keys = ends[-1].end(), [str(i) for i in range(len(layout.names))]
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(data)[start:],
            arrow_csv.ReadOptions(column_names=keys),
            arrow_csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.large_string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    # Arrow lets a quote that is never closed swallow the rows after it, or the cut end of the file.
    if data.find(b'"', start) >= 0:
        breaks = (pc.any(pc.match_substring(column, end)).as_py() for column in table.columns for end in "\n\r")
        if data.count(b'"', start) % 2 or any(breaks) or _has_text_after_quotes(data, start, layout.delimiter):
            return None
    return table.columns


def _has_text_after_quotes(data: bytes, start: int, delimiter: str) -> bool:
    """Whether there is a value like `"Yes" she said`, which Arrow would read without its quotes."""
    ends = re.escape(delimiter.encode()) + rb"\r\n"
    quoted = re.compile(rb'"(?<=[%s]")[^"]*(?:""[^"]*)*" *([^%s]?)' % (ends, ends))
    return any(quoted.findall(data, start))


def _split_carefully(path: str, data: bytes, layout: Layout) -> list[Any]:
    rows = _checked_rows(path, data, layout)
    chunks: list[list[Any]] = [[] for _ in layout.names]
    while block := list(itertools.islice(rows, 10_000)):
        for chunk, cells in zip(chunks, zip(*block, strict=True), strict=True):
            chunk.append(pa.array(cells, pa.large_string()))
    return [pa.chunked_array(chunk, pa.large_string()) for chunk in chunks]


def _checked_rows(path: str, data: bytes, layout: Layout) -> Iterator[list[str]]:
    width = len(layout.names)
    named = max(at for at, name in enumerate(layout.names) if name) + 1
    if layout.padded:  # the strict reader allows no space after a closing quote
        data = re.sub(rb'(?<=") +(?=[%s\r\n]|\Z)' % re.escape(layout.delimiter.encode()), b"", data)
    data = b"".join(re.split(rb"\r\n?|\n", data, maxsplit=layout.lines)[layout.lines :])
    with rows_of(data, layout.delimiter, skipinitialspace=layout.padded, strict=True) as reader:
        line = layout.lines + 1
        try:
            for cells in reader:
                if len(cells) == width:
                    yield cells
                elif len(cells) >= named and not "".join(cells[width:]).strip():
                    yield (cells + [""] * width)[:width]
                elif "".join(cells).strip() and not (len(cells) == 1 and re.match("#+ ", cells[0])):
                    raise FormatError(f"{path}: {_misfit(line, cells, layout)}")
                line = layout.lines + reader.line_num + 1
        except csv.Error:
            raise FormatError(
                f"{path}: the row on line {line} has a quote that is not closed at the end of its value. The file is "
                "cut short, or a quote inside a value is not doubled"
            ) from None


def _misfit(line: int, cells: list[str], layout: Layout) -> str:
    if len(cells) > len(layout.names):
        cause = f"A value that holds {layout.delimiter!r} needs quotes around it"
    else:
        cause = "The row is cut short, or is a note that should be removed"
    return (
        f"line {line} has {len(cells)} values, but the header on line {layout.lines} has {len(layout.names)}: "
        f"{layout.delimiter.join(cells)[:80]!r}. {cause}"
    )


def _is_blank(column: Any) -> Any:
    return pc.or_(pc.equal(column, ""), pc.utf8_is_space(column))


def _without_filler(columns: list[Any], names: list[str]) -> list[Any]:
    """Drop blank rows, and the header where files were joined."""
    filler = _is_blank(columns[0])
    if pc.any(filler).as_py():
        filler = functools.reduce(pc.and_, map(_is_blank, columns))
    if len(columns) > 1 and pc.any(pc.equal(columns[0], names[0])).as_py():
        repeated = (pc.equal(pc.utf8_trim_whitespace(c), name) for c, name in zip(columns, names, strict=True))
        filler = pc.or_(filler, functools.reduce(pc.and_, repeated))
    return [column.filter(pc.invert(filler)) for column in columns] if pc.any(filler).as_py() else columns
