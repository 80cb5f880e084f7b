"""Sequences of any kind and of unequal shapes, padded into one array."""

import functools
from collections.abc import Sequence

import numpy as np

from batchline._collate.default import NUMBERS, collate_at, sample_error
from batchline._collate.fill import Fill, common_type
from batchline._collate.tensors import to_tensor, torch_module
from batchline._collate.tree import check_depth, is_tensor
from batchline._native.core import empty
from batchline._types import Batch, Sample


def has_axes(value: Sample) -> bool:
    """Whether a value is a sequence of entries, and not one entry."""
    return isinstance(value, list | tuple | range) or (hasattr(value, "__array__") and np.ndim(value) > 0)


def as_array(entries: Sequence[Sample], fill: Fill, depth: int = 0) -> Batch:
    """Entries as an array or tensor with one for each place on its first axis, padded where they are sequences."""
    check_depth(depth)
    kinds = set(map(type, entries))
    if not kinds:
        return np.empty(0, np.array(fill.value).dtype)
    if all(issubclass(kind, str) for kind in kinds):
        # NumPy's strings drop NULs at their end.
        return _objects(entries) if any(text.endswith("\0") for text in entries) else np.array(entries, str)
    if all(issubclass(kind, NUMBERS) for kind in kinds) or all(map(_is_number, entries)):
        numbers = collate_at((), entries)
        if len(kinds) > 1 and isinstance(numbers, np.ndarray) and numbers.dtype.kind in "fc":
            common_type([numbers, *(np.array(entry) for entry in entries if isinstance(entry, int | np.integer))])
        return numbers
    if all(map(has_axes, entries)):
        return pad_rows(entries, fill, max(map(len, entries)), depth=depth + 1)
    if any(has_axes(entry) or _is_number(entry) for entry in entries):
        raise ValueError(f"cannot put {' and '.join(sorted(kind.__name__ for kind in kinds))} into one array")
    return _objects(entries)


def pad_rows(
    samples: Sequence[Sample], fill: Fill, length: int, left: bool = False, depth: int = 0, axis: int = 0
) -> Batch:
    """Sequences as one array or tensor, in which their `axis` has `length` entries and each other its largest size."""
    rows = [as_row(sample, fill, depth) for sample in samples]
    # An empty list, or `np.array([])`, says nothing of the type or the axes that its entries would have.
    nonempty = [row for row in rows if 0 not in row.shape] or [max(rows, key=lambda row: row.ndim)]
    axes = nonempty[0].ndim
    if odd := [row for row in nonempty if row.ndim != axes]:
        shapes = f"{tuple(nonempty[0].shape)} and {tuple(odd[0].shape)}"
        message = f"cannot pad the shapes {shapes} into one array: they differ in their number of axes"
        places = tuple([*map(id, rows)].index(id(row)) for row in (nonempty[0], odd[0]))
        raise ValueError(message) if depth else sample_error(message, places)
    shape = list(map(max, zip(*(row.shape for row in rows if row.ndim == axes), strict=True)))
    shape[axis] = length
    batch = filled((len(rows), *shape), nonempty, fill, any(map(is_tensor, rows)))
    for place, row in enumerate(rows):
        if 0 not in row.shape:
            real = list(map(slice, row.shape))
            if left:
                real[axis] = slice(length - row.shape[axis], None)
            batch[(place, *real)] = to_tensor(row) if is_tensor(batch) else row
    return batch


def filled(shape: tuple[int, ...], rows: Sequence[Sample], fill: Fill, tensor: bool) -> Batch:
    """A batch of nothing but padding, of a type that holds the rows."""
    if tensor:
        return _filled_tensor(shape, rows, fill)
    dtype = common_type(rows)
    if dtype.kind == "O":
        batch = np.empty(shape, object)
        batch.fill(fill.among(next(iter(rows[0].flat), None)))
        return batch
    value = fill.as_type(dtype)
    batch = empty(shape, value.dtype)
    batch[...] = value
    return batch


def _filled_tensor(shape: tuple[int, ...], rows: Sequence[Sample], fill: Fill) -> Batch:
    torch = torch_module()
    tensors = [to_tensor(row) for row in rows]
    if not all(map(is_tensor, tensors)):
        raise ValueError("cannot pad tensors together with text or other objects")
    if all(tensor.is_cpu and not tensor.requires_grad for tensor in tensors):
        try:
            arrays = [tensor.numpy(force=True) for tensor in tensors]
        except TypeError:  # a type that NumPy lacks
            pass
        else:
            return torch.from_numpy(filled(shape, arrays, fill, False))
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    checked_as = str(dtype).removeprefix("torch.")
    value = fill.as_type(np.dtype(checked_as if hasattr(np, checked_as) else "float32")).item()
    return torch.full(shape, value, dtype=dtype, device=tensors[0].device)


def as_row(sample: Sample, fill: Fill, depth: int = 0) -> Sample:
    if is_tensor(sample):
        return sample
    if isinstance(sample, list | tuple | range):
        return as_array(sample, fill, depth)
    if type(sample).__name__ == "MaskedArray":
        raise TypeError("padding would lose the mask of a masked array: call its filled() first")
    return np.asarray(sample)


def _is_number(value: Sample) -> bool:
    return isinstance(value, NUMBERS) or ((isinstance(value, np.ndarray) or is_tensor(value)) and value.ndim == 0)


def _objects(entries: Sequence[Sample]) -> np.ndarray:
    return np.fromiter(entries, object, len(entries))
