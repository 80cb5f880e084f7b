"""Feeds the policy of `num_workers="adaptive"` with a loader's timings."""

import numpy as np

from batchline._collate.tree import leaves
from batchline._context.ranks import ranks_on_this_machine
from batchline._loader.stats import Meter
from batchline._types import Batch
from batchline._workers.cores import share_of_cores
from batchline._workers.memory import spare_bytes, worker_bytes
from batchline._workers.protocol import WorkerConfig
from batchline._workers.tuning import MOST_WORKERS, Tuning, Window, tuned

_WINDOW_SECONDS = 0.3
_LONGEST_WINDOW_SECONDS = 5.0


class Tuner:
    """Outlives a pass, so what it has learnt serves the next. Only time within passes counts."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._tuning: Tuning | None = None
        self._warm = False  # whether the workers of this count have had time to start
        self._start: np.ndarray | None = None  # the totals when the window began
        self._seconds = _WINDOW_SECONDS
        self.due = 0  # the number of batches at which `observe` has something to do

    def count(self, least: int) -> int:
        return least if self._tuning is None else max(least, self._tuning.workers)

    def observe(self, config: WorkerConfig, least: int, batch: Batch) -> int:
        """The count from here on. `config` is that of the workers that made the batch."""
        totals, rounds = self._totals(), max(config.count, 1)
        done = self._meter.totals.batches
        if self._tuning is None or self._tuning.workers != config.count:
            if self._tuning is not None and config.count != self.count(least):
                return self.count(least)  # the workers of the last count are still finishing
            self._tuning = Tuning(config.count)
        # Workers tend to finish together, so a window is whole rounds of one batch from each.
        if not self._warm:
            self._warm, self.due = True, done + 2 * rounds
            return config.count
        if self._start is None:
            self._start, self.due = totals, done + 4 * rounds
            return config.count
        batches, elapsed, waited, work, probed, blocked = totals - self._start
        if elapsed < self._seconds:
            self.due = done + rounds * int(
                min(batches, batches * (self._seconds / max(elapsed, 1e-6) - 1)) // rounds + 1
            )
            return config.count
        window = Window(batches / elapsed, waited / elapsed, work / batches, blocked / probed if probed else 0.0)
        self._tuning = tuned(self._tuning, window, least, share_of_cores(), _room(config, batch))
        if self._tuning.workers == config.count:
            self._start, self.due = totals, done + 4 * rounds
            self._seconds = min(1.5 * self._seconds, _LONGEST_WINDOW_SECONDS)
        else:
            self._warm, self._start, self._seconds = False, None, _WINDOW_SECONDS
        return self._tuning.workers

    def _totals(self) -> np.ndarray:
        meter, work = self._meter, self._meter.work_seconds
        stats = meter.totals
        spent = (seconds - stats.startup_seconds for seconds in (stats.elapsed_seconds, stats.wait_seconds))
        return np.array([stats.batches, *spent, work, meter.probed, meter.blocked], float)


def _room(config: WorkerConfig, batch: Batch) -> int:
    """The most workers that fit in this rank's share of the free memory."""
    size = sum(getattr(leaf, "nbytes", 0) for leaf in leaves(batch))
    each = (config.prefetch_factor + 1) * size + (worker_bytes() if config.backend == "processes" else 0)
    more = spare_bytes() / ranks_on_this_machine() / max(each, 1)
    return config.count + int(np.floor(min(more, 4 * MOST_WORKERS)))
