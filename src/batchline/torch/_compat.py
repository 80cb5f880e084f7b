"""The epochs and the state of a drop-in that follows PyTorch's order and randomness."""

import copy
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from torch.utils.data import DataLoader, IterableDataset

from batchline._context.ranks import detect
from batchline._context.seeding import kept_globals
from batchline._context.user_code import length_of
from batchline._errors import StateError, integer
from batchline._loader.options import flag
from batchline._loader.position import EpochTracker, Position
from batchline._loader.producer import INDEXED, MANY_READERS
from batchline._loader.state import SavedState, check_order, parse
from batchline._loader.stats import Meter, Stats
from batchline._native.core import free_idle_memory
from batchline._order.adapter import chain_name
from batchline._types import Batch, StateDict
from batchline._workers.manager import WorkerManager
from batchline._workers.protocol import WorkerConfig
from batchline.torch._checkpoint import Snapshot, TorchCheckpoint, checksum, epoch_sampler, generators_of, sampler_epoch
from batchline.torch._iterator import TorchIterator
from batchline.torch._job import FetchRequest


class _Iterators(weakref.WeakSet[TorchIterator]):
    """Those that may have workers. A copy of the loader has none."""

    def __reduce__(self) -> tuple[object, ...]:
        return _Iterators, ()


class TorchCompat:
    """A position's offset counts batches, and its checkpoint is a `TorchCheckpoint`, or `None` between passes."""

    def __init__(self, own_sampler: bool) -> None:
        self._own_sampler = own_sampler
        self._tracker, self._manager, self._iterators = EpochTracker(0), WorkerManager(), _Iterators()
        self._meter = Meter()
        self._base_seed: int | None = None  # what persistent workers began with
        self._sampler_epoch: int | None = None  # as last seen

    def set_epoch(self, epoch: int) -> None:
        if (running := self._tracker.running) is not None and running.barely_begun:
            # Lightning names the first epoch after it has called iter().
            running.start = running.start._replace(epoch=integer("epoch", epoch, 0, 2**63 - 1))
        else:
            self._tracker.set_epoch(epoch)

    def _follow_sampler(self, loader: DataLoader) -> None:
        told, self._sampler_epoch = self._sampler_epoch, sampler_epoch(loader)
        if self._sampler_epoch is not None and self._sampler_epoch != told and self._sampler_epoch >= 0:
            self.set_epoch(self._sampler_epoch)

    def epoch(self, loader: DataLoader) -> int:
        return self._tracker.epoch

    def iterator(self, loader: DataLoader) -> Iterator[Batch]:
        """The pass after `load_state_dict` begins at its first `next()`: Lightning names the epoch after `iter()`."""
        begin = partial(self._begin, loader)
        return begin() if self._tracker.loaded is None else LazyIterator(begin, loader)

    def _begin(self, loader: DataLoader) -> TorchIterator:
        self._follow_sampler(loader)
        if (running := self._tracker.running) is not None and running.barely_begun:
            self._tracker.set_epoch(running.start.epoch)
        if self._tracker.loaded is None and loader._iterator is None:
            self._base_seed = None
        if not isinstance(checkpoint := self._tracker.upcoming.checkpoint, TorchCheckpoint):
            return self._start(loader, TorchCheckpoint(Snapshot.take(loader), base_seed=self._base_seed))
        if checkpoint.base_seed is not None and checkpoint.turns:
            warnings.warn(
                "persistent workers carry their random numbers over from earlier epochs, so if the IterableDataset "
                "shuffles itself, this resumed epoch may repeat or miss samples. With seed= it resumes exactly",
                RuntimeWarning,
                stacklevel=3,
            )
        with kept_globals():
            checkpoint.at_iter.restore(loader)
            return self._start(loader, copy.copy(checkpoint))

    def _start(self, loader: DataLoader, checkpoint: TorchCheckpoint) -> TorchIterator:
        checkpoint.sampler_epoch = sampler_epoch(loader)
        iterator: TorchIterator | None = loader._iterator
        if iterator is None:
            if loader.num_workers:
                loader.check_worker_number_rationality()
            self._iterators.add(
                iterator := TorchIterator(loader, checkpoint.base_seed, self._tracker, self._manager, self._meter)
            )
        iterator.begin(loader, checkpoint)
        if loader.persistent_workers and loader.num_workers:
            loader._iterator, self._base_seed = iterator, iterator._base_seed
        return iterator

    def save(self, loader: DataLoader) -> StateDict:
        position, running = self._tracker.position, self._tracker.running
        checkpoint = position.checkpoint if isinstance(position.checkpoint, TorchCheckpoint) else None
        extra: StateDict = {
            "rank": detect().rank,
            "base_seed": self._base_seed,
            "sampler_epoch": sampler_epoch(loader) if checkpoint is None else checkpoint.sampler_epoch,
            "now": Snapshot.take(loader, with_globals=False).as_dict(),
        }
        if checkpoint is not None:
            extra["pass"] = {**checkpoint.as_dict(), "complete": _is_complete(loader, position.offset)}
            if running and isinstance(running.last, FetchRequest) and not isinstance(loader.dataset, IterableDataset):
                extra["pass"]["checksum"] = checksum(running.last.preceding)
        return SavedState(position, _order(loader), extra).as_dict()

    def load(self, loader: DataLoader, saved: object) -> None:
        state, order = parse(saved), _order(loader)
        if "randomness" not in state.order:
            raise StateError("the state is that of a loader with a seed, and this one has none: pass it seed=")
        try:
            base_seed, shown_epoch, now, checkpoint, complete = _parse_extra(state, loader.persistent_workers)
        except (KeyError, TypeError, ValueError) as error:
            raise StateError(f"the state is damaged: {type(error).__name__}: {error}") from None
        position = state.position._replace(seed=0, checkpoint=checkpoint)
        if state.order != order and (checkpoint is None or complete):
            # Between epochs PyTorch's loader may be swapped for any other, so ours may too.
            position, base_seed = Position(0, position.epoch + complete), None
        else:
            check_order(state.order, order)
            Snapshot.check(loader, [now] if checkpoint is None else [now, checkpoint.at_iter, checkpoint.at_next])
            now.restore(loader)
            if shown_epoch is not None and (sampler := epoch_sampler(loader)) is not None:
                sampler.set_epoch(shown_epoch)
        self.close(loader)
        self._tracker.load(position)
        self._base_seed, self._sampler_epoch = base_seed, sampler_epoch(loader)
        if complete and not self._own_sampler and self._sampler_epoch is None:
            # Nobody can tell us through this sampler that the next epoch has begun, as Lightning would.
            self.set_epoch(state.position.epoch + 1)

    def stats(self, loader: DataLoader) -> Stats:
        from batchline._loader.verdict import report

        for iterator in list(self._iterators):
            iterator.count_restarts()
        config = self._meter.config or WorkerConfig(loader.num_workers, "processes")
        return report(
            self._meter, config, MANY_READERS if isinstance(loader.dataset, IterableDataset) else INDEXED, False
        )

    def close(self, loader: DataLoader) -> None:
        for iterator in list(self._iterators):
            iterator._shutdown_workers()
        loader._iterator = None
        self._manager.close()
        free_idle_memory()


