"""Where a stream's items begin: any iterable."""

import inspect
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterable, Iterator

import numpy as np

from batchline._context.user_code import is_stateful, length_of
from batchline._errors import EmptyError
from batchline._stream.context import StreamContext
from batchline._stream.event_loop import pull
from batchline._stream.node import END, Items, Node
from batchline._types import Sample

_PLAIN = (list, tuple, range, dict, np.ndarray)


def is_iterable(data: object) -> bool:
    return isinstance(data, Iterable | AsyncIterable)


def as_iterable(data: object) -> object:
    """A generator function as an iterable that calls it for each pass. Anything else stays as it is."""
    if not (inspect.isgeneratorfunction(data) or inspect.isasyncgenfunction(data)):
        return data
    try:
        inspect.signature(data).bind()
    except TypeError as error:
        raise TypeError(f"a stream calls {data!r:.200} with no arguments ({error}): use functools.partial") from None
    return _Generates(data) if inspect.isgeneratorfunction(data) else _GeneratesAsync(data)  # type: ignore[arg-type]


class _Generates:
    def __init__(self, function: Callable[[], Iterator[Sample]]) -> None:
        self._function = function

    def __iter__(self) -> Iterator[Sample]:
        return self._function()


class _GeneratesAsync:
    def __init__(self, function: Callable[[], AsyncIterator[Sample]]) -> None:
        self._function = function

    def __aiter__(self) -> AsyncIterator[Sample]:
        return self._function()


def _made_for_epochs(data: object) -> bool:
    """Such an iterator may be endless, or rewound by a hook. If it is spent, its next pass is empty, which shows."""
    is_dataset = any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)
    return is_dataset or is_stateful(data) or any(callable(getattr(data, name, None)) for name in ("seed", "set_epoch"))


def _in_order(items: Iterable[Sample]) -> list[Sample]:
    """A set's own order differs from process to process, and ranks must agree."""
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)


class IterableNode(Node):
    """An iterable. Whether an iterator has been read is the one thing that a node remembers."""

    def __init__(self, data: object) -> None:
        kind = type(data)
        # PyTorch's IterableDataset has an __iter__ that only raises.
        method = getattr(kind, "__iter__", None)
        blocking = method is not None and getattr(method, "__module__", "") != "torch.utils.data.dataset"
        awaits = isinstance(data, AsyncIterable) and not blocking
        super().__init__(user_code=kind not in _PLAIN, awaits=awaits)
        self.data = data
        self.is_iterator = isinstance(data, Iterator | AsyncIterator)
        # An __iter__ that names no attribute or function cannot start anything afresh.
        code = getattr(getattr(kind, "__aiter__" if awaits else "__iter__", None), "__code__", None)
        self.one_shot = self.is_iterator and not getattr(code, "co_names", ()) and not _made_for_epochs(data)
        self.was_read = False

    def fingerprint(self) -> str:
        count = self.length(StreamContext())
        return "items" if count is None else f"items({count})"

    def length(self, context: StreamContext) -> int | None:
        return None if self.is_iterator else length_of(self.data)  # an iterator's may be what is left of it

    def iterate(self, context: StreamContext) -> Items:
        again = self.was_read and self.is_iterator
        if again and self.one_shot:
            raise self._spent()
        self.was_read = True
        items = self._open(context)
        try:
            if (item := next(items, END)) is END and again:
                raise self._spent()
            while item is not END:  # `for` would call __iter__ again, which may rewind
                yield item
                item = next(items, END)
        finally:
            if items is not self.data and isinstance(items, Generator):
                items.close()

    def _open(self, context: StreamContext) -> Iterator[Sample]:
        data = self.data
        if self.awaits and isinstance(data, AsyncIterable):
            return pull(data, context.runner, context.ahead)
        if isinstance(data, Iterable):
            return iter(_in_order(data) if isinstance(data, set | frozenset) else data)
        return (data[index] for index in range(len(data)))  # type: ignore[index, arg-type]

    def _spent(self) -> EmptyError:
        return EmptyError(
            f"the stream's source, a {type(self.data).__name__}, is an iterator and has already been read. For several "
            "passes give a list, or the generator function itself; to read on after a `break`, keep the "
            "result of iter() and loop over that"
        )
