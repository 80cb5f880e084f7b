"""Masks and boxes, which follow the moves of their image."""

import copy
from collections.abc import Hashable
from typing import Self

import numpy as np

from batchline._collate.tensors import to_tensor
from batchline._collate.tree import is_tensor
from batchline._native import image as native
from batchline._transforms.geometry import Box
from batchline._transforms.inputs import mask_values
from batchline._transforms.moves import NEAREST, Background, Job, Matrix, Moves, render
from batchline._types import Sample


class MaskPlan:
    """One mask, a stack of masks with its own axis first, or a mask with channels last. Values are moved, not mixed."""

    def __init__(self, value: Sample, name: str, size: tuple[int, int], exif: bool) -> None:
        values = mask_values(value, size, exif)
        self._name, self.tensor, self._flat = name, is_tensor(value), values.ndim == 2
        self.stacked = values.ndim == 3 and values.shape[1:] == size
        if not self.stacked and (values.ndim not in (2, 3) or values.shape[:2] != size):
            raise ValueError(f"the mask {name} has the shape {values.shape}, but its image is {size} (height, width)")
        if values.dtype.kind not in "biuf" or values.itemsize > 8:
            raise TypeError(f"the mask {name} must hold numbers, not {values.dtype}")
        self._layers = self._as_layers(values if values.dtype.isnative else values.astype(values.dtype.name))
        self._moves, self._decoded = Moves(*size), type(value) is bytes
        self.dtype = self._layers.dtype  # of the result

    def __len__(self) -> int:
        return len(self._layers)

    def _as_layers(self, values: np.ndarray) -> np.ndarray:
        return values[None] if self._flat else values if self.stacked else values.transpose(2, 0, 1)

    def copy(self) -> Self:
        other = copy.copy(self)
        other._moves = self._moves.copy()
        return other

    def keep(self, layers: np.ndarray) -> None:
        self._layers = self._layers[layers]

    def crop(self, box: Box) -> None:
        self._moves.crop(box)

    def flip(self, vertically: bool) -> None:
        self._moves.flip(vertically)

    def resize(self, height: int, width: int, interpolation: int) -> None:
        self._moves.resize(height, width, max(interpolation, NEAREST))

    def pad(self, box: Box, border: int, background: Background) -> None:
        self._moves.pad(box, border, self._fill(background.mask))

    def warp(self, matrix: Matrix, interpolation: int, background: Background) -> None:
        self._moves.add(native.WARP, NEAREST, *matrix, self._fill(background.mask))

    def _fill(self, value: float) -> bytes:
        with np.errstate(all="ignore"):
            fill = np.array(value).astype(self._layers.dtype)
        if fill != value and fill.dtype.kind != "f":
            raise ValueError(f"the mask {self._name} is of {fill.dtype}, which cannot hold fill={value:g}")
        return fill.tobytes()

    def _jobs(self, layers: np.ndarray) -> list[Job]:
        """The native code sees the bytes of a value as the channels of a pixel."""
        ops = self._moves.ops()
        pairs = zip(self._layers[..., None].view(np.uint8), layers[..., None].view(np.uint8), strict=True)
        return [(source, ops, None, target) for source, target in pairs]

    def _compute(self) -> None:
        size = self._moves.height, self._moves.width
        layers = np.empty((len(self), *size), self._layers.dtype)
        render(self._jobs(layers))
        self._layers, self._moves = layers, Moves(*size)

    # What follows is `steps.Result`.

    def detach(self) -> None:
        # Keeping a batch of whole masks costs more in fresh pages than copying their crops does.
        if self._layers.nbytes > max(2 * len(self) * self._moves.height * self._moves.width, 1 << 16):
            self._compute()
        elif not self._decoded:
            self._layers = self._layers.copy("K")

    def layout(self) -> tuple[tuple[int, ...], np.dtype, Hashable]:
        size = self._moves.height, self._moves.width
        return (
            size if self._flat else (len(self), *size) if self.stacked else (*size, len(self)),
            self.dtype,
            self.tensor,
        )

    def jobs(self, out: np.ndarray) -> list[Job]:
        if self.dtype == self._layers.dtype:
            return self._jobs(self._as_layers(out))
        if self._layers.dtype != np.uint8 or self.dtype.itemsize > 8:
            return []
        ops, table = self._moves.ops(), np.arange(256, dtype=np.uint8)[None].astype(self.dtype)
        pairs = zip(self._layers[..., None], self._as_layers(out)[..., None], strict=True)
        return [(source, ops, table, target) for source, target in pairs]

    def finish(self, out: np.ndarray) -> None:
        if self._layers.dtype not in (self.dtype, np.uint8):
            self._compute()
            self._as_layers(out)[:] = self._layers

    def wrap(self, out: np.ndarray, batched: bool) -> Sample:
        return to_tensor(out) if self.tensor else out


