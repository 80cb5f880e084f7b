"""How the stages, which block, await: on the consumer's event loop if there is one, and else on a private one."""

import contextlib
import queue
import threading
import types
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Generator, Iterator
from concurrent.futures import CancelledError, Future
from typing import TYPE_CHECKING

from batchline._context.running import Scope, WorkerInfo, running
from batchline._errors import Error
from batchline._types import Sample

if TYPE_CHECKING:
    import asyncio

_GRACE_SECONDS = 1.0


class Cancelled(Error):
    """No `on_error` passes over this."""

    def __init__(self, message: str = "the stream was cut off: it was closed or cancelled, or its event loop ended"):
        super().__init__(message)


class EventLoopRunner:
    """One pass's way to an event loop. `close` may come from any thread, and ends every wait."""

    def __init__(self, loop: "asyncio.AbstractEventLoop | None" = None) -> None:
        self.loop = loop
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._futures: set[Future[Sample]] = set()
        self._tasks: set[asyncio.Task[Sample]] = set()
        self._closed = False

    def start(self, make: Callable[[], Awaitable[Sample]], scope: Scope | None) -> Future[Sample]:
        """Await `make()` in a task of its own, where `rng()` follows `scope`."""
        future: Future[Sample] = Future()
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        try:
            if self._closed:
                future.cancel()
            else:
                self._running_loop().call_soon_threadsafe(self._begin, make, scope, running.worker, future)
        except RuntimeError:  # the loop is closed
            future.cancel()
        return future

    @contextlib.contextmanager
    def interrupting(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Within it, `close` calls `interrupt`, to end a wait that is no future's."""
        future: Future[Sample] = Future()
        future.add_done_callback(lambda _: interrupt())
        self._futures.add(future)
        try:
            if self._closed:
                raise Cancelled
            yield
        except Exception:
            if future.cancelled():
                raise Cancelled from None
            raise
        finally:
            self._futures.discard(future)

    def call(self, function: Callable[[], object]) -> None:
        """Have the loop call a function, unless it is closed."""
        if self.loop is not None:
            with contextlib.suppress(RuntimeError):
                self.loop.call_soon_threadsafe(function)

    def _begin(
        self,
        make: Callable[[], Awaitable[Sample]],
        scope: Scope | None,
        worker: WorkerInfo | None,
        future: Future[Sample],
    ) -> None:
        async def work() -> Sample:
            return await make()

        async def scoped() -> Sample:
            return await _stepwise(work(), scope, worker)

        def finish(task: "asyncio.Task[Sample]") -> None:
            self._tasks.discard(task)
            if task.cancelled():
                future.cancel()
            elif (error := task.exception()) is not None:
                if future.set_running_or_notify_cancel():
                    future.set_exception(error)
            elif future.set_running_or_notify_cancel():
                future.set_result(task.result())

        if self.loop is not None and not future.cancelled():
            self._tasks.add(task := self.loop.create_task(scoped()))
            task.add_done_callback(finish)
            future.add_done_callback(lambda _: self.call(task.cancel) if future.cancelled() else None)

    def _running_loop(self) -> "asyncio.AbstractEventLoop":
        with self._starting:
            if self.loop is None:
                import asyncio

                self.loop = asyncio.new_event_loop()
                self._thread = threading.Thread(
                    target=self._serve, args=[self.loop], name="batchline-loop", daemon=True
                )
                self._thread.start()
            return self.loop

    def _serve(self, loop: "asyncio.AbstractEventLoop") -> None:
        with contextlib.closing(loop):
            loop.run_forever()
            loop.run_until_complete(self.settled())
            loop.run_until_complete(loop.shutdown_asyncgens())

    async def settled(self) -> None:
        """After `close`, on the loop: wait until what was cancelled has cleaned up."""
        import asyncio

        if self._tasks:
            await asyncio.wait(self._tasks)

    def close(self) -> None:
        closed, self._closed = self._closed, True
        for future in list(self._futures):
            future.cancel()
        if self._thread is not None and self.loop is not None and not closed:
            self.call(self.loop.stop)
            if self._thread is not threading.current_thread():
                self._thread.join(_GRACE_SECONDS)


@types.coroutine
def _stepwise(
    work: Coroutine[object, object, Sample], scope: Scope | None, worker: WorkerInfo | None
) -> Generator[object, object, Sample]:
    """Await `work` with the scope in place only while it runs, because other tasks share the thread."""
    resume: Callable[[Sample], Sample] = work.send
    value = None
    while True:
        outer = running.scope, running.worker
        running.scope, running.worker = scope, worker
        try:
            awaited = resume(value)
        except StopIteration as stop:
            return stop.value
        finally:
            running.scope, running.worker = outer
        try:
            resume, value = work.send, (yield awaited)
        except BaseException as error:
            resume, value = work.throw, error


def outcome(future: Future[Sample]) -> Sample:
    """Wait for a future's result."""
    try:
        return future.result()
    except CancelledError:
        raise Cancelled from None


def pull(source: AsyncIterable[Sample], runner: EventLoopRunner, ahead: int) -> Generator[Sample, None, None]:
    """The items of an async iterable. One task takes them all, as timeouts and task groups within it need."""
    import asyncio

    demand: asyncio.Queue[int] = asyncio.Queue()
    supply: queue.SimpleQueue[tuple[Sample] | None] = queue.SimpleQueue()

    async def pump() -> None:
        iterator = aiter(source)
        try:
            while True:
                for _ in range(await demand.get()):
                    supply.put((await anext(iterator),))
        except StopAsyncIteration:
            pass
        finally:
            if iterator is not source and (aclose := getattr(iterator, "aclose", None)):
                await aclose()

    future = runner.start(pump, running.scope)
    future.add_done_callback(lambda _: supply.put(None))
    try:
        while True:
            runner.call(lambda: demand.put_nowait(ahead))
            for _ in range(ahead):
                if (boxed := supply.get()) is None:
                    outcome(future)
                    return
                yield boxed[0]
    finally:
        future.cancel()
