"""The life of a process worker."""

import contextlib
import gc
import os
import signal
import sys
import time
from multiprocessing.connection import Connection

from batchline._context.running import PLACE, SLOT, STOP, WorkerInfo, running
from batchline._native.process import exit_with, keep_freed_memory
from batchline._workers.executor import Executor
from batchline._workers.numa import Binding
from batchline._workers.pickling import PickledJob
from batchline._workers.protocol import Job, ResultT, TaskT
from batchline._workers.slots import SlotFile, shared_progress_cells
from batchline._workers.transport import HELD_RESULT, MESSAGE, RELEASED, RESULT, SHUTDOWN, SlotWriter

# What a worker's SLOT cell holds when it is not a slot.
BOOTING, STARTING, IDLE = -2, -1, 0
# Waking the consumer costs as much as a cheap batch, so such batches are answered in groups of about this long.
GROUP_MICROSECONDS = 8000


def serve(
    job: PickledJob[Job[TaskT, ResultT]],
    info: WorkerInfo,
    connection: Connection,
    file: SlotFile,
    line: int,
    consumer: int,
    binding: Binding | None,
) -> None:
    _detach(consumer)
    progress = shared_progress_cells(file, line)
    progress[SLOT] = STARTING
    running.worker, running.progress, running.scope = info, progress, None
    running.shares_globals = False

    def open_job() -> Job[TaskT, ResultT]:
        if binding:
            binding.apply()
        return job.open()

    executor = Executor(info, open_job)
    file = SlotFile(file.fd, file.stride)  # without the mappings that a fork inherits
    writer = SlotWriter(file)
    fd = connection.fileno()
    progress[SLOT] = IDLE
    unread, answers, done, since = b"", bytearray(), 0, 0
    with contextlib.suppress(ConnectionError):
        while len(unread) >= MESSAGE.size or (data := os.read(fd, 1 << 16)):
            if len(unread) < MESSAGE.size:
                unread += data
                continue
            kind, slot, _, size, group = MESSAGE.unpack_from(unread)
            unread = unread[MESSAGE.size :]
            if kind == SHUTDOWN or progress[STOP]:
                break
            progress[PLACE], progress[SLOT], started = -1, slot, time.monotonic_ns()
            writer.begin(slot)
            start, stop = executor.answer(_request(file, slot, size), writer.write, writer.allocate)
            held, released = writer.end()
            progress[SLOT], now = IDLE, time.monotonic_ns()
            answers += MESSAGE.pack(HELD_RESULT if held else RESULT, slot, start, stop, (now - started) // 1000)
            for slot in released:
                answers += MESSAGE.pack(RELEASED, slot, 0, 0, 0)
            done, since = done + 1, since or started
            if done >= group or len(unread) < MESSAGE.size or now - since > 2000 * GROUP_MICROSECONDS:
                _flush()  # a worker may be killed, and its buffers with it
                while answers:
                    del answers[: os.write(fd, answers)]
                done = since = 0


def _detach(consumer: int) -> None:
    """Drop what came with the fork and is the consumer's business."""
    exit_with(consumer)
    signal.set_wakeup_fd(-1)
    # Ctrl-C reaches the whole process group, and the consumer alone answers it. So too for the signals that it has
    # handlers for, such as a scheduler's warning to save a checkpoint. A timer's signal is the dataset's own.
    for number in signal.valid_signals() - {signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF}:
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_IGN if number != signal.SIGCHLD else signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, lambda *arguments: None)  # the programs that a sample starts would inherit SIG_IGN
    signal.siginterrupt(signal.SIGINT, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    gc.freeze()  # collecting inherited objects would copy their pages, and run their finalizers
    keep_freed_memory()
    with contextlib.suppress(AttributeError, OSError):
        # The same share of the cores, but a worker that wakes does not push the consumer off its own.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _request(file: SlotFile, slot: int, size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += os.pread(file.fd, size - len(data), slot * file.stride + len(data))
    return data


def _flush() -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError):
        pass
