"""The batch file: two tensors, each a `u32` rank, that many `u32` sizes, and `f32` values, all little-endian."""

import math
import os
import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchline._errors import FormatError
from batchline._io.atomic import new_file
from batchline._io.locations import local_only
from batchline._types import Batch

MOST_AXES = 31  # NumPy 1 allows 32, and a batch of whole files adds one
_LARGEST_EXACT = 2**24


class ArrayLayout(NamedTuple):
    shape: tuple[int, ...]
    offset: int  # of the values

    @property
    def end(self) -> int:
        return self.offset + 4 * math.prod(self.shape)


def read_layout(path: str) -> tuple[ArrayLayout, ArrayLayout]:
    """Where a file's inputs and targets are. Reads only their headers, and checks them against the file's size."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        try:
            inputs = _read_header(file.fileno(), 0, size, "inputs")
            targets = _read_header(file.fileno(), inputs.end, size, "targets")
            if targets.end < size:
                raise ValueError(f"{size - targets.end} bytes are left over after the targets")
            _check_pair(inputs.shape, targets.shape)
        except ValueError as error:
            raise FormatError(f"{path} is not a valid batch file: {error}") from None
    return inputs, targets


def _read_header(descriptor: int, start: int, size: int, name: str) -> ArrayLayout:
    head = os.pread(descriptor, 4 + 4 * MOST_AXES, start)
    if len(head) < 4:
        raise ValueError(f"it is cut short at byte {size}, before the rank of the {name}")
    (rank,) = struct.unpack_from("<I", head)
    if rank > MOST_AXES:
        swapped = 0 < int.from_bytes(head[:4], "big") <= MOST_AXES
        hint = " (it looks big-endian; batch files are little-endian)" if swapped else ""
        raise ValueError(f"the {name} claim {rank} axes at byte {start}, and at most {MOST_AXES} are allowed{hint}")
    if len(head) < 4 + 4 * rank:
        raise ValueError(f"it is cut short at byte {size}, in the sizes of the {name}")
    tensor = ArrayLayout(struct.unpack_from(f"<{rank}I", head, 4), start + 4 + 4 * rank)
    if tensor.end > size:
        raise ValueError(
            f"{name} of shape {tensor.shape} would end at byte {tensor.end}, but the file has {size} bytes: "
            "it is cut short, or the sizes are wrong"
        )
    return tensor


def _check_pair(inputs: tuple[int, ...], targets: tuple[int, ...]) -> None:
    for name, shape in (("inputs", inputs), ("targets", targets)):
        if not 1 <= len(shape) <= MOST_AXES:
            raise ValueError(f"the {name} have {len(shape)} axes; they need 1 to {MOST_AXES}, the first for the rows")
        # With one size of zero, the file's length puts no bound on the others.
        if max(shape) >= 2**32 or math.prod(filter(None, shape)) >= 2**48:
            raise ValueError(f"the {name} have the shape {shape}, which is too large")
    if inputs[0] != targets[0]:
        raise ValueError(f"the inputs have {inputs[0]} rows, but the targets have {targets[0]}")
    if 0 in inputs[1:]:
        raise ValueError(f"the inputs have the shape {inputs}, so their rows hold no values")


def write_batch_file(path: str | os.PathLike[str], inputs: Batch, targets: Batch) -> None:
    """Write one file for `BatchFiles`. It appears whole or not at all.

    Values are stored as `float32`. Wider floats are rounded. Complex numbers, integers past `2**24` and floats that
    would become infinite are refused.

    Args:
        path: A local path, such as `"data/batch_0.bin"`. Its folder is made if need be.
        inputs: An array, a tensor or nested lists.
        targets: The same, with as many rows as `inputs`.
    """
    path = local_only(path)
    try:
        tensors = _as_float32(inputs, "inputs"), _as_float32(targets, "targets")
        _check_pair(tensors[0].shape, tensors[1].shape)
    except ValueError as error:
        raise ValueError(f"cannot write {path}: {error}") from None
    with new_file(path) as file:
        for tensor in tensors:
            file.write(struct.pack(f"<{1 + tensor.ndim}I", tensor.ndim, *tensor.shape))
            file.write(tensor.reshape(-1).data)


def _as_float32(values: Batch, name: str) -> NDArray[np.float32]:
    if hasattr(values, "detach"):
        from batchline._formats.arrays import tensor_to_numpy  # which imports zipfile

        values = tensor_to_numpy(values)
    if np.ma.is_masked(values):
        raise ValueError(f"the {name} have masked values, which a batch file cannot mark; fill them first")
    array = np.asarray(values)
    if array.dtype.kind == "c":
        raise ValueError(f"the {name} are complex; store their real and imaginary parts along an axis of two")
    if not np.can_cast(array.dtype, np.float32, "same_kind"):
        raise ValueError(f"the {name} are of type {array.dtype}, and a batch file holds only float32 numbers")
    if array.dtype.kind in "iu":
        inexact = (array > _LARGEST_EXACT) | (array < -_LARGEST_EXACT)
        _refuse(array, inexact, name, "float32 holds integers exactly only up to 2**24")
    with np.errstate(over="ignore"):
        result = np.asarray(array, "<f4", order="C")
    if array.dtype.itemsize > 4:
        _refuse(array, np.isinf(result) & np.isfinite(array), name, "as float32 that is infinite")
    return result


def _refuse(array: np.ndarray, wrong: NDArray[np.bool_], name: str, why: str) -> None:
    if wrong.any():
        place = [int(i) for i in np.unravel_index(wrong.argmax(), array.shape)]
        raise ValueError(f"{name}{place} is {array[tuple(place)]}, and {why}")
