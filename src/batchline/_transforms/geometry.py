"""Which part of an image a crop shows: torchvision's rules, as pure functions."""

import functools
import math
from typing import NamedTuple

from batchline._native.core import mix

_ATTEMPTS = 10


class Axis(NamedTuple):
    """`length` pixels from `start` are resized to `resized`; the output is `size` of those from `offset` on."""

    start: int
    length: int
    resized: int
    offset: int
    size: int
    flipped: bool

    def cropped(self, begin: int, size: int) -> "Axis":
        start, length, resized, offset, old, flipped = self
        return _axis((start, length, resized, offset + (old - begin - size if flipped else begin), size, flipped))

    def reversed(self) -> "Axis":
        return _axis((*self[:5], not self.flipped))

    def resized_to(self, size: int) -> "Axis":
        """For an axis that has not been resized yet."""
        return _axis((self.start + self.offset, self.size, size, 0, size, self.flipped))


# Twice as quick as `Axis(...)`, and each image needs several.
_axis = functools.partial(tuple.__new__, Axis)


def whole(length: int) -> Axis:
    return _axis((0, length, length, 0, length, False))


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def random_box(key: int, height: int, width: int, scale: tuple[float, float], ratio: tuple[float, float]) -> Box:
    """A box whose share of the area is uniform in `scale`, and whose width over height is log-uniform in `ratio`."""
    for attempt in range(_ATTEMPTS):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * _unit(mix(key, attempt, 0)))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** _unit(mix(key, attempt, 1))
        h, w = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < h <= height and 0 < w <= width:
            return Box(mix(key, attempt, 2) % (height - h + 1), mix(key, attempt, 3) % (width - w + 1), h, w)
    # Nothing fitted: the largest central box of an allowed shape.
    h, w = height, width
    if width / height < ratio[0]:
        h = max(round(width / ratio[0]), 1)
    elif width / height > ratio[1]:
        w = max(round(height * ratio[1]), 1)
    return Box((height - h) // 2, (width - w) // 2, h, w)


def coin(key: int) -> bool:
    """A fair toss that is independent of the key's box."""
    return bool(mix(key, _ATTEMPTS) & 1)


def fit_shorter_side(height: int, width: int, side: int) -> tuple[int, int]:
    return (side * height // width, side) if width <= height else (side, side * width // height)


def centered(length: int, size: int) -> int:
    """Where the middle `size` pixels of an axis begin: before its start, if they are more than it has."""
    return round((length - size) / 2) if length >= size else -((size - length) // 2)


def _unit(bits: int) -> float:
    return (bits >> 11) / 2**53
