"""The one bounded, ordered queue of tasks that serves every backend."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Generic

from batchline._errors import LoaderTimeout
from batchline._workers.failure import Failure
from batchline._workers.protocol import Interrupted, Job, PendingTask, Pool, ResultT, TaskT, WorkerConfig


class PrefetchQueue(Generic[TaskT, ResultT]):
    """Invariant: at most `config.depth` groups of tasks are wanted, and `_open` then `_early` hold them in order."""

    def __init__(self, pool: Pool[TaskT, ResultT], config: WorkerConfig, job: Job[TaskT, ResultT]) -> None:
        self._pool, self._config, self._job = pool, config, job
        self._interrupted = False
        self._open: deque[PendingTask[TaskT, ResultT]] = deque()
        self._early: deque[PendingTask[TaskT, ResultT]] = deque()

    def run(self, tasks: Iterable[TaskT], following: Iterable[TaskT] = ()) -> Iterator[tuple[TaskT, ResultT | Failure]]:
        """Each task with its result. When `tasks` runs out, `following` is begun: a guess at the next run's tasks.

        An exception from `tasks` itself comes at its turn, after the results before it.
        """
        self._drop(self._open)
        guesses, self._early = self._early, deque()
        current: Iterator[TaskT] | None = iter(tasks)
        later = iter(following)
        broken: list[Exception] = []
        depth = self._config.depth

        def fill() -> None:
            nonlocal current, later
            while len(self._open) + len(self._early) < depth * self._pool.group:
                try:
                    task = next(later if current is None else current)
                except StopIteration:
                    if current is None:
                        return
                    current = None
                except Exception as error:
                    # A guess that fails is no error yet: the run that needs it will fail in its turn.
                    if current is not None:
                        broken.append(error)
                    current, later = None, iter(())
                else:
                    (self._early if current is None else self._open).append(self._submit(task, guesses))

        try:
            fill()
            self._drop(guesses)
            while self._open:
                pending = self._open.popleft() if self._open[0].done and not self._interrupted else self._wait()
                fill()
                yield pending.task, pending.result
                del pending  # the consumer alone decides how long a batch lives
            if broken:
                raise broken[0]
        finally:
            broken.clear()  # or else the error's traceback would hold the error, and with it the workers

    def _submit(self, task: TaskT, guesses: deque[PendingTask[TaskT, ResultT]]) -> PendingTask[TaskT, ResultT]:
        if guesses and guesses[0].task == task:
            return guesses.popleft()
        self._drop(guesses)
        pending: PendingTask[TaskT, ResultT] = PendingTask(task)
        self._pool.submit(pending)
        return pending

    @staticmethod
    def _drop(tasks: deque[PendingTask[TaskT, ResultT]]) -> None:
        while tasks:
            tasks.pop().wanted = False

    def _wait(self) -> PendingTask[TaskT, ResultT]:
        timeout = self._config.timeout
        since = time.monotonic()
        while not self._interrupted:
            if self._open[0].done:
                return self._open.popleft()
            if not self._config.in_order and (pending := next((p for p in self._open if p.done), None)):
                self._open.remove(pending)
                return pending
            if timeout is None:
                self._pool.collect(None)
            elif (left := since + timeout - time.monotonic()) > 0:
                self._pool.collect(left)
            elif (since := self._pool.last_heartbeat()) + timeout <= time.monotonic():
                raise LoaderTimeout(f"DataLoader timed out after {timeout:g} seconds: {self._whereabouts()}")
        raise Interrupted("the loader was closed while it waited for a batch")

    def _whereabouts(self) -> str:
        awaited = self._open[0].task
        busy = self._pool.busy()
        culprits = [entry for entry in busy if entry[1] is awaited] or busy
        places = [f"worker {worker} is in {self._job.describe(task, place)}" for worker, task, place in culprits]
        return "; ".join(places) or f"no worker has begun {self._job.describe(awaited, -1)}; they may still be starting"

    def take_restarts(self) -> int:
        count, self._pool.restarts = self._pool.restarts, 0
        return count

    def give_up_pool(self) -> Pool[TaskT, ResultT]:
        """For another queue to use. No task of this one is wanted any more."""
        self._drop(self._open)
        self._drop(self._early)
        return self._pool

    def interrupt(self) -> None:
        self._interrupted = True
        self._pool.wake()

    def close(self) -> None:
        self._interrupted = True
        self._pool.close()
