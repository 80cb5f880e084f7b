"""From columns of CSV text to numbers, booleans and strings."""

import functools
import warnings

import pyarrow as pa
import pyarrow.compute as pc

from batchline._errors import FormatError
from batchline._formats.csv.layout import MISSING
from batchline._formats.table_fields import Fields
from batchline._formats.table_types import Place
from batchline._io.parallel import cores, in_parallel

_PROBE = 64  # values that are tried before a whole column is
_ROWS_FOR_THREADS, _MOST_THREADS = 10_000, 4  # each thread holds a few copies of its column
_GAPS = " \u00a0\u202f'’"


def _number_pattern(decimal: str, group: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{group}{_GAPS}]\d{{3}})+|[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}}"
    digits = rf"(?:(?:\d+|{grouped})(?:[{decimal}]\d*)?|[{decimal}]\d+)"
    return rf"^[-+−]?(?:{digits}(?:[eE][-+]?\d+)?|(?i:inf|infinity))$"


_GROUP = {".": ",", ",": "."}  # by decimal mark
_PATTERNS = {decimal: _number_pattern(decimal, group) for decimal, group in _GROUP.items()}
_WITH_UNIT = r"^[-+−(]?\s?[$€£¥₹']?\s?-?\d[\d.,\s]*(?:[eE][-+]?\d+)?\s?[%$€£¥₹)-]?\)?$"
_WHOLE = r"^[-+]?\d+$"
_BOOLEAN = "^(?i:true|false)$"
_NOT_PROSE = "|".join([*_PATTERNS.values(), _WITH_UNIT, _BOOLEAN])
_LIST = r"^\d+(?:[, ](?:0|[1-9]\d*))*$"
_VERSION = r"^\d+(?:\.(?:0|[1-9]\d?))?$"
_CODE_WITH_E = r"^\d{4,}[eE]\d+$|[eE]\+?(?:309|3[1-9]\d|[4-9]\d\d|[1-9]\d{3,})$"  # or too large for a float
_DATE_ADDRESS_OR_PHONE = r"^\d{1,4}\.\d{1,2}\.\d{1,4}$|^(?:[12]?\d?\d\.){3}[12]?\d?\d$|^\+\d{8,15}$"


class Cells:
    """The text of a table's columns. A column's decimal mark may have to be told from the others."""

    def __init__(self, table: pa.Table, delimiter: str, decimal: str | None, place: Place) -> None:
        self._table, self._delimiter, self._decimal, self._place = table, delimiter, decimal, place

    def typed(self, fields: Fields) -> pa.Table:
        """The columns that `fields` does not want stay as they are."""
        names = self._table.column_names
        wanted = set(fields.wanted or names)

        def column(at: int) -> pa.ChunkedArray:
            return self._typed(names[at], fields) if names[at] in wanted else self._table[at]

        threads = min(cores(), _MOST_THREADS) if len(self._table) >= _ROWS_FOR_THREADS else 1
        return pa.table(in_parallel(column, range(len(names)), threads), names)

    def _typed(self, name: str, fields: Fields) -> pa.ChunkedArray:
        text, must_be_number = self._table[name], name in fields.numbers
        probe = _values(text[:_PROBE])
        may_be_number = probe.null_count == len(probe) or _share(probe, _NOT_PROSE) > 0 or must_be_number
        if may_be_number and name not in fields.texts:
            parsed = self._parse(text, name, must_be_number)
            if parsed is None:
                self._explain(_values(text), name, must_be_number)
            elif not parsed.null_count or isinstance(fields.fill(name), int) or pa.types.is_null(parsed.type):
                return parsed
            elif (with_nan := _cast_to(pa.float64(), parsed)) is not None or must_be_number:  # None past 2**53
                return parsed if with_nan is None else with_nan
        return pc.if_else(pc.equal(text, ""), None, text)

    def _parse(self, text: pa.ChunkedArray, name: str, must_be_number: bool) -> pa.ChunkedArray | None:
        plain = _cast(text)
        values = text if plain is not None else _values(text)
        if values.null_count == len(values):
            return pa.chunked_array([pa.nulls(len(values))])
        if not must_be_number and _is_code(values, plain):
            return None
        points = self._decimal == "." or (self._decimal is None and self._delimiter == ",")
        if plain is not None and pa.types.is_integer(plain.type):
            return plain
        if _fits(values, _BOOLEAN):
            return pc.equal(pc.utf8_lower(values), "true")
        mark = "." if plain is not None and points else self._decimal_mark(values, name)
        if mark and not (must_be_number or self._decimal):
            self._warn_of_text(values, name, mark)
        if mark is None or (mark == "." and plain is not None):
            return None if self._decimal and not mark else plain
        values = pc.replace_substring_regex(values, f"[+{_GROUP[mark]}{_GAPS}]", "")
        return _cast(pc.replace_substring(pc.replace_substring(values, mark, "."), "−", "-"))

    def _warn_of_text(self, values: pa.ChunkedArray, name: str, mark: str) -> None:
        """Of what may be lists, such as 2,14 or 100,200,300, or versions, such as 1.9 and 1.10."""
        between = " " if mark == "," and self._delimiter == ";" else "[, ]"  # semicolons show decimal commas
        row = _first(values, between) if _fits(values, _LIST) else -1
        if _fits(values, _VERSION) and _first(values, r"\.\d$") >= 0:  # no writer of numbers mixes 1.9 and 1.10
            row = _first(values, r"\.\d0$")
        if row >= 0:
            advice = f"If it is one, give decimal={mark!r}. If it is a list or a version, give dtypes={{{name!r}: str}}"
            warnings.warn(f"{self._cell(values, row, name)}, which is read as a number. {advice}", stacklevel=2)

    def _decimal_mark(self, values: pa.ChunkedArray, name: str) -> str | None:
        if self._decimal:
            return self._decimal if _fits(values, _PATTERNS[self._decimal]) else None
        marks = _marks(values)
        if len(marks) < 2:
            # Among decimal points and comma delimiters, "1,2" is more likely a list than a number.
            listed = marks == [","] and self._delimiter == "," and "." in self._proven_marks
            return None if listed or not marks else marks[0]
        if (row := _first(values, "[.,]")) < 0:
            return "."
        if len(self._proven_marks) == 1:
            return self._proven_marks[0]
        if self._delimiter != ";" and not _share(values, ","):
            return "."
        raise FormatError(
            f"{self._cell(values, row, name)}, whose mark may set off decimals or thousands, and nothing else in the "
            f"file tells which. Give decimal='.' or decimal=',', or dtypes={{{name!r}: str}} if it is text"
        )

    @functools.cached_property
    def _proven_marks(self) -> list[str]:
        found = (_marks(_values(column[:10_000])) for column in self._table.columns)
        return sorted({marks[0] for marks in found if len(marks) == 1})

    def _explain(self, values: pa.ChunkedArray, name: str, must_be_number: bool) -> None:
        """Say why a column that looks like numbers is not."""
        if not must_be_number and (_share(values, _WITH_UNIT) <= 0.5 or _is_code(values, _cast(values))):
            return
        pattern = _PATTERNS[self._decimal or max(_PATTERNS, key=lambda mark: _share(values, _PATTERNS[mark]))]
        row = _first(values, pattern, matches=False)
        problem = f"{self._cell(values, row if row >= 0 else _first(values, ','), name)}, which is not a plain number"
        if must_be_number:
            raise FormatError(f"{problem}, so the column cannot be stacked or given a numeric type; see decimal=")
        advice = (
            f"Give dtypes={{{name!r}: str}} if it is text or decimal= if its mark is misread, or remove a row of units"
        )
        warnings.warn(f"{problem}, so the whole column is read as text. {advice}", stacklevel=2)

    def _cell(self, values: pa.ChunkedArray, row: int, name: str) -> str:
        return f"{self._place(row)} has {(values[row].as_py() or '')[:60]!r} in column {name!r}"


