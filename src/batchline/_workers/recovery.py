"""What the process pool and the Ray pool share: the tasks in flight, and the policy for workers that die."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic

from batchline._errors import WorkerError
from batchline._workers.failure import Failure
from batchline._workers.limits import naming_ulimits
from batchline._workers.pickling import Pickler
from batchline._workers.protocol import Job, PendingTask, ResultT, TaskT, WorkerConfig


@dataclass(slots=True, eq=False)
class InFlight(Generic[TaskT, ResultT]):
    """A task, pickled once so that it can be sent again, and how many workers have died in it."""

    pending: PendingTask[TaskT, ResultT]
    request: bytes
    deaths: int = 0
    retried: bool = False


@dataclass(frozen=True, slots=True)
class WorkerDeath(Generic[TaskT, ResultT]):
    """What a pool knows of a dead worker. `what` starts each message about it, and `cause` ends it.

    It died while `starting`, or at `place` in the task `culprit`, or else between tasks.
    """

    worker: int
    what: str
    starting: bool
    culprit: InFlight[TaskT, ResultT] | None
    place: int = -1
    cause: str = ""


class RestartingPool(Generic[TaskT, ResultT]):
    """A dead worker is replaced, and its tasks run again. But a task, or a start, is tried only twice."""

    # What to look at when workers die while they start.
    _start_advice: str

    def __init__(self, config: WorkerConfig, job: Job[TaskT, ResultT]) -> None:
        self.restarts, self.group = 0, 1
        self._config, self._job = config, job
        self._failed_starts: dict[int, int] = {}
        self._last_restart = 0.0
        self._pickle = Pickler()

    def _spawn(self, worker: int, /) -> None:
        raise NotImplementedError

    def _enqueue(self, worker: int, tasks: list[InFlight[TaskT, ResultT]], /) -> None:
        """Queue tasks for a worker. Those of a dead one must come before any later ones."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def _closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _request(self, task: TaskT) -> bytes:
        return self._pickle(task)

    def _pickled(self, pending: PendingTask[TaskT, ResultT]) -> InFlight[TaskT, ResultT] | None:
        """The task, ready to be sent; `None` if it cannot be, and has failed."""
        try:
            return InFlight(pending, self._request(pending.task))
        except Exception as error:
            error.add_note(f"while pickling {self._job.describe(pending.task, -1)} to send it to a worker")
            pending.finish(Failure(error))
            return None

    def _finish(self, worker: int, task: InFlight[TaskT, ResultT], unpack: Callable[[], ResultT | Failure]) -> None:
        self._failed_starts[worker] = 0
        try:
            task.pending.finish(unpack())
        except Exception as error:
            error.add_note(f"while unpickling {self._job.describe(task.pending.task, -1)} from worker {worker}")
            task.pending.finish(Failure(error))

    def _restart(self, death: WorkerDeath[TaskT, ResultT], unanswered: Iterable[InFlight[TaskT, ResultT]]) -> None:
        what, culprit, cause = death.what, death.culprit, death.cause and f". {death.cause}"
        if death.starting:
            self._failed_starts[death.worker] = self._failed_starts.get(death.worker, 0) + 1
            if self._failed_starts[death.worker] > 1:
                raise WorkerError(f"{what} while starting, for the second time. {self._start_advice}{cause}")
        elif culprit is not None:
            what += f" while loading {self._job.describe(culprit.pending.task, death.place)}"
            culprit.deaths += 1
            if culprit.deaths > 1:
                whole = f" ({self._job.describe(culprit.pending.task, -1)})" if death.place >= 0 else ""
                error = WorkerError(f"{what}. The same batch{whole} has now killed two workers{cause}")
                culprit.pending.finish(Failure(error))
        with naming_ulimits("replacing a dead worker"):
            self._spawn(death.worker)
        self.restarts += 1
        self._last_restart = time.monotonic()
        again = [task for task in unanswered if not task.pending.done]
        for task in again:
            task.retried = True
        self._enqueue(death.worker, again)
        if culprit is None or not culprit.pending.done:
            warnings.warn(f"{what}. A new worker takes over its batches{cause}", RuntimeWarning, stacklevel=2)
