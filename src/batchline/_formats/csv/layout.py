"""Finding a CSV file's delimiter and header from its first rows."""

import contextlib
import csv
import io
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from batchline._errors import EmptyError, FormatError

OWN_READER = "read it with pyarrow.csv or pandas, and pass that table"
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-", "–", "—", "?", ".")  # among numbers
_DELIMITERS = "\t;|,"  # on a tie the earlier wins, since commas also turn up in names and numbers
_SAMPLE_ROWS = 200
_NUMBER = re.compile(r"[-+−]?([.,]?[0-9]([0-9.,'’]|\s[0-9]{3})*(e[-+]?[0-9]+)?|inf|infinity)", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]  # "" for a column that has none
    lines: int  # up to the end of the header
    padded: bool  # whether spaces stand around the delimiters


class _Row(NamedTuple):
    cells: list[str]
    line: int  # the one that it ends on
    padded: bool

    @property
    def first_line(self) -> int:
        return self.line - sum(cell.count("\n") for cell in self.cells)


@contextlib.contextmanager
def rows_of(data: bytes, delimiter: str, **options: Any) -> Iterator[Any]:
    """Python's reader over UTF-8 text, without its limit on the length of a value."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield csv.reader(io.TextIOWrapper(io.BytesIO(data), "utf-8", newline=""), delimiter=delimiter, **options)
    finally:
        csv.field_size_limit(limit)


def find_layout(path: str, data: bytes) -> Layout:
    stated = re.match(rb'"?sep=([ -~\t])"?[\r\n]', data)  # Excel's first line
    samples = {d: _sample(data, d, skip=bool(stated)) for d in (stated[1].decode() if stated else _DELIMITERS)}
    if not all(samples.values()):
        raise EmptyError(f"{path} is empty")
    delimiter = max(samples, key=lambda d: _agreement(samples[d]))
    rows = samples[delimiter]
    if not stated and _is_one_column(rows):
        delimiter = "\x1f"  # one that text does not hold
        rows = _sample(data, delimiter, skip=False)
        _refuse_spaced(path, rows)
    at = _find_header(rows)
    header = rows[at]
    if _is_data(header.cells, rows[at + 1 :]):
        raise FormatError(
            f"{path} has no header: line {header.line} holds values such as {', '.join(header.cells[:3])}, not a name "
            f"for each column. Add a line of names, or {OWN_READER}"
        )
    if _is_second_header(rows[at + 1 :]):
        raise FormatError(
            f"{path} has a second header: line {rows[at + 1].line} holds units or names above the columns of numbers. "
            "Remove that line"
        )
    if _may_be_title(rows[at:]):
        warnings.warn(
            f"line {header.line} of {path} is taken as the header, though a blank line soon follows it; if "
            f"{header.cells[0]!r} is a title, remove it",
            stacklevel=2,
        )
    names = header.cells
    if names[0].startswith("# "):  # as numpy.savetxt writes it
        names = [names[0][2:], *names[1:]]
    return Layout(delimiter, names, header.line, header.padded)


def _sample(data: bytes, delimiter: str, skip: bool) -> list[_Row]:
    """The first rows that are not blank."""
    with (
        rows_of(data, delimiter, skipinitialspace=True) as reader,
        rows_of(data, delimiter) as verbatim,
    ):
        rows = (_Row([c.strip() for c in cells], reader.line_num, _is_padded(next(verbatim, []))) for cells in reader)
        return list(itertools.islice((row for row in rows if any(row.cells)), skip, _SAMPLE_ROWS))


def _is_padded(cells: list[str]) -> bool:
    return len(cells) > 1 and all(a.endswith(" ") or b.startswith(" ") for a, b in itertools.pairwise(cells))


def _width(rows: list[_Row]) -> int:
    """The usual number of cells; on a tie, that of the later row, since titles come first."""
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]


def _agreement(rows: list[_Row]) -> tuple[bool, float]:
    """How well a delimiter splits the text: whether it gives a header and rows, and what share has one width."""
    split = [row for row in rows if len(row.cells) > 1]
    if not split:
        return False, 0
    width = _width(split)
    share = sum(len(row.cells) == width for row in split) / len(rows)
    return 2 * len(split) > len(rows) and not _is_one_column(rows), share


def _is_one_column(rows: list[_Row]) -> bool:
    """Whether the delimiters are only decimal commas, or punctuation, below a single name."""
    if len(rows[0].cells) > 1 and _width(rows) > 1:
        return False
    split = [at for at, row in enumerate(rows) if len(row.cells) > 1]
    if not split:
        return True
    if split[0] == 0:
        return False
    below = rows[split[0] :]
    if all(len(row.cells) <= 2 and _NUMBER.fullmatch(",".join(row.cells)) for row in below):
        return not any("." in cell for row in below for cell in row.cells[1:])
    return len(below) < 2 or 4 * sum(len(row.cells) == _width(below) > 1 for row in below) < 3 * len(below)


def _refuse_spaced(path: str, rows: list[_Row]) -> None:
    words = [row.cells[0].split() for row in rows[-20:]]
    count = len(words[-1])
    even = count > 1 and len(rows) > 1 and all(len(row) == count for row in words)
    if even and any(all(_NUMBER.fullmatch(row[i]) for row in words[1:]) for i in range(count)):
        raise FormatError(f"{path} has its columns separated by spaces; save it with commas or tabs, or {OWN_READER}")


def _find_header(rows: list[_Row]) -> int:
    """Skip titles, notes and comments: they fill few of the columns, or stand apart above a row of names."""
    width = _width(rows)
    used = sum(any(any(row.cells[i : i + 1]) for row in rows) for i in range(width))
    for at, row in enumerate(rows[:-1]):
        cells, below = row.cells, rows[at + 1 :]
        blanks = cells.count("")
        unnamed_index = len(cells) == width and blanks and not any(cells[:blanks])  # as pandas writes it
        sparse = 2 * (len(cells) - blanks) <= used
        if sparse and not unnamed_index:
            continue
        doubtful = _is_note(cells) or any(cells[width:]) or len(cells) < used or below[0].first_line > row.line + 1
        doubtful = doubtful or (sparse and blanks > 1)
        if not (doubtful and _has_names(below, after_note=len(cells) != width and _is_note(cells))):
            return at
    return len(rows) - 1 if used > 1 and len(rows[0].cells) < width else 0


def _is_note(cells: list[str]) -> bool:
    """Whether this looks like a comment, or like "Exported:, today"."""
    return (cells[0].startswith("#") and cells[0] != "#") or (cells[0].endswith(":") and not any(cells[2:]))


def _numeric_columns(rows: list[_Row]) -> list[int]:
    votes: Counter[int] = Counter()
    for row in rows[:30]:
        votes.update(
            {i: 1 if _NUMBER.fullmatch(cell) else -1 for i, cell in enumerate(row.cells) if cell.lower() not in MISSING}
        )
    return sorted(i for i, count in votes.items() if count > 0)


def _has_names(rows: list[_Row], after_note: bool) -> bool:
    """Whether one of the first rows is plainly a header: it has words above every column of numbers."""
    for at, row in enumerate(rows[:20]):
        if _is_note(row.cells) or len(row.cells) < _width(rows):
            continue
        numeric = _numeric_columns(rows[at + 1 :])
        if not numeric:
            return after_note
        above = [cell for i, cell in enumerate(row.cells) if i in numeric]
        if any(_NUMBER.fullmatch(cell) for cell in above):
            return False
        if sum(cell.lower() not in MISSING for cell in above) == len(numeric):
            return True
    return False


def _may_be_title(rows: list[_Row]) -> bool:
    """Above one or two columns of text, a title looks just like a header, but for the blank line below it."""
    gaps = [at for at, (row, after) in enumerate(itertools.pairwise(rows)) if after.first_line > row.line + 1]
    narrow = len(rows[0].cells) <= 2 and not _numeric_columns(rows[1:])
    return narrow and len(gaps) == 1 and gaps[0] < (4 if len(rows[0].cells) == 1 else 1)


def _is_second_header(rows: list[_Row]) -> bool:
    numeric = _numeric_columns(rows[1:])
    above = [cell for row in rows[:1] for i, cell in enumerate(row.cells) if i in numeric]
    return (
        len(above) > 1 and not any(map(_NUMBER.fullmatch, above)) and any(cell.lower() not in MISSING for cell in above)
    )


def _is_data(cells: list[str], below: list[_Row]) -> bool:
    """Whether a supposed header has numbers above the numbers, other than years or pandas' 0, 1, 2."""
    numeric = _numeric_columns(below)
    above = [cell for i, cell in enumerate(cells) if i in numeric and cell.lower() not in MISSING]
    if not above or not all(_NUMBER.fullmatch(cell) for cell in above):
        return False
    if len(above) > 1 and above == sorted(set(above)) and all(re.fullmatch("(19|20)[0-9]{2}", a) for a in above):
        return False
    fractions = any("." in cell for row in below for cell in row.cells)
    return not (above == [str(i) for i in range(len(above))] and len(above) >= (2 if fractions else 4))
