"""Workers as processes, which are replaced when they die."""

import contextlib
import importlib
import math
import multiprocessing
import multiprocessing.connection
import os
import select
import signal
import socket
import threading
import time
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from batchline._errors import WorkerError
from batchline._workers.child import BOOTING, STARTING, serve
from batchline._workers.failure import Failure
from batchline._workers.libraries import thread_pools
from batchline._workers.numa import Binding, bindings
from batchline._workers.pickling import PickledJob, Pickler
from batchline._workers.protocol import Job, PendingTask, WorkerConfig
from batchline._workers.slots import Slots, progress_cells
from batchline._workers.transport import HELD_RESULT, MESSAGE, RELEASED, STOP, TASK, read, send

# With no more than this sent to a worker, its socket never fills, so sending never blocks.
_MOST_SENT = 64
# A worker that is told to end finishes its sample, which may hold a lock or be writing a file. The consumer waits
# only a moment for that, and leaves the rest of the wait to a thread.
_MOMENT_SECONDS, _GRACE_SECONDS = 0.2, 5.0


@dataclass(slots=True)
class _Order:
    ticket: PendingTask
    request: bytes
    deaths: int = 0


class _Child:
    """One process, and the consumer's ends of what leads to it."""

    def __init__(
        self, context: Any, config: WorkerConfig, number: int, job: Job, slots: Slots, binding: Binding | None
    ) -> None:
        self.progress = progress_cells(slots.file, line := slots.take_line())
        self.progress[1], self.progress[2] = BOOTING, 0
        self.sent: dict[int, _Order] = {}  # by slot
        self.waiting: deque[_Order] = deque()
        self.held: set[int] = set()
        self.unread = b""
        self.connection, theirs = context.Pipe()
        arguments = (PickledJob(job), config.info(number), theirs, slots.file, line, os.getpid(), binding)
        self.process = context.Process(target=serve, args=arguments, name=f"batchline-{number}", daemon=True)
        with theirs, _ctrl_c_held(context):
            thread_pools()  # found once here, and not in every fork
            self.process.start()
        self.fd = self.connection.fileno()
        os.set_blocking(self.fd, False)
        try:
            # A pipe would stay open in whatever processes the dataset has forked.
            self.death = os.pidfd_open(self.process.pid)
        except (AttributeError, OSError):
            self.death = os.dup(self.process.sentinel)

    def ends_by(self, deadline: float) -> bool:
        watch = select.poll()
        watch.register(self.death, select.POLLIN)
        return bool(watch.poll(1000 * max(0.0, deadline - time.monotonic())))

    def reap(self, deadline: float, slots: Slots) -> int:
        """Wait for the process, kill it if it takes too long, free its slots, and return its exit code."""
        if not self.ends_by(deadline):
            self.process.kill()
        self.process.join()
        self.connection.close()
        os.close(self.death)
        slots.ended.extend([*self.sent, *self.held])
        return self.process.exitcode or 0


