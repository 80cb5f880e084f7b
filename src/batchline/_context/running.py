"""The epoch, worker and random key of the code that this thread is running."""

import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from batchline._native.core import mix

if TYPE_CHECKING:
    from numpy.random import Generator

# Words that part the keys derived from one key. They are part of the stored order.
_GENERATOR, _DRAW = 1, 2


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    rank: int
    world_size: int


class Scope:
    """What a batch's code may ask for. The loader moves `word` from sample to sample; the rest is made on demand."""

    __slots__ = ("_draws", "_generator", "_made_for", "epoch", "key", "word")

    def __init__(self, epoch: int | None, key: int, word: int = 0) -> None:
        self.epoch = epoch
        self.key = key
        self.word = word
        self._made_for: tuple[int, int] | None = None
        self._generator: Generator | None = None
        self._draws = 0

    def _current(self) -> int:
        if self._made_for != (self.key, self.word):
            self._made_for, self._generator, self._draws = (self.key, self.word), None, 0
        return mix(self.key, self.word)

    def generator(self) -> "Generator":
        key = self._current()
        if self._generator is None:
            self._generator = _generators()(mix(key, _GENERATOR))
        return self._generator

    def draw(self) -> int:
        key = self._current()
        self._draws += 1
        return mix(key, _DRAW, self._draws)


@functools.cache
def _generators() -> Callable[[int], "Generator"]:
    from batchline._context.generator import generator  # numpy.random is slow to import

    return generator


# A worker's progress cells, which the consumer can read:
# PLACE is the place in its batch of the sample being loaded, or -1.
# SLOT is the slot of a process worker's task.
# STOP is set when the worker is to end, so that it can do that between samples and not in one.
# HEARTBEAT is the `time.monotonic_ns()` of its last `heartbeat()`.
PLACE, SLOT, STOP, HEARTBEAT = range(4)
PROGRESS_BYTES = 32


def progress_cells() -> memoryview:
    return memoryview(bytearray(PROGRESS_BYTES)).cast("q")


class _Running(threading.local):
    scope: Scope | None = None
    worker: WorkerInfo | None = None
    shares_globals = False  # with other workers, as a worker thread does
    progress = progress_cells()


running = _Running()


def heartbeat() -> None:
    """Start the loader's `timeout` afresh. A worker that replays a stream calls this as it makes progress."""
    running.progress[HEARTBEAT] = time.monotonic_ns()


def rng() -> "Generator":
    """The NumPy generator of the sample, or batch, that is being loaded. Outside a loader it is unseeded."""
    scope = running.scope
    return np.random.default_rng() if scope is None else scope.generator()


def draw_key() -> int:
    """64 random bits that follow the same key as `rng()`, at a fraction of a generator's cost."""
    scope = running.scope
    return int.from_bytes(os.urandom(8)) if scope is None else scope.draw()


def epoch() -> int:
    """The epoch that is being loaded; 0 outside a loader."""
    scope = running.scope
    return 0 if scope is None or scope.epoch is None else scope.epoch


def worker_info() -> WorkerInfo | None:
    """This worker's `id`, `num_workers`, `rank` and `world_size`; `None` outside a worker."""
    return running.worker


@contextmanager
def keyed(key: int, epoch: int | None = None) -> Iterator[None]:
    """Make `rng()` and `draw_key()` follow `key`, and `epoch()` give `epoch` if that is given."""
    outer = running.scope
    running.scope = Scope(outer.epoch if epoch is None and outer is not None else epoch, key)
    try:
        yield
    finally:
        running.scope = outer
