"""What passes between the loader and a pool of workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from batchline._context.running import WorkerInfo
from batchline._errors import Error
from batchline._workers.numa import Numa


class Job(Protocol):
    """The function that workers compute. Each process gets a copy; threads share it.

    A task is any picklable object. One with a `worker` attribute other than `None` runs on that worker, after the
    tasks that went there before it. A job that only gathers rows may say how in an attribute `gathering`.
    """

    def start(self, info: WorkerInfo, own_process: bool) -> None:
        """Called in each worker before its first task."""

    def __call__(self, task: Any, /) -> Any: ...

    def describe(self, task: Any, place: int) -> str:
        """The sample at `place` in the task (as in `running.progress`), or the whole task if that is -1."""


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    """The workers to run. With a `count` of 0, tasks run in the caller's thread."""

    count: int
    backend: str = "threads"
    prefetch_factor: int = 2
    persistent: bool = False
    timeout: float | None = None
    context: Any = None
    numa: Numa | None = None
    rank: int = 0
    world_size: int = 1
    in_order: bool = True

    @property
    def depth(self) -> int:
        return self.count * self.prefetch_factor

    def info(self, worker: int) -> WorkerInfo:
        return WorkerInfo(worker, self.count, self.rank, self.world_size)


class PendingTask:
    """A task on its way. Its `result` is what the job returned, or a `Failure`."""

    __slots__ = ("done", "result", "task", "wanted")

    def __init__(self, task: Any) -> None:
        self.task = task
        self.result: Any = None
        self.done = False
        self.wanted = True

    def finish(self, result: Any) -> None:
        self.result, self.done = result, True


class Interrupted(Error):
    """A wait was ended from another thread."""


class Pool(Protocol):
    """Running workers. One thread at a time drives a pool; only `wake` may come from another."""

    restarts: int

    def submit(self, ticket: PendingTask) -> None:
        """Hand a task over, without blocking."""

    def collect(self, timeout: float | None) -> None:
        """Wait until something happens, the timeout passes or `wake` is called; finish the tickets that are ready."""

    def busy(self) -> Sequence[tuple[int, Any, int]]:
        """For each worker that is in a task: its number, the task and the place in it."""

    def wake(self) -> None: ...

    def close(self) -> None:
        """End the workers promptly, whatever they are doing. It may be called twice."""
