"""The one bounded, ordered window of tasks that serves every backend."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from batchline._errors import LoaderTimeout
from batchline._workers.protocol import Interrupted, Job, PendingTask, Pool, WorkerConfig


class PrefetchQueue:
    """Invariant: at most `config.depth` tickets are wanted, and `_open` then `_early` hold them in order."""

    def __init__(self, pool: Pool, config: WorkerConfig, job: Job) -> None:
        self.pool = pool
        self.interrupted = False
        self._config, self._job = config, job
        self._open: deque[PendingTask] = deque()
        self._early: deque[PendingTask] = deque()

    def run(self, tasks: Iterable[Any], following: Iterable[Any] = ()) -> Iterator[tuple[Any, Any]]:
        """Each task with its result. When `tasks` runs out, `following` is begun: a guess at the next run's tasks.

        An exception from `tasks` itself comes at its turn, after the results before it.
        """
        self._drop(self._open)
        guesses, self._early = self._early, deque()
        pending: Iterator[Any] | None = iter(tasks)
        later = iter(following)
        broken: Exception | None = None

        def fill() -> None:
            nonlocal pending, later, broken
            while len(self._open) + len(self._early) < self._config.depth:
                try:
                    task = next(later if pending is None else pending)
                except StopIteration:
                    if pending is None:
                        return
                    pending = None
                except Exception as error:
                    # A guess that fails is no error yet: the run that needs it will fail in its turn.
                    broken, pending, later = broken if pending is None else error, None, iter(())
                else:
                    (self._early if pending is None else self._open).append(self._ticket(task, guesses))

        fill()
        self._drop(guesses)
        while self._open:
            ticket = self._wait()
            fill()
            yield ticket.task, ticket.result
            del ticket  # the consumer alone decides how long a batch lives
        if broken is not None:
            raise broken

    def _ticket(self, task: Any, guesses: deque[PendingTask]) -> PendingTask:
        if guesses and guesses[0].task == task:
            return guesses.popleft()
        self._drop(guesses)
        ticket = PendingTask(task)
        self.pool.submit(ticket)
        return ticket

    @staticmethod
    def _drop(tickets: deque[PendingTask]) -> None:
        while tickets:
            tickets.pop().wanted = False

    def _wait(self) -> PendingTask:
        timeout = self._config.timeout
        deadline = time.monotonic() + (timeout or 0)
        while not self.interrupted:
            if self._open[0].done:
                return self._open.popleft()
            if not self._config.in_order and (ticket := next((t for t in self._open if t.done), None)):
                self._open.remove(ticket)
                return ticket
            left = None if timeout is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                raise LoaderTimeout(f"DataLoader timed out after {timeout:g} seconds: {self._whereabouts()}")
            self.pool.collect(left)
        raise Interrupted("the loader was closed while it waited for a batch")

    def _whereabouts(self) -> str:
        awaited = self._open[0].task
        busy = self.pool.busy()
        culprits = [entry for entry in busy if entry[1] is awaited] or busy
        places = [f"worker {worker} is in {self._job.describe(task, place)}" for worker, task, place in culprits]
        return "; ".join(places) or f"no worker has begun {self._job.describe(awaited, -1)}; they may still be starting"
