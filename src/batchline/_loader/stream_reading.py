"""A lane in the consumer's process. It outlives a broken wait, so that no sample that was read is lost."""

import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from batchline._errors import LoaderTimeout
from batchline._loader.cursor import Mark
from batchline._loader.stream_lane import Cut, Lane
from batchline._stream.ahead import Ahead
from batchline._stream.items import ended_early
from batchline._workers.protocol import Interrupted, WorkerConfig

# An empty task. It takes a place in the workers' window, which would otherwise wait for the stream to fill it.
PAUSE = Cut(0, 0, 0, 1, [], range(0))


class Reading:
    """Invariant: every cut that was taken from the lane and not yet received is in `unreceived`, in order."""

    def __init__(self, lane: Lane, mark: Mark, threaded: bool, loop: Any) -> None:
        self.lane, self.mark, self.loop = lane, mark, loop
        self.unreceived: deque[Cut] = deque()
        self.failed = ""  # what ended the lane early
        self._error: BaseException | None = None
        self.taking = threading.Lock()
        lane.run.bridge.loop = loop
        self._cuts = lane.cuts()
        self.ahead = Ahead(self._cuts, _nobody) if threaded else None

    def take(self) -> Any:
        """What the lane gives next, which a thread must have ready. `StopIteration` at its end."""
        if self.failed:
            raise self._error or ended_early(self.failed)
        try:
            if self.ahead is None:
                with self.lane.own_globals:
                    cut = next(self._cuts)
            elif self.ahead.ready:
                cut = self.ahead.take()
            else:
                raise self.ahead.over.error or StopIteration  # type: ignore[union-attr]
        except StopIteration:
            raise
        except BaseException as error:
            self._error, self.failed = error, f"its {type(error).__name__}"
            raise
        if cut is not None and cut.samples:
            self.unreceived.append(cut)
        return cut

    def reported(self, error: BaseException) -> None:
        """Forget the lane's error if this is it: its traceback would keep the pass alive."""
        if error is self._error:
            self._error = self.ahead = None

    def close(self) -> None:
        """From any thread."""
        if self.ahead is not None:
            self.ahead.close()
        elif self.taking.acquire(blocking=False):  # or else its reader closes it, on finding the pass dropped
            try:
                self._cuts.close()
            finally:
                self.taking.release()
        self.lane.run.bridge.close()

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if not finalizing():
            self.close()


def _nobody() -> None:
    """Stands for a listener until there is one."""


class Supply:
    """The tasks of one shift of workers. Its user counts `in_flight` down as results come back."""

    def __init__(self, reading: Reading, config: WorkerConfig) -> None:
        self._reading, self._config = reading, config
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._interrupted = False
        self.in_flight = 0

    def interrupt(self) -> None:
        """From any thread."""
        self._interrupted = True
        self._news.put(None)

    def tasks(self, position: int) -> Iterator[Cut]:
        reading, news = self._reading, self._news
        with reading.taking:
            if reading.ahead is not None:
                reading.ahead.notify = lambda: news.put(None)
            again = deque(cut for cut in reading.unreceived if cut.end > position)
        while True:
            try:
                cut = again.popleft() if again else self._next()
            except StopIteration:
                return
            if cut is PAUSE:
                yield cut
            elif cut is not None and cut.samples:
                self.in_flight += 1
                yield cut

    def _next(self) -> Any:
        reading = self._reading
        with reading.taking:
            if self._interrupted:
                raise Interrupted("the loader was closed while it waited for its stream")
            if reading.ahead is None or reading.failed or self._await(reading.ahead):
                return reading.take()
            return PAUSE

    def _await(self, ahead: Ahead) -> bool:
        """Wait for the thread, unless the workers have a batch that the consumer would rather wait for."""
        lane, timeout = self._reading.lane, self._config.timeout
        deadline = time.monotonic() + (timeout or 0)
        # Code that is given the global generators may run only while the consumer waits for it.
        with lane.own_globals:
            ahead.allow(1 if lane.run.seeded else self._config.depth + 1)
            while not self._interrupted:
                while not self._news.empty():
                    self._news.get()
                if ahead.ready or ahead.over is not None:
                    return True
                if self.in_flight and not lane.run.seeded:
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
