"""Brace patterns as a shell expands them: `{a,b}`, `{000..127}`, `{0..8..2}` and `{a..f}`."""

import re
from itertools import pairwise

from batchline._io.locations import redact

MOST_NAMES = 10**7
_MOST_DEPTH = 32
_NUMBERS = re.compile(r"(-?\d{1,18})\.\.(-?\d{1,18})(?:\.\.-?(\d{1,18}))?")
_LETTERS = re.compile(r"([a-z])\.\.([a-z])|([A-Z])\.\.([A-Z])")


class _TooMany(Exception):
    pass


def expand_braces(pattern: str) -> list[str]:
    """Braces that hold neither a range nor a comma stay as they are."""
    try:
        return _expand(pattern, 0)
    except _TooMany:
        raise ValueError(
            f"{redact(pattern)} stands for over {MOST_NAMES:,} names, or nests braces over {_MOST_DEPTH} deep"
        ) from None


def _expand(pattern: str, level: int) -> list[str]:
    if level > _MOST_DEPTH:
        raise _TooMany
    groups: list[tuple[str, list[str]]] = []  # text, and the choices that follow it
    cuts: list[int] = []
    depth = done = 0
    total = 1
    for mark in re.finditer("[{},]", pattern):
        if mark[0] == "{":
            depth += 1
        if depth == 1:
            cuts.append(mark.start())
        if mark[0] == "}" and depth:
            depth -= 1
            if not depth:
                choices = _choices([pattern[a + 1 : b] for a, b in pairwise(cuts)], level)
                if (total := total * len(choices)) > MOST_NAMES:
                    raise _TooMany
                groups.append((pattern[done : cuts[0]], choices))
                done, cuts = mark.end(), []
    names = [pattern[done:]]
    for text, choices in reversed(groups):
        names = [f"{text}{choice}{name}" for choice in choices for name in names]
    return names


def _choices(parts: list[str], level: int) -> list[str]:
    if len(parts) > 1:
        return [name for part in parts for name in _expand(part, level + 1)]
    if numbers := _NUMBERS.fullmatch(parts[0]):
        ends = numbers[1], numbers[2]
        width = max(map(len, ends)) if any(re.match(r"-?0\d", end) for end in ends) else 0
        return [str(number).zfill(width) for number in _span(int(ends[0]), int(ends[1]), int(numbers[3] or 1) or 1)]
    if _LETTERS.fullmatch(parts[0]):
        return [chr(code) for code in _span(ord(parts[0][0]), ord(parts[0][-1]), 1)]
    return [f"{{{name}}}" for name in _expand(parts[0], level + 1)]


def _span(first: int, last: int, step: int) -> range:
    span = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
    if len(span) > MOST_NAMES:
        raise _TooMany
    return span
