"""A shuffle that keeps few shards open at once, and lets each rank fetch only its own."""

import copy
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from batchline._errors import integer
from batchline._native import core
from batchline._order.basic import MOST_POSITIONS
from batchline._order.inputs import digest, frozen, integers, starts_of
from batchline._order.parts import Recent, key_for, shuffle_within, shuffled
from batchline._order.protocol import Fingerprint, SamplerHooks
from batchline._types import Indices, StateDict


class _Line(NamedTuple):
    """An epoch's shards that are not empty, laid end to end. A slot is a shard's number along the line."""

    shards: Indices
    starts: Indices


class ShardSampler(SamplerHooks):
    """A shuffle for samples that lie in shards, which keeps only a few shards open at a time.

    The shuffled shards are laid end to end and cut into equal parts, called lanes. The sampler takes a sample from
    each lane in turn, and shuffles each shard within. So one shard for each lane is open at a time, and when the
    world size divides `lanes`, each rank reads only its own lanes.

    Args:
        counts: The number of samples in each shard, such as `shards.counts`. They may differ, and may be 0.
        lanes: More lanes mix better and need more cache. By default the loader chooses by the world size. When you
            resume, the saved state's value is used.
    """

    def __init__(self, counts: ArrayLike, lanes: int | None = None) -> None:
        self._counts = integers("counts", counts).copy()
        self._starts = starts_of("counts", self._counts)
        self._digest, self._made_for = digest(self._counts), int(self._starts[-1])
        self._asked_lanes = None if lanes is None else integer("lanes", lanes, 1, MOST_POSITIONS)
        self._lanes = self._asked_lanes or self._default_lanes(1)
        self._lines = Recent[_Line]()

    @property
    def counts(self) -> Indices:
        return frozen(self._counts)

    @property
    def lanes(self) -> int:
        return self._lanes

    def __len__(self) -> int:
        return int(self._starts[-1])

    def indices_at(self, positions: Indices, seed: int) -> Indices:
        return self._indices(*self._locate(positions, seed), seed)

    def fingerprint(self) -> StateDict:
        shards = len(self._counts)
        return {"kind": "shard", "n": len(self), "shards": shards, "counts": self._digest, "lanes": self._lanes}

    def _default_lanes(self, world_size: int) -> int:
        """The smallest multiple of the world size that is at least 16, and at least 4 for each rank."""
        return world_size * max(4, -(-16 // world_size))

    def _adapt(self, world_size: int, saved: Fingerprint | None) -> Self:
        """This sampler with the lanes of a loaded state, else those asked for, else those that suit the ranks."""
        lanes = saved.get("lanes") if saved and saved.get("kind") == "shard" else None
        if type(lanes) is not int or not 0 < lanes <= MOST_POSITIONS:  # the loader reports a state that does not fit
            lanes = self._asked_lanes or self._default_lanes(world_size)
        if lanes == self._lanes:
            return self
        adapted = copy.copy(self)
        adapted._lanes = lanes
        return adapted

    def _replacements(self, positions: Indices, seed: int, count: int) -> Indices:
        """`count` rows of replacements: other samples of each position's shard, which is open anyway.

        A position's replacements differ from one another until the shard has no more. A shard of one sample has none,
        and borrows from the next along the line.
        """
        positions = integers("positions", positions, len(self))
        shards, offsets = self._locate(positions, seed)
        sizes = self._counts[shards]
        others = np.maximum(sizes - 1, 1)
        first = (core.mix_each(key_for(seed, b"spares"), positions) % others.astype(np.uint64)).astype(np.int64)
        rows = np.arange(count)[:, None]
        shards, offsets = np.tile(shards, (count, 1)), (offsets + 1 + (first + rows) % others) % sizes
        if (alone := sizes == 1).any():
            following = (self._places(positions[alone]) + 1 + rows % max(len(self) - 1, 1)) % len(self)
            shards[:, alone], offsets[:, alone] = self._shards_at(following, seed)
        return self._indices(shards.ravel(), offsets.ravel(), seed).reshape(shards.shape)

    def _line(self, seed: int) -> _Line:
        shards = shuffled(len(self._counts), key_for(seed, b"shards"))
        shards = shards[self._counts[shards] > 0]
        return _Line(shards, starts_of("counts", self._counts[shards]))

    def _lane_starts(self, lanes: Indices) -> Indices:
        length, longer = divmod(len(self), self._lanes)
        return lanes * length + np.minimum(lanes, longer)

    def _places(self, positions: Indices) -> Indices:
        """Where along the line each position reads."""
        depths = positions // self._lanes
        return self._lane_starts(positions - depths * self._lanes) + depths

    def _shards_at(self, places: Indices, seed: int) -> tuple[Indices, Indices]:
        line = self._lines.get(seed, self._line)
        slots = np.searchsorted(line.starts, places, "right") - 1
        return line.shards[slots], places - line.starts[slots]

    def _locate(self, positions: Indices, seed: int) -> tuple[Indices, Indices]:
        """Each position's shard, and how far into that shard's shuffle it is."""
        return self._shards_at(self._places(integers("positions", positions, len(self))), seed)

    def _indices(self, shards: Indices, offsets: Indices, seed: int) -> Indices:
        return self._starts[shards] + shuffle_within(shards, offsets, self._counts[shards], key_for(seed, b"members"))
