"""The shared memory in which tasks go to process workers and batches come back.

It is one anonymous, sparse file, so it needs no space in /dev/shm and a single descriptor. Slots lie far apart in
it, and each takes only the memory that has been written, so a slot grows with its batch and never moves.
"""

import ctypes
import os
import resource
from collections import deque
from collections.abc import Callable
from multiprocessing import reduction
from typing import Protocol

from batchline._context.running import PROGRESS_BYTES
from batchline._native.process import Mapping, free_pages, memory_file
from batchline._workers.limits import naming_ulimits, ulimits

_STRIDE = 1 << 36
_LEAST_MAPPED = 1 << 20
# Each slot that the consumer holds is a mapping, and Linux allows a process 65,530 by default.
_MOST_SLOTS = 8192


class SlotFile:
    """The file, as each process sees it. Slot 0 holds the workers' progress."""

    def __init__(self, fd: int, stride: int) -> None:
        self.fd, self.stride = fd, stride
        self._mappings: dict[int, Mapping] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return _reopen, (reduction.DupFd(self.fd), self.stride)

    def mapping(self, slot: int, size: int) -> Mapping:
        """A mapping of at least the slot's first `size` bytes. Earlier, smaller ones stay valid beside it."""
        mapping = self._mappings.get(slot)
        if mapping is None or mapping.size < size:
            self.check_size(size)
            size = min(self.stride, max(_LEAST_MAPPED, 1 << (size - 1).bit_length()))
            with naming_ulimits("mapping a batch's shared memory"):
                mapping = self._mappings[slot] = Mapping(self.fd, slot * self.stride, size)
        return mapping

    def check_size(self, size: int, reserved: int = 0) -> None:
        if size > self.stride - reserved:
            problem = f"a batch of {size:,} bytes is past the limit of {self.stride - reserved:,} for process workers"
            raise MemoryError(problem if self.stride == _STRIDE else f"{problem}. {_file_limit_advice()}")

    def unmap(self, slot: int) -> None:
        self._mappings.pop(slot, None)


def _file_limit_advice() -> str:
    return f"Their shared memory is one file, and {ulimits('-f')}: raise that, or use fewer workers, or threads"


class _Duplicate(Protocol):
    def detach(self) -> int: ...


def _reopen(duplicate: _Duplicate, stride: int) -> SlotFile:
    return SlotFile(duplicate.detach(), stride)


class ReleasedSlots(deque[int]):
    """The slots that no batch uses any more. Past `room` of them, a slot frees its pages as it is released."""

    room = 0
    owner = 0


class SlotMemory:
    """The base of every array in a slot, so it dies with the last of their views. Then it says so in `released`."""

    __slots__ = ("mapping", "released", "slot")

    def __init__(self, mapping: Mapping, slot: int, released: ReleasedSlots) -> None:
        self.mapping, self.slot, self.released = mapping, slot, released

    # The default is for the exit, when the globals are gone.
    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        released = self.released
        if len(released) >= released.room and released.owner == getpid():
            self.mapping.free_pages()
        released.append(self.slot)


def shared_progress_cells(file: SlotFile, line: int) -> memoryview:
    """A worker's cells, a cache line from the next one's."""
    mapping = file.mapping(0, 64 * line + 64)
    cells = (ctypes.c_char * PROGRESS_BYTES).from_address(mapping.address + 64 * line)
    vars(cells)["mapping"] = mapping  # to keep it mapped
    return memoryview(cells).cast("B").cast("q")


class Slots:
    """The consumer's account of the slots. It outlives the workers, so that a new epoch finds its pages ready.

    Invariant: a slot is idle, or with one task, or held by one batch.
    """

    def __init__(self, most_idle: int) -> None:
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        limited = 0 <= limit < _STRIDE * _MOST_SLOTS * 2
        self._most = 8 * most_idle if limited else _MOST_SLOTS
        stride = min(_STRIDE, limit // (2 * self._most) >> 16 << 16) if limited else _STRIDE
        if not stride:
            raise MemoryError(f"process workers have no room for their batches. {_file_limit_advice()}")
        self.file = SlotFile(memory_file(), stride)
        self.released = ReleasedSlots()  # finalizers append, on any thread
        self.released.room, self.released.owner = most_idle, os.getpid()
        self._lines = 0
        self._most_idle = most_idle
        self._idle: list[int] = []
        self._last_user: dict[int, int] = {}
        self._empty: list[int] = []
        self._count = 1
        os.ftruncate(self.file.fd, stride)

    @property
    def scarce(self) -> bool:
        """Whether the consumer keeps so many batches that further ones should be copied out."""
        return self._count - len(self._empty) - len(self._idle) > self._most

    def keep_idle(self, count: int) -> bool:
        """Keep the pages of this many slots that no batch uses, if a `ulimit` leaves room for that."""
        if fits := 2 * count <= self._most:
            self._most_idle = self.released.room = count
        return fits

    def take_line(self) -> int:
        """For a new worker's progress: not that of one which may still be ending."""
        self._lines += 1
        return self._lines % (min(_LEAST_MAPPED, self.file.stride) // 64)

    def take(self, worker: int) -> int:
        """A slot for a task: if possible one that this worker has mapped, and whose pages are on its node."""
        self._sweep()
        slot = next((slot for slot in reversed(self._idle) if self._last_user[slot] == worker), None)
        if slot is None and len(self._idle) >= self._most_idle // 2:
            slot = self._idle[0]
        if slot is not None:
            self._idle.remove(slot)
        elif self._empty:
            slot = self._empty.pop()
        else:
            slot = self._count
            with naming_ulimits("growing the workers' shared memory"):
                os.ftruncate(self.file.fd, (slot + 1) * self.file.stride)
            self._count += 1
        self._last_user[slot] = worker
        return slot

    def _sweep(self) -> None:
        while self.released:
            self._idle.append(self.released.popleft())
        while len(self._idle) > self._most_idle:
            slot = self._idle.pop(0)
            self.file.unmap(slot)
            free_pages(self.file.fd, slot * self.file.stride, self.file.stride)
            self._empty.append(slot)

    def close(self) -> None:
        """Free all but the batches that the consumer still holds, whose mappings keep the file alive."""
        if self.file.fd >= 0 and os.getpid() == self.released.owner:
            self._most_idle = self.released.room = 0
            self._sweep()
            os.close(self.file.fd)
            self.file = SlotFile(-1, 0)
