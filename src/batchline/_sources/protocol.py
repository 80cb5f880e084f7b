"""What an indexed source is, and how its optional parts are found.

A source has `__len__` and `__getitem__`. It may add `__getitems__(indices)` (a list of samples),
`__getbatch__(indices)` (a finished batch), `set_epoch(e)` and `seed(n)`. Ours may also have these:

- `_user_code = False`: none of the user's code runs in it, so it suits threads and needs no seeded globals.
- `_describe(index)`: where a sample is stored, for error notes.
- `_gathering`: where a batch is one native gather, two functions: from indices to the `Gather` and its rows, and
  from what that gives to the batch.
- `_parts`: the datasets that a view wraps.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any


def runs_user_code(thing: Any) -> bool:
    """Whether using a source, transform or collate function may run code that is not ours."""
    # A subclass inherits the mark, but not the promise.
    ours = str(getattr(thing, "__module__", "")).startswith("batchline.")
    return not ours or bool(getattr(thing, "_user_code", True))


def batch_method(dataset: Any, name: str) -> Callable[[Any], Any] | None:
    """The dataset's `__getbatch__` or `__getitems__`, unless that would bypass a subclass's own `__getitem__`."""
    pytorchs = getattr(getattr(type(dataset), name, None), "__module__", None) == "torch.utils.data.dataset"
    if pytorchs and not any(batch_method(inner, name) for inner in _inside(dataset)):
        return None  # its __getitems__ would only be a loop, in which no sample has a key of its own
    # Looked for on the class: a wrapper whose __getattr__ forwards everything has not got the method itself.
    for kind in type(dataset).__mro__:
        if name in vars(kind):
            return getattr(dataset, name, None)
        if "__getitem__" in vars(kind):
            break
    return None


def gathering(dataset: Any) -> Any:
    return dataset._gathering if hasattr(type(dataset), "_gathering") and not runs_user_code(dataset) else None


def parts(dataset: Any) -> Iterator[Any]:
    """The dataset, and every dataset that our views wrap beneath it."""
    yield dataset
    for part in getattr(dataset, "_parts", ()) if hasattr(type(dataset), "__getbatch__") else ():
        yield from parts(part)


def hooks(dataset: Any, name: str) -> list[Callable[[int], Any]]:
    """The `set_epoch` or `seed` methods in a dataset and its parts."""
    unique = {id(part): part for part in _wrapped(dataset)}
    return [method for part in unique.values() if callable(method := getattr(part, name, None))]


def _wrapped(dataset: Any) -> Iterator[Any]:
    """As `parts`, and through columns and PyTorch's views too."""
    for part in parts(dataset):
        yield part
        for inner in _inside(part):
            yield from _wrapped(inner)


def _inside(dataset: Any) -> Iterable[Any]:
    if is_a(dataset, "torch.utils.data", "Subset"):
        return [dataset.dataset]
    if is_a(dataset, "torch.utils.data", "ConcatDataset") or is_a(dataset, "torch.utils.data", "StackDataset"):
        return dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
    return dataset._columns if is_a(dataset, "batchline._sources.arrays", "Arrays") else ()


def is_a(value: Any, module: str, name: str) -> bool:
    """Imports nothing: if the library has not been imported, nothing can be an instance of its class."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def describe(dataset: Any, index: Any) -> str:
    """A sample's index, with its place in storage where the source knows that."""
    try:
        place = dataset._describe(index) if hasattr(type(dataset), "_describe") else ""
    except Exception:  # the error being described matters more
        place = ""
    return f"index {index!r} ({place})" if place else f"index {index!r}"
