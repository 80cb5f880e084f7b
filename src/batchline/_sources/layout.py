"""Which chunks a source's samples lie in, also beneath views, and what `shuffle=True` therefore means."""

from collections.abc import Mapping, Sized
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

import numpy as np

from batchline._order.basic import RandomSampler
from batchline._order.protocol import Sampler
from batchline._types import Indices

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from batchline._sources.chunked import ChunkedSource

ChunkId: TypeAlias = tuple["ChunkedSource", int]


class Groups(NamedTuple):
    """How many samples lie in each chunk and, unless they are in that order already, their indices by chunk."""

    counts: Indices
    order: Indices | None


class ChunkLayout(Protocol):
    chunked: bool  # whether any samples lie in chunks
    cached: bool  # whether any chunk must be fetched or unpacked before it is read
    chunk_bytes: int  # the mean size of a decoded chunk; 0 for shards, which are not decoded

    def __len__(self) -> int: ...

    def groups(self) -> Groups: ...

    def cached_chunks(self, indices: Indices) -> list[ChunkId]:
        """The chunks that must be fetched or unpacked to read these samples."""


class Unchunked(ChunkLayout):
    """Beside chunked data, data with no chunks counts as many small ones, so that it is spread over the epoch."""

    chunked = cached = False
    chunk_bytes = 0

    def __init__(self, data: Sized) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def groups(self) -> Groups:
        return Groups((len(self) + np.arange(1024, dtype=np.int64)) // 1024, None)

    def cached_chunks(self, indices: Indices) -> list[ChunkId]:
        return []


class SubsetLayout(ChunkLayout):
    def __init__(self, whole: ChunkLayout, indices: Indices) -> None:
        self._whole, self._indices = whole, indices
        self.chunked, self.cached, self.chunk_bytes = whole.chunked, whole.cached, whole.chunk_bytes

    def __len__(self) -> int:
        return len(self._indices)

    def groups(self) -> Groups:
        counts, order = self._whole.groups()
        places = self._indices if order is None else np.argsort(order)[self._indices]
        chunks = np.cumsum(counts).searchsorted(places, "right")
        in_order = (chunks[1:] >= chunks[:-1]).all()
        return Groups(np.bincount(chunks, minlength=len(counts)), None if in_order else chunks.argsort(kind="stable"))

    def cached_chunks(self, indices: Indices) -> list[ChunkId]:
        return self._whole.cached_chunks(self._indices.take(indices))


class ConcatLayout(ChunkLayout):
    def __init__(self, parts: list[ChunkLayout], starts: Indices) -> None:
        self.parts, self._starts = parts, starts
        self.chunked, self.cached = any(part.chunked for part in parts), any(part.cached for part in parts)
        sizes = [part.chunk_bytes for part in parts if part.cached]
        self.chunk_bytes = max(sizes, default=0) if all(sizes) else 0

    def __len__(self) -> int:
        return int(self._starts[-1])

    def groups(self) -> Groups:
        groups = [part.groups() for part in self.parts]
        counts = np.concatenate([counts for counts, _ in groups])
        if all(order is None for _, order in groups):
            return Groups(counts, None)
        orders = [np.arange(counts.sum()) if order is None else order for counts, order in groups]
        return Groups(counts, np.concatenate([a + b for a, b in zip(orders, self._starts, strict=False)]))

    def cached_chunks(self, indices: Indices) -> list[ChunkId]:
        groups = split_by_part(self._starts, indices)[0]
        return [chunk for part, inner in groups for chunk in self.parts[part].cached_chunks(inner)]


def split_by_part(starts: Indices, indices: "ArrayLike") -> tuple[list[tuple[int, Indices]], Indices]:
    """Each part's number with its own indices, and where each of `indices` is among those laid end to end."""
    wanted = np.asarray(indices, np.int64)
    owners = starts.searchsorted(wanted, "right") - 1
    if (outside := (owners < 0) | (owners >= len(starts) - 1)).any():
        raise IndexError(f"index {wanted[outside][0]} is out of range for a length of {starts[-1]}")
    order = owners.argsort(kind="stable")
    owners = owners[order]
    inner = wanted[order] - starts[owners]
    cuts = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(owners)]
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return [(int(owners[a]), inner[a:b]) for a, b in pairwise(cuts) if a < b], places


def shuffler(layout: ChunkLayout | None, length: int, saved: Mapping[str, object] | None) -> Sampler:
    """The sampler to shuffle with. `saved` is the fingerprint in a loaded state, whose choice wins."""
    kind = saved.get("kind") if saved else None
    if layout is None or not layout.chunked or not (kind == "shard" or (layout.cached and kind != "random")):
        return RandomSampler(length)
    from batchline._order.chunks import ChunkSampler  # which other datasets need not import

    return ChunkSampler(*layout.groups(), layout.chunk_bytes)
