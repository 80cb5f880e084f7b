"""Who owns the workers: a loader has a `WorkerManager`, and each pass takes a `WorkerLease` from it."""

import atexit
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from batchline._workers.failure import Failure
from batchline._workers.prefetch import PrefetchQueue
from batchline._workers.protocol import Interrupted, Job, Pool, WorkerConfig

if TYPE_CHECKING:
    from batchline._workers.slots import Slots

_stations: "weakref.WeakSet[_Station]" = weakref.WeakSet()


class _Station:
    """What one pass at a time works with: shared memory, which always stays, and workers, which may."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.window: PrefetchQueue | None = None
        self.staffed_for: tuple[WorkerConfig, Job] | None = None
        self._slots: Slots | None = None
        _stations.add(self)

    def open(self, config: WorkerConfig, job: Job) -> PrefetchQueue:
        if self.window is None or self.staffed_for != (config, job):
            self.dismiss()
            self.window, self.staffed_for = PrefetchQueue(self._pool(config, job), config, job), (config, job)
            # Anew each time, to run before multiprocessing's own handler, which waits for workers without a limit.
            atexit.unregister(_close_all)
            atexit.register(_close_all)
        return self.window

    def _pool(self, config: WorkerConfig, job: Job) -> Pool:
        if config.backend == "threads":
            # Native threads cannot be timed out or bound.
            gathering = config.timeout is None and config.numa is None and getattr(job, "gathering", None)
            if gathering:
                from batchline._workers.gatherers import GatherPool

                return GatherPool(config, gathering)
            from batchline._workers.threads import ThreadPool

            return ThreadPool(config, job)
        if config.backend == "ray":
            from batchline._workers.actors import ActorPool

            return ActorPool(config, job)
        from batchline._workers.processes import ProcessPool
        from batchline._workers.slots import Slots

        self._slots = self._slots or Slots(most_idle=config.depth + config.count + 2)
        return ProcessPool(config, job, self._slots)

    def dismiss(self) -> None:
        window, self.window = self.window, None
        if window is not None and self.owner == os.getpid():  # a fork inherits the objects, but not the workers
            window.interrupted = True
            window.pool.close()

    def close(self) -> None:
        self.dismiss()
        if self._slots is not None:
            self._slots.close()
            self._slots = None

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if not finalizing():
            self.close()


def _close_all() -> None:
    for station in list(_stations):
        station.dismiss()


class WorkerManager:
    """Keeps what a finished pass leaves for the next. A pass that runs beside another gets workers of its own."""

    def __init__(self) -> None:
        self.spare: list[_Station] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerManager, ()

    def close(self) -> None:
        while self.spare:
            self.spare.pop().close()


class WorkerLease:
    """One pass's use of the workers."""

    def __init__(self, manager: WorkerManager, config: WorkerConfig, job: Job) -> None:
        self.config = config
        self._manager, self._job = manager, job
        self._station: _Station | None = None
        self._interrupted = False

    def run(self, tasks: Iterable[Any], following: Iterable[Any] = ()) -> Iterator[tuple[Any, Any]]:
        """Each task with what the job returned for it, or with a `Failure`. See `PrefetchQueue.run` for `following`."""
        if not self.config.count:
            return _inline(self._job, tasks)
        if self._station is None:
            inherited = not self._manager.spare or self._manager.spare[-1].owner != os.getpid()
            self._station = _Station() if inherited else self._manager.spare.pop()
        window = self._station.open(self.config, self._job)
        if self._interrupted:
            raise Interrupted("the loader was closed while its workers started")
        return window.run(tasks, following if self.config.persistent else ())

    def take_restarts(self) -> int:
        """How many workers have been replaced since this was last asked."""
        if self._station is None or (window := self._station.window) is None:
            return 0
        count, window.pool.restarts = window.pool.restarts, 0
        return count

    def interrupt(self) -> None:
        """From any thread: make a wait for a result raise `Interrupted`."""
        self._interrupted = True
        if (station := self._station) is not None and (window := station.window) is not None:
            window.interrupted = True
            window.pool.wake()

    def end(self, sound: bool) -> None:
        """End the workers, unless they are persistent and `sound`, which says that no wait was broken off."""
        station, self._station = self._station, None
        if station is None:
            return
        if self._interrupted or self._manager.spare:
            station.close()
            return
        if not (sound and self.config.persistent):
            station.dismiss()
        self._manager.spare.append(station)


def _inline(job: Job, tasks: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for task in tasks:
        try:
            yield task, job(task)
        except Exception as error:
            yield task, Failure(error)
