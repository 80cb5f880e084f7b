"""A result's way through a slot: built there by the worker, and viewed there by the consumer."""

import os
import pickle
import struct
import sys

import numpy as np

from batchline._native.core import SlotArena, read_slot
from batchline._native.process import Mapping
from batchline._types import Batch, Sample
from batchline._workers.failure import Failure
from batchline._workers.pickling import Pickler, Reduced
from batchline._workers.slots import SlotFile, SlotMemory, Slots

# The socket carries only these: a kind, a slot, the start and stop of a pickle in that slot, and a number. In a task
# that is how many the worker may do before it answers, and in a result the microseconds that it took.
MESSAGE = struct.Struct("5q")
TASK, SHUTDOWN, RESULT, HELD_RESULT, RELEASED = range(5)

_MOST_MAPPED = 64
# A batch leaves this much of its slot free, for the error that says that it is too large.
_ROOM_FOR_AN_ERROR = 16 << 10
# An array smaller than this part of its slot is copied out, or a kept list of labels would keep every image.
_SMALL_PART = 16


def send(fd: int, kind: int, slot: int = 0, start: int = 0, stop: int = 0, number: int = 0) -> None:
    os.write(fd, MESSAGE.pack(kind, slot, start, stop, number))


class SlotWriter(Pickler):
    """A worker's side. Between `begin` and `end`, `allocate` gives out the slot's memory from its start."""

    def __init__(self, file: SlotFile) -> None:
        self._arena = SlotArena(self._grow, self._reduce_other)
        super().__init__(self._arena.reduce)
        self.allocate = self._arena.allocate
        self._slots = file
        self._populated: dict[int, tuple[Mapping, int, int]] = {}  # by slot: a mapping, its address and usable bytes
        self._held: dict[int, object] = {}  # by slot: the base of arrays that the user's code has kept
        self._slot, self._reserved = 0, _ROOM_FOR_AN_ERROR

    def begin(self, slot: int) -> None:
        self._slot, self._reserved = slot, _ROOM_FOR_AN_ERROR
        self._arena.begin(self._populated.get(slot))

    def _grow(self, size: int) -> tuple[Mapping, int, int]:
        file, slot = self._slots, self._slot
        file.check_size(size, self._reserved)
        mapping = file.mapping(slot, size)
        known, _, populated = self._populated.pop(slot, (None, 0, 0))
        size = max(size, min(size + -size % 4096, mapping.size, file.stride - _ROOM_FOR_AN_ERROR))
        mapping.populate(populated if known is mapping else self._arena.used, size)
        self._populated[slot] = mapping, mapping.address, min(size, file.stride - _ROOM_FOR_AN_ERROR)
        if len(self._populated) > _MOST_MAPPED:
            del self._populated[oldest := next(iter(self._populated))]
            file.unmap(oldest)
        return mapping, mapping.address, size

    def write(self, result: object) -> tuple[int, int]:
        if not isinstance(result, Failure):
            return self._arena.write(self(result))
        self._reserved = 0
        try:
            return self._arena.write(self(result))
        except MemoryError:
            return self._arena.write(self(result.shortened(_ROOM_FOR_AN_ERROR // 16)))

    def end(self) -> tuple[bool, list[int]]:
        """Whether the user's code still holds an array in this slot, and which earlier slots it has let go."""
        released = [slot for slot in self._held if sys.getrefcount(self._held[slot]) <= 2] if self._held else []
        for slot in released:
            del self._held[slot]
        if (base := self._arena.end()) is not None:
            self._held[self._slot] = base
        return base is not None, released

    def _reduce_other(self, value: Sample) -> Reduced:
        return self._array(value) if isinstance(value, np.ndarray) else self._tensor(value)

    def reduce_array(self, array: np.ndarray) -> Reduced:
        in_slot: np.ndarray = np.ndarray(array.shape, array.dtype, self.allocate(array.nbytes))
        in_slot[...] = array
        return self._arena.reduce(in_slot)


def read(slots: Slots, slot: int, start: int, stop: int, held: bool) -> Batch:
    """The result in a slot. The slot is free again when the result's last view dies, unless the worker holds it."""
    mapping = slots.file.mapping(slot, stop)
    owner = mapping if held else SlotMemory(mapping, slot, slots.released)
    copy_below = stop if held or slots.scarce else stop // _SMALL_PART
    return read_slot(pickle.loads, owner, mapping.address, start, stop, copy_below)
