"""Tells which remote and compressed shards a pass has open, and which it will need next."""

import weakref
from collections import deque
from collections.abc import Iterator

import numpy as np

from batchline._sources.layout import ChunkLayout, Groups
from batchline._sources.shard_downloads import Downloads, Shard
from batchline._sources.shard_files import ShardFiles
from batchline._types import Indices

_STEPS_PER_ADVANCE = 16
_MOST_STEPS = 2**15


class ShardLayout(ChunkLayout):
    chunked = True

    def __init__(self, files: ShardFiles) -> None:
        self._files, self.cached = files, files.any_cached

    def __len__(self) -> int:
        return int(self._files.starts[-1])

    def groups(self) -> Groups:
        return Groups(self._files.counts, None)

    def cached_chunks(self, indices: Indices) -> list[Shard]:
        files = self._files
        return [(files, number) for number in dict.fromkeys(files.numbers(indices).tolist()) if files.is_cached(number)]


class LookAhead:
    """Follows a window of coming steps, about as long as the open shards will last. Only the consumer calls it."""

    def __init__(self, layout: ChunkLayout, upcoming: Iterator[Indices]) -> None:
        self._layout, self._upcoming = layout, upcoming
        self._steps: deque[tuple[int, list[Shard]]] = deque()  # each with the number of samples before it
        self._uses: dict[Shard, deque[int]] = {}
        self._open: dict[Shard, int] = {}  # with its number of samples
        self._end = 0
        self._downloads = Downloads()
        # Also at exit: later, while modules are torn down, a frozen download thread may hold the lock.
        self.close = weakref.finalize(self, self._downloads.close)

    def advance(self) -> None:
        """Call it before the first step is read, and after each. Raises if the cache cannot hold the open shards."""
        started = self._end > 0
        finished = self._steps.popleft()[1] if self._steps else []
        for shard in finished:
            self._uses[shard].popleft()
        # Within this many samples, every lane has had its turn.
        while self._span() <= 2 * len(self._uses) and self._pull():
            pass
        soon = self._end - self._span() + 2 * len(self._uses)
        for shard in finished:
            uses = self._uses[shard]
            if not uses or uses[0] > soon:
                del self._open[shard]
                self._downloads.release(shard)
            if not uses:
                del self._uses[shard]
        for shard in self._steps[0][1] if self._steps else ():
            if shard not in self._open:
                self._open[shard] = int(shard[0].counts[shard[1]])
                self._downloads.need(shard)
        # Until the first batch is out, only its own shards get the network.
        lifetime = sum(self._open.values()) if started else 0
        for _ in range(_STEPS_PER_ADVANCE):
            if self._span() >= lifetime or len(self._steps) >= _MOST_STEPS or not self._pull():
                break
        self._downloads.proceed()

    def _span(self) -> int:
        return self._end - self._steps[0][0] if self._steps else 0

    def _pull(self) -> bool:
        if (step := next(self._upcoming, None)) is None:
            return False
        indices = np.asarray(step, np.int64).reshape(-1)
        length = len(self._layout)
        # An index that is out of range is the reader's to report.
        shards = self._layout.cached_chunks(indices[(indices >= -length) & (indices < length)] % length)
        shards = list(dict.fromkeys(shards))
        for shard in shards:
            if shard not in self._uses:
                self._uses[shard] = deque()
                self._downloads.expect(shard)
            self._uses[shard].append(self._end)
        self._steps.append((self._end, shards))
        self._end += max(len(indices), 1)
        return True
