"""The policy of `num_workers="adaptive"`: a pure function from one window's timings to the next count."""

import math
from typing import NamedTuple

NEGLIGIBLE_WAIT = 0.05  # of the consumer's time
WAITS = 0.15  # work that is blocked for more of its time than this counts as waiting, and may pass the cores
MOST_WORKERS = 64
_WORTHWHILE = 1.08  # the least gain for which a larger count is kept


class Window(NamedTuple):
    """What was measured under one count."""

    rate: float  # batches a second
    waiting: float  # the share of its time that the consumer waited
    cost: float  # a worker's seconds for a batch
    blocked: float  # the share of that in which it was blocked


class Tuning(NamedTuple):
    """`fewest` and `most` are what trials have shown. They hold while the work stays like that of `learnt_under`."""

    workers: int
    trial_of: tuple[int, Window] | None = None  # the count before this one, if this one is larger, and its window
    fewest: int = 0
    most: int = MOST_WORKERS
    learnt_under: Window | None = None


def useful_workers(blocked: float, cores: int) -> int:
    """How many workers it takes to keep the cores busy, with a margin for those that wake at the same time."""
    if blocked <= WAITS:
        return cores
    return min(max(MOST_WORKERS, cores), math.ceil(cores * (1 + blocked / 2) / max(1 - blocked, 1e-3)))


def needed_workers(work_seconds: float, busy_seconds: float) -> int:
    """How many do `work_seconds` of loading while the consumer spends `busy_seconds` on its own work, with a margin."""
    return math.ceil(1.3 * work_seconds / max(busy_seconds, 1e-9))


def tuned(now: Tuning, window: Window, least: int, cores: int, room: int) -> Tuning:
    """`least` is the fewest workers that may run, and `room` the most that memory allows."""
    count = now.workers
    if now.trial_of is not None:
        before, its_window = now.trial_of
        if window.rate < its_window.rate * _WORTHWHILE and window.waiting > NEGLIGIBLE_WAIT:
            return Tuning(before, None, now.fewest, before, its_window)
        now = Tuning(count, None, before + 1, now.most, window)
    elif now.learnt_under is not None and _differ(window, now.learnt_under):
        now = Tuning(count)
    useful = useful_workers(window.blocked, cores)
    limit = max(least, min(room, useful))
    if count > max(least, room) or count > (limit if useful == cores else 1.5 * limit):
        return Tuning(limit, None, min(now.fewest, limit), now.most, now.learnt_under)
    needed = needed_workers(window.cost * window.rate, max(1 - window.waiting, 1e-3))
    if window.waiting > NEGLIGIBLE_WAIT:
        larger = min(limit, now.most if now.most < MOST_WORKERS else limit, max(2, 4 * count), max(needed, count + 1))
        # Each change empties the queue, so one that can gain little is not made.
        return now._replace(workers=larger, trial_of=(count, window)) if larger > 1.15 * count else now
    smaller = max(least, now.fewest, needed)
    return now._replace(workers=smaller) if smaller < 0.7 * count else now


def _differ(one: Window, other: Window) -> bool:
    """Whether the work, or the consumer's pace, has changed by more than noise does."""
    ratios = [one.cost / other.cost if one.cost and other.cost else 1.0]
    if min(one.waiting, other.waiting) < 0.5:
        ratios.append(max(1 - one.waiting, 1e-3) / one.rate / (max(1 - other.waiting, 1e-3) / other.rate))
    return abs(one.blocked - other.blocked) > 0.4 or any(not 0.5 < ratio < 2 for ratio in ratios)
