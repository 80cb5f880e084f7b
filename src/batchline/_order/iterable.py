"""Any iterable of indices, or of lists of them, as an order that can be split over ranks and resumed."""

import contextlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from batchline._context.own_globals import OwnGlobals
from batchline._context.seeding import default_generator
from batchline._native.core import mix
from batchline._order.adapter import SamplerAdapter, nested
from batchline._types import Indices, Sample

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

# A batch's indices. A dataset may well take other keys than integers, and those stay in a list.
Keys: TypeAlias = Indices | list[Sample]

# Items are read this many at a time. Replacements come from the same block, so it is part of the stored order.
BLOCK = 1024
_GLOBALS, _GENERATOR = 1, 2


def as_list(items: Iterable[Sample]) -> list[Sample]:
    """Also of an array or tensor, whose entries become Python's own numbers."""
    return items.tolist() if hasattr(items, "tolist") else list(items)


def as_keys(items: Iterable[Sample]) -> Keys:
    listed = [item.item() if getattr(item, "ndim", None) == 0 else item for item in as_list(items)]
    if listed and all(type(item) is bool for item in listed):
        raise TypeError("the sampler gives booleans, not indices: for a mask, use numpy.flatnonzero(mask)")
    if all(type(item) is int for item in listed):
        with contextlib.suppress(OverflowError):
            return np.array(listed, np.int64)
    return listed


class IterableOrder:
    """One pass over the iterable, under generators that are seeded from the epoch and hidden from everyone else."""

    def __init__(self, sampler: SamplerAdapter, seed: int) -> None:
        self._sampler, self._seed = sampler, seed
        self._iterator: Iterator[Sample] | None = None
        self._own_globals = OwnGlobals(mix(seed, _GLOBALS))
        # A generator that the sampler owns would carry one epoch into the next, which no state could repeat.
        found = (getattr(part, "generator", None) for part in nested(sampler.sampler))
        owned = {id(g): g for g in found if hasattr(g, "manual_seed") and g is not default_generator()}
        self._generators: list[torch.Generator] = list(owned.values())
        self._states: list[torch.Tensor] = []
        self._items: list[Sample] = []
        self._first = 0
        self._ended = False

    def reach(self, start: int, stop: int) -> int:
        """Forget what lies before `start`, read on to `stop`, and return how far the epoch goes, up to there."""
        while True:
            spent = min(start - self._first, len(self._items)) // BLOCK * BLOCK
            del self._items[:spent]
            self._first += spent
            if self._ended or self._first + len(self._items) >= stop:
                return min(stop, self._first + len(self._items))
            self._read_block()

    def _read_block(self) -> None:
        theirs = self._get_states()
        try:
            with self._own_globals:
                if self._iterator is None:
                    for generator in self._generators:
                        generator.manual_seed(mix(self._seed, _GENERATOR, generator.initial_seed()))
                    self._iterator = iter(self._sampler.sampler)  # type: ignore[arg-type]
                else:
                    self._set_states(self._states)
                items = islice(self._iterator, BLOCK)
                # A batch sampler may yield one list again and again, so each is copied as it comes.
                block = list(map(_batch, items) if self._sampler.batched else items)
        finally:
            self._states = self._get_states()
            self._set_states(theirs)
        self._items += block
        self._ended = len(block) < BLOCK

    def _get_states(self) -> "list[torch.Tensor]":
        return [generator.get_state() for generator in self._generators]

    def _set_states(self, states: "list[torch.Tensor]") -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)

    def at(self, positions: Indices) -> Keys:
        items = [self._items[position - self._first] for position in positions.tolist()]
        return items if self._sampler.batched else as_keys(items)

    def near(self, positions: Indices, hashes: "NDArray[np.uint64]") -> Indices:
        """For each position, another in its block, as the hashes choose."""
        starts = positions // BLOCK * BLOCK
        sizes = np.minimum(BLOCK, self._first + len(self._items) - starts)
        return starts + other_than(positions - starts, sizes, hashes)


def _batch(item: object) -> Keys:
    if not isinstance(item, Iterable) or getattr(item, "ndim", None) == 0:
        raise TypeError(f"a batch_sampler must yield lists of indices, not {item!r}; is this a sampler=?")
    return as_keys(item)


def other_than(positions: Indices, sizes: Indices | int, hashes: "NDArray[np.uint64]") -> Indices:
    """For each position in 0 … size-1 another, where there is one."""
    others = np.maximum(sizes - 1, 1)
    return (positions + 1 + (hashes >> np.uint64(1)).view(np.int64) % others) % sizes
