"""What `shuffle=True` means for a dataset."""

from typing import Any

import numpy as np

from batchline._order.basic import RandomSampler
from batchline._order.protocol import Sampler
from batchline._order.shard import ShardSampler
from batchline._sources.protocol import parts
from batchline._sources.views import Concat, Subset
from batchline._types import Indices


def shuffler(dataset: Any, saved: dict[str, Any] | None) -> Sampler:
    """The sampler to shuffle with. `saved` is the fingerprint in a loaded state, whose choice wins."""
    if not any(hasattr(type(part), "counts") for part in parts(dataset)):
        return RandomSampler(len(dataset))
    from batchline._sources.shard_ahead import shard_files, uses_cache  # which other datasets need not import

    kind = saved.get("kind") if saved else None
    sharded = any(map(shard_files, parts(dataset)))
    if not (sharded and kind == "shard") and (kind == "random" or not uses_cache(dataset)):
        return RandomSampler(len(dataset))
    counts, order = _layout(dataset)
    return ShardSampler(counts) if order is None else _Regrouped(counts, order)


def _layout(dataset: Any) -> tuple[Indices, Indices | None]:
    """How many of the samples lie in each shard and, unless they are in that order already, their indices by shard."""
    from batchline._sources.shard_ahead import shard_files

    if isinstance(dataset, Concat):
        layouts = [_layout(part) for part in dataset.datasets]
        counts = np.concatenate([counts for counts, _ in layouts])
        if all(order is None for _, order in layouts):
            return counts, None
        orders = [np.arange(counts.sum()) if order is None else order for counts, order in layouts]
        return counts, np.concatenate([order + start for order, start in zip(orders, dataset._starts, strict=False)])
    if isinstance(dataset, Subset):
        counts, order = _layout(dataset.dataset)
        places = dataset.indices if order is None else np.argsort(order)[dataset.indices]
        shards = np.cumsum(counts).searchsorted(places, "right")
        in_order = (shards[1:] >= shards[:-1]).all()
        return np.bincount(shards, minlength=len(counts)), None if in_order else shards.argsort(kind="stable")
    if files := shard_files(dataset):
        return files.counts, None
    # Data with no shards is cut into many, so that it is spread over the epoch.
    return (len(dataset) + np.arange(1024, dtype=np.int64)) // 1024, None


class _Regrouped(ShardSampler):
    """For a `Subset` whose indices jump between shards."""

    def __init__(self, counts: Indices, order: Indices) -> None:
        super().__init__(counts)
        self._order = order

    def _indices(self, shards: Indices, offsets: Indices, seed: int) -> Indices:
        return self._order[super()._indices(shards, offsets, seed)]
