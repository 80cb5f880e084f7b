"""How a worker in a process of its own starts its job and answers a task, whatever carries the messages."""

import pickle
from collections.abc import Callable
from typing import Generic

import numpy as np

from batchline._context.running import WorkerInfo
from batchline._native.core import swap_allocator
from batchline._workers.failure import Failure, failed_start
from batchline._workers.libraries import ask_for_one_thread, hold_to_one_thread
from batchline._workers.protocol import Job, ResultT, T, TaskT


class Executor(Generic[TaskT, ResultT]):
    """If the job cannot start, that error is the answer to every task."""

    def __init__(self, info: WorkerInfo, open_job: Callable[[], Job[TaskT, ResultT]]) -> None:
        self._job: Job[TaskT, ResultT] | Failure
        try:
            ask_for_one_thread()
            self._job = open_job()
            hold_to_one_thread()
            self._job.start(info, True)
        except BaseException as error:
            self._job = failed_start(error, info.id)

    def answer(
        self,
        request: bytes,
        pack: Callable[[ResultT | Failure], T],
        allocator: Callable[[int], np.ndarray] | None = None,
    ) -> T:
        """The packed result of a pickled task, or its `Failure`. The batch's arrays come from `allocator`."""
        if isinstance(job := self._job, Failure):
            return pack(job)
        try:
            task = pickle.loads(request)
            swap_allocator(allocator)
            try:
                result = job(task)
            finally:
                swap_allocator(None)
            try:
                return pack(result)
            except Exception as error:
                error.add_note(f"while pickling {job.describe(task, -1)} to send it from a worker")
                raise
        except BaseException as error:
            return pack(Failure(error))
