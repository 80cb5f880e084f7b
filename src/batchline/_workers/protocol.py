"""What passes between the loader and a pool of workers."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Protocol, TypeAlias, TypeVar

import numpy as np

from batchline._context.running import WorkerInfo
from batchline._errors import Error
from batchline._native.core import Gather
from batchline._workers.failure import Failure
from batchline._workers.numa import Numa

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext

    from numpy.typing import ArrayLike


def is_free_threaded() -> bool:
    """Asked for each pass, since importing an extension module can turn the GIL on."""
    return sys.version_info >= (3, 13) and not sys._is_gil_enabled()


class WorkerTask(Protocol):
    """What a job is given. It must be picklable unless the workers are threads."""

    @property
    def worker(self) -> int | None:
        """The worker that must run it, after the tasks that went there before it; `None` if any may."""


T = TypeVar("T")
TaskT = TypeVar("TaskT", bound=WorkerTask)
ResultT = TypeVar("ResultT")
TaskT_contra = TypeVar("TaskT_contra", bound=WorkerTask, contravariant=True)
ResultT_co = TypeVar("ResultT_co", covariant=True)

# Gives a task's gather and its rows; and makes the task's result from what was gathered, and in what time.
TaskGathering: TypeAlias = tuple[
    Callable[[TaskT], tuple[Gather, "ArrayLike"]], Callable[[TaskT, tuple[np.ndarray, ...], float], ResultT]
]


class AnyWorker(Generic[T]):
    """Makes a task of any value."""

    worker = None

    def __init__(self, value: T) -> None:
        self.value = value


class Job(Protocol[TaskT_contra, ResultT_co]):
    """The function that workers compute. Each process gets a copy; threads share it."""

    @property
    def gathering(self) -> TaskGathering[TaskT_contra, ResultT_co] | None:
        """How native threads can do the job, if it does nothing but gather rows."""

    def start(self, info: WorkerInfo, own_process: bool) -> None:
        """Called in each worker before its first task."""

    def __call__(self, task: TaskT_contra, /) -> ResultT_co: ...

    def describe(self, task: TaskT_contra, place: int) -> str:
        """The sample at `place` in the task (as in `running.progress`), or the whole task if that is -1."""


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    """The workers to run. With a `count` of 0, tasks run in the caller's thread."""

    count: int
    backend: str = "threads"
    prefetch_factor: int = 2
    persistent: bool = False
    timeout: float | None = None
    context: "str | BaseContext | None" = None
    numa: Numa | None = None
    rank: int = 0
    world_size: int = 1
    in_order: bool = True
    adaptive: bool = False  # whether `count` changes as the loader runs
    groups: bool = False  # whether a pool may have cheap tasks done, and answered, several at a time

    @property
    def depth(self) -> int:
        return self.count * self.prefetch_factor

    def info(self, worker: int) -> WorkerInfo:
        return WorkerInfo(worker, self.count, self.rank, self.world_size)


class PendingTask(Generic[TaskT, ResultT]):
    """A task on its way. Once it is `done`, `result` is what the job returned, or a `Failure`."""

    __slots__ = ("done", "result", "task", "wanted")

    result: ResultT | Failure

    def __init__(self, task: TaskT) -> None:
        self.task = task
        self.done = False
        self.wanted = True

    def finish(self, result: ResultT | Failure) -> None:
        self.result, self.done = result, True


class Interrupted(Error):
    """A wait was ended from another thread."""


class Pool(Protocol[TaskT, ResultT]):
    """Running workers. One thread at a time drives a pool; only `wake` may come from another."""

    restarts: int
    group: int  # how many tasks a worker does before it answers. The queue is that many times as deep.

    def submit(self, pending: PendingTask[TaskT, ResultT]) -> None:
        """Queue a task, without blocking."""

    def collect(self, timeout: float | None) -> None:
        """Wait until something happens, the timeout passes or `wake` is called; finish the tasks that are ready."""

    def busy(self) -> Sequence[tuple[int, TaskT, int]]:
        """For each worker that is in a task: its number, the task and the place in it."""

    def last_heartbeat(self) -> float:
        """When, by `time.monotonic()`, a worker last called `heartbeat()`; 0 if none has."""

    def wake(self) -> None: ...

    def close(self) -> None:
        """End the workers promptly, whatever they are doing. It may be called twice."""
