"""Parts of a dataset, and datasets end to end.

A view offers a batch method only where its parts have it: `rng()` is keyed by the batch in those.
"""

import bisect
import operator
from functools import partial
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from batchline._collate.merge import merge
from batchline._errors import checked_index
from batchline._order.protocol import Fingerprint, Sampler
from batchline._sources.adapt import as_dataset
from batchline._sources.dataset import BuiltinDataset, Dataset, as_source, is_indexed
from batchline._sources.layout import ChunkLayout, ConcatLayout, SubsetLayout, Unchunked, shuffler, split_by_part
from batchline._sources.protocol import NativeBatch, ReadBatch, ReadSamples, Source, describe_index
from batchline._types import Batch, Indices, Sample


def indexed(data: object) -> Dataset:
    if not is_indexed(dataset := as_dataset(data)):
        raise TypeError(f"expected a dataset with __len__ and __getitem__, not {type(data).__name__}")
    return dataset


class _View(BuiltinDataset):
    def __getitem__(self, index: int) -> Sample:
        dataset, inner = self._locate(index)
        return dataset[inner]

    @property
    def __getbatch__(self) -> ReadBatch | None:
        return self._as_source().read_batch

    @property
    def __getitems__(self) -> ReadSamples | None:
        return self._as_source().read_samples

    def describe(self, index: int) -> str:
        """Say where a sample comes from: its index in the underlying dataset, and its file if that is known."""
        return self._as_source().describe(index)

    def _locate(self, index: int) -> tuple[Dataset, int]:
        """The dataset that holds a sample, and its index there."""
        raise NotImplementedError


class Subset(_View):
    """Some samples of a dataset, without a copy.

    Args:
        dataset: Any indexed dataset, or arrays.
        indices: The samples to keep, in this order, or a mask of booleans.

    Attributes:
        dataset: The whole dataset.
        indices: Each sample's index in it, as an array.
    """

    def __init__(self, dataset: object, indices: ArrayLike) -> None:
        self.dataset = indexed(dataset)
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

    def _locate(self, index: int) -> tuple[Dataset, int]:
        return self.dataset, int(self.indices[operator.index(index)])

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


class Concat(_View):
    """Several datasets, one after another, without a copy.

    Args:
        *datasets: Indexed datasets or arrays, or one list of them.

    Attributes:
        datasets: The parts.
        sizes: Their lengths.
    """

    def __init__(self, *datasets: object) -> None:
        if len(datasets) == 1 and isinstance(datasets[0], list):  # as PyTorch spells it; one dataset needs no Concat
            datasets = tuple(datasets[0])
        if not datasets:
            raise TypeError("Concat needs at least one dataset")
        self.datasets = tuple(map(indexed, datasets))
        self.sizes = tuple(map(len, self.datasets))
        self._starts = [0, *accumulate(self.sizes)]

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, index: int) -> tuple[Dataset, int]:
        part, inner = _locate(self._starts, index)
        return self.datasets[part], inner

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
    index = checked_index(index, starts[-1])
    part = bisect.bisect_right(starts, index) - 1
    return part, index - starts[part]


def _joined_samples(readers: list[ReadSamples], starts: Indices, indices: list[int]) -> list[Sample]:
    groups, places = split_by_part(starts, indices)
    samples = [sample for part, inner in groups for sample in readers[part](inner.tolist())]
    return [samples[place] for place in places.tolist()]


def _joined_batch(readers: list[ReadBatch], starts: Indices, indices: Indices) -> Batch:
    groups, places = split_by_part(starts, indices)
    batches = [readers[part](inner) for part, inner in groups]
    return batches[0] if len(batches) == 1 else merge(batches, [len(inner) for _, inner in groups], places)
