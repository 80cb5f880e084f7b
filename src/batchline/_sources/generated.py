"""Samples that are made up on demand."""

import inspect
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial

from batchline._context.running import epoch, keyed, running
from batchline._context.seeding import kept_globals, seed_globals
from batchline._errors import EmptyError, checked_index, choice, integer
from batchline._native.core import mix, permute
from batchline._types import Sample

# Words that part these keys from others of the same seed. They decide which items a stored state resumes with.
_ITEM, _SEEDS = 0x47454E49, 0x47454E53

# Seeding and drawing are two steps on state that threads share.
_lock = threading.RLock()


def _unlock_in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


class Generated:
    """A dataset of samples that are made on demand, and come out the same in every run.

    Before each sample, `batchline.rng()`, the global generators of `random`, NumPy and PyTorch, and `make.seed(n)` are
    seeded for that sample. So it does not depend on the worker or on earlier samples, as long as `make` keeps no
    other state. With `backend="threads"` the global generators are not seeded, and a dataset with `seed(n)` makes one
    batch at a time.

    Args:
        make: A function that takes no arguments and returns a sample, or an endless dataset with a `seed(n)` method.
        length: The number of samples in an epoch.
        seed: Decides the samples, together with their indices.
        vary: Make new samples in each epoch. `False` suits a validation set.
    """

    def __init__(
        self, make: Callable[[], Sample] | Iterable[Sample], length: int, *, seed: int = 0, vary: bool = True
    ) -> None:
        self._seedable = callable(getattr(make, "seed", None)) and not inspect.isclass(make)
        if isinstance(make, Iterable) and self._seedable:
            self._next: Callable[[], Sample] = partial(_next_item, make)
        elif callable(make):
            self._next = make
        else:
            raise TypeError(
                f"make must be a function, or an endless dataset with a seed(n) method, not {type(make).__name__}; "
                "an iterable that cannot be seeded can go to DataLoader as a stream"
            )
        if inspect.isgeneratorfunction(make) or inspect.iscoroutinefunction(make):
            raise TypeError("make must return one sample, so it cannot be a generator or coroutine function")
        self._make = make
        self._length = integer("length", length, 0, 2**62)
        self._seed = integer("seed", seed, 0, 2**64 - 1)
        self._vary = choice("vary", vary, True, False)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Sample:
        return Generated.__getitems__(self, [index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Sample]:
        if running.shares_globals:  # the globals are also the training loop's, which is running
            with _lock if self._seedable else nullcontext():
                return [self._item(index, False) for index in indices]
        with _lock, kept_globals():
            return [self._item(index, True) for index in indices]

    def _item(self, index: int, with_globals: bool) -> Sample:
        i = checked_index(index, self._length)
        pass_number = epoch() if self._vary else 0
        key = mix(self._seed, _ITEM, pass_number, i)
        with keyed(key, pass_number):
            if with_globals:
                seed_globals(key)
            if self._seedable:
                # A permutation, since 32-bit seeds that were hashed would repeat within about 80,000 items.
                order = mix(self._seed, _SEEDS, pass_number, i >> 32)
                self._make.seed(int(permute([i % 2**32], 2**32, order)[0]))  # type: ignore[union-attr]
            return self._next()

    def __repr__(self) -> str:
        return f"<Generated: {self._length} items of {getattr(self._make, '__name__', type(self._make).__name__)}>"


def _next_item(endless: Iterable[Sample]) -> Sample:
    try:
        return next(endless if isinstance(endless, Iterator) else iter(endless))
    except StopIteration:
        raise EmptyError(f"{type(endless).__name__} gave no item after seed(n); it must be endless") from None
