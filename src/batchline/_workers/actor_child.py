"""The life of a Ray actor, and the form in which its results travel."""

import math
import pickle
import threading
import time
from typing import Generic, TypeAlias

import numpy as np
from numpy.typing import NDArray

from batchline._context.running import HEARTBEAT, PLACE, WorkerInfo, progress_cells, running
from batchline._native.core import empty
from batchline._native.process import keep_freed_memory
from batchline._types import Batch
from batchline._workers.executor import Executor
from batchline._workers.pickling import INLINE_BELOW, Pickler, Reduced, short_dtype
from batchline._workers.protocol import Job, ResultT, TaskT

# A pickle, and the bytes of its large arrays, which Ray moves without looking into them.
PackedResult: TypeAlias = tuple[bytes, list[NDArray[np.uint8]]]


class ActorWorker(Generic[TaskT, ResultT]):
    """`start` and `run` take their turns in one thread. `status` has another, so that it answers during a task."""

    def __init__(self, info: WorkerInfo) -> None:
        self._info = info
        self._progress = progress_cells()
        self._pack = _Packer().pack
        self._serial: int | None = None

    def start(self, pickled_job: bytes) -> None:
        running.worker = self._info
        keep_freed_memory()

        def open_job() -> Job[TaskT, ResultT]:
            try:
                return pickle.loads(pickled_job).open()
            except ImportError as error:
                error.add_note("every node of the Ray cluster needs the dataset's modules; see Ray's runtime_env")
                raise

        self._executor = Executor(self._info, open_job)

    def run(self, serial: int, request: bytes) -> PackedResult:
        running.worker, running.progress = self._info, self._progress
        self._progress[PLACE], self._serial = -1, serial
        try:
            return self._executor.answer(request, self._pack)
        finally:
            self._serial = None

    def status(self) -> tuple[int | None, int, float]:
        """The serial number of the running task, the place in it, and the seconds since the last heartbeat."""
        beat = self._progress[HEARTBEAT]
        return self._serial, self._progress[PLACE], time.monotonic() - beat / 1e9 if beat else math.inf


class _Packer(Pickler):
    def __init__(self) -> None:
        super().__init__()
        self._arrays: list[NDArray[np.uint8]] = []

    def _with(self, pickler: pickle.Pickler, value: object) -> bytes:
        self._arrays = []  # also those of an attempt that was given up
        return super()._with(pickler, value)

    def reduce_array(self, array: np.ndarray) -> Reduced:
        if array.nbytes < INLINE_BELOW:
            return super().reduce_array(array)
        self._arrays.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return _copied, (len(self._arrays) - 1, short_dtype(array.dtype), array.shape)

    def pack(self, result: object) -> PackedResult:
        return self(result), self._arrays


_unpacking = threading.local()


def _copied(number: int, dtype: str | np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """Ray's store is read-only, and a batch that the consumer keeps would take up room in it."""
    array = empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = _unpacking.arrays[number]
    return array


def unpack(packed: PackedResult) -> Batch:
    pickled, _unpacking.arrays = packed
    try:
        return pickle.loads(pickled)
    finally:
        del _unpacking.arrays
