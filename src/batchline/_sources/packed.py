"""A list that forked workers can read without copying it."""

import io
import operator
import pickle
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_TEXT, _BYTES, _PICKLE = b"tbp"


class Packed(Sequence[Any]):
    """A read-only list whose items are kept in one buffer.

    Reading an item of a plain list changes its reference count, so over an epoch each forked worker copies the whole
    list, page by page. Here an item is rebuilt from its bytes each time it is read, and the buffer is never written.
    `items` is any iterable of strings, bytes or picklable objects.
    """

    _user_code = False

    def __init__(self, items: Iterable[Any]) -> None:
        if isinstance(items, str | bytes | Mapping):
            raise TypeError(f"Packed takes a list or another iterable of items, not one {type(items).__name__}")
        buffer = io.BytesIO()
        self._kinds = bytearray()
        self._offsets = array("q", [0])
        for item in items:
            try:
                kind, data = _encode(item)
            except Exception as error:
                error.add_note(f"Packed could not pickle item {len(self._kinds)}, a {type(item).__name__}")
                raise
            self._kinds.append(kind)
            self._offsets.append(self._offsets[-1] + buffer.write(data))
        self._buffer = buffer.getvalue()

    def __len__(self) -> int:
        return len(self._kinds)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(*index.indices(len(self)))]
        i, length = operator.index(index), len(self._kinds)
        if not -length <= i < length:
            raise IndexError(f"index {i} is out of range for {length} items")
        i %= length
        kind, data = self._kinds[i], self._buffer[self._offsets[i] : self._offsets[i + 1]]
        if kind == _TEXT:
            return data.decode("utf-8", "surrogatepass")
        return data if kind == _BYTES else pickle.loads(data)

    def __repr__(self) -> str:
        return f"<Packed: {len(self)} items in {len(self._buffer)} bytes>"


def _encode(item: Any) -> tuple[int, bytes]:
    # Exact types only, so that a subclass comes back as itself.
    if type(item) is str:
        return _TEXT, item.encode("utf-8", "surrogatepass")  # file names that are not UTF-8 hold lone surrogates
    if type(item) is bytes:
        return _BYTES, item
    return _PICKLE, pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