def _values(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without surrounding spaces, and null where a value is missing."""
    trimmed = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.ascii_lower(trimmed), pa.array(MISSING, text.type)), None, trimmed)


def _first(values: pa.ChunkedArray, pattern: str, matches: bool = True) -> int:
    return pc.index(pc.match_substring_regex(values, pattern), matches).as_py()


def _share(values: pa.ChunkedArray, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(values, pattern)).as_py() or 0.0


def _fits(values: pa.ChunkedArray, pattern: str) -> bool:
    return all(_first(part, pattern, matches=False) < 0 for part in (values[:_PROBE], values))


def _marks(values: pa.ChunkedArray) -> list[str]:
    """The decimal marks under which every value is a number."""
    return [mark for mark, pattern in _PATTERNS.items() if _fits(values, pattern)]


def _is_code(values: pa.ChunkedArray, plain: pa.ChunkedArray | None) -> bool:
    """Whether a number would lose something: as of 008.45, 0x1F, 12E590003, more than 64 bits of digits, or a date."""
    unsigned = pc.ascii_ltrim(values, "+-")  # these comparisons spare most values the pattern, which is slow
    zero_first = unsigned.filter(pc.and_(pc.greater_equal(unsigned, "00"), pc.less(unsigned, "1")))
    if _first(zero_first, "^0[^eE]") >= 0 or _fits(values, _DATE_ADDRESS_OR_PHONE):
        return True
    if (numbers := _cast(values) if plain is None else plain) is None or pa.types.is_integer(numbers.type):
        return False
    return _fits(values, _WHOLE) or _first(values.filter(pc.greater(pc.abs(numbers), 1e9)), _CODE_WITH_E) >= 0


def _cast(values: pa.ChunkedArray) -> pa.ChunkedArray | None:
    for kind in (pa.int64(), pa.uint64()):
        if (integers := _cast_to(kind, values)) is not None:
            return integers
    if _fits(values, _WHOLE) and _share(values, r"^\+"):  # Arrow takes a plus sign only in floats
        return _cast(pc.utf8_ltrim(values, "+"))
    return _cast_to(pa.float64(), values)


def _cast_to(kind: pa.DataType, values: pa.ChunkedArray) -> pa.ChunkedArray | None:
    try:
        values[:_PROBE].cast(kind)
        return values.cast(kind)
    except pa.ArrowInvalid:
        return None
