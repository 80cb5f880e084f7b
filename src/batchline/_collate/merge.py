"""Several finished batches as one."""

from collections.abc import Sequence

import numpy as np

from batchline._collate.default import Path, common_dtype, split
from batchline._collate.tensors import one_kind, to_tensor, torch_module
from batchline._collate.tree import fields, is_tensor, rebuild
from batchline._native.core import empty
from batchline._types import Batch, Indices, Sample


def merge(batches: Sequence[Sample], sizes: list[int], places: Indices) -> Batch:
    """The batch whose sample i is sample `places[i]` of `batches` laid end to end."""
    return one_kind(_merge((), batches, sizes, places))


def _merge(path: Path, values: Sequence[Sample], sizes: list[int], places: Indices) -> Batch:
    first = values[0]
    if any(map(is_tensor, values)):
        torch = torch_module()
        return torch.cat([to_tensor(value) for value in values])[torch.from_numpy(places)]
    if isinstance(first, np.ndarray):
        if len({(type(value), value.shape[1:], value.dtype.kind in "US") for value in values}) > 1:
            raise ValueError(f"the parts' batches differ in kind or shape at {path}")
        batch = empty((len(places), *first.shape[1:]), common_dtype(values))
        targets = places.argsort()
        start = 0
        for value in values:
            batch[targets[start : start + len(value)]] = value
            start += len(value)
        return batch
    if all(isinstance(value, list) for value in values) and _by_sample(values, sizes):
        joined = [item for value in values for item in value]
        return [joined[place] for place in places.tolist()] if joined else []
    if fields(first) is None:
        raise ValueError(f"cannot join the parts' batches at {path}: they hold a {type(first).__name__}")
    keys, columns = split(path, values)
    return rebuild(first, keys, [_merge((*path, key), c, sizes, places) for key, c in zip(keys, columns, strict=True)])


def _is_column(value: Batch) -> bool:
    return isinstance(value, list) or ((isinstance(value, np.ndarray) or is_tensor(value)) and value.ndim > 0)


def _by_sample(lists: Sequence[list[Sample]], sizes: list[int]) -> bool:
    """Whether these lists have an entry for each sample, and not one for each field."""
    if [len(items) for items in lists] != sizes:
        return False
    if len(set(sizes)) == 1 and all(_is_column(item) and len(item) == sizes[0] for items in lists for item in items):
        raise ValueError("cannot tell whether a list in the batch holds samples or fields")
    return True
