"""Who owns the workers: a loader has a `WorkerManager`, and each pass takes a `WorkerLease` from it."""

import atexit
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol, cast

from batchline._workers.failure import Failure
from batchline._workers.limits import naming_ulimits
from batchline._workers.protocol import Interrupted, Job, Pool, ResultT, TaskT, WorkerConfig

if TYPE_CHECKING:
    from batchline._workers.prefetch import PrefetchQueue
    from batchline._workers.processes import ProcessPool
    from batchline._workers.slots import Slots

_handles: "weakref.WeakSet[_PoolHandle]" = weakref.WeakSet()


class _OpenQueue(Protocol):
    """A `PrefetchQueue`, whatever its job."""

    def take_restarts(self) -> int: ...

    def give_up_pool(self) -> object: ...

    def interrupt(self) -> None: ...

    def close(self) -> None: ...


class _PoolHandle:
    """What one pass at a time works with: shared memory, which always stays, and workers, which may."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.queue: _OpenQueue | None = None
        self._started_for: tuple[WorkerConfig, object] | None = None
        self._slots: Slots | None = None
        _handles.add(self)

    def open(self, config: WorkerConfig, job: Job[TaskT, ResultT]) -> "PrefetchQueue[TaskT, ResultT]":
        if self.queue is None or self._started_for != (config, job):
            from batchline._workers.prefetch import PrefetchQueue

            restarts = 0 if self.queue is None else self.queue.take_restarts()
            with naming_ulimits(f"starting {config.count} workers"):
                pool = self._resized(config, job) or self._pool(config, job)
            pool.restarts = restarts
            self.queue, self._started_for = PrefetchQueue(pool, config, job), (config, job)
            # Anew each time, to run before multiprocessing's own handler, which waits for workers without a limit.
            atexit.unregister(_shutdown_all)
            atexit.register(_shutdown_all)
        return cast("PrefetchQueue[TaskT, ResultT]", self.queue)

    def _resized(self, config: WorkerConfig, job: Job[TaskT, ResultT]) -> Pool[TaskT, ResultT] | None:
        """Processes are slow to start, so those that run are kept when only their number changes."""
        if self.queue is None or self._started_for is None or config.backend != "processes":
            return None
        if self._started_for != (replace(config, count=self._started_for[0].count), job):
            return None
        pool = cast("ProcessPool[TaskT, ResultT]", self.queue.give_up_pool())
        pool.resize(config)
        return pool

    def _pool(self, config: WorkerConfig, job: Job[TaskT, ResultT]) -> Pool[TaskT, ResultT]:
        self.shutdown()
        if config.backend == "threads":
            # Native threads cannot be timed out or bound.
            if config.timeout is None and config.numa is None and (gathering := job.gathering):
                from batchline._workers.gatherers import GatherPool

                return GatherPool(config, gathering)
            from batchline._workers.threads import ThreadPool

            return ThreadPool(config, job)
        if config.backend == "ray":
            from batchline._workers.actors import ActorPool

            return ActorPool(config, job)
        from batchline._workers.processes import ProcessPool
        from batchline._workers.slots import Slots

        self._slots = self._slots or Slots(config.depth + config.count + 2)
        return ProcessPool(config, job, self._slots)

    def shutdown(self) -> None:
        """End the workers, and keep the shared memory."""
        queue, self.queue = self.queue, None
        if queue is not None and self.owner == os.getpid():  # a fork inherits the objects, but not the workers
            queue.close()

    def close(self) -> None:
        self.shutdown()
        if self._slots is not None:
            self._slots.close()
            self._slots = None

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self.close()


def _shutdown_all() -> None:
    for handle in list(_handles):
        handle.shutdown()


class WorkerManager:
    """Keeps what a finished pass leaves for the next. A pass that runs beside another gets workers of its own."""

    def __init__(self) -> None:
        self.idle: list[_PoolHandle] = []

    def __reduce__(self) -> tuple[object, ...]:
        return WorkerManager, ()

    @property
    def has_workers(self) -> bool:
        """Whether persistent workers wait for the next pass."""
        return any(handle.queue is not None and handle.owner == os.getpid() for handle in self.idle)

    def close(self) -> None:
        while self.idle:
            self.idle.pop().close()


class WorkerLease:
    """One pass's use of the workers."""

    def __init__(self, manager: WorkerManager, config: WorkerConfig) -> None:
        self.config, self._manager = config, manager
        self._handle: _PoolHandle | None = None
        self.wanted = config.count  # under adaptive workers, the count to change to
        self._interrupted = False

    def run(
        self, job: Job[TaskT, ResultT], tasks: Iterable[TaskT], following: Iterable[TaskT] = ()
    ) -> Iterator[tuple[TaskT, ResultT | Failure]]:
        """Each task with what the job returned for it, or with a `Failure`. See `PrefetchQueue.run` for `following`."""
        return (self._adaptive if self.config.adaptive else self._fixed)(job, tasks, following)

    def _adaptive(
        self, job: Job[TaskT, ResultT], tasks: Iterable[TaskT], following: Iterable[TaskT]
    ) -> Iterator[tuple[TaskT, ResultT | Failure]]:
        """When another count is wanted, the workers finish what they have, and that many take the rest."""
        left, ended = iter(tasks), False

        def while_wanted() -> Iterator[TaskT]:
            nonlocal ended
            while self.wanted == self.config.count:
                try:
                    yield next(left)
                except StopIteration:
                    ended = True
                    return

        def after_the_end() -> Iterator[TaskT]:
            yield from following if ended else ()

        while not ended:
            self.config = replace(self.config, count=self.wanted)
            if self._handle is not None and not self.wanted:
                self._handle.shutdown()
            yield from self._fixed(job, while_wanted(), after_the_end())

    def _fixed(
        self, job: Job[TaskT, ResultT], tasks: Iterable[TaskT], following: Iterable[TaskT]
    ) -> Iterator[tuple[TaskT, ResultT | Failure]]:
        if not self.config.count:
            return _inline(job, tasks)
        if self._handle is None:
            idle = self._manager.idle
            self._handle = idle.pop() if idle and idle[-1].owner == os.getpid() else _PoolHandle()
        queue = self._handle.open(self.config, job)
        if self._interrupted:
            raise Interrupted("the loader was closed while its workers started")
        return queue.run(tasks, following)

    def take_restarts(self) -> int:
        """How many workers have been replaced since this was last asked."""
        return 0 if self._handle is None or (queue := self._handle.queue) is None else queue.take_restarts()

    def interrupt(self) -> None:
        """From any thread: make a wait for a result raise `Interrupted`."""
        self._interrupted = True
        if (handle := self._handle) is not None and (queue := handle.queue) is not None:
            queue.interrupt()

    def end(self, sound: bool) -> None:
        """End the workers, unless they are persistent and `sound`, which says that no wait was broken off."""
        handle, self._handle = self._handle, None
        if handle is None:
            return
        if self._interrupted or self._manager.idle:
            handle.close()
            return
        if not (sound and self.config.persistent):
            handle.shutdown()
        self._manager.idle.append(handle)


def _inline(job: Job[TaskT, ResultT], tasks: Iterable[TaskT]) -> Iterator[tuple[TaskT, ResultT | Failure]]:
    for task in tasks:
        try:
            yield task, job(task)
            continue
        except Exception as error:
            failure = Failure(error)
        yield task, failure  # outside the handler, where this generator would hold the error
