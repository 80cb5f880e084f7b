"""Brace patterns as a shell expands them: `{a,b}`, `{000..127}`, `{0..8..2}` and `{a..f}`."""

import contextlib
import itertools
import re

from batchline._io.locations import redact

MOST_NAMES = 10**7
_MOST_DEPTH = 32


def expand_braces(pattern: str) -> list[str]:
    """Braces that hold neither a range nor a comma stay as they are. `\\` and `$` mean nothing special."""
    import bracex

    depths = itertools.accumulate(1 if brace == "{" else -1 for brace in re.findall("[{}]", pattern))
    with contextlib.suppress(bracex.ExpansionLimitException, RecursionError):  # it counts before it expands
        if max(depths, default=0) <= _MOST_DEPTH:
            return bracex.expand(re.sub(r"[\\$]", r"\\\g<0>", pattern), limit=MOST_NAMES, return_empty=True)
    raise ValueError(
        f"{redact(pattern)[:200]} stands for over {MOST_NAMES:,} names, or nests braces over {_MOST_DEPTH} deep"
    )
