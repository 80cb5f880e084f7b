"""What the code that loads a batch measures, for `stats()`."""

import contextlib
import time
from array import array
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

# A sample that is quicker is not worth describing. A batch that was read whole is described from ten times this.
SLOW_SECONDS = 1e-3
_SECONDS_BETWEEN_PROBES = 0.02


class Detail(NamedTuple):
    """What is too costly to find for every batch."""

    slowest: tuple[float, str] | None = None
    probed: float = 0.0  # the seconds for which the thread was watched
    blocked: float = 0.0  # of those, the ones in which it neither ran nor waited for a core
    steps: tuple[tuple[str, float], ...] = ()  # the seconds in each named step, since the last probe


# A batch's seconds in reading, transforms and collation. It is a plain tuple, which is quick to make and to pickle.
Timing: TypeAlias = tuple[float, float, float, tuple[Detail, ...]]
UNTIMED: Timing = (0.0, 0.0, 0.0, ())


class StepTimes:
    """The seconds in named steps, which `run_steps` adds to."""

    def __init__(self) -> None:
        self._chains: dict[tuple[str, ...], array[float]] = {}

    def cells(self, names: Iterable[str]) -> "array[float]":
        """One for each step of a chain. A step with an empty name is not reported."""
        named = tuple(names)
        return self._chains.setdefault(named, array("d", bytes(8 * len(named))))

    def take(self) -> tuple[tuple[str, float], ...]:
        taken = []
        for names, cells in list(self._chains.items()):
            for place, name in enumerate(names):
                seconds, cells[place] = cells[place], 0.0
                if name and seconds:
                    taken.append((name, seconds))
        return tuple(taken)


def name_of(function: object) -> str:
    function = getattr(function, "func", function)  # a partial
    if (code := getattr(function, "__code__", None)) is not None and code.co_name == "<lambda>":
        return f"the lambda at {code.co_filename.rpartition('/')[2]}:{code.co_firstlineno}"
    return str(getattr(function, "__name__", type(function).__name__))


class Probe:
    """Watches a batch now and then, to tell waiting from computing. Call `begin` once the clock has passed `due`."""

    def __init__(self, steps: StepTimes | None = None) -> None:
        self.due, self._steps = 0.0, steps

    def __reduce__(self) -> tuple[object, ...]:
        return Probe, (self._steps,)  # another machine has another clock

    def begin(self) -> tuple[float, float]:
        active, now = _active_seconds(), time.perf_counter()
        self.due = now + _SECONDS_BETWEEN_PROBES
        return active, now

    def end(self, begun: tuple[float, float]) -> Detail:
        active, seconds = _active_seconds() - begun[0], time.perf_counter() - begun[1]
        blocked = max(0.0, seconds - active)
        return Detail(None, seconds, blocked, () if self._steps is None else self._steps.take())


def _active_seconds() -> float:
    """How long this thread has run, or waited for a core: too many workers must not pass for slow storage."""
    running, queued = time.thread_time(), 0
    with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb", 0) as file:
        queued = int(file.read(80).split()[1])
    return running + queued / 1e9
