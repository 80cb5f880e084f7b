"""Checks of the arguments that image transforms share."""

import math
import numbers
from collections.abc import Sequence

from batchline._errors import integer

_LARGEST_SIZE = 2**16


def size_or_sides(name: str, value: object) -> int | tuple[int, int]:
    listed = value if isinstance(value, tuple | list) else [value]
    if len(listed) not in (1, 2):
        raise ValueError(f"{name} must be one number or (height, width), not {value!r}")
    first, *rest = (integer(name, side, 1, _LARGEST_SIZE) for side in listed)
    return (first, rest[0]) if rest else first


def sides(name: str, value: object) -> tuple[int, int]:
    size = size_or_sides(name, value)
    return (size, size) if isinstance(size, int) else size


def bounds(name: str, value: object) -> tuple[float, float]:
    if not (isinstance(value, Sequence) and len(value) == 2 and all(isinstance(v, numbers.Real) for v in value)):
        raise TypeError(f"{name} must be two numbers, (least, most), not {value!r}")
    least, most = map(float, value)
    if not (0 <= least <= most < math.inf and most > 0):
        raise ValueError(f"{name} must be finite, with 0 <= least <= most and most above 0, not {value!r}")
    return least, most


def positive_bounds(name: str, value: object) -> tuple[float, float]:
    found = bounds(name, value)
    if not found[0]:
        raise ValueError(f"{name} must be above 0, not {value!r}")
    return found


def mode_name(interpolation: object) -> object:
    """torchvision's `InterpolationMode` has the names as its values."""
    return getattr(interpolation, "value", interpolation)
