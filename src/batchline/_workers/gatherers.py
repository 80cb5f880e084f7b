"""Workers as native threads, for a job that does nothing but gather rows."""

from collections import deque
from collections.abc import Sequence
from typing import Generic

from batchline._native.core import Gatherers
from batchline._workers.failure import Failure
from batchline._workers.protocol import PendingTask, ResultT, TaskGathering, TaskT, WorkerConfig

# The consumer gathers too while it waits. With quick gathers, the threads would empty a short queue meanwhile.
_CHEAP_SECONDS, _CHEAP_GROUP = 3e-4, 4


class GatherPool(Generic[TaskT, ResultT]):
    restarts = 0

    def __init__(self, config: WorkerConfig, gathering: TaskGathering[TaskT, ResultT]) -> None:
        self._before, self._after = gathering
        self.group, self._cheap_group = 1, _CHEAP_GROUP if config.groups else 1
        self._threads = Gatherers(config.count)
        self._pending: deque[PendingTask[TaskT, ResultT]] = deque()

    def submit(self, pending: PendingTask[TaskT, ResultT]) -> None:
        try:
            self._threads.submit(*self._before(pending.task))
        except Exception as error:
            pending.finish(Failure(error))
        else:
            self._pending.append(pending)

    def collect(self, timeout: float | None) -> None:
        pending = self._pending.popleft()
        rows, seconds = self._threads.take()
        self.group = self._cheap_group if seconds < _CHEAP_SECONDS else 1
        pending.finish(self._after(pending.task, rows, seconds))

    def busy(self) -> Sequence[tuple[int, TaskT, int]]:
        return ()

    def last_heartbeat(self) -> float:
        return 0.0

    def wake(self) -> None:
        """A wait here lasts one gather, and ends by itself."""

    def close(self) -> None:
        self._threads.close()
