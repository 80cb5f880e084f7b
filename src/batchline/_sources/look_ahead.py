"""Tells which cached chunks a pass has open, and which it will need next."""

import weakref
from collections import deque
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from batchline._sources.chunk_fetcher import ChunkFetcher
from batchline._sources.layout import ChunkId, ChunkLayout

_STEPS_PER_ADVANCE = 16
_MOST_STEPS = 2**15


class LookAhead:
    """Follows a window of coming steps, about as long as the open chunks will last. Only the consumer calls it."""

    def __init__(self, layout: ChunkLayout, upcoming: Iterator[ArrayLike]) -> None:
        self._layout, self._upcoming = layout, upcoming
        self._steps: deque[tuple[int, list[ChunkId]]] = deque()  # each with the number of samples before it
        self._uses: dict[ChunkId, deque[int]] = {}
        self._open: dict[ChunkId, int] = {}  # with its number of samples
        self._end = 0
        self._fetcher = ChunkFetcher()
        # Also at exit: later, while modules are torn down, a frozen download thread may hold the lock.
        self.close = weakref.finalize(self, self._fetcher.close)

    def advance(self) -> None:
        """Call it before the first step is read, and after each. Raises if the cache cannot hold the open chunks."""
        started = self._end > 0
        finished = self._steps.popleft()[1] if self._steps else []
        for chunk in finished:
            self._uses[chunk].popleft()
        # Within this many samples, every lane has had its turn.
        while self._span() <= 2 * len(self._uses) and self._pull():
            pass
        soon = self._end - self._span() + 2 * len(self._uses)
        for chunk in finished:
            uses = self._uses[chunk]
            if not uses or uses[0] > soon:
                del self._open[chunk]
                self._fetcher.release(chunk)
            if not uses:
                del self._uses[chunk]
        for chunk in self._steps[0][1] if self._steps else ():
            if chunk not in self._open:
                self._open[chunk] = int(chunk[0].counts[chunk[1]])
                self._fetcher.need(chunk)
        # Until the first batch is out, only its own chunks get the network.
        lifetime = sum(self._open.values()) if started else 0
        for _ in range(_STEPS_PER_ADVANCE):
            if self._span() >= lifetime or len(self._steps) >= _MOST_STEPS or not self._pull():
                break
        self._fetcher.proceed()

    def _span(self) -> int:
        return self._end - self._steps[0][0] if self._steps else 0

    def _pull(self) -> bool:
        if (step := next(self._upcoming, None)) is None:
            return False
        indices = np.asarray(step, np.int64).reshape(-1)
        length = len(self._layout)
        # An index that is out of range is the reader's to report.
        chunks = self._layout.cached_chunks(indices[(indices >= -length) & (indices < length)] % length)
        chunks = list(dict.fromkeys(chunks))
        for chunk in chunks:
            if chunk not in self._uses:
                self._uses[chunk] = deque()
                self._fetcher.expect(chunk)
            self._uses[chunk].append(self._end)
        self._steps.append((self._end, chunks))
        self._end += max(len(indices), 1)
        return True
