"""An epoch's tasks for one rank: the sampler's order, cut into steps."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

import numpy as np

from batchline._errors import StateError
from batchline._native.core import mix, mix_each
from batchline._order.adapter import SamplerAdapter
from batchline._order.iterable import BLOCK, IterableOrder, Keys, as_keys, other_than
from batchline._order.partition import RankPartition
from batchline._order.protocol import BatchSampler, Sampler
from batchline._types import Indices

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

# Positions are planned this many at a time, since a call to a sampler costs more than a small batch's gather.
_CHUNK = 1 << 14
_BATCHES_IN_CHUNK = 32
_REPLACEMENT = 0x7370617265  # part of the stored order

Replacements: TypeAlias = Indices | Sequence[Keys] | None


def epoch_seed(seed: int, epoch: int) -> int:
    return mix(seed, epoch)


class Task:
    """One step of one rank. Sample i has position `first + i * stride`; a stride of 0 means a batch sampler's batch.

    `seed` is the epoch's, `end` is where the state stands after the step, and column i of `replacements` has the
    indices that may replace sample i. The sample of a `filler` is only padding.
    """

    __slots__ = ("end", "epoch", "filler", "first", "indices", "replacements", "seed", "stride")

    worker = None
    checkpoint: object = None

    def __init__(
        self, epoch: int, seed: int, first: int, stride: int, indices: Keys, end: int, replacements: Replacements = None
    ) -> None:
        self.epoch = epoch
        self.seed = seed
        self.first = first
        self.stride = stride
        self.indices = indices
        self.end = end
        self.replacements = replacements
        self.filler = False

    def __reduce__(self) -> tuple[object, ...]:
        indices = self.indices.tobytes() if type(self.indices) is np.ndarray else self.indices  # pickles faster
        return _task, (
            self.epoch,
            self.seed,
            self.first,
            self.stride,
            indices,
            self.end,
            self.replacements,
            self.filler,
        )

    def __eq__(self, other: object) -> bool:
        return type(other) is Task and all(np.array_equal(getattr(self, n), getattr(other, n)) for n in Task.__slots__)


def _task(
    epoch: int, seed: int, first: int, stride: int, indices: Keys | bytes, end: int, others: Replacements, filler: bool
) -> Task:
    keys = np.frombuffer(indices, np.int64) if isinstance(indices, bytes) else indices
    task = Task(epoch, seed, first, stride, keys, end, others)
    task.filler = filler
    return task


class _RandomAccessOrder:
    """A sampler that follows the protocol, with the methods of `IterableOrder`."""

    def __init__(self, sampler: SamplerAdapter, seed: int) -> None:
        self._sampler, self._seed = sampler, seed
        self._total: int | None = None

    def reach(self, start: int, stop: int) -> int:
        if self._total is None:
            self._total = len(cast(Sampler, self._sampler.sampler))
        return min(stop, self._total)

    def at(self, positions: Indices) -> Keys:
        sampler, name = self._sampler.sampler, self._sampler.name
        found: Keys
        if self._sampler.batched:
            found = [_integers(name, batch) for batch in cast(BatchSampler, sampler).batches_at(positions, self._seed)]
        else:
            found = _integers(name, cast(Sampler, sampler).indices_at(positions, self._seed))
        if len(found) != len(positions):
            raise ValueError(f"{name} was asked for {len(positions)} positions, and answered for {len(found)}")
        return found

    def near(self, positions: Indices, hashes: "NDArray[np.uint64]") -> Indices:
        return other_than(positions, self._total or 0, hashes)


_Order: TypeAlias = IterableOrder | _RandomAccessOrder


def _integers(name: str, values: "ArrayLike") -> Indices:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{name} must give a flat array of integers, not {array.dtype} of shape {array.shape}")
    return array.astype(np.int64, copy=False)


class Plan(NamedTuple):
    """`length` is the dataset's, if it has one. `own_share` is (rank, world size) where the sampler is this rank's
    alone: then `partition` is for one rank, and the samples are keyed as if the ranks' orders were interleaved.
    """

    sampler: SamplerAdapter
    partition: RankPartition
    length: int | None
    replaces: bool = False
    own_share: tuple[int, int] = (0, 1)

    def tasks(
        self, seed: int, epoch: int, position: int, current: Callable[[], int | None], single: bool = False
    ) -> Iterator[Task]:
        """The tasks from `position` on. `current()` is the epoch that the sampler is left set to."""
        seed = epoch_seed(seed, epoch)
        random_access, partition = self.sampler.random_access, self.partition
        order = (_RandomAccessOrder if random_access else IterableOrder)(self.sampler, seed)
        ahead = (
            _BATCHES_IN_CHUNK if self.sampler.batched else (_CHUNK if random_access else BLOCK) // partition.batch_size
        )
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
            if whole <= 0 and partition.is_filler(position, known):
                (tasks := list(tasks))[0].filler = True
            yield from tasks
            if single:
                return
            position, steps = ends[-1], max(1, min(8 * steps, ahead))

    @contextlib.contextmanager
    def _in_epoch(self, epoch: int, current: Callable[[], int | None]) -> Iterator[None]:
        other = current()
        if other != epoch:
            self.sampler.set_epoch(epoch)
        try:
            yield
        finally:
            if other is not None and other != epoch:
                self.sampler.set_epoch(other)

    def _fetch(self, order: _Order, epoch: int, seed: int, share: range, ends: range) -> Iterable[Task]:
        positions = np.arange(share.start, share.stop, share.step, dtype=np.int64)
        found = order.at(positions)
        size = len(share) // len(ends)
        rank, ranks = self.own_share
        firsts = range(share.start * ranks + rank, share.stop * ranks + rank, share.step * size * ranks)
        stride = 0 if self.sampler.batched else share.step * ranks
        if self.sampler.batched:
            rows = found
        elif isinstance(found, np.ndarray):
            rows = found.reshape(len(ends), size)
        else:
            rows = [as_keys(found[start : start + size]) for start in range(0, len(found), size)]
        tasks = list(map(Task, repeat(epoch), repeat(seed), firsts, repeat(stride), rows, ends))
        if self.replaces:
            for task, its_positions in zip(tasks, positions.reshape(len(ends), size), strict=True):
                task.replacements = self._replacements(order, seed, its_positions, len(task.indices))
        return tasks if isinstance(found, np.ndarray) and self._outside(found) is None else self._checked(tasks)

    def _replacements(self, order: _Order, seed: int, positions: Indices, size: int) -> Replacements:
        count = max(8, -(-64 // max(size, 1)))
        if (own := self.sampler.hooks._replacements(positions, seed, count)) is not None:
            return own
        key = mix(seed, _REPLACEMENT)
        others = np.concatenate(
            [order.near(positions, mix_each(mix(key, attempt), positions)) for attempt in range(count)]
        )
        found = order.at(others)
        if self.sampler.batched:
            return [[batch[slot % len(batch)] for slot in range(size)] for batch in found if len(batch)]
        if isinstance(found, np.ndarray):
            return found.reshape(count, size)
        return [found[start : start + size] for start in range(0, len(found), size)]

    def _outside(self, indices: Keys) -> int | None:
        if self.length is None or not isinstance(indices, np.ndarray):
            return None
        wrong = indices.view(np.uint64) >= self.length
        return int(indices[wrong][0]) if wrong.any() else None

    def _checked(self, tasks: list[Task]) -> Iterator[Task]:
        for task in tasks:
            if (index := self._outside(task.indices)) is not None:
                raise IndexError(
                    f"{self.sampler.name} gave index {index} for the batch at position {task.first}, "
                    f"which is out of range: the dataset has {self.length} samples. Was the sampler made for another "
                    "dataset, such as the whole of which this one is a split?"
                )
            yield task


def warn_of_repeats(count: int) -> None:
    if count:
        warnings.warn(
            f"the epoch's last step repeats {count} of its positions so that every rank gets a batch; to avoid that, "
            "pass drop_last=True, or even_steps=False if the ranks need not keep in step",
            stacklevel=2,
        )
