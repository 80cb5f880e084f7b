"""From indices to a batch, by PyTorch's rules: natively for a `TensorDataset`, else sample by sample."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate
from torch.utils.data._utils import collate

from batchline._collate.tensors import empty_tensor, is_plain_tensor, raw_view
from batchline._context.running import running
from batchline._native.core import Gather, stack

# From this many bytes on, a new batch costs page faults that a reused one does not.
_WORTH_REUSING = 1 << 20


class Rows:
    """The rows of a `TensorDataset`, or of a `Subset` of one, as they are when this is made."""

    def __init__(self, tensors: Any, maps: list[Any]) -> None:
        arrays = [raw_view(tensor) for tensor in tensors]
        self.row_bytes = sum(array[:1].nbytes for array in arrays)
        self._gather, self._maps = Gather(arrays), maps
        # The types that NumPy lacks are gathered as integers.
        self._recast = [(n, t.dtype) for n, t in enumerate(tensors) if torch.from_numpy(arrays[n]).dtype != t.dtype]

    def __call__(self, indices: Any) -> list[Any] | None:
        """The batch, or `None` if the indices are anything but integers in range."""
        if (rows := _integers(indices)) is None:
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


def rows_of(dataset: Any, collate_fn: Any) -> Rows | None:
    """`Rows`, if those give what fetching and collating would."""
    if not _is_default(collate_fn):
        return None
    subsets = []
    while _behaves_as(dataset, Subset):
        subsets.append(dataset)
        dataset = dataset.dataset
    if not (_behaves_as(dataset, TensorDataset) and len(dataset.tensors) and all(map(_has_rows, dataset.tensors))):
        return None
    maps = [_integers(subset.indices) for subset in subsets]
    if any(chosen is None for chosen in maps) or len({len(tensor) for tensor in dataset.tensors}) > 1:
        return None
    return Rows(dataset.tensors, maps)


def _is_default(collate_fn: Any) -> bool:
    if collate_fn is not default_collate or torch.get_default_device().type != "cpu":
        return False
    # Users may register their own function for tensors. In our workers it is one of ours.
    function = collate.default_collate_fn_map.get(torch.Tensor)
    return function is collate.collate_tensor_fn or getattr(function, "__module__", "").startswith("batchline.")


def _behaves_as(dataset: Any, kind: type) -> bool:
    same_items = getattr(type(dataset), "__getitem__", None) is kind.__getitem__  # type: ignore[attr-defined]
    getitems = getattr(dataset, "__getitems__", None) if same_items else None
    return same_items and getattr(getitems, "__func__", getitems) is getattr(kind, "__getitems__", None)


def _has_rows(tensor: Any) -> bool:
    if not is_plain_tensor(tensor) or not tensor.ndim or tensor.is_conj() or tensor.is_neg():
        return False
    # Stacking may keep a channels-last layout, and the layout changes a convolution's bits.
    return tensor.dtype is not torch.complex32 and (tensor.ndim < 4 or tensor[:1].is_contiguous())


def _integers(indices: Any) -> Any:
    if type(indices) is range:
        indices = np.arange(indices.start, indices.stop, indices.step)
    try:
        array = np.asarray(indices)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array.astype(np.int64, copy=False) if array.ndim == 1 and array.size and array.dtype.kind == "i" else None


def quickened(collate_fn: Any) -> Callable[[Any], Any]:
    """The same function, which stacks into batch memory if it is `default_collate`."""
    if not _is_default(collate_fn):
        return collate_fn
    functions = dict(collate.default_collate_fn_map)
    if functions.get(np.ndarray) is collate.collate_numpy_array_fn:
        functions[np.ndarray] = _stack_arrays
    if functions.get(torch.Tensor) is collate.collate_tensor_fn:
        functions[torch.Tensor] = _stack_tensors
    return partial(collate.collate, collate_fn_map=functions)


def _stack_arrays(batch: Any, *, collate_fn_map: Any = None) -> Any:
    if batch[0].dtype.kind in "biufc" and (stacked := stack(batch)) is not None:
        return torch.from_numpy(stacked)
    return collate.collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)


def _stack_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if is_plain_tensor(first) and first.nbytes * len(batch) >= _WORTH_REUSING and first.is_contiguous():
        dtype = first.dtype
        if all(type(other) is torch.Tensor and other.dtype is dtype and not other.requires_grad for other in batch):
            return torch.stack(batch, 0, out=empty_tensor((len(batch), *first.shape), dtype))
    return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)


class MapFetcher:
    """As PyTorch's own, but it says in `running.progress` which sample it is in."""

    def __init__(self, dataset: Any, batched: bool, collate_fn: Any, rows: Rows | None) -> None:
        self._dataset, self._batched, self._rows = dataset, batched, rows
        self._collate = quickened(collate_fn)

    def fetch(self, indices: Any) -> Any:
        if self._rows is not None and (batch := self._rows(indices)) is not None:
            return batch
        dataset, progress = self._dataset, running.progress
        if not self._batched:
            return self._collate(dataset[indices])
        if getitems := getattr(dataset, "__getitems__", None):
            return self._collate(getitems(indices))
        samples = []
        for place, index in enumerate(indices):
            progress[0] = place
            samples.append(dataset[index])
        progress[0] = -1
        return self._collate(samples)
