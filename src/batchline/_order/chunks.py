"""The shuffle over chunks that are decoded, whose number of lanes follows from their size. It is a stored order."""

import numpy as np

from batchline._order.shard import ShardSampler
from batchline._types import Indices

_OPEN_BYTES = 2**29  # for each rank


def chunk_lanes(chunks: int, chunk_bytes: int, world_size: int) -> int:
    """As many lanes as fit in memory, but few enough that at most a quarter of the chunks straddle two."""
    by_memory = max(_OPEN_BYTES // chunk_bytes, 8)
    by_count = max(chunks // (4 * world_size), 16 if world_size == 1 else 2)
    return world_size * min(by_memory, by_count, 64)


class ChunkSampler(ShardSampler):
    """`order` has the samples' indices chunk by chunk, if they are not in that order already, as in a `Subset`.

    `chunk_bytes` is 0 for shards, which are not decoded.
    """

    def __init__(self, counts: Indices, order: Indices | None, chunk_bytes: int) -> None:
        self._order, self._chunks, self._chunk_bytes = order, int(np.count_nonzero(counts)), chunk_bytes
        super().__init__(counts)

    def _default_lanes(self, world_size: int) -> int:
        if not self._chunk_bytes:
            return super()._default_lanes(world_size)
        return chunk_lanes(self._chunks, self._chunk_bytes, world_size)

    def _indices(self, shards: Indices, offsets: Indices, seed: int) -> Indices:
        indices = super()._indices(shards, offsets, seed)
        return indices if self._order is None else self._order[indices]
