"""Geometry, gathered as operations for the native code. Crops, a resize and flips in a row become one operation."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from batchline._native import image as native
from batchline._transforms.geometry import Box, centered, whole
from batchline._transforms.inputs import check_size, damaged_jpeg

Op: TypeAlias = tuple[float | bytes, ...]
Job: TypeAlias = tuple[bytes | np.ndarray, list[Op], np.ndarray | None, np.ndarray]
# Takes a place (x, y) in the output to (m[0] x + m[1] y + m[2], m[3] x + m[4] y + m[5]) in the input.
Matrix: TypeAlias = tuple[float, float, float, float, float, float]

# In the order of their native codes.
INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "nearest-exact")
BORDERS = ("constant", "edge", "reflect", "symmetric")
NEAREST, NEAREST_EXACT = 2, 3


class Background(NamedTuple):
    """What shows where a move leaves no pixel."""

    image: tuple[float, ...] = (0,)  # one value, or one for each channel
    mask: float = 0


class Moves:
    """The operations planned for one array of `height` × `width`."""

    def __init__(self, height: int, width: int) -> None:
        self.height, self.width = height, width
        self._ops: tuple[Op, ...] = ()
        # The last operation, while further moves may still join it.
        self._open, self._interpolation, self._y, self._x = True, 0, whole(height), whole(width)

    def copy(self) -> Self:
        return copy.copy(self)

    def ops(self) -> list[Op]:
        self._close()
        return list(self._ops)

    def add(self, *op: float | bytes) -> None:
        self._close()
        self._ops += (op,)

    def crop(self, box: Box) -> None:
        if (box.height, box.width) != (self.height, self.width):
            self._reopen()
            self._y, self._x = self._y.cropped(box.top, box.height), self._x.cropped(box.left, box.width)
            self.height, self.width = box.height, box.width

    def crop_middle(self, height: int, width: int) -> None:
        box = Box(centered(self.height, height), centered(self.width, width), height, width)
        if height <= self.height and width <= self.width:
            self.crop(box)
        else:
            self.pad(box, 0, b"")

    def flip(self, vertically: bool) -> None:
        self._reopen()
        if vertically:
            self._y = self._y.reversed()
        else:
            self._x = self._x.reversed()

    def resize(self, height: int, width: int, interpolation: int) -> None:
        if (height, width) == (self.height, self.width):
            return
        y, x = self._y, self._x
        # Nearest neighbours are not picked symmetrically, so an earlier flip cannot wait until after them.
        if y.length != y.resized or x.length != x.resized or (interpolation >= NEAREST and (y.flipped or x.flipped)):
            self._close()
        self._reopen()
        self._interpolation, self._y, self._x = interpolation, self._y.resized_to(height), self._x.resized_to(width)
        self.height, self.width = height, width

    def pad(self, box: Box, border: int, fill: bytes) -> None:
        """Show a box that sticks out of the image."""
        top, left, height, width = box
        first_row, first_column = max(top, 0), max(left, 0)
        rows, columns = min(top + height, self.height) - first_row, min(left + width, self.width) - first_column
        if not border and rows > 0 and columns > 0:  # only this part need be decoded
            self.crop(Box(first_row, first_column, rows, columns))
            top, left = top - first_row, left - first_column
        check_size(height, width)
        self.add(native.PAD, border, top, left, height, width, fill)
        self.height, self.width = height, width

    def _reopen(self) -> None:
        if not self._open:
            self._open, self._interpolation, self._y, self._x = True, 0, whole(self.height), whole(self.width)

    def _close(self) -> None:
        if self._open:
            if self.height * self.width > self._y.length * self._x.length:
                check_size(self.height, self.width)
            self._ops += ((native.RESAMPLE, self._interpolation, *self._y, *self._x),)
            self._open = False


def render(jobs: Sequence[Job]) -> None:
    try:
        native.render(jobs)
    except native.Damaged as error:
        raise damaged_jpeg(error) from None
