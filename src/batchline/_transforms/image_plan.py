"""What is to be done to one image. Nothing is decoded or computed until its place in the output is known."""

import copy
from collections.abc import Hashable
from typing import NamedTuple, Self

import numpy as np

from batchline._collate.tensors import to_tensor, torch_module
from batchline._formats.images import pillow
from batchline._native import image as native
from batchline._transforms.conversions import Conversion, lookup
from batchline._transforms.geometry import Box
from batchline._transforms.inputs import Picture
from batchline._transforms.moves import BORDERS, Background, Job, Matrix, Moves, render
from batchline._types import Sample

# Given pixels of up to this many bytes wait for their batch as a copy. Larger ones are worked on at once.
MOST_KEPT = 1 << 20


class _Patch(NamedTuple):
    box: Box
    values: np.ndarray  # that broadcast to the box


class ImagePlan:
    """Operations on 8-bit pixels, then conversions, then patches to erase.

    A step that must come after a conversion or a patch first has all before it computed. From then on the source may
    hold floats, on which NumPy does what can be done exactly.
    """

    def __init__(self, picture: Picture, output: str, flat: bool = False) -> None:
        self.output = output  # "numpy", "torch" or "pil"
        self.flat = flat  # whether a grey array has no axis for its one channel
        self.bfloat16 = False  # which NumPy lacks, so that the result is rounded to it last
        self._start(*picture)

    def _start(self, source: bytes | np.ndarray, height: int, width: int) -> None:
        self._source, self._moves = source, Moves(height, width)
        self._conversions: tuple[Conversion, ...] = ()
        self._patches: tuple[_Patch, ...] = ()
        self.channels: int = 3 if isinstance(source, bytes) else source.shape[2]
        self.dtype: np.dtype = _UINT8 if isinstance(source, bytes) else source.dtype
        self._source_channels = self.channels
        self._converted = source if isinstance(source, np.ndarray) and source.dtype != _UINT8 else None

    def _restart(self, pixels: np.ndarray) -> None:
        self._start(pixels, *pixels.shape[:2])

    @property
    def size(self) -> tuple[int, int]:
        return self._moves.height, self._moves.width

    def copy(self) -> Self:
        other = copy.copy(self)
        other._moves = self._moves.copy()
        return other

    def to_rgb(self) -> None:
        self._unit()
        if self.channels == 1:
            self._restart(np.broadcast_to(self._computed(), (*self.size, 3)))

    def crop(self, box: Box) -> None:
        if (pixels := self._settled()) is None:
            self._moves.crop(box)
        else:
            self._restart(pixels[box.top : box.top + box.height, box.left : box.left + box.width])

    def flip(self, vertically: bool) -> None:
        if (pixels := self._settled()) is None:
            self._moves.flip(vertically)
        else:
            self._restart(pixels[::-1] if vertically else pixels[:, ::-1])

    def resize(self, height: int, width: int, interpolation: int) -> None:
        if self._settled() is not None:
            raise self._needs_bytes()
        self._moves.resize(height, width, interpolation)

    def pad(self, box: Box, border: int, background: Background) -> None:
        if self._conversions and not border:  # the fill is in the converted values' units
            self._restart(self._computed())
        if (pixels := self._settled()) is None:
            return self._moves.pad(box, border, self._fill(background, 1))
        top, left = max(-box.top, 0), max(-box.left, 0)
        margins = [(top, box.height + abs(box.top)), (left, box.width + abs(box.left)), (0, 0)]
        padded = np.pad(pixels, margins, BORDERS[border])  # type: ignore[call-overload]
        if not border:
            padded[:] = background.image[: self.channels]
            padded[top : top + len(pixels), left : left + pixels.shape[1]] = pixels
        self._restart(padded)
        self.crop(Box(box.top + top, box.left + left, box.height, box.width))

    def warp(self, matrix: Matrix, interpolation: int, background: Background) -> None:
        fill = self._fill(background, self._unit())
        self._moves.add(native.WARP, interpolation, *matrix, fill)

    def change(self, *op: float) -> None:
        """Add a native operation on colours."""
        self._unit()
        self._moves.add(*op)

    def solarize(self, threshold: float) -> None:
        """`threshold` is in the units of the image's present type."""
        self.change(native.SOLARIZE, threshold * self._unit())

    def convert(self, conversion: Conversion) -> None:
        if self._converted is not None:
            return self._restart(conversion(self._converted))
        self._conversions += (conversion,)
        _, self.dtype, self.channels, _ = lookup(self._conversions, self._source_channels)
        self._patches = tuple(_Patch(box, conversion(values)) for box, values in self._patches)

    def erase(self, box: Box, values: np.ndarray) -> None:
        if self._converted is not None:
            self._restart(self._converted.copy("K"))
            _paint(self._converted, _Patch(box, values))
        else:
            self._patches += (_Patch(box, values),)

    def _settled(self) -> np.ndarray | None:
        """Make way for a move. Returns the pixels if they are no longer bytes."""
        if self._patches:
            self._restart(self._computed())
        return self._converted

    def _unit(self) -> float:
        """Make way for an operation on the levels, and say how many of them are one unit of the present type."""
        if self._settled() is not None:
            raise self._needs_bytes()
        unit = lookup(self._conversions, self._source_channels).unit if self._conversions else 1
        if unit is None:
            raise TypeError("a change of colour, a blur or a policy cannot follow Normalize: put it earlier")
        return unit

    def _needs_bytes(self) -> TypeError:
        return TypeError(f"an image must be uint8, not {self.dtype}; resize and recolour it before converting it")

    def _fill(self, background: Background, unit: float) -> bytes:
        levels = [round(value * unit) for value in background.image]
        if not 0 <= min(levels) <= max(levels) <= 255:
            raise ValueError(f"fill must lie in 0 … {255 / unit:g} for an image of {self.dtype}: {background.image}")
        return bytes(levels * (3 // len(levels)))

    def _computed(self) -> np.ndarray:
        pixels = np.empty((*self.size, self.channels), self.dtype)
        render(self._jobs(pixels))
        self._finish(pixels)
        return pixels

    def _jobs(self, pixels: np.ndarray) -> list[Job]:
        if self._converted is not None:
            return []
        table = lookup(self._conversions, self._source_channels).table if self._conversions else None
        return [(self._source, self._moves.ops(), table, pixels)]

    def _finish(self, pixels: np.ndarray) -> None:
        if self._converted is not None:
            pixels[:] = self._converted
        for patch in self._patches:
            _paint(pixels, patch)

    # What follows is `steps.Result`.

    def detach(self) -> None:
        if isinstance(self._source, bytes):
            return
        if self._converted is not None:
            self._restart(self._converted.copy("K"))
        elif self._source.nbytes <= MOST_KEPT:
            self._source = self._source.copy("K")
        else:
            pixels = np.empty((*self.size, self._source_channels), np.uint8)
            render([(self._source, self._moves.ops(), None, pixels)])
            self._source, self._moves = pixels, Moves(*self.size)

    def layout(self) -> tuple[tuple[int, ...], np.dtype, Hashable]:
        if self.output == "torch":
            return (self.channels, *self.size), self.dtype, (self.output, self.bfloat16)
        return self.size if self.flat and self.channels == 1 else (*self.size, self.channels), self.dtype, self.output

    def jobs(self, out: np.ndarray) -> list[Job]:
        return self._jobs(self._channels_last(out))

    def finish(self, out: np.ndarray) -> None:
        if self._patches or self._converted is not None:
            self._finish(self._channels_last(out))

    def wrap(self, out: np.ndarray, batched: bool) -> Sample:
        if self.output == "torch":
            return to_tensor(out).to(torch_module().bfloat16) if self.bfloat16 else to_tensor(out)
        if self.bfloat16:
            raise TypeError("NumPy has no bfloat16: add ToImage() to get a tensor")
        if self.output == "pil":
            return list(map(pillow().fromarray, out)) if batched else pillow().fromarray(out)
        return out

    def _channels_last(self, out: np.ndarray) -> np.ndarray:
        return out.transpose(1, 2, 0) if self.output == "torch" else out[..., None] if out.ndim == 2 else out


_UINT8 = np.dtype(np.uint8)


def _paint(pixels: np.ndarray, patch: _Patch) -> None:
    top, left, height, width = patch.box
    pixels[top : top + height, left : left + width] = patch.values
