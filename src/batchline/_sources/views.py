"""Parts of a dataset, and datasets end to end."""

import bisect
import math
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from batchline._collate.merge import merge
from batchline._errors import integer
from batchline._native.core import mix, permute
from batchline._sources.adapt import as_source, is_indexed
from batchline._sources.protocol import batch_method, describe, gathering, runs_user_code
from batchline._types import Indices

_SPLIT = 0x73706C6974  # keeps a split unrelated to a loader's shuffle under the same seed


def _part(data: Any) -> Any:
    source = as_source(data)
    if not is_indexed(source):
        raise TypeError(f"expected a dataset with __len__ and __getitem__, not {type(data).__name__}")
    return source


class _View:
    """Offers a batch method only where the parts have it: `rng()` is keyed by the batch in those."""

    _parts: tuple[Any, ...]
    _batch: Callable[[Any], Any]
    _items: Callable[[Any], Any]

    @property
    def _user_code(self) -> bool:
        return any(map(runs_user_code, self._parts))

    @property
    def __getbatch__(self) -> Callable[[Any], Any] | None:
        return self._batch if all(batch_method(part, "__getbatch__") for part in self._parts) else None

    @property
    def __getitems__(self) -> Callable[[Any], Any] | None:
        return self._items if all(batch_method(part, "__getitems__") for part in self._parts) else None


class Subset(_View):
    """The samples of `dataset` at `indices`, or where a mask of booleans is true."""

    __getbatch__, __getitems__ = _View.__getbatch__, _View.__getitems__

    def __init__(self, dataset: Any, indices: ArrayLike) -> None:
        self.dataset = _part(dataset)
        self._parts = (self.dataset,)
        length = len(self.dataset)
        given = (
            np.arange(indices.start, indices.stop, indices.step) if isinstance(indices, range) else np.array(indices)
        )
        if given.dtype == bool:
            if given.shape != (length,):
                raise ValueError(f"a mask must have the dataset's length, {length}, not shape {given.shape}")
            given = np.flatnonzero(given)
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise TypeError(f"indices must be a flat sequence of integers, not {given.dtype} of shape {given.shape}")
        if (outside := np.flatnonzero((given < -length) | (given >= length))).size:
            raise IndexError(f"indices[{outside[0]}] is {given[outside[0]]}, out of range for a length of {length}")
        self.indices: Indices = given.astype(np.int64, copy=False)
        self.indices[self.indices < 0] += length

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self.indices[operator.index(index)])]

    def _batch(self, indices: ArrayLike) -> Any:
        return self.dataset.__getbatch__(self._inner(indices))

    def _items(self, indices: ArrayLike) -> Any:
        return self.dataset.__getitems__(self._inner(indices).tolist())

    @property
    def _gathering(self) -> Any:
        if (whole := gathering(self.dataset)) is None:
            return None
        return lambda indices: whole[0](self._inner(indices)), whole[1]

    def _inner(self, indices: ArrayLike) -> Indices:
        return self.indices.take(indices)  # type: ignore[arg-type]

    def _describe(self, index: int) -> str:
        return f"the whole dataset's {describe(self.dataset, int(self.indices[index]))}"


class Concat(_View):
    """Several datasets, one after another. `sizes` has their lengths."""

    __getbatch__, __getitems__ = _View.__getbatch__, _View.__getitems__

    def __init__(self, *datasets: Any) -> None:
        if len(datasets) == 1 and isinstance(datasets[0], list):  # as PyTorch spells it; one dataset needs no Concat
            datasets = tuple(datasets[0])
        if not datasets:
            raise TypeError("Concat needs at least one dataset")
        self.datasets = self._parts = tuple(map(_part, datasets))
        self.sizes = tuple(map(len, self.datasets))
        self._starts = [0, *accumulate(self.sizes)]
        self._start_array = np.array(self._starts, np.int64)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        part, inner = self._locate(index)
        return self.datasets[part][inner]

    def _locate(self, index: int) -> tuple[int, int]:
        index, length = operator.index(index), len(self)
        if not -length <= index < length:
            raise IndexError(f"index {index} is out of range for a length of {length}")
        part = bisect.bisect_right(self._starts, index % length) - 1
        return part, index % length - self._starts[part]

    def _group(self, indices: ArrayLike) -> tuple[list[tuple[Any, Indices]], Indices]:
        """Each part with its own indices, and where each of `indices` is among those laid end to end."""
        wanted = np.asarray(indices, np.int64)
        owners = self._start_array.searchsorted(wanted, "right") - 1
        if (outside := (owners < 0) | (owners >= len(self.datasets))).any():
            raise IndexError(f"index {wanted[outside][0]} is out of range for a length of {len(self)}")
        order = owners.argsort(kind="stable")
        owners = owners[order]
        inner = wanted[order] - self._start_array[owners]
        cuts = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(owners)]
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return [(self.datasets[owners[a]], inner[a:b]) for a, b in pairwise(cuts) if a < b], places

    def _batch(self, indices: ArrayLike) -> Any:
        groups, places = self._group(indices)
        batches = [part.__getbatch__(inner) for part, inner in groups]
        return batches[0] if len(batches) == 1 else merge(batches, [len(inner) for _, inner in groups], places)

    def _items(self, indices: ArrayLike) -> list[Any]:
        groups, places = self._group(indices)
        samples = [sample for part, inner in groups for sample in part.__getitems__(inner.tolist())]
        return [samples[place] for place in places.tolist()]

    def _describe(self, index: int) -> str:
        part, inner = self._locate(index)
        return f"part {part}, {describe(self.datasets[part], inner)}"


def random_split(dataset: Any, fractions: Sequence[float], seed: int = 0) -> list[Subset]:
    """Split a dataset at random into `Subset`s, by fractions that sum to 1 or by counts that sum to its length.

    Each keeps the dataset's own order.
    """
    source = _part(dataset)
    length = len(source)
    shares = list(fractions)
    if not shares or not all(share >= 0 for share in shares):
        raise ValueError(f"fractions must be one or more numbers of at least 0, not {shares}")
    if all(isinstance(share, int | np.integer) for share in shares) and sum(shares) == length:
        ends = [int(end) for end in accumulate(shares)]
    elif math.isclose(math.fsum(shares), 1, abs_tol=1e-6):
        ends = [min(length, round(float(end) * length)) for end in accumulate(shares[:-1])] + [length]
    else:
        raise ValueError(f"fractions must sum to 1, or be counts that sum to {length}; {shares} sum to {sum(shares)}")
    key = mix(integer("seed", seed, 0, 2**64 - 1), _SPLIT)
    return [Subset(source, np.sort(permute(np.arange(a, b), length, key))) for a, b in pairwise([0, *ends])]
