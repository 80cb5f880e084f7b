"""Workers as threads."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from batchline._context.running import progress_cells, running
from batchline._errors import WorkerError
from batchline._workers.failure import Failure
from batchline._workers.numa import Binding, bindings
from batchline._workers.protocol import Job, PendingTask, WorkerConfig

# A thread cannot be killed. One that is still in a task after this long is left to finish it and end by itself.
_GRACE_SECONDS = 0.05


class ThreadPool:
    restarts = 0

    def __init__(self, config: WorkerConfig, job: Job) -> None:
        self._job = job
        # Invariant: a ticket is in one queue, in `_current`, or in `_finished`; only the consumer finishes it.
        self._changed = threading.Condition(threading.Lock())
        self._anyone: deque[PendingTask] = deque()
        self._pinned: list[deque[PendingTask]] = [deque() for _ in range(config.count)]
        self._finished: queue.SimpleQueue[tuple[PendingTask, Any] | None] = queue.SimpleQueue()
        self._current: list[PendingTask | None] = [None] * config.count
        self._progress = [progress_cells() for _ in range(config.count)]
        self._closed = False
        self._threads = [
            threading.Thread(
                target=self._serve, args=(config, worker, binding), name=f"batchline-{worker}", daemon=True
            )
            for worker, binding in enumerate(bindings(config.numa, config.count))
        ]
        for thread in self._threads:
            thread.start()

    def _serve(self, config: WorkerConfig, worker: int, binding: Binding | None) -> None:
        running.worker, running.progress = config.info(worker), self._progress[worker]
        running.shares_globals = True
        broken: list[Failure] = []
        try:
            if binding:
                binding.apply()
            self._job.start(config.info(worker), False)
        except BaseException as error:
            error.add_note(f"while starting worker {worker}")
            broken.append(Failure(error))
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
            ticket = (mine or self._anyone).popleft()
        if ticket.wanted:
            self._progress[worker][0], self._current[worker] = -1, ticket
            try:
                if not (started or broken):
                    raise WorkerError(f"worker {worker} could not start")
                # The first error is given away, since its traceback will come to hold the workers.
                self._finished.put((ticket, self._job(ticket.task) if started else broken.pop()))
            except BaseException as error:
                if not self._closed:
                    self._finished.put((ticket, Failure(error)))
            self._current[worker] = None
        return True

    def submit(self, ticket: PendingTask) -> None:
        worker = getattr(ticket.task, "worker", None)
        with self._changed:
            (self._anyone if worker is None else self._pinned[worker]).append(ticket)
            self._changed.notify(1 if worker is None else len(self._threads))

    def collect(self, timeout: float | None) -> None:
        with contextlib.suppress(queue.Empty):
            if finished := self._finished.get(timeout=timeout):
                finished[0].finish(finished[1])

    def busy(self) -> Sequence[tuple[int, Any, int]]:
        return [(w, ticket.task, self._progress[w][0]) for w, ticket in enumerate(list(self._current)) if ticket]

    def wake(self) -> None:
        self._finished.put(None)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for cells in self._progress:
            cells[2] = 1
        if threading.current_thread() in self._threads:
            # The garbage collector has run a finalizer in a worker, which may hold the lock.
            threading.Thread(target=self._dismiss, daemon=True).start()
        else:
            self._dismiss()

    def _dismiss(self) -> None:
        with self._changed:
            self._changed.notify_all()
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
