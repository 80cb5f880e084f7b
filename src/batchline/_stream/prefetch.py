"""An iterator on a thread of its own, so that whoever waits for it can stop waiting and lose nothing."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Finished(NamedTuple):
    """Follows the last item. `error` is what ended the iterator, if it did not run out."""

    error: BaseException | None = None


class ThreadPrefetcher(Generic[T]):
    """Invariant: only the thread touches the iterator; it calls `notify` after each item, and last after `Finished`."""

    def __init__(self, items: Generator[T, None, None], notify: Callable[[], object] = lambda: None) -> None:
        self.ready: deque[T] = deque()
        self.notify = notify
        self.finished: Finished | None = None
        self._allowed = self._taken = 0
        self._credit: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._closed = False
        # An executor's threads are joined at exit, and this one may wait for its source for ever.
        threading.Thread(target=self._serve, args=(items,), name="batchline-stream", daemon=True).start()

    def allow(self, count: int) -> None:
        """Let the thread read until `count` items wait to be taken."""
        if (more := self._taken + count - self._allowed) > 0:
            self._allowed += more
            self._credit.put(more)

    def take(self) -> T:
        self._taken += 1
        return self.ready.popleft()

    def close(self) -> None:
        """From any thread: have the iterator closed, once it is not being read."""
        self._closed = True
        self._credit.put(1)

    def _serve(self, items: Generator[T, None, None]) -> None:
        finished = Finished()
        try:
            try:
                self._read(items)
            finally:
                items.close()
        except BaseException as error:
            finished = Finished(error)
        self.finished = finished
        self.notify()

    def _read(self, items: Generator[T, None, None]) -> None:
        while True:
            for _ in range(self._credit.get()):
                if self._closed:
                    return
                try:
                    self.ready.append(next(items))
                except StopIteration:
                    return
                self.notify()
