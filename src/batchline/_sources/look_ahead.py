"""Tells which cached chunks a pass has open, and which it will need next."""

import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from batchline._sources.chunk_fetcher import ChunkFetcher
from batchline._sources.layout import ChunkId, ChunkLayout

_STEPS_PER_ADVANCE = 16
_MOST_STEPS = 2**15
_MOST_JOINED = 32


class _WindowStep(NamedTuple):
    start: int  # the number of samples before it
    chunks: list[ChunkId]
    joined: int  # how many of the loader's steps it stands for


class LookAhead:
    """Follows a window of coming steps, about as long as the open chunks will last. Only the consumer calls it.

    While steps keep to the same decoded chunks, several are followed as one, since their rows are quick to read.
    """

    def __init__(self, layout: ChunkLayout, upcoming: Iterator[ArrayLike]) -> None:
        self._layout, self._upcoming = layout, upcoming
        self._steps: deque[_WindowStep] = deque()
        self._uses: dict[ChunkId, deque[int]] = {}
        self._open: dict[ChunkId, int] = {}  # with its number of samples
        self._end = self._done = 0  # the window's end, in samples; and the loader's steps that its first has had
        self._joining = 1
        self._fetcher = ChunkFetcher()
        # Also at exit: later, while modules are torn down, a frozen download thread may hold the lock.
        self.close = weakref.finalize(self, self._fetcher.close)

    def advance(self) -> None:
        """Call it before the first step is read, and after each. Raises if the cache cannot hold the open chunks."""
        if self._steps and self._done + 1 < self._steps[0].joined:
            self._done += 1
            return
        started, self._done = self._end > 0, 0
        finished = self._steps.popleft().chunks if self._steps else []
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
        for chunk in self._steps[0].chunks if self._steps else ():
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
        return self._end - self._steps[0].start if self._steps else 0

    def _pull(self) -> bool:
        if not (steps := [np.asarray(step, np.int64) for step in itertools.islice(self._upcoming, self._joining)]):
            return False
        indices = np.concatenate(steps, axis=None)
        length = len(self._layout)
        # An index that is out of range is the reader's to report.
        in_range = indices.view(np.uint64).max(initial=0) < length
        known = indices if in_range else indices[(indices >= -length) & (indices < length)] % length
        chunks = self._layout.cached_chunks(known)
        chunks = list(dict.fromkeys(chunks))
        if self._layout.chunk_bytes and self._steps:
            is_steady = len(set(chunks).difference(self._steps[-1].chunks)) <= 1 + len(chunks) // 16
            self._joining = min(2 * self._joining, _MOST_JOINED) if is_steady else max(self._joining // 2, 1)
        for chunk in chunks:
            if chunk not in self._uses:
                self._uses[chunk] = deque()
                self._fetcher.expect(chunk)
            self._uses[chunk].append(self._end)
        self._steps.append(_WindowStep(self._end, chunks, len(steps)))
        self._end += max(len(indices), 1)
        return True