class Boxes:
    """Boxes as (x1, y1, x2, y2) in pixels. After each move they are clipped, and those left empty are dropped."""

    def __init__(self, value: Sample, name: str, size: tuple[int, int]) -> None:
        self.tensor = is_tensor(value)
        expected = f"the boxes {name} must be numbers of the shape (n, 4), as x1, y1, x2, y2"
        if (kind := str(getattr(value, "format", "XYXY")).rpartition(".")[2]) != "XYXY":  # torchvision's BoundingBoxes
            raise ValueError(f"{expected}, but their format is {kind}")
        try:
            given = value.numpy(force=True) if self.tensor else np.asarray(value)
            corners = (
                np.stack(list(given)) if given.dtype == object and given.size else given
            )  # a table's list of lists
            corners = corners.astype(np.float64).reshape((0, 4) if given.shape == (0,) else corners.shape)
        except (TypeError, ValueError):
            raise ValueError(f"{expected}, not {value!r:.80}") from None
        if corners.ndim != 2 or corners.shape[1] != 4:
            raise ValueError(f"{expected}, not of the shape {corners.shape}")
        if (wrong := ~np.isfinite(corners).all(1) | (corners[:, 2:] < corners[:, :2]).any(1)).any():
            raise ValueError(f"{expected} with x1 <= x2 and y1 <= y2, but one is {corners[wrong][0].tolist()}")
        typed = self.tensor or isinstance(value, np.ndarray)
        self.dtype = given.dtype if typed and given.dtype.kind == "f" else np.dtype(np.float32)
        self.count = len(corners)  # at the start
        self.kept = np.arange(self.count)
        self._place(corners, *size)

    def _place(self, corners: np.ndarray, height: int, width: int) -> None:
        corners = np.minimum(np.maximum(corners, 0), (width, height, width, height))
        # In the result's precision, so that no box is rounded to nothing afterwards.
        rounded = corners.astype(self.dtype)
        if not (full := (rounded[:, 2] > rounded[:, 0]) & (rounded[:, 3] > rounded[:, 1])).all():
            corners, self.kept = corners[full], self.kept[full]
        self._corners, self._height, self._width = corners, height, width

    def copy(self) -> Self:
        return copy.copy(self)

    def crop(self, box: Box) -> None:
        self._place(self._corners - (box.left, box.top, box.left, box.top), box.height, box.width)

    def flip(self, vertically: bool) -> None:
        first, extent = (1, self._height) if vertically else (0, self._width)
        corners = self._corners.copy()
        corners[:, first::2] = extent - self._corners[:, [first + 2, first]]
        self._corners = corners

    def resize(self, height: int, width: int, interpolation: int) -> None:
        self._place(self._corners * ((width / self._width, height / self._height) * 2), height, width)

    def pad(self, box: Box, border: int, background: Background) -> None:
        self.crop(box)

    def warp(self, matrix: Matrix, interpolation: int, background: Background) -> None:
        """Each box becomes the one around its four corners."""
        forward = np.linalg.inv([matrix[:3], matrix[3:], (0, 0, 1)])
        x, y = self._corners[:, [0, 2, 0, 2], None], self._corners[:, [1, 1, 3, 3], None]
        points = x * forward[:2, 0] + y * forward[:2, 1] + forward[:2, 2]
        self._place(np.hstack([points.min(1), points.max(1)]), self._height, self._width)

    def result(self) -> Sample:
        corners = self._corners.astype(self.dtype)
        return to_tensor(corners) if self.tensor else corners
