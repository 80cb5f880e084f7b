"""The edge between datasets, which users write and call, and sources, which the loader reads.

A dataset has `__len__` and `__getitem__`. It may add `__getitems__(indices)` (a list of samples),
`__getbatch__(indices)` (a finished batch), `set_epoch(e)` and `seed(n)`.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Protocol, TypeGuard

from batchline._context.user_code import is_a, is_ours
from batchline._sources.layout import ChunkLayout
from batchline._sources.protocol import Source
from batchline._types import Batch, Sample


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sample: ...


class BuiltinDataset:
    """The base of our public datasets. Its members are private so that they do not become public names."""

    _draws = False  # whether reading a sample uses `rng()`

    if TYPE_CHECKING:

        def __len__(self) -> int: ...

        def __getitem__(self, index: int, /) -> Sample: ...

    def _as_source(self) -> Source:
        """By default, the loader calls the same methods that users do."""
        return DatasetSource(self, self._describe, runs_user_code=False)

    def _describe(self, index: int) -> str:
        return ""

    def _parts(self) -> Iterable[object]:
        """The datasets that this one wraps."""
        return ()


class DatasetSource(Source):
    """Reads through a dataset's own methods, which are looked up once."""

    def __init__(
        self,
        dataset: Dataset,
        describe: Callable[[int], str] | None = None,
        layout: Callable[[], ChunkLayout | None] | None = None,
        runs_user_code: bool = True,
    ) -> None:
        self._dataset, self._describe, self._layout = dataset, describe, layout
        self.runs_user_code = runs_user_code
        self.read = dataset.__getitem__  # type: ignore[method-assign]  # spares a call for each sample
        self.read_samples = _batch_method(dataset, "__getitems__")
        self.read_batch = _batch_method(dataset, "__getbatch__")

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, index: int, /) -> Sample:
        return self._dataset[index]

    def describe(self, index: int, /) -> str:
        return "" if self._describe is None else self._describe(index)

    def layout(self) -> ChunkLayout | None:
        return None if self._layout is None else self._layout()


def as_source(dataset: Dataset) -> Source:
    if not isinstance(dataset, BuiltinDataset):
        return DatasetSource(dataset)
    source = dataset._as_source()
    # A subclass may read in its own way, but its samples lie where those of its base class do.
    return source if is_ours(dataset) else DatasetSource(dataset, source.describe, source.layout)


def is_torch_stream(data: object) -> bool:
    return is_a(data, "torch.utils.data", "IterableDataset")


def is_indexed(data: object, sized: bool = True) -> TypeGuard[Dataset]:
    """Whether samples are fetched by index. With a sampler to give the indices, a dataset needs no length."""
    kind = type(data)
    return hasattr(kind, "__getitem__") and (hasattr(kind, "__len__") or not sized) and not is_torch_stream(data)


def hooks(dataset: object, name: str) -> list[Callable[[int], object]]:
    """The `set_epoch` or `seed` methods of a dataset and of those that it wraps. Their order decides their seeds."""
    unique = {id(part): part for part in walk(dataset)}
    return [method for part in unique.values() if callable(method := getattr(part, name, None))]


def draws_at_random(dataset: object) -> bool:
    """Whether one of our datasets within this one must be read sample by sample, each under its own random key."""
    return any(isinstance(part, BuiltinDataset) and part._draws for part in walk(dataset))


def walk(dataset: object) -> Iterator[object]:
    yield dataset
    for part in _parts(dataset):
        yield from walk(part)


def _parts(dataset: object) -> Iterable[object]:
    """What our views and PyTorch's wrap."""
    if isinstance(dataset, BuiltinDataset):
        return dataset._parts()
    if is_a(dataset, "torch.utils.data", "Subset"):
        return [dataset.dataset]  # type: ignore[attr-defined]
    if is_a(dataset, "torch.utils.data", "ConcatDataset") or is_a(dataset, "torch.utils.data", "StackDataset"):
        parts = dataset.datasets  # type: ignore[attr-defined]
        return parts.values() if isinstance(parts, dict) else parts
    return ()


def _batch_method(dataset: object, name: str) -> Callable[..., Batch] | None:
    """The dataset's `__getbatch__` or `__getitems__`, unless that would bypass a subclass's own `__getitem__`."""
    pytorchs = getattr(getattr(type(dataset), name, None), "__module__", None) == "torch.utils.data.dataset"
    if pytorchs and not any(_batch_method(part, name) for part in _parts(dataset)):
        return None  # its __getitems__ would only be a loop, in which no sample has a key of its own
    # Looked for on the class: a wrapper whose __getattr__ forwards everything has not got the method itself.
    for kind in type(dataset).__mro__:
        if name in vars(kind):
            return getattr(dataset, name, None)
        if "__getitem__" in vars(kind):
            break
    return None
