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
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Generic, cast

from batchline._context.running import HEARTBEAT, PLACE, SLOT, STOP, WorkerInfo
from batchline._native.process import pidfd_open
from batchline._workers.child import BOOTING, GROUP_MICROSECONDS, STARTING, serve
from batchline._workers.libraries import thread_pools
from batchline._workers.limits import ulimits
from batchline._workers.numa import Binding, bindings
from batchline._workers.pickling import PickledJob
from batchline._workers.protocol import Job, PendingTask, ResultT, TaskT, WorkerConfig
from batchline._workers.recovery import InFlight, RestartingPool, WorkerDeath
from batchline._workers.slots import Slots, shared_progress_cells
from batchline._workers.start_method import default_start_method
from batchline._workers.transport import HELD_RESULT, MESSAGE, RELEASED, SHUTDOWN, TASK, read, send

if TYPE_CHECKING:
    from multiprocessing.context import DefaultContext

# With no more than this sent to a worker, its socket never fills, so sending never blocks.
_MOST_SENT = 64
# The size of a group is chosen anew after this many results. It has at most so many bytes, and makes each worker's
# queue at most so deep.
_RESULTS_PER_CHOICE, _GROUP_BYTES, _DEEPEST = 32, 4 << 20, 32
# A worker that is told to end finishes its sample, which may hold a lock or be writing a file. The consumer waits
# only a moment for that, and leaves the rest of the wait to a thread.
_MOMENT_SECONDS, _GRACE_SECONDS = 0.2, 5.0
_LIMITS_THAT_KILL: dict[int, list[str]] = {
    signal.SIGKILL: ["-t"],
    signal.SIGXCPU: ["-t"],
    signal.SIGXFSZ: ["-f"],
    signal.SIGABRT: ["-v", "-d"],
}


class _Child(Generic[TaskT, ResultT]):
    """One process, and the consumer's ends of what leads to it."""

    def __init__(
        self,
        context: "DefaultContext",
        info: WorkerInfo,
        job: Job[TaskT, ResultT],
        slots: Slots,
        binding: Binding | None,
    ) -> None:
        self.progress = shared_progress_cells(slots.file, line := slots.take_line())
        self.progress[SLOT], self.progress[STOP] = BOOTING, 0
        self.sent: dict[int, InFlight[TaskT, ResultT]] = {}  # by slot
        self.waiting: deque[InFlight[TaskT, ResultT]] = deque()
        self.held: set[int] = set()
        self.unread = b""
        self.connection, theirs = context.Pipe()
        arguments = (PickledJob(job), info, theirs, slots.file, line, os.getpid(), binding)
        self.process = context.Process(target=serve, args=arguments, name=f"batchline-{info.id}", daemon=True)
        with theirs, _ctrl_c_held(context):
            thread_pools()  # found once here, and not in every fork
            self.process.start()
        self.fd = self.connection.fileno()
        os.set_blocking(self.fd, False)
        try:
            # A pipe would stay open in whatever processes the dataset has forked.
            self.death = pidfd_open(self.process.pid or 0)
        except OSError:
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
        slots.released.extend([*self.sent, *self.held])
        return self.process.exitcode or 0


@contextlib.contextmanager
def _ctrl_c_held(context: "DefaultContext") -> Iterator[None]:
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


