"""A pass for `async for`: whatever may block happens on a thread of its own."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from time import perf_counter
from typing import Any

from batchline._loader.passes import DROPPED, END, Pass, Stats
from batchline._stream.owner import Owner

_Calls = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class AsyncPass:
    """Invariant: the thread makes the pass's blocking calls in the order asked; only the loop's thread delivers."""

    def __init__(self, inner: Pass, stats: Stats) -> None:
        self._pass, self._stats = inner, stats
        self._calls: _Calls | None = None
        self._owner = Owner()

    def __aiter__(self) -> "AsyncPass":
        return self

    async def __anext__(self) -> Any:
        started = perf_counter()
        loop, inner = asyncio.get_running_loop(), self._pass
        inner.begin()
        try:
            batch = DROPPED
            while batch is DROPPED:
                batch = inner.deliver(await asyncio.wrap_future(self._call(lambda: inner.fetch(loop))))
        except asyncio.CancelledError:
            # The batch on its way was not received. If the caller asks again, new workers start from it.
            inner.interrupt()
            self._call(inner.rewind)
            self._owner.cancelled(self._abandon)
            raise
        finally:
            self._stats.wait_seconds += perf_counter() - started
        if batch is END:
            self._dismiss()
            raise StopAsyncIteration
        return batch

    async def aclose(self) -> None:
        """End this pass, and wait until its workers have ended."""
        self._pass.drop()
        closed = self._call(self._pass.close)
        self._dismiss()
        await asyncio.wrap_future(closed)

    def _call(self, function: Callable[[], Any]) -> Future[Any]:
        if self._calls is None:
            # An executor's threads are joined at exit, and this one may be waiting for a stream.
            self._calls = queue.SimpleQueue()
            threading.Thread(target=_serve, args=(self._calls,), name="batchline-async", daemon=True).start()
        future: Future[Any] = Future()
        self._calls.put((function, future))
        return future

    def _dismiss(self) -> None:
        calls, self._calls = self._calls, None
        if calls is not None:
            calls.put(None)

    def _abandon(self) -> None:
        self._pass.drop()
        if self._calls is not None:
            self._call(self._pass.close)
            self._dismiss()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # at exit, the modules may be gone
            self._abandon()


def _serve(calls: _Calls) -> None:
    while (call := calls.get()) is not None:
        if call[1].set_running_or_notify_cancel():
            try:
                call[1].set_result(call[0]())
            except BaseException as error:
                call[1].set_exception(error)
        del call
