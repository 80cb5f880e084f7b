"""What `for` gets from a stream."""

import contextlib
from typing import Any

from batchline._errors import Error
from batchline._stream.node import Flow, Node
from batchline._stream.run import Run


def whole_pass(node: Node, run: Run) -> Flow:
    """The node's items. The run's bridge is closed after them."""
    with contextlib.closing(run.bridge):
        yield from node.flow(run)


def ended_early(cause: str) -> Error:
    return Error(f"this pass over the stream cannot go on after {cause}; a new loop begins the next pass")


class Items:
    """Unlike a generator, it does not pass for exhausted once it has failed or been closed."""

    __slots__ = ("_flow", "_stopped_by")

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._stopped_by = ""

    def __iter__(self) -> "Items":
        return self

    def __next__(self) -> Any:
        try:
            return next(self._flow)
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
        self._flow.close()
