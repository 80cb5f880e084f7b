"""A loader's pass under `async for`: a thread fetches, and only the event loop's thread delivers."""

import asyncio
import contextlib
from time import perf_counter

from batchline._loader.iterator import DROPPED, END, EpochIterator
from batchline._stream.async_iterator import AsyncReader
from batchline._stream.event_loop import EventLoopRunner
from batchline._stream.node import Items
from batchline._types import Batch
from batchline._workers.protocol import Interrupted


class AsyncEpochReader(AsyncReader):
    def __init__(self, iterator: EpochIterator) -> None:
        runner = EventLoopRunner()
        super().__init__(_fetched(iterator, runner), runner, ahead=1)
        self._iterator = iterator

    async def next(self) -> Batch:
        iterator, started, batch = self._iterator, perf_counter(), DROPPED
        if (state := iterator.begin()).ended:
            raise StopAsyncIteration
        try:
            while batch is DROPPED:
                result = await super().next()
                if not isinstance(result, BaseException):
                    batch = iterator.deliver(state, result)
                elif iterator.closed or not isinstance(result, Interrupted):
                    raise result
        except asyncio.CancelledError:
            iterator.interrupt()  # which ends the workers. If the caller asks again, new ones start at the same batch.
            raise
        finally:
            result = None  # an error's traceback holds this frame
            iterator.count_wait(started)
        if batch is END:
            self.close()
            raise StopAsyncIteration
        return batch

    def close(self) -> None:
        self._iterator.drop()
        super().close()


def _fetched(iterator: EpochIterator, runner: EventLoopRunner) -> Items:
    """Errors come as values, since a pass goes on after one."""
    with contextlib.closing(iterator):
        state = iterator.begin()
        while True:
            held: list[object] = []  # and not in a variable: an error's traceback leads back to this pass's owner
            try:
                held.append(iterator.fetch(state, runner.loop))
            except Exception as error:
                held.append(error)
            yield held.pop()
