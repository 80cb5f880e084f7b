"""The drop-in with `seed=`: `batchline.DataLoader`, behind PyTorch's arguments and rules of collation."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter

from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import Dataset, IterableDataset, RandomSampler, Sampler
from torch.utils.data._utils.pin_memory import pin_memory

from batchline._errors import StateError, integer
from batchline._loader.loader import DataLoader
from batchline._loader.state import parse
from batchline._loader.stats import Stats
from batchline._sources.adapt import as_dataset
from batchline._sources.dataset import BuiltinDataset
from batchline._types import Batch, Sample, StateDict
from batchline.torch._checkpoint import epoch_sampler, sampler_epoch
from batchline.torch._compat import LazyIterator
from batchline.torch._rows import rows_of
from batchline.torch._stacking import quickened

# PyTorch lets these be assigned between passes, and Lightning does so.
_SETTINGS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)


class EpochForwarder:
    """A sampler of the user's, with a `set_epoch` that is the loader's."""

    def __init__(self, sampler: Sampler, set_epoch: Callable[[int], None]) -> None:
        self.sampler, self.set_epoch = sampler, set_epoch

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.sampler)

    def __len__(self) -> int:
        return len(self.sampler)


class SeededEpochs:
    """Makes the inner loader at first use, and again when a setting has changed."""

    def __init__(self, own_sampler: bool) -> None:
        self._own_sampler = own_sampler
        self._inner: DataLoader | None = None
        self._settings: list[object] = []
        self._chosen: int | None = None  # an epoch that was named before there was an inner loader
        self._sampler_epoch: int | None = None  # as last seen

    def set_epoch(self, epoch: int) -> None:
        if self._inner is None:
            self._chosen = integer("epoch", epoch, 0, 2**63 - 1)
        else:
            self._inner.set_epoch(epoch)

    def _current(self, loader: TorchLoader) -> DataLoader:
        settings = [*(getattr(loader, name) for name in _SETTINGS), _batch_size(loader)]
        old = self._inner
        if old is not None and settings == self._settings:
            return old
        inner = _inner_loader(loader, self._own_sampler)
        if old is not None:
            inner._context = inner._context._replace(meter=old._context.meter)
            seed, epoch, offset, _ = old._tracker.upcoming
            inner.load_state_dict({**old.state_dict(), "seed": seed, "epoch": epoch, "position": offset})
        elif self._chosen is not None:
            inner.set_epoch(self._chosen)
        self._inner, self._settings = inner, settings
        return inner

    def epoch(self, loader: TorchLoader) -> int:
        return (self._inner or self._current(loader)).epoch

    def iterator(self, loader: TorchLoader) -> Iterator[Batch]:
        return LazyIterator(partial(self._begin, loader), loader)

    def _begin(self, loader: TorchLoader) -> Iterator[Batch]:
        inner = self._current(loader)
        inner.seed = loader.seed
        if (told := sampler_epoch(loader)) is not None and told != self._sampler_epoch and told >= 0:
            inner.set_epoch(told)
        self._sampler_epoch = inner._tracker.upcoming.epoch  # which the inner loader now tells the sampler
        return map(attrgetter("content"), inner)

    def save(self, loader: TorchLoader) -> StateDict:
        inner = self._inner or self._current(loader)
        inner.seed = loader.seed
        return {**inner.state_dict(), "complete": _is_complete(inner)}

    def load(self, loader: TorchLoader, state: Mapping[str, object]) -> None:
        saved = parse(state)
        if "randomness" in saved.order:
            raise StateError("the state is that of a loader without a seed, and this one has seed=: leave that out")
        inner = self._current(loader)
        complete = state.get("complete") is True
        if (complete or not saved.position.offset) and saved.order != (own := inner.state_dict())["order"]:
            # Between epochs PyTorch's loader may be swapped for any other, so ours may too.
            state = {**own, "seed": saved.position.seed, "epoch": saved.position.epoch + complete, "position": 0}
        inner.load_state_dict(state)
        loader.seed = inner.seed
        if (sampler := epoch_sampler(loader)) is not None:
            sampler.set_epoch(inner.epoch)
            self._sampler_epoch = inner.epoch
        elif not self._own_sampler and _is_complete(inner):
            # Nobody can tell us through this sampler that the next epoch has begun, as Lightning would.
            inner.set_epoch(inner.epoch + 1)

    def stats(self, loader: TorchLoader) -> Stats:
        return (self._inner or self._current(loader))._stats(may_adapt=False)

    def close(self, loader: TorchLoader) -> None:
        if self._inner is not None:
            self._inner.close()


def _is_complete(inner: DataLoader) -> bool:
    try:
        return inner.step >= len(inner) > 0
    except TypeError:
        return False


def _batch_size(loader: TorchLoader) -> int | None:
    """PyTorch refuses a new `batch_size`, so scripts change that of its batch sampler."""
    return None if loader.batch_size is None else loader.batch_sampler.batch_size


def _inner_loader(loader: TorchLoader, own_sampler: bool) -> DataLoader:
    dataset, collate_fn = loader.dataset, _OpaqueCollate(loader.collate_fn)
    by_batch_sampler = loader.batch_size is None and loader.batch_sampler is not None
    # A worker_init_fn may ask PyTorch for the worker's dataset, which must then be the user's own.
    native = loader.batch_sampler is not None and loader.worker_init_fn is None and rows_of(dataset, loader.collate_fn)
    if native:
        dataset = _Gathered(dataset, loader.collate_fn)
    elif not isinstance(dataset, IterableDataset) and as_dataset(dataset) is not dataset:
        dataset = _AsGiven(dataset)
    return DataLoader(
        dataset,
        _batch_size(loader),
        own_sampler and isinstance(loader.sampler, RandomSampler),
        sampler=None if own_sampler or by_batch_sampler else loader.sampler,
        batch_sampler=loader.batch_sampler if by_batch_sampler else None,
        drop_last=loader.drop_last,
        seed=loader.seed,
        collate_fn=None if native else collate_fn,
        num_workers=loader.num_workers,
        backend="auto" if native or not loader.num_workers else "processes",
        prefetch_factor=2 if loader.prefetch_factor is None else loader.prefetch_factor,
        persistent_workers=loader.persistent_workers,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        distributed=True,
        presplit=True,  # as in PyTorch, only a sampler or the dataset splits the data over ranks
        pin_memory=loader.pin_memory,
    )


class _AsGiven:
    """A tuple, dict or table is indexed as PyTorch would index it, and not read as columns."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Sample) -> Sample:
        return self._dataset[index]


class _Gathered(_AsGiven, BuiltinDataset):
    def __init__(self, dataset: Dataset, collate_fn: Callable[[Sample], Batch]) -> None:
        super().__init__(dataset)
        self._collate_fn = collate_fn
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """The tensors and a subset's indices may have been replaced since the last pass."""
        self._rows = rows_of(self._dataset, self._collate_fn)

    def __getbatch__(self, indices: Sample) -> "_Opaque":
        batch = self._rows and self._rows(indices)
        return _Opaque(batch or self._collate_fn([self._dataset[index] for index in indices]))

    def __reduce__(self) -> tuple[object, ...]:
        return _Gathered, (self._dataset, self._collate_fn)


class _Opaque:
    """Hides a batch from the inner loader, which would convert the arrays in it and pin it by other rules."""

    __slots__ = ("content",)

    def __init__(self, content: Batch) -> None:
        self.content = content

    def pin_memory(self) -> "_Opaque":
        return _Opaque(pin_memory(self.content))


class _OpaqueCollate:
    def __init__(self, collate_fn: Callable[[Sample], Batch]) -> None:
        self._collate_fn = collate_fn

    def __call__(self, samples: Sample) -> _Opaque:
        return _Opaque(quickened(self._collate_fn)(samples))