class ProcessPool(RestartingPool[TaskT, ResultT]):
    """Invariant: an unfinished task is in exactly one child's `sent` or `waiting`, so a death loses nothing."""

    _start_advice = (
        "Look at worker_init_fn, and, unless workers are forked, for code that belongs under "
        "`if __name__ == '__main__':`"
    )

    def __init__(self, config: WorkerConfig, job: Job[TaskT, ResultT], slots: Slots) -> None:
        super().__init__(config, job)
        self._slots = slots
        given = config.context or default_start_method()
        self._context = cast("DefaultContext", multiprocessing.get_context(given) if isinstance(given, str) else given)
        self._next_worker = 0
        self._measured: list[tuple[int, int]] = []  # each result's microseconds and bytes, since the group was chosen
        self._children: dict[int, _Child[TaskT, ResultT]] = {}
        self._watch = select.poll()
        self._watched: dict[int, int] = {}
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._watch.register(self._wake_reader, select.POLLIN)
        self.resize(config)

    def resize(self, config: WorkerConfig) -> None:
        """Start or end workers to reach another count. None may have a task that is still wanted."""
        with self._closed_on_failure():
            self._config, self._bindings, self.group = config, bindings(config.numa, config.count), 1
            self._slots.keep_idle(config.depth + config.count + 2)
            self._end([self._forget(number) for number in range(config.count, len(self._children))])
            for number in range(len(self._children), config.count):
                self._spawn(number)

    def _forget(self, number: int) -> _Child[TaskT, ResultT]:
        child = self._children.pop(number)
        for fd in (child.fd, child.death):
            self._watch.unregister(fd)
            del self._watched[fd]
        return child

    def _spawn(self, number: int) -> None:
        child = _Child(self._context, self._config.info(number), self._job, self._slots, self._bindings[number])
        self._children[number] = child
        for fd in (child.fd, child.death):
            self._watch.register(fd, select.POLLIN)
            self._watched[fd] = number

    def submit(self, pending: PendingTask[TaskT, ResultT]) -> None:
        if (task := self._pickled(pending)) is not None:
            number = pending.task.worker
            self._enqueue(self._least_loaded() if number is None else number, [task])

    def _request(self, task: TaskT) -> bytes:
        self._slots.file.check_size(len(request := self._pickle(task)))
        return request

    def _least_loaded(self) -> int:
        """Among equals, the workers take turns."""
        count, number, least = self._config.count, 0, math.inf
        for turn in range(self._next_worker, self._next_worker + count):
            child = self._children[turn % count]
            if (load := len(child.sent) + len(child.waiting)) < least:
                number, least = turn % count, load
        self._next_worker = number + 1
        return number

    def _enqueue(self, number: int, tasks: list[InFlight[TaskT, ResultT]]) -> None:
        self._children[number].waiting.extend(tasks)
        self._send(number)

    def _send(self, number: int) -> None:
        child, file = self._children[number], self._slots.file
        while child.waiting and len(child.sent) < _MOST_SENT:
            task = child.waiting.popleft()
            if task.pending.wanted:
                slot = self._slots.take(number)
                child.sent[slot] = task
                written = 0
                while written < len(task.request):
                    written += os.pwrite(file.fd, task.request[written:], slot * file.stride + written)
                with contextlib.suppress(ConnectionError):  # `collect` will find it dead
                    send(child.fd, TASK, slot, 0, written, self.group)

    def collect(self, timeout: float | None) -> None:
        dead = []
        for fd, _ in self._watch.poll(None if timeout is None else min(1000 * timeout, 2**31 - 1)):
            if (number := self._watched.get(fd)) is None:
                self._wake_reader.recv(4096)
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
            kind, slot, start, stop, microseconds = MESSAGE.unpack_from(child.unread)
            child.unread = child.unread[MESSAGE.size :]
            if kind == RELEASED:
                child.held.remove(slot)
                self._slots.released.append(slot)
                continue
            if held := kind == HELD_RESULT:
                child.held.add(slot)
            self._finish(number, child.sent.pop(slot), partial(read, self._slots, slot, start, stop, held))
            if self._config.groups:
                self._measured.append((microseconds, stop))
        if len(self._measured) >= _RESULTS_PER_CHOICE:
            self._choose_group()
        self._send(number)
        return bool(data)

    def _choose_group(self) -> None:
        microseconds, sizes = zip(*self._measured, strict=True)
        self._measured.clear()
        fit = min(GROUP_MICROSECONDS // (sorted(microseconds)[len(sizes) // 2] + 1), _GROUP_BYTES // max(sizes))
        group = max(1, min(_DEEPEST // self._config.prefetch_factor, fit))
        if self._slots.keep_idle(self._config.depth * group + self._config.count + 2):
            self.group = group

    def _replace(self, number: int) -> None:
        child = self._forget(number)
        how = _how_it_ended(child.reap(time.monotonic() + _GRACE_SECONDS, self._slots))
        what = f"DataLoader worker {number} (pid {child.process.pid}) exited unexpectedly: {how}"
        slot = child.progress[SLOT]
        death = WorkerDeath(number, what, slot in (BOOTING, STARTING), child.sent.get(slot), child.progress[PLACE])
        self._restart(death, (*child.sent.values(), *child.waiting))

    def busy(self) -> Sequence[tuple[int, TaskT, int]]:
        return [
            (number, task.pending.task, child.progress[PLACE])
            for number, child in self._children.items()
            if (task := child.sent.get(child.progress[SLOT]))
        ]

    def last_heartbeat(self) -> float:
        return max([self._last_restart, *(child.progress[HEARTBEAT] / 1e9 for child in self._children.values())])

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._wake_writer.send(b"!")

    def close(self) -> None:
        children, self._children = list(self._children.values()), {}
        self._end(children)
        self._wake_reader.close()
        self._wake_writer.close()

    def _end(self, children: list[_Child[TaskT, ResultT]]) -> None:
        for child in children:
            child.progress[STOP] = 1
            if child.progress[SLOT] == BOOTING and self._context.get_start_method() != "fork":
                child.process.kill()  # it is still importing
            with contextlib.suppress(OSError):
                send(child.fd, SHUTDOWN)
        now = time.monotonic()
        for child in children:
            if child.ends_by(now + _MOMENT_SECONDS):
                child.reap(now, self._slots)
                continue
            try:
                threading.Thread(target=child.reap, args=(now + _GRACE_SECONDS, self._slots), daemon=True).start()
            except RuntimeError:  # the interpreter is ending
                child.reap(now, self._slots)


def _how_it_ended(code: int) -> str:
    if code >= 0:
        return f"it ended with exit code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else str(-code)
    hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
    if limits := ulimits(*_LIMITS_THAT_KILL.get(-code, ())):
        hint += f"; {limits}"
    return f"it is killed by signal: {signal.strsignal(-code)} ({name}{hint})"
