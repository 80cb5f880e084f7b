"""Workers as threads."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Generic

from batchline._context.running import HEARTBEAT, PLACE, STOP, progress_cells, running
from batchline._errors import WorkerError
from batchline._workers.failure import Failure, failed_start
from batchline._workers.numa import Binding, bindings
from batchline._workers.protocol import Job, PendingTask, ResultT, TaskT, WorkerConfig

# A thread cannot be killed. One that is still in a task after this long is left to finish it and end by itself.
_GRACE_SECONDS = 0.05


class ThreadPool(Generic[TaskT, ResultT]):
    restarts = 0
    group = 1

    def __init__(self, config: WorkerConfig, job: Job[TaskT, ResultT]) -> None:
        self._job = job
        # Invariant: a task is in one queue, in `_current`, or in `_finished`; only the consumer finishes it.
        self._changed = threading.Condition(threading.Lock())
        self._anyone: deque[PendingTask[TaskT, ResultT]] = deque()
        self._pinned: list[deque[PendingTask[TaskT, ResultT]]] = [deque() for _ in range(config.count)]
        self._finished: queue.SimpleQueue[tuple[PendingTask[TaskT, ResultT], ResultT | Failure] | None] = (
            queue.SimpleQueue()
        )
        self._current: list[PendingTask[TaskT, ResultT] | None] = [None] * config.count
        self._progress = [progress_cells() for _ in range(config.count)]
        self._closed = False
        self._threads: list[threading.Thread] = []
        try:
            for worker, binding in enumerate(bindings(config.numa, config.count)):
                arguments = (config, worker, binding)
                thread = threading.Thread(target=self._serve, args=arguments, name=f"batchline-{worker}", daemon=True)
                thread.start()
                self._threads.append(thread)
        except BaseException:
            self.close()
            raise

    def _serve(self, config: WorkerConfig, worker: int, binding: Binding | None) -> None:
        running.worker, running.progress = config.info(worker), self._progress[worker]
        running.shares_globals = True
        broken: list[Failure] = []
        try:
            if binding:
                binding.apply()
            self._job.start(config.info(worker), False)
        except BaseException as error:
            broken.append(failed_start(error, worker))
        started = not broken
        while self._work(worker, started, broken):
            pass

    def _work(self, worker: int, started: bool, broken: list[Failure]) -> bool:
        mine = self._pinned[worker]
        with self._changed:
            while not (self._closed or mine or self._anyone):
                self._changed.wait()
            if self._closed:
                return False
            pending = (mine or self._anyone).popleft()
        if pending.wanted:
            self._progress[worker][PLACE], self._current[worker] = -1, pending
            try:
                if not (started or broken):
                    raise WorkerError(f"worker {worker} could not start")
                # The first error is given away, since its traceback will come to hold the workers.
                self._finished.put((pending, self._job(pending.task) if started else broken.pop()))
            except BaseException as error:
                if not self._closed:
                    self._finished.put((pending, Failure(error)))
            self._current[worker] = None
        return True

    def submit(self, pending: PendingTask[TaskT, ResultT]) -> None:
        worker = pending.task.worker
        with self._changed:
            (self._anyone if worker is None else self._pinned[worker]).append(pending)
            self._changed.notify(1 if worker is None else len(self._threads))

    def collect(self, timeout: float | None) -> None:
        with contextlib.suppress(queue.Empty):
            if finished := self._finished.get(timeout=timeout):
                finished[0].finish(finished[1])

    def busy(self) -> Sequence[tuple[int, TaskT, int]]:
        return [(w, pending.task, self._progress[w][PLACE]) for w, pending in enumerate(list(self._current)) if pending]

    def last_heartbeat(self) -> float:
        return max(cells[HEARTBEAT] for cells in self._progress) / 1e9

    def wake(self) -> None:
        self._finished.put(None)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for cells in self._progress:
            cells[STOP] = 1
        if threading.current_thread() in self._threads:
            # The garbage collector has run a finalizer in a worker, which may hold the lock.
            threading.Thread(target=self._join, daemon=True).start()
        else:
            self._join()

    def _join(self) -> None:
        with self._changed:
            self._changed.notify_all()
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
