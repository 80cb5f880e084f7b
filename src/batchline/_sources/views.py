"""Parts of a dataset, and datasets end to end.

A view offers a batch method only where its parts have it: `rng()` is keyed by the batch in those.
"""

import bisect
import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import ArrayLike

from batchline._collate.merge import merge
from batchline._errors import integer
from batchline._native.core import mix, permute
from batchline._order.protocol import Fingerprint, Sampler
from batchline._sources.adapt import as_dataset
from batchline._sources.dataset import BuiltinDataset, Dataset, as_source, is_indexed
from batchline._sources.layout import ChunkLayout, ConcatLayout, SubsetLayout, Unchunked, shuffler, split_by_part
from batchline._sources.protocol import NativeBatch, ReadBatch, ReadSamples, Source, describe_index
from batchline._types import Batch, Indices, Sample

_SPLIT = 0x73706C6974  # keeps a split unrelated to a loader's shuffle under the same seed


def _part(data: object) -> Dataset:
    if not is_indexed(dataset := as_dataset(data)):
        raise TypeError(f"expected a dataset with __len__ and __getitem__, not {type(data).__name__}")
    return dataset


class Subset(BuiltinDataset):
    """The samples of `dataset` at `indices`, or where a mask of booleans is true."""

    def __init__(self, dataset: object, indices: ArrayLike) -> None:
        self.dataset = _part(dataset)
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

    def __getitem__(self, index: int) -> Sample:
        return self.dataset[int(self.indices[operator.index(index)])]

    @property
    def __getbatch__(self) -> ReadBatch | None:
        return self._as_source().read_batch

    @property
    def __getitems__(self) -> ReadSamples | None:
        return self._as_source().read_samples

    def describe(self, index: int) -> str:
        """A sample's index in the whole dataset, and where it is stored if that is known."""
        return self._as_source().describe(index)

    def _as_source(self) -> Source:
        return _SubsetSource(self)

    def _parts(self) -> list[Dataset]:
        return [self.dataset]


class _SubsetSource(Source):
    """Asks the subset for its indices at each use, since users may replace them between epochs."""

    def __init__(self, subset: Subset) -> None:
        whole = as_source(subset.dataset)
        self._subset, self._whole, self.runs_user_code = subset, whole, whole.runs_user_code
        if read_samples := whole.read_samples:
            self.read_samples = lambda indices: read_samples(subset.indices.take(indices).tolist())
        if read_batch := whole.read_batch:
            self.read_batch = lambda indices: read_batch(subset.indices.take(indices))
        if native := whole.native_batch:
            self.native_batch = NativeBatch(lambda indices: native.prepare(subset.indices.take(indices)), native.finish)

    def __len__(self) -> int:
        return len(self._subset)

    def read(self, index: int, /) -> Sample:
        return self._whole.read(int(self._subset.indices[operator.index(index)]))

    def describe(self, index: int, /) -> str:
        return f"the whole dataset's {describe_index(self._whole, int(self._subset.indices[index]))}"

    def layout(self) -> ChunkLayout:
        return SubsetLayout(_layout_of(self._whole), self._subset.indices)


