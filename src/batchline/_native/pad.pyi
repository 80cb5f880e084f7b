"""Each function fills `out`, of shape (samples, length, …), or returns False where the samples are not of its kind."""

import numpy as np

def from_arrays(samples: tuple[object, ...], out: np.ndarray, fill: np.ndarray, left: bool, axis: int, /) -> bool:
    """For contiguous arrays of the type of `out` that differ only in `axis`, which is then the one of `length`."""

def from_joined(joined: np.ndarray, counts: list[int], out: np.ndarray, fill: np.ndarray, left: bool, /) -> bool:
    """For arrays that differ only in their first axis, laid end to end."""

def from_lists(samples: tuple[object, ...], out: np.ndarray, fill: np.ndarray, left: bool, /) -> bool:
    """For lists of Python integers that `int64` holds."""