class LazyIterator:
    """A pass that begins at its first `next()`."""

    def __init__(self, begin: Callable[[], Iterator[Batch]], loader: DataLoader) -> None:
        self._begin, self._loader = begin, loader
        self._batches: Iterator[Batch] | None = None

    def __iter__(self) -> "LazyIterator":
        return self

    def __next__(self) -> Batch:
        if self._batches is None:
            self._batches = self._begin()
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)


def _is_complete(loader: DataLoader, received: int) -> bool:
    """Whether `len(loader)` batches have been received. Lightning then ends the epoch without asking for more."""
    if isinstance(loader.dataset, IterableDataset) and loader._IterableDataset_len_called is None:
        return False  # asking would make PyTorch warn where the length is wrong
    with kept_globals():  # a batch sampler may shuffle to count its batches
        return received == length_of(loader)


def _order(loader: DataLoader) -> StateDict:
    order = {
        "randomness": "pytorch",
        "batch_size": loader.batch_size,
        "drop_last": loader.drop_last,
        "generators": len(generators_of(loader)),
    }
    if isinstance(loader.dataset, IterableDataset):
        return {**order, "stream": type(loader.dataset).__name__, "num_workers": loader.num_workers}
    sampler = chain_name(loader._index_sampler)
    return {**order, "length": length_of(loader.dataset), "sampler": sampler, "world_size": detect().world_size}


def _parse_extra(
    state: SavedState, persistent: bool
) -> tuple[int | None, int | None, Snapshot, TorchCheckpoint | None, bool]:
    """The workers' base seed, the sampler's epoch, the generators now, the pass, and whether that was complete."""
    if not isinstance(extra := state.extra, Mapping):
        raise TypeError(f"its extra must be a dict, not {extra!r:.200}")
    base_seed, shown_epoch = (
        None if extra[name] is None else integer(f"its {name}", extra[name], -(2**63), 2**63)
        for name in ("base_seed", "sampler_epoch")
    )
    base_seed, now = base_seed if persistent else None, Snapshot.parse(extra["now"])
    if not state.position.offset and "pass" not in extra:
        return base_seed, shown_epoch, now, None, False
    checkpoint = TorchCheckpoint.parse(extra["pass"], base_seed, shown_epoch)
    if len(checkpoint.turns) != state.order.get("num_workers", 0):
        raise ValueError(f"it has counts for {len(checkpoint.turns)} workers")
    if integer("its rank", extra["rank"]) != detect().rank:
        checkpoint.checksum = None  # Lightning hands rank 0's state to all ranks, whose indices differ
    return base_seed, shown_epoch, now, checkpoint, flag("its complete", extra["pass"]["complete"])
