"""A `TensorDataset`'s batches, gathered natively."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.utils.data import BatchSampler, Dataset, RandomSampler, SequentialSampler, Subset, TensorDataset

from batchline._collate.tensors import is_plain_tensor, raw_view
from batchline._native.core import Gather
from batchline._types import Indices, Sample
from batchline.torch._stacking import is_default

_INT64 = np.dtype(np.int64)


class TensorRows:
    """The rows of a `TensorDataset`, or of a `Subset` of one, as they are when this is made."""

    def __init__(self, tensors: Sequence[torch.Tensor], maps: list[Indices]) -> None:
        arrays = [raw_view(tensor) for tensor in tensors]
        self.row_bytes = sum(array[:1].nbytes for array in arrays)
        self._gather, self._maps = Gather(arrays), maps
        # The types that NumPy lacks are gathered as integers.
        self._recast = [(n, t.dtype) for n, t in enumerate(tensors) if torch.from_numpy(arrays[n]).dtype != t.dtype]

    def __call__(self, indices: Sample) -> list[torch.Tensor] | None:
        """The batch, or `None` if the indices are anything but integers in range."""
        rows = indices if type(indices) is np.ndarray and indices.dtype is _INT64 else _integers(indices)
        if rows is None or rows.ndim != 1 or not len(rows):
            return None
        try:
            for chosen in self._maps:
                rows = chosen[rows]
            batch = list(map(torch.from_numpy, self._gather(rows)))
        except IndexError:
            return None
        for number, dtype in self._recast:
            batch[number] = batch[number].view(dtype)
        return batch


def rows_of(dataset: Dataset, collate_fn: object) -> TensorRows | None:
    """`TensorRows`, if those give what fetching and collating would."""
    if not is_default(collate_fn):
        return None
    subsets = []
    while _behaves_as(dataset, Subset):
        subsets.append(dataset)
        dataset = dataset.dataset
    if not (_behaves_as(dataset, TensorDataset) and len(dataset.tensors) and all(map(_has_rows, dataset.tensors))):
        return None
    maps = [chosen for subset in subsets if (chosen := _integers(subset.indices)) is not None]
    if len(maps) < len(subsets) or len({len(tensor) for tensor in dataset.tensors}) > 1:
        return None
    return TensorRows(dataset.tensors, maps)


def _behaves_as(dataset: Dataset, kind: type[Dataset]) -> bool:
    same_items = getattr(type(dataset), "__getitem__", None) is kind.__getitem__
    getitems = getattr(dataset, "__getitems__", None) if same_items else None
    return same_items and getattr(getitems, "__func__", getitems) is getattr(kind, "__getitems__", None)


def _has_rows(tensor: torch.Tensor) -> bool:
    if not is_plain_tensor(tensor) or not tensor.ndim or tensor.is_conj() or tensor.is_neg():
        return False
    # Stacking may keep a channels-last layout, and the layout changes a convolution's bits.
    return tensor.dtype is not torch.complex32 and (tensor.ndim < 4 or tensor[:1].is_contiguous())


def _integers(indices: Sample) -> Indices | None:
    if type(indices) is range:
        indices = np.arange(indices.start, indices.stop, indices.step)
    try:
        array = np.asarray(indices)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array.astype(np.int64, copy=False) if array.ndim == 1 and array.dtype.kind == "i" else None


def sliced(batch_sampler: BatchSampler) -> Iterator[Indices] | None:
    """The batches of PyTorch's default samplers as arrays, since an index as an `int` costs as much as its row."""
    if type(batch_sampler) is not BatchSampler:
        return None
    sampler = batch_sampler.sampler
    shuffled = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source)
    if not shuffled and type(sampler) is not SequentialSampler:
        return None
    return _slices(sampler, shuffled, batch_sampler.batch_size, batch_sampler.drop_last)


def _slices(sampler: RandomSampler, shuffled: bool, size: int, drop_last: bool) -> Iterator[Indices]:
    n = len(sampler)
    if shuffled:
        generator = sampler.generator
        if generator is None:
            generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
        order = torch.randperm(n, generator=generator).numpy()
    else:
        order = np.arange(n)
    whole = n - n % size
    yield from order[:whole].reshape(-1, size)
    if shuffled and sampler.generator is not None:
        torch.randperm(n, generator=generator)  # RandomSampler draws one more as it ends, and uses none of it
    if whole < n and not drop_last:
        yield order[whole:]
