"""The circumstances of one pass over a stream, and the random numbers that follow from them."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from batchline._context.ranks import detect
from batchline._context.running import Scope, running
from batchline._context.timing import StepTimes
from batchline._native.core import mix, mix_each
from batchline._stream.event_loop import EventLoopRunner

# For each `check_empty` reached, its message, or `None` once it saw an item.
EmptyChecks: TypeAlias = dict[tuple[int, int], str | None]


@dataclass(slots=True)
class PassCounts:
    """What all the stages of one pass count together."""

    repetitions: int = 0  # that an endless `repeat()` has begun
    skipped: int = 0
    times: StepTimes = field(default_factory=StepTimes)


@dataclass(frozen=True, slots=True)
class StreamContext:
    """Each stage hands this, changed or not, to the stage before it."""

    epoch: int = 0
    seed: int | None = None  # the loader's; `None` outside one
    rank: int = 0
    world_size: int = 1
    worker: int = 0
    workers: int = 1
    dividing_ranks: int = 1  # the ranks among which the items will still be divided
    presplit: bool = False  # whether the sources give each rank its own items
    repetition: int = 0  # tells the repeats of a stage apart, and the parts of a mixture
    nested: bool = False  # whether the user's code holds the iterator, and so may keep it past the runner's end
    seeded: bool = False  # whether the user's code is given global generators of its own
    ahead: int = 1  # how many items an async source is asked for at a time
    checks: EmptyChecks | None = None  # where workers are judged together
    counts: PassCounts = field(default_factory=PassCounts)
    runner: EventLoopRunner = field(default_factory=EventLoopRunner)

    def repeated(self, repetition: int) -> "StreamContext":
        return replace(self, repetition=mix(self.repetition, repetition)) if repetition else self


class StreamScope(Scope):
    """The scope of a stream that a loader reads. A `Stream` that the user's code opens there joins that pass."""

    __slots__ = ("context",)

    def __init__(self, context: StreamContext, key: int) -> None:
        super().__init__(context.epoch, key)
        self.context = context


def context_here(epoch: int, runner: EventLoopRunner) -> StreamContext:
    """The context of a stream that no loader was given: this process's rank and worker, and the stream's own epoch."""
    seed = None
    if (scope := running.scope) is not None and scope.epoch is not None:
        epoch, seed = scope.epoch, scope.draw()
    if (info := running.worker) is not None:
        return StreamContext(epoch, seed, info.rank, info.world_size, info.id, info.num_workers, runner=runner)
    ranks = detect()
    torch_data = sys.modules.get("torch.utils.data")
    theirs = None if torch_data is None else torch_data.get_worker_info()
    worker, workers = (0, 1) if theirs is None else (theirs.id, theirs.num_workers)
    return StreamContext(epoch, seed, ranks.rank, ranks.world_size, worker, workers, runner=runner)


def hashes(key: int) -> Iterator[NDArray[np.uint64]]:
    """An endless run of random words, in blocks."""
    start, size = 0, 64
    while True:
        yield mix_each(key, np.arange(start, start + size, dtype=np.int64))
        start, size = start + size, min(2 * size, 4096)
