"""The image transforms."""

import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchline._context.running import draw_key
from batchline._errors import choice, integer, require
from batchline._native.core import empty
from batchline._native.image import Damaged, render
from batchline._transforms import geometry
from batchline._transforms.geometry import Axis
from batchline._transforms.inputs import damaged_jpeg, picture, pillow
from batchline._transforms.protocol import BatchTransform, planning
from batchline._types import Batch, Sample

_LARGEST_SIZE = 2**16


class _Job(NamedTuple):
    source: bytes | NDArray[np.uint8]
    y: Axis
    x: Axis
    flip: bool


class _Crop(BatchTransform[_Job | NDArray[np.uint8]]):
    """Decodes, crops and resizes an image. A subclass says which part."""

    _user_code = False

    def __init__(self, size: int | Sequence[int], interpolation: str, output: str) -> None:
        self.size = _sides("size", size)
        # torchvision's InterpolationMode has these names as its values.
        interpolation = getattr(interpolation, "value", interpolation)
        self.interpolation = choice("interpolation", interpolation, "bilinear", "bicubic")
        self.output = choice("output", output, "numpy", "torch", "pil")
        # A missing package should stop the program here, not count as a bad sample later.
        pillow()
        if output == "torch":
            require("torch", "torch")

    def __call__(self, image: Sample) -> Sample:
        return self._wrap(self._render_one(self._job(image)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def _plan(self, image: Sample) -> _Job | NDArray[np.uint8]:
        job = self._job(image)
        # Pixels are cropped at once: they may be large, and their owner may change them.
        return job if isinstance(job.source, bytes) else self._render_one(job)

    def _run(self, plans: Sequence[_Job | NDArray[np.uint8]]) -> Batch:
        batch = empty((len(plans), *self._shape), np.uint8)
        # Each run of JPEGs is one native call, so a batch of them gives up the GIL just once.
        jobs: list[_Job] = []
        for place, plan in enumerate(plans):
            if isinstance(plan, _Job):
                jobs.append(plan)
                continue
            batch[place] = plan
            if jobs:
                self._render(jobs, batch[place - len(jobs) : place])
                jobs = []
        if jobs:
            self._render(jobs, batch[-len(jobs) :])
        return [self._wrap(pixels.copy()) for pixels in batch] if self.output == "pil" else self._wrap(batch)

    def _defer(self, image: Sample) -> Sample:
        """Until the command calls `planning`."""
        return planning(self)(image)

    def _place(self, height: int, width: int) -> tuple[Axis, Axis, bool]:
        raise NotImplementedError

    def _job(self, image: Sample) -> _Job:
        source, height, width = picture(image)
        return _Job(source, *self._place(height, width))

    @property
    def _shape(self) -> tuple[int, ...]:
        return (3, *self.size) if self.output == "torch" else (*self.size, 3)

    def _render(self, jobs: list[_Job], out: NDArray[np.uint8]) -> None:
        try:
            render(jobs, out, bicubic=self.interpolation == "bicubic", channels_first=self.output == "torch")
        except Damaged as error:
            raise damaged_jpeg(error) from None

    def _render_one(self, job: _Job) -> NDArray[np.uint8]:
        pixels = np.empty(self._shape, np.uint8)
        self._render([job], pixels[None])
        return pixels

    def _wrap(self, pixels: NDArray[np.uint8]) -> Sample:
        if self.output == "torch":
            return require("torch", "torch").from_numpy(pixels)
        return pillow().fromarray(pixels) if self.output == "pil" else pixels


class RandomResizedCrop(_Crop):
    """A random part of an image, resized to `size`: one number, or (height, width).

    `scale` bounds the part's share of the area and `ratio` its width over its height, as in torchvision. With `flip`,
    half of the results are mirrored. It takes encoded bytes or pixels. `output` is "numpy" (RGB `uint8`, height ×
    width × 3), "torch" (channels first) or "pil".
    """

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        *,
        flip: bool = False,
        interpolation: str = "bilinear",
        output: str = "numpy",
    ) -> None:
        super().__init__(size, interpolation, output)
        self.scale = _bounds("scale", scale)
        self.ratio = _bounds("ratio", ratio)
        if not self.ratio[0]:
            raise ValueError(f"ratio must be above 0, not {ratio!r}")
        self.flip = bool(choice("flip", flip, False, True))

    def _place(self, height: int, width: int) -> tuple[Axis, Axis, bool]:
        key = draw_key()
        box = geometry.random_box(key, height, width, self.scale, self.ratio)
        flip = self.flip and geometry.coin(key)
        return Axis(box.top, box.height, self.size[0]), Axis(box.left, box.width, self.size[1]), flip


class CenterCrop(_Crop):
    """The middle of an image, of `size`: one number, or (height, width). A smaller image is padded with black.

    `resize` first scales the shorter side to that number, or the image to that (height, width), as torchvision's
    `Resize` does. It takes encoded bytes or pixels. `output` is "numpy" (RGB `uint8`, height × width × 3), "torch"
    (channels first) or "pil".
    """

    def __init__(
        self,
        size: int | Sequence[int],
        resize: int | Sequence[int] | None = None,
        *,
        interpolation: str = "bilinear",
        output: str = "numpy",
    ) -> None:
        super().__init__(size, interpolation, output)
        self.resize = None if resize is None else _size("resize", resize)

    def _place(self, height: int, width: int) -> tuple[Axis, Axis, bool]:
        if isinstance(self.resize, int):
            resized = geometry.fit_shorter_side(height, width, self.resize)
        else:
            resized = self.resize or (height, width)
        y, x = map(geometry.centered, (height, width), resized, self.size)
        return y, x, False


def _size(name: str, value: object) -> int | tuple[int, int]:
    listed = value if isinstance(value, tuple | list) else [value]
    if len(listed) not in (1, 2):
        raise ValueError(f"{name} must be one number or (height, width), not {value!r}")
    first, *rest = (integer(name, side, 1, _LARGEST_SIZE) for side in listed)
    return (first, rest[0]) if rest else first


def _sides(name: str, value: object) -> tuple[int, int]:
    size = _size(name, value)
    return (size, size) if isinstance(size, int) else size


def _bounds(name: str, value: object) -> tuple[float, float]:
    if not (isinstance(value, Sequence) and len(value) == 2 and all(isinstance(v, numbers.Real) for v in value)):
        raise TypeError(f"{name} must be two numbers, (least, most), not {value!r}")
    least, most = map(float, value)
    if not (0 <= least <= most < math.inf and most > 0):
        raise ValueError(f"{name} must be finite, with 0 <= least <= most and most above 0, not {value!r}")
    return least, most
