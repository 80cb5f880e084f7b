"""The two crops: a decode, a crop, a resize and a flip in one step."""

from collections.abc import Sequence

from batchline._context.running import draw_key
from batchline._errors import choice, require
from batchline._transforms import geometry
from batchline._transforms.arguments import bounds, mode_name, positive_bounds, sides, size_or_sides
from batchline._transforms.moves import INTERPOLATIONS
from batchline._transforms.sample_plan import Roles, SamplePlan
from batchline._transforms.steps import Step
from batchline._types import Sample


class _Crop(Step):
    """Gives RGB bytes in the form that `output` names. A subclass says which part."""

    _exif = False  # for a crop that was pickled before there was such an argument

    def __init__(self, size: int | Sequence[int], interpolation: str, output: str, exif: bool) -> None:
        self.size = sides("size", size)
        self.interpolation = choice("interpolation", mode_name(interpolation), "bilinear", "bicubic")
        self.output = choice("output", output, "numpy", "torch", "pil")
        self._exif = choice("exif", exif, False, True)
        super().__init__()
        if output == "torch":
            require("torch", "torch")

    def __repr__(self) -> str:
        return super().__repr__()[:-1] + (", exif=True)" if self._exif else ")")

    def _apply(self, value: Sample, roles: Roles) -> Sample:
        return super()._apply(value, roles._replace(exif=True) if self._exif else roles)

    def _change(self, plan: SamplePlan) -> None:
        plan.image.to_rgb()
        plan.image.output = self.output
        self._move(plan, INTERPOLATIONS.index(str(self.interpolation)))

    def _move(self, plan: SamplePlan, interpolation: int) -> None:
        raise NotImplementedError


class RandomResizedCrop(_Crop):
    """A random part of an image, resized to `size`: one number, or (height, width).

    `scale` bounds the part's share of the area and `ratio` its width over its height, as in torchvision. With `flip`,
    half of the results are mirrored. It takes encoded bytes or pixels. `output` is "numpy" (RGB `uint8`, height ×
    width × 3), "torch" (channels first) or "pil". `exif` turns the image upright first.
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

    def _move(self, plan: SamplePlan, interpolation: int) -> None:
        key = draw_key()
        plan.crop(geometry.random_box(key, *plan.image.size, self.scale, self.ratio))
        plan.resize(*self.size, interpolation)
        if self.flip and geometry.coin(key):
            plan.flip(vertically=False)


class CenterCrop(_Crop):
    """The middle of an image, of `size`: one number, or (height, width). A smaller image is padded with black.

    `resize` first scales the shorter side to that number, or the image to that (height, width), as torchvision's
    `Resize` does. It takes encoded bytes or pixels. `output` is "numpy" (RGB `uint8`, height × width × 3), "torch"
    (channels first) or "pil". `exif` turns the image upright first.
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

    def _move(self, plan: SamplePlan, interpolation: int) -> None:
        if isinstance(self.resize, int):
            plan.resize(*geometry.fit_shorter_side(*plan.image.size, self.resize), interpolation)
        elif self.resize is not None:
            plan.resize(*self.resize, interpolation)
        plan.crop_middle(*self.size)
