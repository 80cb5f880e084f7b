"""What `async for` gets from a stream: the same blocking stages, on a thread."""

import asyncio
import sys
from collections.abc import Coroutine
from typing import Any

from batchline._stream.ahead import Ahead
from batchline._stream.bridge import Bridge, Cancelled
from batchline._stream.items import ended_early
from batchline._stream.node import Flow
from batchline._stream.owner import Owner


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
        self._flow, self._bridge, self._count = flow, bridge, ahead
        self._owner = Owner()
        self._ahead: Ahead | None = None
        self._news = asyncio.Event()
        self._waiting = False
        self._stopped_by = ""

    async def next(self) -> Any:
        if self._stopped_by:
            raise ended_early(self._stopped_by)
        if self._ahead is None:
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
            try:
                await self._news.wait()
            except asyncio.CancelledError:
                self._owner.cancelled(self.close)
                raise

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
