"""Any iterable of indices, or of lists of them, as an order that can be split over ranks and resumed."""

import contextlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from batchline._context.seeding import (
    Restore,
    default_generator,
    kept_globals,
    mark_globals,
    seed_globals,
)
from batchline._native.core import mix

# Items are read this many at a time. Stand-ins come from the same block, so it is part of the stored order.
BLOCK = 1024
_GLOBALS, _GENERATOR = 1, 2


def nested(sampler: Any) -> Iterator[Any]:
    """A sampler, and those that it wraps as PyTorch's `BatchSampler` does."""
    seen: list[Any] = []
    while sampler is not None and not any(sampler is other for other in seen):
        yield sampler
        seen.append(sampler)
        sampler = getattr(sampler, "sampler", None)


def as_indices(items: Any) -> Any:
    """Integers as an int64 array. Other keys, which a dataset may well take, stay in a list."""
    if hasattr(items, "tolist"):
        items = items.tolist()
    items = [item.item() if getattr(item, "ndim", None) == 0 else item for item in items]
    if items and all(type(item) is bool for item in items):
        raise TypeError("the sampler gives booleans, not indices: for a mask, use numpy.flatnonzero(mask)")
    if all(type(item) is int for item in items):
        with contextlib.suppress(OverflowError):
            return np.array(items, np.int64)
    return items


class Replay:
    """One pass over the iterable, under generators that are seeded from the epoch and hidden from everyone else."""

    def __init__(self, sampler: Iterable[Any], seed: int, batched: bool) -> None:
        self._sampler, self._seed, self._batched = sampler, seed, batched
        self._iterator: Iterator[Any] | None = None
        self._resume_globals: Restore | None = None
        owned = {id(g): g for part in nested(sampler) if hasattr(g := getattr(part, "generator", None), "manual_seed")}
        self._generators: list[Any] = list(owned.values())
        self._generator_states: list[Any] = []
        self._items: list[Any] = []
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
        with self._own_generators():
            if self._iterator is None:
                self._iterator = iter(self._sampler)
            items = islice(self._iterator, BLOCK)
            # A batch sampler may yield one list again and again, so each is copied as it comes.
            block = [self._batch(item) for item in items] if self._batched else list(items)
        self._items += block
        self._ended = len(block) < BLOCK

    @staticmethod
    def _batch(item: Any) -> Any:
        if not isinstance(item, Iterable) or getattr(item, "ndim", None) == 0:
            raise TypeError(f"a batch_sampler must yield lists of indices, not {item!r}; is this a sampler=?")
        return as_indices(item)

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        # A generator that the sampler owns would carry one epoch into the next, which no state could repeat.
        theirs = [generator.get_state() for generator in self._generators]
        with kept_globals():
            if self._resume_globals is None:
                own_seeds = [generator.initial_seed() for generator in self._generators]
                seed_globals(mix(self._seed, _GLOBALS))
                for generator, own in zip(self._generators, own_seeds, strict=True):
                    if generator is not default_generator():
                        generator.manual_seed(mix(self._seed, _GENERATOR, own))
            else:
                self._resume_globals()
                self._set_generators(self._generator_states)
            try:
                yield
            finally:
                self._resume_globals = mark_globals()
                self._generator_states = [generator.get_state() for generator in self._generators]
                self._set_generators(theirs)

    def _set_generators(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)

    def at(self, positions: Any) -> Any:
        items = [self._items[position - self._first] for position in positions.tolist()]
        return items if self._batched else as_indices(items)

    def near(self, positions: Any, hashes: Any) -> Any:
        """For each position, another in its block, as the hashes choose."""
        starts = positions // BLOCK * BLOCK
        sizes = np.minimum(BLOCK, self._first + len(self._items) - starts)
        return starts + other_than(positions - starts, sizes, hashes)


def other_than(positions: Any, sizes: Any, hashes: Any) -> Any:
    """For each position in 0 … size-1 another, where there is one."""
    others = np.maximum(sizes - 1, 1)
    return (positions + 1 + (hashes >> np.uint64(1)).view(np.int64) % others) % sizes
