"""Finding a CSV file's delimiter and header from its first rows, where the options do not give them."""

import csv
import io
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from batchline._errors import EmptyError, FormatError
from batchline._formats.csv.options import CsvOptions

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-", "–", "—", "?", ".")  # among numbers
NO_DELIMITER = "\x1f"  # for a file of one column: a character that text does not hold
_DELIMITERS = "\t;|,"  # on a tie the earlier wins, since commas also turn up in names and numbers
_SAMPLE_ROWS = 200
_NUMBER = re.compile(r"[-+−]?([.,]?[0-9]([0-9.,'’]|\s[0-9]{3})*(e[-+]?[0-9]+)?|inf|infinity)", re.IGNORECASE)


class Layout(NamedTuple):
    delimiter: str
    names: list[str]  # "" for a column that has none
    lines: int  # above the first row of values
    padded: bool  # whether spaces stand around the delimiters


class _Row(NamedTuple):
    cells: list[str]
    first_line: int
    line: int  # the one that it ends on


def rows_of(
    name: str, body: bytes, lines: int, delimiter: str, quote: str, padded: bool, strict: bool = False
) -> Iterator[tuple[list[str], int, int]]:
    """Each row's cells, with its first and last line, in UTF-8 text that has so many `lines` above it."""
    text = io.TextIOWrapper(io.BytesIO(body), "utf-8", newline="")
    reader = csv.reader(text, delimiter=delimiter, quotechar=quote or None, skipinitialspace=padded, strict=strict)
    limit, first = csv.field_size_limit(2**31 - 1), lines + 1
    try:
        for cells in reader:
            yield cells, first, (last := lines + reader.line_num)
            first = last + 1
    except csv.Error:
        raise FormatError(
            f"{name}: the row on line {first} has a quote that is not closed at the end of its value. The file is "
            "cut short, or a quote inside a value is not doubled. If quote marks are plain text, give quotechar=''"
        ) from None
    finally:
        csv.field_size_limit(limit)


def line_start(data: bytes, lines: int) -> int:
    """The offset after so many lines."""
    ends = [0, *(end.end() for end in itertools.islice(re.finditer(rb"\r\n?|\n", data), lines))]
    return ends[lines] if lines < len(ends) else len(data)


def is_tsv(name: str) -> bool:
    return bool(re.search(r"(?i)\.(tsv|tab)(\.\w+)?$", name))


def find_layout(name: str, data: bytes, options: CsvOptions) -> Layout:
    header = options.header
    stated = re.match(rb'"?sep=([ -!#-~\t])"?[\r\n]', data)  # Excel's first line
    skip = options.header_line - 1 if options.header_line else int(bool(stated))
    delimiter, rows = _find_delimiter(name, data, skip, options.delimiter or (stated and stated[1].decode()), options)
    top = next((row for row in rows if not re.match("#+ ", row.cells[0])), rows[0])
    if header is None:
        top = _find_header(name, rows)
        names, lines = [top.cells[0].removeprefix("# "), *top.cells[1:]], top.line  # as numpy.savetxt writes them
    elif options.header_line:
        if (top := rows[0]).first_line != header:
            raise FormatError(f"{name} has no names on line {header}, which header= gives; lines count from 1")
        names, lines = top.cells, top.line
    else:
        names, lines = list(options.names or [""] * len(top.cells)), top.first_line - 1
    cells = data[line_start(data, top.first_line - 1) : line_start(data, top.line)].decode().split(delimiter)
    padded = len(top.cells) > 1 and all(a.endswith(" ") or b.startswith(" ") for a, b in itertools.pairwise(cells))
    return Layout(delimiter, names, lines, padded or delimiter == " ")


def _sample(name: str, data: bytes, delimiter: str, quote: str, skip: int) -> list[_Row]:
    """The first rows that are not blank."""
    found = rows_of(name, data[line_start(data, skip) :], skip, delimiter, quote, padded=True)
    stripped = (_Row([cell.strip() for cell in cells], first, last) for cells, first, last in found)
    if not (rows := list(itertools.islice((row for row in stripped if any(row.cells)), _SAMPLE_ROWS))):
        raise EmptyError(f"{name} is empty" + (f" from line {skip + 1} on" if skip else ""))
    return rows


def _find_delimiter(
    name: str, data: bytes, skip: int, given: str | None, options: CsvOptions
) -> tuple[str, list[_Row]]:
    """The delimiter, and the first rows as it splits them."""
    present = [each for each in _DELIMITERS if each != options.quote and each.encode() in data] or [NO_DELIMITER]
    samples = {each: _sample(name, data, each, options.quote, skip) for each in given or present}
    if "\t" in samples and options.quotechar is None:  # here a quote mark may be plain text
        samples["\t"] = max(samples["\t"], _sample(name, data, "\t", "", skip), key=_agreement)
    if given:
        return given, samples[given]
    best, *rivals = sorted(samples, key=lambda each: _agreement(samples[each]), reverse=True)
    rows = samples[best]
    said_one = len(options.names) == 1 or (options.header_line and len(rows[0].cells) == 1)
    if said_one or _is_one_column(rows) or _has_no_title(name, data, best, rows):
        rows = _sample(name, data, NO_DELIMITER, options.quote, skip)
        words = [row.cells[0].split() for row in rows if not _is_note(row.cells)][:20]
        even = not said_one and len({len(row) for row in words}) == 1 and len(words[0]) > 1
        if even and any(all(map(_NUMBER.fullmatch, column)) for column in zip(*words[1:], strict=True)):
            raise FormatError(
                f"{name} seems to have its columns separated by spaces, as on line {rows[-1].line}: give "
                "delimiter=' ', or delimiter=',' if it has one column"
            )
        return NO_DELIMITER, rows
    for rival in rivals[:1] if best != "\t" else ():
        if _agreement(samples[rival]) == (True, 1) and f"{rival} " not in "".join(rows[0].cells):
            doubt = f"line {rows[0].line} of {name} and those below are split at {best!r}, but {rival!r} fits too"
            warnings.warn(f"{doubt}; say which is meant with delimiter=", stacklevel=2)
    return best, rows


