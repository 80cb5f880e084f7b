"""A list that forked workers can read without copying it."""

import io
import pickle
from array import array
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from batchline._collate.tensors import is_plain_tensor
from batchline._collate.tree import is_tensor
from batchline._errors import checked_index
from batchline._sources.dataset import BuiltinDataset
from batchline._types import Sample

_TEXT, _BYTES, _PICKLE = b"tbp"


class Packed(BuiltinDataset, Sequence[Sample]):
    """A read-only list whose items are kept in one buffer, so that forked workers share its memory.

    Reading an item of a plain list changes its reference count, so over an epoch each forked worker copies the whole
    list. Here an item is rebuilt from its bytes each time it is read. It takes its encoded size plus 9 bytes. Workers
    that are not forked each get a copy of the buffer.

    Args:
        items: Any iterable of strings, bytes or picklable objects.
    """

    def __init__(self, items: Iterable[Sample]) -> None:
        if isinstance(items, str | bytes | Mapping):
            raise TypeError(f"Packed takes a list or another iterable of items, not one {type(items).__name__}")
        if hasattr(type(items), "columns"):
            raise TypeError(f"Packed would keep the columns of this {type(items).__name__}, not its rows: use Table")
        buffer = io.BytesIO()
        self._kinds = bytearray()
        self._offsets = array("q", [0])
        end = 0
        for item in items:
            # Exact types only, so that a subclass comes back as itself.
            if type(item) is str:
                kind, data = _TEXT, item.encode("utf-8", "surrogatepass")  # as in a file name that is not UTF-8
            elif type(item) is bytes:
                kind, data = _BYTES, item
            else:
                kind, data = _PICKLE, _pickled(item, len(self._kinds))
            end += buffer.write(data)
            self._kinds.append(kind)
            self._offsets.append(end)
        self._buffer = buffer.getvalue()

    def __len__(self) -> int:
        return len(self._kinds)

    def __getitem__(self, index: int | slice) -> Sample:
        if isinstance(index, slice):
            return [self[i] for i in range(*index.indices(len(self)))]
        i = checked_index(index, len(self._kinds))
        return _decode(self._kinds[i], self._buffer[self._offsets[i] : self._offsets[i + 1]])

    def __getitems__(self, indices: ArrayLike) -> list[Sample]:
        # NumPy looks up all the places at once, so their cache misses overlap.
        rows, offsets, buffer = np.asarray(indices, np.int64), np.frombuffer(self._offsets, np.int64), self._buffer
        kinds = np.frombuffer(self._kinds, np.uint8)[rows]
        places = zip(kinds.tolist(), offsets[:-1][rows].tolist(), offsets[1:][rows].tolist(), strict=True)
        return [_decode(kind, buffer[start:end]) for kind, start, end in places]

    def __repr__(self) -> str:
        return f"<Packed: {len(self)} items in {len(self._buffer)} bytes>"


def _decode(kind: int, data: bytes) -> Sample:
    if kind == _TEXT:
        return data.decode("utf-8", "surrogatepass")
    return data if kind == _BYTES else pickle.loads(data)


class _ItemPickler(pickle.Pickler):
    def reducer_override(self, value: Sample) -> Sample:
        # A row of a tensor is pickled with all the other rows, unless it is copied first.
        if is_tensor(value) and is_plain_tensor(value) and value.untyped_storage().nbytes() > value.nbytes:
            return value.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _pickled(item: Sample, index: int) -> bytes:
    file = io.BytesIO()
    try:
        _ItemPickler(file, pickle.HIGHEST_PROTOCOL).dump(item)
        return file.getvalue()
    except Exception as error:
        error.add_note(f"Packed could not pickle item {index}, a {type(item).__name__}")
        raise
