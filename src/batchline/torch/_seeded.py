"""The drop-in with `seed=`: `batchline.DataLoader`, behind PyTorch's arguments and rules of collation."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, RandomSampler
from torch.utils.data._utils.pin_memory import pin_memory

from batchline._errors import StateError, integer
from batchline._loader.loader import DataLoader
from batchline._loader.state import parse
from batchline._sources.adapt import as_dataset
from batchline._sources.dataset import BuiltinDataset
from batchline.torch._place import epoch_sampler, sampler_epoch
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


class Told:
    """A sampler of the user's, with a `set_epoch` that is the loader's."""

    def __init__(self, sampler: Any, set_epoch: Callable[[int], None]) -> None:
        self.sampler, self.set_epoch = sampler, set_epoch

    def __iter__(self) -> Iterator[Any]:
        return iter(self.sampler)

    def __len__(self) -> int:
        return len(self.sampler)


class Seeded:
    """Makes the inner loader at first use, and again when a setting has changed."""

    def __init__(self, own_sampler: bool) -> None:
        self._own_sampler = own_sampler
        self._inner: DataLoader | None = None
        self._settings: list[Any] = []
        self._chosen: int | None = None  # an epoch that was named before there was an inner loader
        self._sampler_epoch: int | None = None  # as last seen

    def set_epoch(self, epoch: int) -> None:
        if self._inner is None:
            self._chosen = integer("epoch", epoch, 0, 2**63 - 1)
        else:
            self._inner.set_epoch(epoch)

    def _current(self, loader: Any) -> DataLoader:
        settings = [*(getattr(loader, name) for name in _SETTINGS), _batch_size(loader)]
        old = self._inner
        if old is not None and settings == self._settings:
            return old
        inner = _inner_loader(loader, self._own_sampler)
        if old is not None:
            inner.load_state_dict({**old.state_dict(), **old._setup.cursor.upcoming._asdict()})
        elif self._chosen is not None:
            inner.set_epoch(self._chosen)
        self._inner, self._settings = inner, settings
        return inner

    def epoch(self, loader: Any) -> int:
        return (self._inner or self._current(loader)).epoch

    def iterator(self, loader: Any) -> Iterator[Any]:
        return _Unwrapped(self, loader)

    def begin(self, loader: Any) -> Iterator[Any]:
        inner = self._current(loader)
        inner.seed = loader.seed
        if (told := sampler_epoch(loader)) is not None and told != self._sampler_epoch and told >= 0:
            inner.set_epoch(told)
        self._sampler_epoch = inner._setup.cursor.upcoming.epoch  # which the inner loader now tells the sampler
        return iter(inner)

    def save(self, loader: Any) -> dict[str, Any]:
        inner = self._inner or self._current(loader)
        inner.seed = loader.seed
        return {**inner.state_dict(), "complete": _is_complete(inner)}

    def load(self, loader: Any, state: Any) -> None:
        saved = parse(state)
        if "randomness" in saved.order:
            raise StateError("the state is that of a loader without a seed, and this one has seed=: leave that out")
        inner = self._current(loader)
        complete = state.get("complete") is True
        if (complete or not saved.mark.position) and saved.order != (own := inner.state_dict())["order"]:
            # Between epochs PyTorch's loader may be swapped for any other, so ours may too.
            state = {**own, "seed": saved.mark.seed, "epoch": saved.mark.epoch + complete, "position": 0}
        inner.load_state_dict(state)
        loader.seed = inner.seed
        if (sampler := epoch_sampler(loader)) is not None:
            sampler.set_epoch(inner.epoch)
            self._sampler_epoch = inner.epoch
        elif not self._own_sampler and _is_complete(inner):
            # Nobody can tell us through this sampler that the next epoch has begun, as Lightning would.
            inner.set_epoch(inner.epoch + 1)

    def close(self, loader: Any) -> None:
        if self._inner is not None:
            self._inner.close()


def _is_complete(inner: DataLoader) -> bool:
    try:
        return inner.step >= len(inner) > 0
    except TypeError:
        return False


def _batch_size(loader: Any) -> int | None:
    """PyTorch refuses a new `batch_size`, so scripts change that of its batch sampler."""
    return None if loader.batch_size is None else loader.batch_sampler.batch_size


def _inner_loader(loader: Any, own_sampler: bool) -> DataLoader:
    dataset, collate_fn = loader.dataset, _Collate(loader.collate_fn)
    order: dict[str, Any] = {"batch_size": _batch_size(loader), "drop_last": loader.drop_last}
    if loader.batch_size is None and loader.batch_sampler is not None:
        order = {"batch_sampler": loader.batch_sampler}
    elif own_sampler:
        order["shuffle"] = isinstance(loader.sampler, RandomSampler)
    else:
        order["sampler"] = loader.sampler
    # A worker_init_fn may ask PyTorch for the worker's dataset, which must then be the user's own.
    native = loader.batch_sampler is not None and loader.worker_init_fn is None and rows_of(dataset, loader.collate_fn)
    if native:
        dataset = _Gathered(dataset, loader.collate_fn)
    elif not isinstance(dataset, IterableDataset) and as_dataset(dataset) is not dataset:
        dataset = _AsGiven(dataset)
    return DataLoader(
        dataset,
        **order,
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

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]


class _Gathered(_AsGiven, BuiltinDataset):
    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        super().__init__(dataset)
        self._collate_fn = collate_fn
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """The tensors and a subset's indices may have been replaced since the last pass."""
        self._rows = rows_of(self._dataset, self._collate_fn)

    def __getbatch__(self, indices: Any) -> "_Batch":
        batch = self._rows and self._rows(indices)
        return _Batch(batch or self._collate_fn([self._dataset[index] for index in indices]))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Gathered, (self._dataset, self._collate_fn)


class _Batch:
    """Hides a batch from the inner loader, which would convert the arrays in it and pin it by other rules."""

    __slots__ = ("content",)

    def __init__(self, content: Any) -> None:
        self.content = content

    def pin_memory(self) -> "_Batch":
        return _Batch(pin_memory(self.content))


class _Collate:
    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self._collate_fn = collate_fn

    def __call__(self, samples: Any) -> _Batch:
        return _Batch(quickened(self._collate_fn)(samples))


class _Unwrapped:
    """One pass, which begins at its first `next()`."""

    def __init__(self, epochs: Seeded, loader: Any) -> None:
        self._epochs, self._loader = epochs, loader
        self._batches: Iterator[_Batch] | None = None

    def __iter__(self) -> "_Unwrapped":
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._epochs.begin(self._loader)
        return next(self._batches).content

    def __len__(self) -> int:
        return len(self._loader)