def _width(rows: list[_Row]) -> int:
    """The usual number of cells; on a tie, that of the later row, since titles come first."""
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]


def _agreement(rows: list[_Row]) -> tuple[bool, float]:
    """How well a delimiter splits the text: whether it gives a header and rows, and what share has one width."""
    split = [row for row in rows if len(row.cells) > 1]
    commonest = max(Counter(len(row.cells) for row in split).values(), default=0)
    return 2 * len(split) > len(rows) and not _is_one_column(rows), commonest / len(rows)


def _is_one_column(rows: list[_Row]) -> bool:
    """Whether the delimiters are only decimal commas, or punctuation, below a single name."""
    if len(rows[0].cells) > 1:
        return False
    below = list(itertools.dropwhile(lambda row: len(row.cells) == 1, rows))
    if all(len(row.cells) <= 2 and _NUMBER.fullmatch(",".join(row.cells)) for row in below):
        return not any("." in cell for row in below for cell in row.cells[1:])
    width = _width(below)
    return len(below) < 2 or 4 * sum(len(row.cells) == width > 1 for row in below) < 3 * len(below)


def _has_no_title(name: str, data: bytes, delimiter: str, rows: list[_Row]) -> bool:
    """A single cell above rows that split evenly is a title, or the name of one column of text such as "a|b"."""
    top, at = rows[0], next(at for at, row in enumerate(rows) if len(row.cells) > 1)
    above = data[line_start(data, top.line) : line_start(data, rows[at].first_line - 1)].splitlines()
    set_apart = not all(map(bytes.strip, above)) or _is_note(top.cells)
    if not at or set_apart or _has_names(rows[at:]):
        return False
    # Whoever wrote one column would have put quotes around the delimiter that the file's name stands for.
    one_column = delimiter not in ("\t" if is_tsv(name) else ",\t")
    _warn_of_title(name, top, "the name of the only column" if one_column else "a title", rows[at])
    return one_column


def _warn_of_title(name: str, row: _Row, reading: str, other: _Row) -> None:
    advice = f"Say which line has the names, as with header={row.first_line} or header={other.first_line}"
    warnings.warn(f"line {row.line} of {name}, {row.cells[0][:60]!r}, is taken as {reading}. {advice}", stacklevel=2)


def _find_header(name: str, rows: list[_Row]) -> _Row:
    header, *below = rows[_count_titles(rows) :]
    if _is_data(header, below):
        raise FormatError(
            f"{name} has no header: line {header.line} holds values such as {', '.join(header.cells[:3])}. Give the "
            f"names as header=[...], or header=False, or header={header.first_line} if these are the names"
        )
    # Above one or two columns of text, a title looks just like a header, but for the blank line below it.
    gaps = [at for at, (a, b) in enumerate(itertools.pairwise([header, *below])) if b.first_line > a.line + 1]
    if len(gaps) == 1 and gaps[0] < {1: 4, 2: 1}.get(len(header.cells), 0) and not _above_numbers([header, *below]):
        _warn_of_title(name, header, "the header, though a blank line soon follows", below[gaps[0]])
    return header


def _count_titles(rows: list[_Row]) -> int:
    """Titles, notes and comments fill few of the columns, or stand apart above a row of names."""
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


def _above_numbers(rows: list[_Row]) -> list[str]:
    """The first row's cells in the columns where the rows below it have mostly numbers."""
    votes: Counter[int] = Counter()
    for row in rows[1:31]:
        present = [(i, cell) for i, cell in enumerate(row.cells) if cell.lower() not in MISSING]
        votes.update({i: 1 if _NUMBER.fullmatch(cell) else -1 for i, cell in present})
    return ["".join(rows[0].cells[i : i + 1]) for i in sorted(votes) if votes[i] > 0]


def _has_names(rows: list[_Row], after_note: bool = False) -> bool:
    """Whether one of the first rows is plainly a header: it has words above every column of numbers."""
    for at, row in enumerate(rows[:20]):
        if _is_note(row.cells) or len(row.cells) < _width(rows):
            continue
        if not (above := _above_numbers(rows[at:])):
            return after_note
        if any(map(_NUMBER.fullmatch, above)):
            return False
        if not any(cell.lower() in MISSING for cell in above):
            return True
    return False


def _is_data(header: _Row, below: list[_Row]) -> bool:
    """Whether a supposed header has numbers above the numbers, other than years or pandas' 0, 1, 2."""
    above = [cell for cell in _above_numbers([header, *below]) if cell.lower() not in MISSING]
    if not above or not all(map(_NUMBER.fullmatch, above)):
        return False
    if len(above) > 1 and above == sorted(set(above)) and all(re.fullmatch("(19|20)[0-9]{2}", a) for a in above):
        return False
    fractions = any("." in cell for row in below for cell in row.cells)
    return not (above == [str(i) for i in range(len(above))] and len(above) >= (2 if fractions else 4))
