"""The circumstances of one pass over a stream, and the random numbers that follow from them."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from batchline._context.ranks import detect
from batchline._context.running import Scope, running
from batchline._context.seeding import Restore, mark_globals, seed_globals
from batchline._native.core import mix, mix_each
from batchline._stream.bridge import Bridge


@dataclass(frozen=True, slots=True)
class Run:
    """Each stage hands this, changed or not, to the stage before it."""

    epoch: int = 0
    seed: int | None = None  # the loader's; `None` outside one
    rank: int = 0
    world_size: int = 1
    worker: int = 0
    workers: int = 1
    sharers: int = 1  # the ranks among which the items will still be divided
    presplit: bool = False  # whether the sources give each rank its own items
    lap: int = 0  # tells the repeats of a stage apart, and the parts of a mixture
    nested: bool = False  # whether the user's code holds the iterator, and so may keep it past the bridge's end
    seeded: bool = False  # whether the user's code is given global generators of its own
    ahead: int = 1  # how many items an async source is asked for at a time
    # Where workers are judged together: for each `check_empty` reached, its message, or `None` once it saw an item.
    checks: dict[tuple[int, int], str | None] | None = None
    bridge: Bridge = field(default_factory=Bridge)

    def on_lap(self, lap: int) -> "Run":
        return replace(self, lap=mix(self.lap, lap)) if lap else self


class RunScope(Scope):
    """The scope of a stream that a loader reads. A `Stream` that the user's code opens there joins the loader's run."""

    __slots__ = ("run",)

    def __init__(self, run: Run, key: int) -> None:
        super().__init__(run.epoch, key)
        self.run = run


def run_here(epoch: int, bridge: Bridge) -> Run:
    """The run of a stream that no loader was given: this process's rank and worker, and the stream's own epoch."""
    seed = None
    if (scope := running.scope) is not None and scope.epoch is not None:
        epoch, seed = scope.epoch, scope.draw()
    if (info := running.worker) is not None:
        return Run(epoch, seed, info.rank, info.world_size, info.id, info.num_workers, bridge=bridge)
    ranks = detect()
    torch_data = sys.modules.get("torch.utils.data")
    theirs = None if torch_data is None else torch_data.get_worker_info()
    worker, workers = (0, 1) if theirs is None else (theirs.id, theirs.num_workers)
    return Run(epoch, seed, ranks.rank, ranks.world_size, worker, workers, bridge=bridge)


def hashes(key: int) -> Iterator[NDArray[np.uint64]]:
    """An endless run of random words, in blocks."""
    start, size = 0, 64
    while True:
        yield mix_each(key, np.arange(start, start + size, dtype=np.int64))
        start, size = start + size, min(2 * size, 4096)


class OwnGlobals:
    """Within it, the global generators go on from where they were last left in it. With no key it does nothing."""

    def __init__(self, key: int | None) -> None:
        self._key = key
        self._inner: Restore | None = None
        self._outer: Restore | None = None

    def __enter__(self) -> None:
        if self._key is not None:
            self._outer = mark_globals()
            if self._inner is None:
                seed_globals(self._key)
            else:
                self._inner()

    def __exit__(self, *exception: object) -> None:
        if self._outer is not None:
            self._inner = mark_globals()
            self._outer()
