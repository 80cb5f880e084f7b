"""Resizes, crops and flips."""

from collections.abc import Sequence

from batchline._context.running import draw_key, rng
from batchline._errors import choice, integer
from batchline._transforms import geometry
from batchline._transforms.arguments import bounds, positive_bounds, sides, size_or_sides
from batchline._transforms.geometry import Box
from batchline._transforms.moves import BORDERS, INTERPOLATIONS
from batchline._transforms.sample_plan import SamplePlan
from batchline._transforms.steps import Step
from batchline.vision._arguments import FillArgument, Sometimes, background, check_antialias, interpolation_name


class Resize(Step):
    """Scales the shorter side to `size`, or the image to (height, width). `max_size` bounds the longer side."""

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: object = "bilinear",
        max_size: int | None = None,
        antialias: bool = True,
    ) -> None:
        super().__init__()
        self.size = None if size is None else size_or_sides("size", size)
        self.interpolation = interpolation_name(interpolation)
        check_antialias(antialias, self.interpolation)
        if max_size is not None and isinstance(self.size, tuple):
            raise ValueError("max_size is only for a size that is one number, or None")
        least = self.size + 1 if isinstance(self.size, int) else 1
        self.max_size = None if max_size is None and size is not None else integer("max_size", max_size, least)

    def _change(self, plan: SamplePlan) -> None:
        plan.resize(*self._sides(*plan.image.size), INTERPOLATIONS.index(self.interpolation))

    def _sides(self, height: int, width: int) -> tuple[int, int]:
        if isinstance(self.size, tuple):
            return self.size
        if self.size is not None:
            height, width = geometry.fit_shorter_side(height, width, self.size)
        longer = max(height, width)
        if self.max_size is None or (self.size is not None and longer <= self.max_size):
            return height, width
        return max(self.max_size * height // longer, 1), max(self.max_size * width // longer, 1)


class CenterCrop(Step):
    """The middle of the image, which is padded with 0 if it is smaller."""

    def __init__(self, size: int | Sequence[int]) -> None:
        super().__init__()
        self.size = sides("size", size)

    def _change(self, plan: SamplePlan) -> None:
        plan.crop_middle(*self.size)


class RandomCrop(Step):
    """A part of `size` from a random place, after `padding`: one number, (across, down) or (left, top, right, bottom).

    `fill` is a number, a colour, or a dict such as `{"image": 0, "mask": 255}`.
    """

    _moves_at_random = True

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: FillArgument = 0,
        padding_mode: str = "constant",
    ) -> None:
        super().__init__()
        self.size = sides("size", size)
        listed = list(padding) if isinstance(padding, tuple | list) else [padding or 0]
        if len(listed) not in (1, 2, 4):
            raise ValueError(f"padding must be 1, 2 or 4 numbers, not {padding!r}")
        self.padding = tuple(integer("padding", side, 0, 2**16) for side in listed * (4 // len(listed)))
        self.pad_if_needed = choice("pad_if_needed", pad_if_needed, False, True)
        self.fill, self._background = fill, background(fill)
        self.padding_mode = choice("padding_mode", padding_mode, *BORDERS)

    def _change(self, plan: SamplePlan) -> None:
        height, width = plan.image.size
        left, top, right, bottom = self.padding
        padded = height + top + bottom, width + left + right
        room = padded[0] - self.size[0], padded[1] - self.size[1]
        if min(room) < 0 and not self.pad_if_needed:
            raise ValueError(
                f"the crop of {self.size} is larger than the {'padded ' * any(self.padding)}image of {padded} "
                "(height, width): pass pad_if_needed=True, or resize first"
            )
        # An axis that is too short is padded on both sides by what it lacks.
        random = rng().random
        y, x = (int(random() * (abs(slack) + 1)) + min(slack, 0) for slack in room)
        plan.crop(Box(y - top, x - left, *self.size), BORDERS.index(self.padding_mode), self._background)


class RandomResizedCrop(Step):
    """A random part, resized to `size`. `scale` bounds its share of the area and `ratio` its width over its height."""

    _moves_at_random = True

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: object = "bilinear",
        antialias: bool = True,
    ) -> None:
        super().__init__()
        self.size = sides("size", size)
        self.scale, self.ratio = bounds("scale", scale), positive_bounds("ratio", ratio)
        self.interpolation = interpolation_name(interpolation)
        check_antialias(antialias, self.interpolation)

    def _change(self, plan: SamplePlan) -> None:
        plan.crop(geometry.random_box(draw_key(), *plan.image.size, self.scale, self.ratio))
        plan.resize(*self.size, INTERPOLATIONS.index(self.interpolation))


class _Flip(Sometimes):
    _vertically: bool

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(p)
        self._moves_at_random = 0 < self.p < 1

    def _take(self, plan: SamplePlan) -> None:
        plan.flip(self._vertically)


class RandomHorizontalFlip(_Flip):
    """Swaps left and right, with probability `p`."""

    _vertically = False


class RandomVerticalFlip(_Flip):
    """Swaps top and bottom, with probability `p`."""

    _vertically = True
