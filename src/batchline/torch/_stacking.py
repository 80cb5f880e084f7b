"""PyTorch's `default_collate`, stacking into batch memory."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import collate

from batchline._collate.tensors import empty_tensor, is_plain_tensor, stack_into
from batchline._context.user_code import is_ours
from batchline._native.core import stack
from batchline._types import Batch, Sample

# From this many bytes on, a new batch costs page faults that a reused one does not.
_WORTH_REUSING = 1 << 20


def is_default(collate_fn: object) -> bool:
    if collate_fn is not default_collate or torch.get_default_device().type != "cpu":
        return False
    # Users may register their own function for tensors. In our workers it is one of ours.
    function = collate.default_collate_fn_map.get(torch.Tensor)
    return function is collate.collate_tensor_fn or is_ours(function)


def quickened(collate_fn: Callable[[Sample], Batch]) -> Callable[[Sample], Batch]:
    """The same function, which stacks into batch memory if it is `default_collate`."""
    if not is_default(collate_fn):
        return collate_fn
    functions = dict(collate.default_collate_fn_map)
    if functions.get(np.ndarray) is collate.collate_numpy_array_fn:
        functions[np.ndarray] = _stack_arrays
    if functions.get(torch.Tensor) is collate.collate_tensor_fn:
        functions[torch.Tensor] = _stack_tensors
    return partial(collate.collate, collate_fn_map=functions)


def _stack_arrays(batch: list[np.ndarray], *, collate_fn_map: object = None) -> torch.Tensor:
    if batch[0].dtype.kind in "biufc" and (stacked := stack(batch)) is not None:
        return torch.from_numpy(stacked)
    return collate.collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)


def _stack_tensors(batch: list[torch.Tensor], *, collate_fn_map: object = None) -> torch.Tensor:
    first = batch[0]
    if is_plain_tensor(first) and first.is_contiguous():
        shape, large = (len(batch), *first.shape), first.nbytes * len(batch) >= _WORTH_REUSING
        if stack_into(out := empty_tensor(shape, first.dtype) if large else first.new_empty(shape), batch):
            return out
    return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