@contextlib.contextmanager
def _ctrl_c_held(context: Any) -> Any:
    """A child inherits the mask, so Ctrl-C cannot reach it before it has chosen to ignore that."""
    if (method := context.get_start_method()) != "fork":
        # These outlive the loader, and must not inherit the mask.
        helper = "forkserver" if method == "forkserver" else "resource_tracker"
        importlib.import_module(f"multiprocessing.{helper}").ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class ProcessPool:
    """Invariant: an unfinished ticket is in exactly one child's `sent` or `waiting`, so a death loses nothing."""

    def __init__(self, config: WorkerConfig, job: Job, slots: Slots) -> None:

        self.restarts = 0
        self._config, self._job, self._slots = config, job, slots
        default = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        context = config.context or default
        self._context = multiprocessing.get_context(context) if isinstance(context, str) else context
        self._bindings = bindings(config.numa, config.count)
        self._failed_starts = [0] * config.count
        self._turn = 0
        self._pickle = Pickler()
        self._children: dict[int, _Child] = {}
        self._watch = select.poll()
        self._watched: dict[int, int] = {}
        self._alarm, self._bell = socket.socketpair()
        self._watch.register(self._alarm, select.POLLIN)
        try:
            for number in range(config.count):
                self._hire(number)
        except BaseException:
            self.close()
            raise

    def _hire(self, number: int) -> None:
        child = _Child(self._context, self._config, number, self._job, self._slots, self._bindings[number])
        self._children[number] = child
        for fd in (child.fd, child.death):
            self._watch.register(fd, select.POLLIN)
            self._watched[fd] = number

    def submit(self, ticket: PendingTask) -> None:
        number: Any = getattr(ticket.task, "worker", None)
        if number is None:
            count, least = self._config.count, math.inf
            for turn in range(self._turn, self._turn + count):
                child = self._children[turn % count]
                if (load := len(child.sent) + len(child.waiting)) < least:
                    number, least = turn % count, load
            self._turn = number + 1
        try:
            self._children[number].waiting.append(_Order(ticket, self._pickle(ticket.task)))
        except Exception as error:
            error.add_note(f"while pickling {self._job.describe(ticket.task, -1)} to send it to a worker")
            ticket.finish(Failure(error))
        self._send(number)

    def _send(self, number: int) -> None:
        child, file = self._children[number], self._slots.file
        while child.waiting and len(child.sent) < _MOST_SENT:
            order = child.waiting.popleft()
            if order.ticket.wanted:
                slot = self._slots.take(number)
                child.sent[slot] = order
                written = 0
                while written < len(order.request):
                    written += os.pwrite(file.fd, order.request[written:], slot * file.stride + written)
                with contextlib.suppress(ConnectionError):  # `collect` will find it dead
                    send(child.fd, TASK, slot, 0, written)

    def collect(self, timeout: float | None) -> None:
        dead = []
        for fd, _ in self._watch.poll(None if timeout is None else min(1000 * timeout, 2**31 - 1)):
            if (number := self._watched.get(fd)) is None:
                self._alarm.recv(4096)
            elif not self._receive(number) or fd == self._children[number].death:
                dead.append(number)
        for number in dict.fromkeys(dead):
            self._replace(number)

    def _receive(self, number: int) -> bool:
        """Take in what a child has sent, and tell whether its socket is still open."""
        child = self._children[number]
        try:
            data = os.read(child.fd, 1 << 16)
        except BlockingIOError:
            return True
        except ConnectionError:
            return False
        child.unread += data
        while len(child.unread) >= MESSAGE.size:
            kind, slot, start, stop = MESSAGE.unpack_from(child.unread)
            child.unread = child.unread[MESSAGE.size :]
            if kind == RELEASED:
                child.held.remove(slot)
                self._slots.ended.append(slot)
                continue
            ticket = child.sent.pop(slot).ticket
            self._failed_starts[number] = 0
            if kind == HELD_RESULT:
                child.held.add(slot)
            try:
                ticket.finish(read(self._slots, slot, start, stop, kind == HELD_RESULT))
            except Exception as error:
                error.add_note(f"while unpickling {self._job.describe(ticket.task, -1)} from worker {number}")
                ticket.finish(Failure(error))
        self._send(number)
        return bool(data)

    def _replace(self, number: int) -> None:
        child = self._children.pop(number)
        for fd in (child.fd, child.death):
            self._watch.unregister(fd)
            del self._watched[fd]
        news = f"DataLoader worker {number} (pid {child.process.pid}) exited unexpectedly: "
        news += _fate(child.reap(time.monotonic() + _GRACE_SECONDS, self._slots))
        place, slot, _ = child.progress
        if slot in (BOOTING, STARTING):
            self._failed_starts[number] += 1
            if self._failed_starts[number] > 1:
                raise WorkerError(
                    f"{news} while starting, for the second time. Look at worker_init_fn, and, unless workers are "
                    "forked, for code that belongs under `if __name__ == '__main__':`"
                )
        elif culprit := child.sent.get(slot):
            news += f" while loading {self._job.describe(culprit.ticket.task, place)}"
            culprit.deaths += 1
            if culprit.deaths > 1:
                whole = f" ({self._job.describe(culprit.ticket.task, -1)})" if place >= 0 else ""
                culprit.ticket.finish(Failure(WorkerError(f"{news}. The same batch{whole} has now killed two workers")))
        orders = [order for order in (*child.sent.values(), *child.waiting) if not order.ticket.done]
        self._hire(number)
        self.restarts += 1
        self._children[number].waiting.extend(orders)
        self._send(number)
        if len(orders) == len(child.sent) + len(child.waiting):
            warnings.warn(f"{news}. A new worker takes over its batches", RuntimeWarning, stacklevel=2)

    def busy(self) -> Sequence[tuple[int, Any, int]]:
        found = [(n, child.sent.get(child.progress[1]), child.progress[0]) for n, child in self._children.items()]
        return [(number, order.ticket.task, place) for number, order, place in found if order]

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._bell.send(b"!")

    def close(self) -> None:
        children, self._children = list(self._children.values()), {}
        for child in children:
            child.progress[2] = 1
            if child.progress[1] == BOOTING and self._context.get_start_method() != "fork":
                child.process.kill()  # it is still importing
            with contextlib.suppress(OSError):
                send(child.fd, STOP)
        now = time.monotonic()
        for child in children:
            if child.ends_by(now + _MOMENT_SECONDS):
                child.reap(now, self._slots)
                continue
            try:
                threading.Thread(target=child.reap, args=(now + _GRACE_SECONDS, self._slots), daemon=True).start()
            except RuntimeError:  # the interpreter is ending
                child.reap(now, self._slots)
        self._alarm.close()
        self._bell.close()


def _fate(code: int) -> str:
    if code >= 0:
        return f"it ended with exit code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else str(-code)
    hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
    return f"it is killed by signal: {signal.strsignal(-code)} ({name}{hint})"
