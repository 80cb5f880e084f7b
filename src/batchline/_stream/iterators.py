"""What `for` and `async for` get from a stream. Both run the same blocking stages; the latter on a thread."""

import contextlib
import sys
from collections.abc import Coroutine
from typing import Any

from batchline._errors import Error
from batchline._stream.ahead import Ahead
from batchline._stream.bridge import Bridge, Cancelled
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


class AsyncItems:
    """A cancelled wait loses nothing: the item that it waited for is the next one. Dropping this ends the pass."""

    def __init__(self, flow: Flow, bridge: Bridge, ahead: int) -> None:
        self._relay = _Relay(flow, bridge, ahead)

    def __aiter__(self) -> "AsyncItems":
        return self

    def __anext__(self) -> Coroutine[Any, Any, Any]:
        # Not a frame of this object's, which a cancelled task's traceback would keep alive.
        return self._relay.next()

    async def aclose(self) -> None:
        """End this pass, and wait until its files are closed and its tasks have ended."""
        self._relay.close()
        await self._relay.closed()

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if not finalizing():
            self._relay.close()


class _Relay:
    def __init__(self, flow: Flow, bridge: Bridge, ahead: int) -> None:
        import asyncio

        self._flow, self._bridge, self._count = flow, bridge, ahead
        self._ahead: Ahead | None = None
        self._news = asyncio.Event()
        self._waiting = False
        self._stopped_by = ""

    async def next(self) -> Any:
        if self._stopped_by:
            raise ended_early(self._stopped_by)
        if self._ahead is None:
            import asyncio

            self._bridge.loop = asyncio.get_running_loop()
            self._ahead = Ahead(self._flow, self._notify)
        ahead = self._ahead
        while not ahead.ready and ahead.over is None:
            await self._wait(ahead)
        if self._stopped_by:
            raise Cancelled
        if ahead.ready:
            return ahead.take()
        if ahead.over is None or (error := ahead.over.error) is None:
            raise StopAsyncIteration
        self._stopped_by = f"its {type(error).__name__}"
        if isinstance(error, StopAsyncIteration):
            raise RuntimeError("the stream raised StopAsyncIteration") from error
        raise error

    async def _wait(self, ahead: Ahead) -> None:
        self._news.clear()
        self._waiting = True  # set before looking again, so that no news is missed
        if not ahead.ready and ahead.over is None:
            ahead.allow(self._count)
            await self._news.wait()

    def _notify(self) -> None:
        if self._waiting:
            self._waiting = False
            self._bridge.call(self._news.set)

    def close(self) -> None:
        self._stopped_by = self._stopped_by or "aclose()"
        if self._ahead is not None:
            self._ahead.close()
            self._bridge.close()

    async def closed(self) -> None:
        while (ahead := self._ahead) is not None and ahead.over is None:
            ahead.ready.clear()
            await self._wait(ahead)
        await self._bridge.settled()
