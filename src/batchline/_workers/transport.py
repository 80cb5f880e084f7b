"""A result's way through a slot: built there by the worker, and viewed there by the consumer."""

import os
import pickle
import struct
import threading
from collections import Counter, deque

import numpy as np
from numpy.typing import NDArray

from batchline._native.core import address_of, empty
from batchline._native.process import Mapping
from batchline._types import Batch
from batchline._workers.failure import Failure
from batchline._workers.pickling import INLINE_BELOW, Pickler, Reduced, short_dtype
from batchline._workers.slots import SlotFile, Slots, slot_view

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
        super().__init__()
        self._slots = file
        self._populated: dict[int, tuple[Mapping, int]] = {}
        self._released: deque[int] = deque()
        self._holds: Counter[int] = Counter()
        self._views: list[tuple[int, NDArray[np.uint8]]] = []
        self._slot = self._used = 0

    def begin(self, slot: int) -> None:
        self._slot, self._used = slot, 0

    def allocate(self, size: int, reserved: int = _ROOM_FOR_AN_ERROR) -> NDArray[np.uint8]:
        slot, start = self._slot, self._used
        self._slots.check_size(start + size, reserved)
        mapping = self._slots.mapping(slot, start + size)
        self._used = start + size + -size % 64
        known, populated = self._populated.pop(slot, (None, 0))
        populated = populated if known is mapping else start
        if start + size > populated:
            mapping.populate(populated, start + size)
        self._populated[slot] = mapping, max(populated, start + size)
        if not self._views or self._views[-1][0] != mapping.address:
            self._views.append((mapping.address, slot_view(mapping, slot, self._released)))
            self._holds[slot] += 1
        return self._views[-1][1][start : start + size]

    def _offset_of(self, array: np.ndarray) -> int:
        """Where the array's bytes are in the slot, after copying them there if need be."""
        if array.flags.c_contiguous:
            address = address_of(array)
            for base, view in self._views:
                if 0 <= address - base < len(view):
                    return address - base
        start = self._used
        np.ndarray(array.shape, array.dtype, self.allocate(array.nbytes))[...] = array
        return start

    def write(self, result: object) -> tuple[int, int]:
        if not isinstance(result, Failure):
            return self._write(self(result), _ROOM_FOR_AN_ERROR)
        try:
            return self._write(self(result), 0)
        except MemoryError:
            return self._write(self(result.shortened(_ROOM_FOR_AN_ERROR // 16)), 0)

    def _write(self, pickled: bytes, reserved: int) -> tuple[int, int]:
        start, size = self._used, len(pickled)
        self.allocate(size, reserved).data[:] = pickled
        return start, start + size

    def end(self) -> tuple[bool, list[int]]:
        """Whether the user's code still holds an array in this slot, and which earlier slots it has let go."""
        self._views.clear()
        released = []
        while self._released:
            slot = self._released.popleft()
            self._holds[slot] -= 1
            if not self._holds[slot]:
                del self._holds[slot]
                released.append(slot)
        if len(self._populated) > _MOST_MAPPED:
            oldest = next(iter(self._populated))
            del self._populated[oldest]
            self._slots.unmap(oldest)
        return self._slot in self._holds, [slot for slot in released if slot != self._slot]

    def reduce_array(self, array: np.ndarray) -> Reduced:
        if array.nbytes < INLINE_BELOW:
            return super().reduce_array(array)
        return _array_in_slot, (self._offset_of(array), short_dtype(array.dtype), array.shape)


class _SlotReading(threading.local):
    memory: NDArray[np.uint8] | None = None
    copy_below: float = 0


_reading = _SlotReading()


def _array_in_slot(offset: int, dtype: str | np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    array: np.ndarray = np.ndarray(shape, dtype, _reading.memory, offset)
    if array.nbytes >= _reading.copy_below:
        return array
    copy = empty(shape, dtype)
    copy[...] = array
    return copy


def read(slots: Slots, slot: int, start: int, stop: int, held: bool) -> Batch:
    """The result in a slot. The slot is free again when the result's last view dies, unless the worker holds it."""
    memory = slot_view(slots.file.mapping(slot, stop), slot, deque(maxlen=0) if held else slots.released)
    _reading.memory, _reading.copy_below = memory, float("inf") if held or slots.scarce else stop / _SMALL_PART
    try:
        return pickle.loads(memory.data[start:stop])
    finally:
        _reading.memory = None
