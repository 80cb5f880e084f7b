"""The pieces from which the samplers build their orders. What they compute is part of the state's format."""

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from batchline._errors import integer
from batchline._native import core, sampling
from batchline._types import Indices

T = TypeVar("T")


def key_for(seed: int, purpose: bytes) -> int:
    """A key that is unrelated to the seed's other uses. A purpose has at most eight bytes."""
    return core.mix(integer("seed", seed, most=2**64 - 1), int.from_bytes(purpose, "big"))


def shuffled(n: int, key: int) -> Indices:
    return core.permute(np.arange(n, dtype=np.int64), n, key) if n else np.empty(0, np.int64)


def shuffle_within(groups: Indices, offsets: Indices, sizes: Indices, key: int) -> Indices:
    """The member at each offset of each group's own permutation. Past a group's size, a new permutation starts."""
    members = np.empty(len(groups), np.int64)
    sampling.shuffle_within(groups, offsets, sizes, key, members)
    return members


def members_by_group(groups: np.ndarray, count: int) -> tuple[Indices, Indices]:
    """The indices, group after group and rising within each, and the size of each group."""
    narrow = groups.astype(np.uint16) if count <= 2**16 else groups  # NumPy sorts these by radix
    return np.argsort(narrow, kind="stable"), np.bincount(groups, minlength=count)


class Recent(Generic[T]):
    """The tables of the last two seeds: a loader plans the next epoch while this one ends."""

    def __init__(self) -> None:
        self._kept: tuple[tuple[int, T], ...] = ()

    def get(self, seed: int, build: Callable[[int], T]) -> T:
        # The tuple is replaced whole, so threads can at worst build a table twice.
        for kept_seed, table in self._kept:
            if kept_seed == seed:
                return table
        self._kept = self._kept[:1]
        table = build(seed)
        self._kept = ((seed, table), *self._kept[:1])
        return table

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class Proportional:
    """Independent draws in proportion to weights, of which the largest is 1. It takes over their memory."""

    def __init__(self, weights: NDArray[np.float64]) -> None:
        self._sums = np.cumsum(weights, out=weights)  # unlike `sum`, it adds in one order on every CPU
        self._guide = np.empty((1 << (len(weights) // 8).bit_length()) + 1, np.int64)
        sampling.build_guide(self._sums, self._guide)

    def at(self, positions: Indices, seed: int) -> Indices:
        indices = np.empty(len(positions), np.int64)
        sampling.draw(self._sums, self._guide, positions, key_for(seed, b"draws"), indices)
        return indices


class Turns:
    """Groups take turns, so that every stretch of positions has each at its share."""

    def __init__(self, shares: Indices) -> None:
        self._shares = shares
        self._trees = Recent[tuple[Indices, Indices]]()

    def at(self, positions: Indices, seed: int) -> tuple[Indices, Indices]:
        """Each position's group, and how many turns that group has had before."""
        leaves, edges = self._trees.get(seed, self._tree)
        reached, turns = np.empty_like(positions), np.empty_like(positions)
        sampling.interleave(edges, positions, key_for(seed, b"turns"), reached, turns)
        return leaves[reached], turns

    def before(self, position: int, seed: int) -> Indices:
        """How many turns each group has had before a position."""
        leaves, edges = self._trees.get(seed, self._tree)
        found, turns = np.empty_like(leaves), np.zeros_like(self._shares)
        sampling.count_turns(edges, position, key_for(seed, b"turns"), found)
        turns[leaves] = found
        return turns

    def _tree(self, seed: int) -> tuple[Indices, Indices]:
        # Neighbouring leaves seldom meet in a small batch, so each epoch has other neighbours.
        leaves = np.flatnonzero(self._shares)
        leaves = leaves[shuffled(len(leaves), key_for(seed, b"leaves"))]
        return leaves, np.concatenate([[0], np.cumsum(self._shares[leaves])])
