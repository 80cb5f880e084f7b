"""What `for` gets from a stream."""

import atexit
import contextlib
import weakref
from typing import Protocol

from batchline._errors import Error
from batchline._stream.context import StreamContext
from batchline._stream.node import Items, Node
from batchline._types import Sample


class _Closable(Protocol):
    def close(self) -> None: ...


# Left to the interpreter, their generators would clean up while the modules that they need are being taken apart.
closed_at_exit: weakref.WeakSet[_Closable] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for unfinished in list(closed_at_exit):
        with contextlib.suppress(ValueError):  # a daemon thread is in it, and so keeps it from the interpreter too
            unfinished.close()


def whole_pass(node: Node, context: StreamContext) -> Items:
    """The node's items. The event loop runner is closed after them."""
    with contextlib.closing(context.runner):
        yield from node.iterate(context)


def ended_early(cause: str) -> Error:
    return Error(f"this loop over the stream cannot go on after {cause}; a new loop starts from the stream's beginning")


class StreamIterator:
    """Unlike a generator, it does not pass for exhausted once it has failed or been closed."""

    __slots__ = ("__weakref__", "_items", "_stopped_by")

    def __init__(self, items: Items) -> None:
        self._items = items
        self._stopped_by = ""
        closed_at_exit.add(self)

    def __iter__(self) -> "StreamIterator":
        return self

    def __next__(self) -> Sample:
        try:
            return next(self._items)
        except StopIteration:
            if self._stopped_by:
                raise ended_early(self._stopped_by) from None
            raise
        except BaseException as error:
            self._stopped_by = f"its {type(error).__name__}"
            raise

    def close(self) -> None:
        """Close the files and end the commands and tasks of this pass."""
        self._stopped_by = self._stopped_by or "close()"
        self._items.close()
