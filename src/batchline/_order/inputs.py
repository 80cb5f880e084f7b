"""Checks on what samplers are given, and their digests for the state."""

import numbers
from collections.abc import Iterator, Mapping, Set, ValuesView

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchline._native import sampling
from batchline._order.basic import MOST_POSITIONS
from batchline._types import Sample


def positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 < float(value) < np.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")
    return float(value)


def vector(name: str, values: Sample) -> np.ndarray:
    """A list, array, tensor or column as an array of one axis. It may share the caller's memory."""
    if isinstance(values, Mapping | Set | str | bytes):
        raise TypeError(f"{name} must be a list or an array, not a {type(values).__name__}")
    if type(values).__name__ == "MaskedArray" and np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries, whose hidden values would count: call its filled() first")
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values  # NumPy has no bfloat16
    elif isinstance(values, Iterator | ValuesView):
        values = list(values)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must have one axis, but its entries differ in shape") from error
    if array.ndim == 0:
        raise TypeError(f"{name} must be a list or an array, not {values!r:.80}")
    if array.ndim > 1:
        raise ValueError(f"{name} must have one axis, not the shape {array.shape}")
    return array


def refuse(name: str, values: np.ndarray, wrong: NDArray[np.bool_], rule: str) -> None:
    """Name the first entry that breaks a rule, if one does."""
    if wrong.any():
        place = int(wrong.argmax())
        raise ValueError(f"{name} must {rule}, but {name}[{place}] is {values[place]}")


def reals(name: str, values: ArrayLike) -> NDArray[np.float64]:
    """A copy as `float64`, without NaN."""
    array = vector(name, values)
    if array.dtype.kind in "USmMc":
        raise TypeError(f"{name} must be real numbers, not {array.dtype}")
    try:
        array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be real numbers: {error}") from None
    refuse(name, array, np.isnan(array), "be numbers")
    return array


def amounts(name: str, values: ArrayLike) -> NDArray[np.float64]:
    """A copy as `float64`: at least one entry, each finite and not negative."""
    array = reals(name, values)
    if not len(array):
        raise ValueError(f"{name} must not be empty")
    if array.min() < 0 or array.max() == np.inf:
        refuse(name, array, (array < 0) | (array == np.inf), "be finite and not negative")
    array += 0.0  # -0.0 would change the digest
    return array


def weights_of(name: str, values: ArrayLike) -> NDArray[np.float64]:
    """Amounts of which at least one is positive."""
    weights = amounts(name, values)
    if not weights.any():
        raise ValueError(f"all {len(weights)} {name} are zero: at least one must be positive")
    return weights


def integers(name: str, values: ArrayLike, below: int = MOST_POSITIONS + 1) -> NDArray[np.int64]:
    """Integers in [0, below) as contiguous `int64`. It may share the caller's memory."""
    array = vector(name, values)
    if len(array) and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not {array.dtype}")
    if len(array) and (int(array.min()) < 0 or int(array.max()) >= below):
        wrong = (array < 0) | (array.astype(np.uint64) >= np.uint64(below))
        refuse(name, array, wrong, f"be at least 0 and below {below}")
    return np.ascontiguousarray(array, np.int64)


def starts_of(name: str, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where each of several groups starts when they are laid end to end, and last their total."""
    starts = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=starts[1:])
    if starts.view(np.uint64).max() > MOST_POSITIONS:
        raise ValueError(f"{name} must add up to at most 2**62")
    return starts


def digest(values: NDArray[np.int64] | NDArray[np.float64]) -> str:
    """A short name for an array. Floats count to seven digits, since their last bits vary between machines."""
    grain = 2**29 if values.dtype.kind == "f" else 1
    return f"{sampling.digest(values.view(np.uint64), grain):016x}"


def frozen(array: np.ndarray) -> np.ndarray:
    """A view that cannot be written to."""
    view = array.view()
    view.flags.writeable = False
    return view
