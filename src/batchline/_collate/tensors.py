"""NumPy arrays as PyTorch tensors and back, sharing memory, also for the types that only one of them has."""

import contextlib
import functools
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from batchline._collate.tree import is_tensor, leaves, map_leaves
from batchline._errors import require
from batchline._native.core import empty, flat_tensors, stack_tensors, use_torch
from batchline._types import Batch, Sample

if TYPE_CHECKING:
    import torch

NUMPY_VALUES = (np.ndarray, np.number, np.bool_)
_COMMON = frozenset(map(np.dtype, ("f4", "f8", "i8", "i4", "u1")))
_SMALL_TENSOR = 64 << 10  # bytes: PyTorch copies larger ones on several threads


@functools.cache
def torch_module() -> ModuleType:
    use_torch(torch := require("torch", "torch"))
    return torch


def to_tensor(leaf: Sample) -> Batch:
    """An array of numbers as a tensor. Anything else, arrays of text or dates too, is returned as it is."""
    if not isinstance(leaf, NUMPY_VALUES):
        return leaf
    torch = torch_module()
    if type(leaf) is np.ndarray and leaf.dtype in _COMMON and leaf.flags.carray:
        return torch.from_numpy(leaf)
    array = np.asarray(leaf)
    dtype = array.dtype
    extended = dtype.type.__module__ == "ml_dtypes"
    if dtype.kind not in "biufc" and not extended:
        return leaf
    flags = array.flags
    if not (flags.writeable and dtype.isnative and flags.aligned and (flags.c_contiguous or _forward(array))):
        array = array.astype(dtype.newbyteorder("="), order="C")
    if extended:
        return torch.from_numpy(array.view(f"i{dtype.itemsize}")).view(getattr(torch, dtype.name))
    return torch.from_numpy(array)


def _forward(array: np.ndarray) -> bool:
    return all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)


def raw_view(tensor: "torch.Tensor") -> np.ndarray:
    """A CPU tensor's memory as an array: of its own type, or of same-sized integers where NumPy lacks that."""
    try:
        try:
            return tensor.numpy()
        except RuntimeError:  # it has a gradient, or is a lazy conjugate
            return tensor.numpy(force=True)
    except TypeError:
        return tensor.detach().view(getattr(torch_module(), f"int{8 * tensor.element_size()}")).numpy(force=True)


def to_array(leaf: Sample) -> Batch:
    """A tensor as an array of the same type. Anything else is returned as it is."""
    if not is_tensor(leaf):
        return leaf
    array = raw_view(leaf)
    name = str(leaf.dtype).removeprefix("torch.")
    if array.dtype.name == name:
        return array
    try:
        import ml_dtypes

        return array.view(getattr(ml_dtypes, name))
    except (ImportError, AttributeError):
        raise TypeError(f"NumPy has no {name}: install ml_dtypes if that has it, or use output='torch'") from None


def empty_tensor(shape: tuple[int, ...], dtype: "torch.dtype") -> "torch.Tensor":
    """An uninitialised tensor in batch memory."""
    torch = torch_module()
    if (same := _numpy_dtype(dtype)) is not None:
        return torch.from_numpy(empty(shape, same))
    # Detached, so that it is no view of another tensor, and autograd lets it be changed in place.
    return torch.from_numpy(empty(shape, f"i{dtype.itemsize}")).view(dtype).detach()


@functools.cache
def _numpy_dtype(dtype: "torch.dtype") -> np.dtype | None:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(name) if name in np.sctypeDict and np.dtype(name).isbuiltin == 1 else None


def is_plain_tensor(tensor: "torch.Tensor") -> bool:
    """Whether a tensor is no more than strided numbers in main memory."""
    torch = torch_module()
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
    )


def stack_into(out: "torch.Tensor", tensors: Sequence[Sample]) -> bool:
    """Do what `torch.stack` does and say so, if the tensors are like the rows of `out`, and need no gradient."""
    torch, dtype = torch_module(), out.dtype
    if (out.nbytes <= _SMALL_TENSOR * len(tensors) or torch.get_num_threads() == 1) and stack_tensors(tensors, out):
        return True
    # With `out`, torch would cast other types down in silence. It refuses other shapes and gradients itself.
    if all(type(tensor) is torch.Tensor and tensor.dtype is dtype for tensor in tensors):
        with contextlib.suppress(RuntimeError):
            return torch.stack(tuple(tensors), out=out) is out
    return False


def to_tensors(batch: Batch) -> Batch:
    flat = flat_tensors(batch, True)
    return map_leaves(to_tensor, batch) if flat is None else flat


def one_kind(batch: Batch) -> Batch:
    """The batch with tensors throughout, if it holds any."""
    if "torch" not in sys.modules:
        return batch
    if (flat := flat_tensors(batch, False)) is not None:
        return flat
    found = leaves(batch)
    if tensors := sum(map(is_tensor, found)):
        torch_module()  # for the next batch
    return map_leaves(to_tensor, batch) if 0 < tensors < len(found) else batch
