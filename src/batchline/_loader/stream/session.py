"""A reader in the consumer's process. It outlives a broken wait, so that no sample that was read is lost."""

import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from batchline._errors import LoaderTimeout
from batchline._loader.producer import Loop
from batchline._loader.stream.reader import RawBatch, StreamReader
from batchline._stream.iterator import closed_at_exit, ended_early
from batchline._stream.prefetch import ThreadPrefetcher
from batchline._workers.protocol import Interrupted, WorkerConfig

# An empty task. It takes a place in the prefetch queue, which would otherwise wait for the stream to fill it.
PAUSE = RawBatch(0, 0, 0, 1, [], range(0))


class ReadSession:
    """Invariant: every batch that was taken from the reader and not yet received is in `unreceived`, in order."""

    def __init__(self, reader: StreamReader, start: tuple[int, int, int], threaded: bool, loop: Loop) -> None:
        self.reader, self.start, self.loop = reader, start, loop
        self.unreceived: deque[RawBatch] = deque()
        self.failed = ""  # what ended the reader early
        self._error: BaseException | None = None
        self.taking = threading.Lock()
        reader.context.runner.loop = loop
        self._batches = reader.batches()
        self.prefetcher = ThreadPrefetcher(self._batches) if threaded else None
        if not threaded:
            closed_at_exit.add(self)

    def take(self) -> RawBatch | None:
        """What the reader gives next, which a thread must have ready. `StopIteration` at its end."""
        if self.failed:
            raise self._error or ended_early(self.failed)
        try:
            if self.prefetcher is None:
                with self.reader.own_globals:
                    raw = next(self._batches)
            elif self.prefetcher.ready:
                raw = self.prefetcher.take()
            else:
                raise self.prefetcher.finished.error or StopIteration  # type: ignore[union-attr]
        except StopIteration:
            raise
        except BaseException as error:
            self._error, self.failed = error, f"its {type(error).__name__}"
            raise
        if raw is not None and raw.samples:
            self.unreceived.append(raw)
        return raw

    def reported(self, error: BaseException) -> None:
        """Forget the reader's error if this is it: its traceback would keep the pass alive."""
        if error is self._error:
            self._error = self.prefetcher = None

    def close(self) -> None:
        """From any thread."""
        if self.prefetcher is not None:
            self.prefetcher.close()
        elif self.taking.acquire(blocking=False):  # or else its reader closes it, on finding the pass dropped
            try:
                self._batches.close()
                self.failed = self.failed or "close()"
            finally:
                self.taking.release()
        self.reader.context.runner.close()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self.close()


class TaskSupplier:
    """The tasks of one lease of the workers. Its user counts `in_flight` down as results come back."""

    def __init__(self, session: ReadSession, config: WorkerConfig) -> None:
        self._session, self._config = session, config
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._interrupted = False
        self.in_flight = 0

    def interrupt(self) -> None:
        """From any thread."""
        self._interrupted = True
        self._news.put(None)

    def tasks(self, position: int) -> Iterator[RawBatch]:
        session, news = self._session, self._news
        with session.taking:
            if session.prefetcher is not None:
                session.prefetcher.notify = lambda: news.put(None)
            again = deque(raw for raw in session.unreceived if raw.end > position)
        while True:
            try:
                raw = again.popleft() if again else self._next()
            except StopIteration:
                return
            if raw is PAUSE:
                yield raw
            elif raw is not None and raw.samples:
                self.in_flight += 1
                yield raw

    def _next(self) -> RawBatch | None:
        session = self._session
        with session.taking:
            if self._interrupted:
                raise Interrupted("the loader was closed while it waited for its stream")
            if session.prefetcher is None or session.failed or self._await(session.prefetcher):
                return session.take()
            return PAUSE

    def _await(self, prefetcher: ThreadPrefetcher[RawBatch | None]) -> bool:
        """Wait for the thread, unless the workers have a batch that the consumer would rather wait for."""
        reader, timeout = self._session.reader, self._config.timeout
        deadline = time.monotonic() + (timeout or 0)
        # Code that is given the global generators may run only while the consumer waits for it.
        with reader.own_globals:
            prefetcher.allow(1 if reader.context.seeded else self._config.depth + 1)
            while not self._interrupted:
                while not self._news.empty():
                    self._news.get()
                if prefetcher.ready or prefetcher.finished is not None:
                    return True
                if self.in_flight and not reader.context.seeded:
                    return False
                if not self._interrupted:
                    try:
                        self._news.get(timeout=timeout and max(0.0, deadline - time.monotonic()))
                    except queue.Empty:
                        raise LoaderTimeout(
                            f"DataLoader timed out after {timeout:g} seconds: the stream has not given the samples "
                            "for its next batch"
                        ) from None
        raise Interrupted("the loader was closed while it waited for its stream")
