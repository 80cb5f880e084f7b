"""An iterator on a thread of its own, so that whoever waits for it can stop waiting and lose nothing."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, NamedTuple


class Over(NamedTuple):
    """Follows the last item. `error` is what ended the iterator, if it did not run out."""

    error: BaseException | None = None


class Ahead:
    """Invariant: only the thread touches the iterator; it calls `notify` after each item, and last after `Over`."""

    def __init__(self, items: Generator[Any, None, None], notify: Callable[[], object]) -> None:
        self.ready: deque[Any] = deque()
        self.notify = notify
        self.over: Over | None = None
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

    def take(self) -> Any:
        self._taken += 1
        return self.ready.popleft()

    def close(self) -> None:
        """From any thread: have the iterator closed, once it is not being read."""
        self._closed = True
        self._credit.put(1)

    def _serve(self, items: Generator[Any, None, None]) -> None:
        over = Over()
        try:
            try:
                self._read(items)
            finally:
                items.close()
        except BaseException as error:
            over = Over(error)
        self.over = over
        self.notify()

    def _read(self, items: Generator[Any, None, None]) -> None:
        while True:
            for _ in range(self._credit.get()):
                if self._closed or (item := next(items, self)) is self:
                    return
                self.ready.append(item)
                self.notify()
