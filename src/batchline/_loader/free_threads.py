"""The user's functions on threads, where Python has no GIL and the batches are sure to be those of processes."""

import threading

import numpy as np

from batchline._context.running import WorkerInfo
from batchline._loader.job import IndexedJob
from batchline._loader.producer import Loaded
from batchline._order.plan import Task
from batchline._sources.dataset import walk
from batchline._sources.packed import Packed
from batchline._workers.isolation import SharedState, isolated


def can_isolate(job: IndexedJob) -> bool:
    if job.source.runs_user_code or any(map(_holds_objects, walk(job.dataset))):
        return False
    try:
        isolated(job.processing.specs)
    except SharedState:
        return False
    return True


def _holds_objects(part: object) -> bool:
    """Their methods may be the user's code, whatever their names."""
    return isinstance(part, list | tuple | Packed) or (isinstance(part, np.ndarray) and part.dtype.hasobject)


class IsolatedJob:
    """Each thread has its own copy of the functions, with their variables as they were when this was made."""

    gathering = None

    def __init__(self, job: IndexedJob) -> None:
        self._job, self._specs = job, isolated(job.processing.specs)
        self._this_thread = threading.local()

    def __eq__(self, other: object) -> bool:
        """Persistent workers go on with the copies that they have."""
        return isinstance(other, IsolatedJob) and other._job is self._job

    def start(self, info: WorkerInfo, own_process: bool) -> None:
        processing = self._job.processing.with_specs(*isolated(self._specs))
        self._this_thread.job = IndexedJob(self._job.dataset, processing, seeded=False, worker_init_fn=None)

    def __call__(self, task: Task) -> Loaded:
        return getattr(self._this_thread, "job", self._job)(task)  # "adaptive" may also load with no workers

    def describe(self, task: Task, place: int) -> str:
        return self._job.describe(task, place)
