"""Each function fills `out`, of shape (samples, length, …), or returns False where the samples are not of its kind."""

from typing import Any

from numpy.typing import NDArray

def from_arrays(samples: tuple[Any, ...], out: NDArray[Any], fill: NDArray[Any], left: bool, /) -> bool:
    """For contiguous arrays of the type of `out`, alike past their first axis."""

def from_joined(joined: NDArray[Any], counts: list[int], out: NDArray[Any], fill: NDArray[Any], left: bool, /) -> bool:
    """For such arrays laid end to end."""

def from_lists(samples: tuple[Any, ...], out: NDArray[Any], fill: NDArray[Any], left: bool, /) -> bool:
    """For lists of Python integers that `int64` holds."""
