"""What `async for` gets from a stream or a loader: the same blocking iterator, on a thread."""

import asyncio
import sys
import weakref
from collections.abc import Callable

from batchline._stream.event_loop import Cancelled, EventLoopRunner
from batchline._stream.iterator import ended_early
from batchline._stream.node import Items
from batchline._stream.prefetch import ThreadPrefetcher
from batchline._types import Sample


class AsyncAdapter:
    """A cancelled wait loses nothing: the item that it waited for is the next one. Dropping this ends the pass."""

    def __init__(self, reader: "AsyncReader") -> None:
        self._reader = reader

    def __aiter__(self) -> "AsyncAdapter":
        return self

    async def __anext__(self) -> Sample:
        try:
            return await self._reader.next()
        finally:
            del self  # a cancelled task's traceback would keep the pass alive

    async def aclose(self) -> None:
        """End this pass, and wait until its files are closed and its tasks and workers have ended."""
        self._reader.close()
        await self._reader.closed()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self._reader.close()


class AsyncReader:
    """Reads up to `ahead` items on a thread, once the event loop asks for the first of them."""

    def __init__(self, items: Items, runner: EventLoopRunner, ahead: int) -> None:
        self._items, self._runner, self._ahead = items, runner, ahead
        self._prefetcher: ThreadPrefetcher[Sample] | None = None
        self._news = asyncio.Event()
        self._waiting = False
        self._stopped_by = ""
        try:
            task = asyncio.current_task()
        except RuntimeError:  # no loop runs
            task = None
        self._owner = None if task is None else weakref.ref(task)

    async def next(self) -> Sample:
        if self._stopped_by:
            raise ended_early(self._stopped_by)
        if self._prefetcher is None:
            self._runner.loop = asyncio.get_running_loop()
            self._prefetcher = ThreadPrefetcher(self._items, self._notify)
        prefetcher = self._prefetcher
        while not prefetcher.ready and prefetcher.finished is None:
            await self._wait(prefetcher)
        if self._stopped_by:
            raise Cancelled
        if prefetcher.ready:
            return prefetcher.take()
        if prefetcher.finished is None or (error := prefetcher.finished.error) is None:
            raise StopAsyncIteration
        self._stopped_by = f"its {type(error).__name__}"
        if isinstance(error, StopAsyncIteration):
            raise RuntimeError("the stream raised StopAsyncIteration") from error
        raise error

    async def _wait(self, prefetcher: ThreadPrefetcher[Sample]) -> None:
        self._news.clear()
        self._waiting = True  # set before looking again, so that no news is missed
        if not prefetcher.ready and prefetcher.finished is None:
            prefetcher.allow(self._ahead)
            try:
                await self._news.wait()
            except asyncio.CancelledError:
                self._close_with_owner()
                raise

    def _close_with_owner(self) -> None:
        """If the task that made this reader ends as cancelled, its traceback may keep the iterator alive for long."""
        if self._owner is not None and (task := self._owner()) is not None and task is asyncio.current_task():
            self._owner, close = None, weakref.WeakMethod(self.close)
            task.add_done_callback(lambda done: done.cancelled() and (alive := close()) and alive())

    def _notify(self) -> None:
        if self._waiting:
            self._waiting = False
            self._runner.call(self._news.set)

    def close(self) -> None:
        self._stopped_by = self._stopped_by or "aclose()"
        if self._prefetcher is not None:
            self._prefetcher.close()
            self._runner.close()

    async def closed(self) -> None:
        while (prefetcher := self._prefetcher) is not None and prefetcher.finished is None:
            prefetcher.ready.clear()
            await self._wait(prefetcher)
        await self._runner.settled()