class Concat(BuiltinDataset):
    """Several datasets, one after another. `sizes` has their lengths."""

    def __init__(self, *datasets: object) -> None:
        if len(datasets) == 1 and isinstance(datasets[0], list):  # as PyTorch spells it; one dataset needs no Concat
            datasets = tuple(datasets[0])
        if not datasets:
            raise TypeError("Concat needs at least one dataset")
        self.datasets = tuple(map(_part, datasets))
        self.sizes = tuple(map(len, self.datasets))
        self._starts = [0, *accumulate(self.sizes)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Sample:
        part, inner = _locate(self._starts, index)
        return self.datasets[part][inner]

    @property
    def __getbatch__(self) -> ReadBatch | None:
        return self._as_source().read_batch

    @property
    def __getitems__(self) -> ReadSamples | None:
        return self._as_source().read_samples

    def describe(self, index: int) -> str:
        """A sample's part and its index there, and where it is stored if that is known."""
        return self._as_source().describe(index)

    def _shuffler(self, part: int, saved: Fingerprint | None) -> Sampler:
        return shuffler(as_source(self.datasets[part]).layout(), self.sizes[part], saved)

    def _as_source(self) -> Source:
        return _ConcatSource(list(map(as_source, self.datasets)), self._starts)

    def _parts(self) -> tuple[Dataset, ...]:
        return self.datasets


class _ConcatSource(Source):
    def __init__(self, parts: list[Source], starts: list[int]) -> None:
        self._parts, self._starts = parts, starts
        self.runs_user_code = any(part.runs_user_code for part in parts)
        if len(samples := [part.read_samples for part in parts if part.read_samples]) == len(parts):
            self.read_samples = partial(_joined_samples, samples, np.array(starts))
        if len(batches := [part.read_batch for part in parts if part.read_batch]) == len(parts):
            self.read_batch = partial(_joined_batch, batches, np.array(starts))

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, index: int, /) -> Sample:
        part, inner = _locate(self._starts, index)
        return self._parts[part].read(inner)

    def describe(self, index: int, /) -> str:
        part, inner = _locate(self._starts, index)
        return f"part {part}, {describe_index(self._parts[part], inner)}"

    def layout(self) -> ChunkLayout:
        return ConcatLayout(list(map(_layout_of, self._parts)), np.array(self._starts))


def _layout_of(source: Source) -> ChunkLayout:
    return Unchunked(source) if (layout := source.layout()) is None else layout


def _locate(starts: list[int], index: int) -> tuple[int, int]:
    """The part that holds an index, and the index within that part."""
    index, length = operator.index(index), starts[-1]
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of range for a length of {length}")
    part = bisect.bisect_right(starts, index % length) - 1
    return part, index % length - starts[part]


def _joined_samples(readers: list[ReadSamples], starts: Indices, indices: list[int]) -> list[Sample]:
    groups, places = split_by_part(starts, indices)
    samples = [sample for part, inner in groups for sample in readers[part](inner.tolist())]
    return [samples[place] for place in places.tolist()]


def _joined_batch(readers: list[ReadBatch], starts: Indices, indices: Indices) -> Batch:
    groups, places = split_by_part(starts, indices)
    batches = [readers[part](inner) for part, inner in groups]
    return batches[0] if len(batches) == 1 else merge(batches, [len(inner) for _, inner in groups], places)


def random_split(
    dataset: object,
    fractions: Sequence[float],
    seed: int = 0,
    *,
    stratify: ArrayLike | Iterable[Hashable] | None = None,
) -> list[Subset]:
    """Split a dataset at random into `Subset`s, by fractions that sum to 1 or by counts that sum to its length.

    Each keeps the dataset's own order. `stratify` has a label for each sample, and gives each part the same mix.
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
    if stratify is None:
        return [Subset(source, np.sort(permute(np.arange(a, b), length, key))) for a, b in pairwise([0, *ends])]
    if isinstance(stratify, str):
        raise TypeError(f"stratify needs the labels themselves, as from table.column({stratify!r}), not a name")
    from batchline._order.stratified import class_numbers  # which other splits need not import

    if len(classes := class_numbers(stratify)) != length:
        raise ValueError(f"stratify needs a label for each of the {length} samples, but has {len(classes)}")
    parts = _stratified_parts(classes, np.diff([0, *ends]), key)
    return [Subset(source, parts == part) for part in range(len(ends))]


def _stratified_parts(classes: Indices, sizes: Indices, key: int) -> Indices:
    """Each sample's part. A part takes its share of what is left of each class, and the largest remainders round up."""
    left = np.bincount(classes)
    tiebreak = permute(np.arange(len(left)), len(left), mix(key, 1))
    quotas = np.empty((len(left), len(sizes)), np.int64)
    for part, size in enumerate(sizes):
        quota, remainder = np.divmod(left * size, max(left.sum(), 1))
        quota[np.lexsort((tiebreak, -remainder))[: size - quota.sum()]] += 1
        quotas[:, part], left = quota, left - quota
    shuffled = permute(np.arange(len(classes)), len(classes), key)
    parts = np.empty_like(classes)
    parts[shuffled[classes[shuffled].argsort(kind="stable")]] = np.repeat(np.indices(quotas.shape)[1], quotas.ravel())
    return parts
