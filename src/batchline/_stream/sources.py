"""Where a stream's items begin: any iterable."""

from collections.abc import AsyncIterator, Generator, Iterable, Iterator
from typing import Any

import numpy as np

from batchline._errors import EmptyError
from batchline._stream.bridge import pull
from batchline._stream.node import Flow, Node
from batchline._stream.run import Run

_PLAIN = (list, tuple, range, dict, np.ndarray)
_NONE: Any = object()


def is_iterable(data: Any) -> bool:
    return any(getattr(type(data), name, None) is not None for name in ("__iter__", "__aiter__"))


def is_stateful(data: Any) -> bool:
    return callable(getattr(data, "state_dict", None)) and callable(getattr(data, "load_state_dict", None))


def _made_for_epochs(data: Any) -> bool:
    """Such an iterator may be endless, or rewound by a hook. If it is spent, its next pass is empty, which shows."""
    is_dataset = any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)
    return is_dataset or is_stateful(data) or any(callable(getattr(data, name, None)) for name in ("seed", "set_epoch"))


def _in_order(items: Iterable[Any]) -> list[Any]:
    """A set's own order differs from process to process, and ranks must agree."""
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)


class Source(Node):
    """Any iterable. Whether an iterator has been read is the one thing that a node remembers."""

    def __init__(self, data: Any) -> None:
        kind = type(data)
        # PyTorch's IterableDataset has an __iter__ that only raises.
        blocking = getattr(getattr(kind, "__iter__", None), "__module__", "") != "torch.utils.data.dataset"
        awaits = hasattr(kind, "__aiter__") and not (hasattr(kind, "__iter__") and blocking)
        super().__init__(user_code=kind not in _PLAIN, awaits=awaits)
        self.data = data
        self.is_iterator = isinstance(data, Iterator | AsyncIterator)
        # An __iter__ that names no attribute or function cannot start anything afresh.
        code = getattr(getattr(kind, "__aiter__" if awaits else "__iter__", None), "__code__", None)
        self.one_shot = self.is_iterator and not getattr(code, "co_names", ()) and not _made_for_epochs(data)
        self.was_read = False

    def fingerprint(self) -> str:
        count = self.length(Run())
        return "items" if count is None else f"items({count})"

    def length(self, run: Run) -> int | None:
        if self.is_iterator or not hasattr(type(self.data), "__len__"):
            return None  # an iterator's length may be what is left of it
        try:
            return len(self.data)
        except (TypeError, NotImplementedError):
            return None

    def flow(self, run: Run) -> Flow:
        again = self.was_read and self.is_iterator
        if again and self.one_shot:
            raise self._spent()
        self.was_read = True
        items = self._open(run)
        try:
            if (item := next(items, _NONE)) is _NONE and again:
                raise self._spent()
            while item is not _NONE:  # `for` would call __iter__ again, which may rewind
                yield item
                item = next(items, _NONE)
        finally:
            if items is not self.data and isinstance(items, Generator):
                items.close()

    def _open(self, run: Run) -> Any:
        data = self.data
        if self.awaits:
            return pull(data, run.bridge, run.ahead)
        if isinstance(data, set | frozenset):
            return iter(_in_order(data))
        return iter(data) if is_iterable(data) else (data[index] for index in range(len(data)))

    def _spent(self) -> EmptyError:
        return EmptyError(
            f"the stream's source, a {type(self.data).__name__}, is an iterator and has already been read. For several "
            "passes give a list, or an object whose __iter__ starts afresh; to read on after a `break`, keep the "
            "result of iter() and loop over that"
        )
