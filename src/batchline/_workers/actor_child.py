"""The life of a Ray actor, and the form in which its results travel."""

import pickle
import threading
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from batchline._context.running import WorkerInfo, progress_cells, running
from batchline._native.core import empty
from batchline._native.process import keep_freed_memory
from batchline._workers.failure import Failure
from batchline._workers.libraries import ask_for_one_thread, hold_to_one_thread
from batchline._workers.pickling import Pickler, short_dtype
from batchline._workers.protocol import Job

# A pickle, and the bytes of its large arrays, which Ray moves without looking into them.
Packet: TypeAlias = tuple[bytes, list[NDArray[np.uint8]]]

_INLINE_BELOW = 16 << 10


class Worker:
    """`start` and `run` take their turns in one thread. `where` has another, so that it answers during a task."""

    def __init__(self, info: WorkerInfo) -> None:
        self._info = info
        self._progress = progress_cells()
        self._pack = _Packer().pack
        self._serial: int | None = None
        self._job: Job | Failure

    def start(self, parcel: bytes) -> None:
        running.worker = self._info
        keep_freed_memory()
        try:
            ask_for_one_thread()
            self._job = pickle.loads(parcel).open()
            hold_to_one_thread()
            self._job.start(self._info, True)
        except BaseException as error:
            error.add_note(f"while starting worker {self._info.id}")
            if isinstance(error, ImportError):
                error.add_note("every node of the Ray cluster needs the dataset's modules; see Ray's runtime_env")
            self._job = Failure(error)

    def run(self, serial: int, request: bytes) -> Packet:
        if isinstance(job := self._job, Failure):
            return self._pack(job)
        running.worker, running.progress = self._info, self._progress
        self._progress[0], self._serial = -1, serial
        try:
            task = pickle.loads(request)
            result = job(task)
            try:
                return self._pack(result)
            except Exception as error:
                error.add_note(f"while pickling {job.describe(task, -1)} to send it from a worker")
                raise
        except BaseException as error:
            return self._pack(Failure(error))
        finally:
            self._serial = None

    def where(self) -> tuple[int | None, int]:
        """The serial number of the running task, and the place in it."""
        return self._serial, self._progress[0]


class _Packer(Pickler):
    def __init__(self) -> None:
        super().__init__()
        self._arrays: list[NDArray[np.uint8]] = []

    def _with(self, pickler: pickle.Pickler, value: Any) -> bytes:
        self._arrays = []  # also those of an attempt that was given up
        return super()._with(pickler, value)

    def reduce_array(self, array: Any) -> tuple[Any, ...]:
        if array.nbytes < _INLINE_BELOW:
            return super().reduce_array(array)
        self._arrays.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return _copied, (len(self._arrays) - 1, short_dtype(array.dtype), array.shape)

    def pack(self, result: Any) -> Packet:
        return self(result), self._arrays


_unpacking = threading.local()


def _copied(number: int, dtype: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    """Ray's store is read-only, and a batch that the consumer keeps would take up room in it."""
    array = empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = _unpacking.arrays[number]
    return array


def unpack(packet: Packet) -> Any:
    pickled, _unpacking.arrays = packet
    try:
        return pickle.loads(pickled)
    finally:
        del _unpacking.arrays
