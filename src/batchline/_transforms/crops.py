"""The two crops: a decode, a crop, a resize and a flip in one step."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from batchline._collate.tensors import to_tensor
from batchline._context.running import draw_key
from batchline._errors import choice, require
from batchline._formats.images import pillow
from batchline._native.core import empty
from batchline._transforms import geometry
from batchline._transforms.arguments import bounds, mode_name, positive_bounds, sides, size_or_sides
from batchline._transforms.image_plan import MOST_KEPT
from batchline._transforms.inputs import picture
from batchline._transforms.moves import INTERPOLATIONS, Moves, Op, render
from batchline._transforms.sample_plan import Roles, SamplePlan
from batchline._transforms.steps import Step
from batchline._types import Batch, Sample

_Cropping: TypeAlias = tuple[bytes | np.ndarray, list[Op]]


class _Crop(Step):
    """Gives RGB bytes in the form that `output` names. A subclass says which part.

    Outside a chain it plans its moves alone: for a small image, the plan of a whole sample costs more than the pixels.
    """

    _exif = False  # for a crop that was pickled before there was such an argument

    def __init__(self, size: int | Sequence[int], interpolation: str, output: str, exif: bool) -> None:
        self.size = sides("size", size)
        self.interpolation = choice("interpolation", mode_name(interpolation), "bilinear", "bicubic")
        self.output = choice("output", output, "numpy", "torch", "pil")
        self._exif = choice("exif", exif, False, True)
        super().__init__()
        if output == "torch":
            require("torch", "torch")

    def __call__(self, image: Sample) -> Sample:
        return self._wrap(self._rendered([self._moves(image)], np.empty((1, *self._shape), np.uint8))[0])

    def _plan(self, image: Sample) -> _Cropping:  # type: ignore[override]
        source, ops = self._moves(image)
        if isinstance(source, bytes):
            return source, ops
        if source.nbytes <= MOST_KEPT:  # their owner may change the pixels before the batch is made
            return source.copy("K"), ops
        render([(source, ops, None, pixels := np.empty((*self.size, 3), np.uint8))])
        return pixels, Moves(*self.size).ops()

    def _run(self, plans: Sequence[_Cropping]) -> Batch:  # type: ignore[override]
        batch = self._rendered(plans, empty((len(plans), *self._shape), np.uint8))
        return list(map(self._wrap, batch)) if self.output == "pil" else self._wrap(batch)

    def _moves(self, image: Sample) -> _Cropping:
        source, height, width = picture(image, self._exif)
        if not isinstance(source, bytes) and source.dtype != np.uint8:
            raise TypeError(f"an image must be uint8, not {source.dtype}")
        self._move(moves := Moves(height, width), height, width)
        return source, moves.ops()

    @property
    def _shape(self) -> tuple[int, ...]:
        return (3, *self.size) if self.output == "torch" else (*self.size, 3)

    def _rendered(self, plans: Sequence[_Cropping], batch: np.ndarray) -> np.ndarray:
        rows = batch.transpose(0, 2, 3, 1) if self.output == "torch" else batch
        render([(source, ops, None, row) for (source, ops), row in zip(plans, rows, strict=True)])
        return batch

    def _wrap(self, pixels: np.ndarray) -> Sample:
        if self.output == "pil":
            return pillow().fromarray(pixels)
        return to_tensor(pixels) if self.output == "torch" else pixels

    def __repr__(self) -> str:
        return super().__repr__().replace(", exif=False", "")

    def _apply(self, value: Sample, roles: Roles) -> Sample:
        return super()._apply(value, roles._replace(exif=True) if self._exif else roles)

    def _change(self, plan: SamplePlan) -> None:
        plan.image.to_rgb()
        plan.image.output = self.output
        self._move(plan, *plan.image.size)

    def _move(self, plan: Moves | SamplePlan, height: int, width: int) -> None:
        raise NotImplementedError


class RandomResizedCrop(_Crop):
    """Decodes an image, cuts out a random part and resizes it, in one step. It takes encoded bytes or pixels.

    For a longer recipe, use `batchline.vision`.

    Args:
        size: The result's size: one number, or (height, width).
        scale: The least and the most of the image's area that the part has.
        ratio: The least and the most that its width over its height is.
        flip: Mirror half of the results.
        interpolation: `"bilinear"` or `"bicubic"`.
        output: `"numpy"` (RGB `uint8`, height × width × 3), `"torch"` (channels first) or `"pil"`.
        exif: First turn the image upright, as its EXIF orientation says.
    """

    _moves_at_random = True

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        *,
        flip: bool = False,
        interpolation: str = "bilinear",
        output: str = "numpy",
        exif: bool = False,
    ) -> None:
        super().__init__(size, interpolation, output, exif)
        self.scale = bounds("scale", scale)
        self.ratio = positive_bounds("ratio", ratio)
        self.flip = bool(choice("flip", flip, False, True))

    def _move(self, plan: Moves | SamplePlan, height: int, width: int) -> None:
        key = draw_key()
        plan.crop(geometry.random_box(key, height, width, self.scale, self.ratio))
        plan.resize(*self.size, INTERPOLATIONS.index(self.interpolation))
        if self.flip and geometry.coin(key):
            plan.flip(vertically=False)


class CenterCrop(_Crop):
    """Decodes an image, resizes it and cuts out its middle, in one step. It takes encoded bytes or pixels.

    Args:
        size: The result's size: one number, or (height, width). A smaller image is padded with black.
        resize: First scale the shorter side to this number, or the image to this (height, width).
        interpolation: `"bilinear"` or `"bicubic"`.
        output: `"numpy"` (RGB `uint8`, height × width × 3), `"torch"` (channels first) or `"pil"`.
        exif: First turn the image upright, as its EXIF orientation says.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        resize: int | Sequence[int] | None = None,
        *,
        interpolation: str = "bilinear",
        output: str = "numpy",
        exif: bool = False,
    ) -> None:
        super().__init__(size, interpolation, output, exif)
        self.resize = None if resize is None else size_or_sides("resize", resize)

    def _move(self, plan: Moves | SamplePlan, height: int, width: int) -> None:
        if isinstance(self.resize, int):
            plan.resize(
                *geometry.fit_shorter_side(height, width, self.resize), INTERPOLATIONS.index(self.interpolation)
            )
        elif self.resize is not None:
            plan.resize(*self.resize, INTERPOLATIONS.index(self.interpolation))
        plan.crop_middle(*self.size)
