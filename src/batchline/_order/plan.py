"""An epoch's tasks for one rank: the sampler's order, dealt to steps."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchline._errors import StateError
from batchline._native.core import mix, mix_each
from batchline._order.iterable import BLOCK, Replay, as_indices, nested, other_than
from batchline._order.partition import RankPartition
from batchline._types import Indices

# Positions are planned this many at a time, since a call to a sampler costs more than a small batch's gather.
_CHUNK = 1 << 14
_BATCHES_IN_CHUNK = 32
_SPARE = 0x7370617265


def epoch_seed(seed: int, epoch: int) -> int:
    return mix(seed, epoch)


class Task:
    """One step of one rank. Sample i has position `first + i * stride`; a stride of 0 means a batch sampler's batch.

    `seed` is the epoch's, `end` is where the state stands after the step, and column i of `spares` has the indices
    that may stand in for sample i.
    """

    __slots__ = ("end", "epoch", "first", "indices", "seed", "spares", "stride")

    worker: int | None = None

    def __init__(self, epoch: int, seed: int, first: int, stride: int, indices: Any, end: int, spares: Any = None):
        self.epoch = epoch
        self.seed = seed
        self.first = first
        self.stride = stride
        self.indices = indices
        self.end = end
        self.spares = spares

    def __reduce__(self) -> tuple[Any, ...]:
        indices = self.indices.tobytes() if type(self.indices) is np.ndarray else self.indices  # pickles faster
        return _task, (self.epoch, self.seed, self.first, self.stride, indices, self.end, self.spares)

    def __eq__(self, other: object) -> bool:
        return type(other) is Task and all(np.array_equal(getattr(self, n), getattr(other, n)) for n in Task.__slots__)


def _task(epoch: int, seed: int, first: int, stride: int, indices: Any, end: int, spares: Any) -> Task:
    array = np.frombuffer(indices, np.int64) if type(indices) is bytes else indices
    return Task(epoch, seed, first, stride, array, end, spares)


def is_computed(sampler: Any, batched: bool) -> bool:
    return hasattr(sampler, "batches_at" if batched else "indices_at")


def set_sampler_epoch(sampler: Any, epoch: int) -> None:
    for part in nested(sampler):
        if callable(method := getattr(part, "set_epoch", None)):
            method(epoch)
            return


class _Computed:
    """A sampler that follows the protocol, with the methods of `Replay`."""

    def __init__(self, sampler: Any, seed: int, batched: bool) -> None:
        self._sampler, self._seed, self._batched = sampler, seed, batched
        self._total: int | None = None

    def reach(self, start: int, stop: int) -> int:
        if self._total is None:
            self._total = len(self._sampler)
        return min(stop, self._total)

    def at(self, positions: Indices) -> Any:
        name = type(self._sampler).__name__
        if self._batched:
            found: Any = [_integers(name, batch) for batch in self._sampler.batches_at(positions, self._seed)]
        else:
            found = _integers(name, self._sampler.indices_at(positions, self._seed))
        if len(found) != len(positions):
            raise ValueError(f"{name} was asked for {len(positions)} positions, and answered for {len(found)}")
        return found

    def near(self, positions: Indices, hashes: Any) -> Indices:
        return other_than(positions, self._total, hashes)


def _integers(name: str, values: Any) -> Indices:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{name} must give a flat array of integers, not {array.dtype} of shape {array.shape}")
    return array.astype(np.int64, copy=False)


@dataclass(frozen=True, slots=True)
class Plan:
    """`length` is the dataset's, if it has one. `own_share` is (rank, world size) where the sampler is this rank's
    alone: then `partition` is for one rank, and the samples are keyed as if the ranks' orders were interleaved.
    """

    sampler: Any
    batched: bool
    partition: RankPartition
    length: int | None
    spares: bool = False
    own_share: tuple[int, int] = (0, 1)

    def tasks(self, seed: int, epoch: int, position: int, current: Any = None, single: bool = False) -> Iterator[Task]:
        """The tasks from `position` on. `current()` is the epoch that the sampler is left set to, if not this one."""
        seed = epoch_seed(seed, epoch)
        computed = is_computed(self.sampler, self.batched)
        order = (_Computed if computed else Replay)(self.sampler, seed, self.batched)
        partition = self.partition
        ahead = _BATCHES_IN_CHUNK if self.batched else (_CHUNK if computed else BLOCK) // partition.batch_size
        steps = 1  # few at first, for a quick first batch
        while True:
            with self._in_epoch(epoch, current):
                known = order.reach(position, position + (steps - 1) * partition.width + partition.reach)
                if known < position:
                    raise StateError(f"the state is at position {position}, but the sampler ends after {known}")
                if not partition.runs(position, known):
                    return
                whole = (known - position - partition.reach) // partition.width + 1
                if whole > 0:
                    share = range(position + partition.rank, position + whole * partition.width, partition.world_size)
                    ends = range(position + partition.width, position + whole * partition.width + 1, partition.width)
                else:
                    share, end = partition.share(position, known), partition.after(position, known)
                    ends = range(end, end + 1)
                    warn_of_repeats(partition.repeats(position, known))
                tasks = self._fetch(order, epoch, seed, share, ends) if share else []
            yield from tasks
            if single:
                return
            position, steps = ends[-1], max(1, min(8 * steps, ahead))

    @contextlib.contextmanager
    def _in_epoch(self, epoch: int, current: Any) -> Iterator[None]:
        other = epoch if current is None else current()
        if other != epoch:
            set_sampler_epoch(self.sampler, epoch)
        try:
            yield
        finally:
            if other is not None and other != epoch:
                set_sampler_epoch(self.sampler, other)

    def _fetch(self, order: Any, epoch: int, seed: int, share: range, ends: range) -> Any:
        positions = np.arange(share.start, share.stop, share.step, dtype=np.int64)
        found = order.at(positions)
        size = len(share) // len(ends)
        rank, ranks = self.own_share
        firsts = range(share.start * ranks + rank, share.stop * ranks + rank, share.step * size * ranks)
        stride = 0 if self.batched else share.step * ranks
        if self.batched:
            rows = found
        elif isinstance(found, np.ndarray):
            rows = found.reshape(len(ends), size)
        else:
            rows = [as_indices(found[start : start + size]) for start in range(0, len(found), size)]
        tasks = [Task(epoch, seed, first, stride, row, end) for first, row, end in zip(firsts, rows, ends, strict=True)]
        if self.spares:
            for task, its_positions in zip(tasks, positions.reshape(len(ends), size), strict=True):
                task.spares = self._spares(order, seed, its_positions, len(task.indices))
        return tasks if isinstance(found, np.ndarray) and self._outside(found) is None else self._checked(tasks)

    def _spares(self, order: Any, seed: int, positions: Indices, size: int) -> Any:
        count = max(8, -(-64 // max(size, 1)))
        if hasattr(self.sampler, "_spares"):
            return self.sampler._spares(positions, seed, count)
        key = mix(seed, _SPARE)
        others = np.concatenate(
            [order.near(positions, mix_each(mix(key, attempt), positions)) for attempt in range(count)]
        )
        found = order.at(others)
        if self.batched:
            return [[batch[slot % len(batch)] for slot in range(size)] for batch in found if len(batch)]
        if isinstance(found, np.ndarray):
            return found.reshape(count, size)
        return [found[start : start + size] for start in range(0, len(found), size)]

    def _outside(self, indices: Any) -> int | None:
        if self.length is None or not isinstance(indices, np.ndarray):
            return None
        wrong = indices.view(np.uint64) >= self.length
        return int(indices[wrong][0]) if wrong.any() else None

    def _checked(self, tasks: list[Task]) -> Iterator[Task]:
        for task in tasks:
            if (index := self._outside(task.indices)) is not None:
                raise IndexError(
                    f"{type(self.sampler).__name__} gave index {index} for the batch at position {task.first}, "
                    f"which is out of range: the dataset has {self.length} samples"
                )
            yield task


def warn_of_repeats(count: int) -> None:
    if count:
        warnings.warn(
            f"the epoch's last step repeats {count} of its positions so that every rank gets a batch; to avoid that, "
            "pass drop_last=True, or even_steps=False if the ranks need not keep in step",
            stacklevel=2,
        )
