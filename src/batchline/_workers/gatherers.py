"""Workers as native threads, for a job that does nothing but gather rows."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from batchline._native.core import Gather, Gatherers
from batchline._workers.failure import Failure
from batchline._workers.protocol import PendingTask, WorkerConfig

# Gives a task's gather and its rows; and makes the task's result from what was gathered.
Gathering = tuple[Callable[[Any], tuple[Gather, Any]], Callable[[Any, Any], Any]]


class GatherPool:
    restarts = 0

    def __init__(self, config: WorkerConfig, gathering: Gathering) -> None:
        self._before, self._after = gathering
        self._threads = Gatherers(config.count)
        self._tickets: deque[PendingTask] = deque()

    def submit(self, ticket: PendingTask) -> None:
        try:
            self._threads.submit(*self._before(ticket.task))
        except Exception as error:
            ticket.finish(Failure(error))
        else:
            self._tickets.append(ticket)

    def collect(self, timeout: float | None) -> None:
        ticket = self._tickets.popleft()
        ticket.finish(self._after(ticket.task, self._threads.take()))

    def busy(self) -> Sequence[tuple[int, Any, int]]:
        return ()

    def wake(self) -> None:
        """A wait here lasts one gather, and ends by itself."""

    def close(self) -> None:
        self._threads.close()
