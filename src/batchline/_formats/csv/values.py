"""From a CSV file's columns of text to numbers, booleans and strings."""

import functools
import warnings
from typing import Any

from batchline._errors import FormatError, require
from batchline._formats.csv.layout import MISSING, OWN_READER

pa = require("pyarrow", "table")
pc = require("pyarrow.compute", "table")

_PROBE = 64  # values that are tried before a whole column is
_GAPS = " \u00a0\u202f'’"


def _number_pattern(decimal: str, group: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{group}{_GAPS}]\d{{3}})+|[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}}"
    digits = rf"(?:(?:\d+|{grouped})(?:[{decimal}]\d*)?|[{decimal}]\d+)"
    return rf"^[-+−]?(?:{digits}(?:[eE][-+]?\d+)?|(?i:inf|infinity))$"


_GROUP = {".": ",", ",": "."}  # by decimal mark
_PATTERNS = {decimal: _number_pattern(decimal, group) for decimal, group in _GROUP.items()}
_DRESSED = (
    r"^[-+−(]?\s?[$€£¥₹']?\s?-?\d[\d.,\s]*(?:[eE][-+]?\d+)?\s?[%$€£¥₹)-]?\)?$"  # a number with a sign of its unit
)
_WHOLE = r"^[-+]?\d+$"
_BOOLEAN = "^(?i:true|false)$"
_NOT_PROSE = "|".join([*_PATTERNS.values(), _DRESSED, _BOOLEAN])


class Cells:
    """The text of a file's columns. A column's decimal mark may have to be told from the others."""

    def __init__(self, path: str, columns: list[Any], delimiter: str) -> None:
        self._path, self._columns, self._delimiter = path, columns, delimiter

    def typed(self, at: int, name: str, must_be_number: bool) -> Any:
        text = self._columns[at]
        probe = _values(text[:_PROBE])
        if probe.null_count == len(probe) or _share(probe, _NOT_PROSE) > 0 or must_be_number:
            parsed = self._parse(text, name, must_be_number)
            if parsed is not None:
                return parsed
            self._explain(_values(text), name, must_be_number)
        return pc.if_else(pc.equal(text, ""), None, text)

    def _parse(self, text: Any, name: str, must_be_number: bool) -> Any:
        plain = _cast(text)
        values = text if plain is not None else _values(text)
        if values.null_count == len(values):
            return pa.nulls(len(values))
        if not must_be_number and _is_code(values, plain):
            return None
        if plain is not None and (pa.types.is_integer(plain.type) or self._delimiter == ","):
            return plain
        if _fits(values, _BOOLEAN):
            return pc.equal(pc.utf8_lower(values), "true")
        mark = self._decimal_mark(values, name)
        if mark is None:
            return plain
        if mark == "." and plain is not None:
            return plain
        if mark == self._delimiter:
            self._warn_of_lists(values, name)
        values = pc.replace_substring_regex(values, f"[+{_GROUP[mark]}{_GAPS}]", "")
        return _cast(pc.replace_substring(pc.replace_substring(values, mark, "."), "−", "-"))

    def _warn_of_lists(self, values: Any, name: str) -> None:
        """Programs write either no trailing zeros or a fixed number of decimals, so not both "1,10" and "3"."""
        row = pc.index(pc.match_substring_regex(values, r",\d+0$"), True).as_py()
        if row >= 0 and not _fits(values, r",\d\d"):
            problem = f"{self._place(values, row, name)}, which is read as a number with a decimal comma"
            warnings.warn(f"{problem}. If it is a list, {OWN_READER}", stacklevel=2)

    def _decimal_mark(self, values: Any, name: str) -> str | None:
        marks = _marks(values)
        if len(marks) < 2:
            # Among decimal points and comma delimiters, "1,2" is more likely a list than a number.
            listed = marks == [","] and self._delimiter == "," and "." in self._proven_marks
            return None if listed or not marks else marks[0]
        unclear = pc.match_substring_regex(values, "[.,]")
        if not pc.any(unclear).as_py():
            return "."
        if len(self._proven_marks) == 1:
            return self._proven_marks[0]
        if self._delimiter != ";" and not _share(values, ","):
            return "."
        row = pc.index(unclear, True).as_py()
        raise FormatError(
            f"{self._place(values, row, name)}, whose mark may set off decimals or thousands, and nothing else in the "
            f"file tells which. Save it with commas between the columns and plain numbers, or {OWN_READER}"
        )

    @functools.cached_property
    def _proven_marks(self) -> list[str]:
        found = (_marks(_values(column[:10_000])) for column in self._columns)
        return sorted({marks[0] for marks in found if len(marks) == 1})

    def _explain(self, values: Any, name: str, must_be_number: bool) -> None:
        """Say why a column that looks like numbers is not."""
        if not must_be_number and (_share(values, _DRESSED) <= 0.5 or _is_code(values, None)):
            return
        fits = max((pc.match_substring_regex(values, p) for p in _PATTERNS.values()), key=lambda f: pc.sum(f).as_py())
        row = pc.index(fits, False).as_py()
        if row < 0:
            row = max(0, pc.index(pc.match_substring(values, ","), True).as_py())
        problem = f"{self._place(values, row, name)}, which is not a plain number"
        if must_be_number:
            raise FormatError(f"{problem}, so the column cannot be stacked")
        warnings.warn(f"{problem}, so the whole column is read as text", stacklevel=2)

    def _place(self, values: Any, row: int, name: str) -> str:
        return f"in {self._path}, row {row + 1} below the header has {values[row].as_py()[:60]!r} in column {name!r}"


def _values(text: Any) -> Any:
    """Without surrounding spaces, and null where a value is missing."""
    trimmed = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.ascii_lower(trimmed), pa.array(MISSING, text.type)), None, trimmed)


def _share(values: Any, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(values, pattern)).as_py() or 0.0


def _fits(values: Any, pattern: str) -> bool:
    return all(
        pc.all(pc.match_substring_regex(part, pattern), min_count=0).as_py() for part in (values[:_PROBE], values)
    )


def _marks(values: Any) -> list[str]:
    """The decimal marks under which every value is a number."""
    return [mark for mark, pattern in _PATTERNS.items() if _fits(values, pattern)]


def _is_code(values: Any, plain: Any) -> bool:
    """Whether these are digits that a number would lose: 00123, 0x1F, more than 64 bits of them, or a date."""
    if plain is not None and pa.types.is_integer(plain.type):
        return pc.any(pc.and_(pc.starts_with(values, "0"), pc.greater(pc.binary_length(values), 1))).as_py()
    if _fits(values, _WHOLE):
        return _share(values, r"^0\d") > 0 or pa.types.is_floating(_cast(values).type)
    return _fits(values, r"^\d{1,4}\.\d{1,2}\.\d{1,4}$|^\d{1,3}(\.\d{1,3}){3}$") and not _marks(values)


def _cast(values: Any) -> Any:
    for kind in (pa.int64(), pa.uint64()):
        if (integers := _cast_to(kind, values)) is not None:
            return integers
    if _fits(values, _WHOLE) and _share(values, r"^\+"):  # Arrow takes a plus sign only in floats
        return _cast(pc.utf8_ltrim(values, "+"))
    return _cast_to(pa.float64(), values)


def _cast_to(kind: Any, values: Any) -> Any:
    try:
        values[:_PROBE].cast(kind)
        return values.cast(kind)
    except pa.ArrowInvalid:
        return None
