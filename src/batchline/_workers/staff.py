"""Who owns the workers: a loader has a `Staff`, and each pass takes a `Shift` from it."""

import atexit
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from batchline._workers.failure import Failure
from batchline._workers.protocol import Crew, Interrupted, Job, Pool
from batchline._workers.window import Window

if TYPE_CHECKING:
    from batchline._workers.slots import Slots

_stations: "weakref.WeakSet[_Station]" = weakref.WeakSet()


class _Station:
    """What one pass at a time works with: shared memory, which always stays, and workers, which may."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.window: Window | None = None
        self.staffed_for: tuple[Crew, Job] | None = None
        self._slots: Slots | None = None
        _stations.add(self)

    def open(self, crew: Crew, job: Job) -> Window:
        if self.window is None or self.staffed_for != (crew, job):
            self.dismiss()
            self.window, self.staffed_for = Window(self._pool(crew, job), crew, job), (crew, job)
            # Anew each time, to run before multiprocessing's own handler, which waits for workers without a limit.
            atexit.unregister(_close_all)
            atexit.register(_close_all)
        return self.window

    def _pool(self, crew: Crew, job: Job) -> Pool:
        if crew.backend == "threads":
            # Native threads cannot be timed out or bound.
            gathering = crew.timeout is None and crew.numa is None and getattr(job, "gathering", None)
            if gathering:
                from batchline._workers.gatherers import GatherPool

                return GatherPool(crew, gathering)
            from batchline._workers.threads import ThreadPool

            return ThreadPool(crew, job)
        if crew.backend == "ray":
            from batchline._workers.actors import ActorPool

            return ActorPool(crew, job)
        from batchline._workers.processes import ProcessPool
        from batchline._workers.slots import Slots

        self._slots = self._slots or Slots(most_idle=crew.depth + crew.count + 2)
        return ProcessPool(crew, job, self._slots)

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


class Staff:
    """Keeps what a finished pass leaves for the next. A pass that runs beside another gets workers of its own."""

    def __init__(self) -> None:
        self.spare: list[_Station] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Staff, ()

    def close(self) -> None:
        while self.spare:
            self.spare.pop().close()


class Shift:
    """One pass's use of the workers."""

    def __init__(self, staff: Staff, crew: Crew, job: Job) -> None:
        self.crew = crew
        self._staff, self._job = staff, job
        self._station: _Station | None = None
        self._interrupted = False

    def run(self, tasks: Iterable[Any], following: Iterable[Any] = ()) -> Iterator[tuple[Any, Any]]:
        """Each task with what the job returned for it, or with a `Failure`. See `Window.run` for `following`."""
        if not self.crew.count:
            return _inline(self._job, tasks)
        if self._station is None:
            inherited = not self._staff.spare or self._staff.spare[-1].owner != os.getpid()
            self._station = _Station() if inherited else self._staff.spare.pop()
        window = self._station.open(self.crew, self._job)
        if self._interrupted:
            raise Interrupted("the loader was closed while its workers started")
        return window.run(tasks, following if self.crew.persistent else ())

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
        if self._interrupted or self._staff.spare:
            station.close()
            return
        if not (sound and self.crew.persistent):
            station.dismiss()
        self._staff.spare.append(station)


def _inline(job: Job, tasks: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for task in tasks:
        try:
            yield task, job(task)
        except Exception as error:
            yield task, Failure(error)
