"""What the code that loads a batch measures, for `stats()`."""

import contextlib
import time
from array import array
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

# A sample that is quicker is not worth describing. A batch that was read whole is described from ten times this.
SLOW_SECONDS = 1e-3
# Probes come often at first, for a short run's sake, and then seldom enough to cost nothing.
_FIRST_GAP_SECONDS, LONGEST_GAP_SECONDS = 0.01, 0.1


class Detail(NamedTuple):
    """What is too costly to find for every batch."""

    slowest: tuple[float, str] | None = None
    probed: float = 0.0  # the seconds for which the thread was watched, less those in which it waited for a core
    blocked: float = 0.0  # of those, the ones in which it did not run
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
        return f"lambda at {code.co_filename.rpartition('/')[2]}:{code.co_firstlineno}"
    return str(getattr(function, "__name__", type(function).__name__))


class Probe:
    """Watches a batch now and then, to tell waiting from computing. Call `begin` once the clock has passed `due`."""

    def __init__(self, steps: StepTimes | None = None) -> None:
        self.due, self._gap, self._steps = 0.0, _FIRST_GAP_SECONDS, steps

    def __reduce__(self) -> tuple[object, ...]:
        return Probe, (self._steps,)  # another machine has another clock

    def begin(self) -> tuple[float, float]:
        self.due, self._gap = time.perf_counter() + self._gap, min(1.3 * self._gap, LONGEST_GAP_SECONDS)
        return _unqueued_seconds(), time.thread_time()

    def end(self, begun: tuple[float, float]) -> Detail:
        ran, seconds = time.thread_time() - begun[1], _unqueued_seconds() - begun[0]
        return Detail(None, max(seconds, ran), max(0.0, seconds - ran), self._steps.take() if self._steps else ())


def _unqueued_seconds() -> float:
    """A clock that stops while this thread waits for a core: too many workers must not pass for slow storage."""
    with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb", 0) as file:
        queued = int(file.read(80).split()[1]) / 1e9
        return time.perf_counter() - queued
    return time.perf_counter()
