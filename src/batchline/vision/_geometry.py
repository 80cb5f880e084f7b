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
    """Resizes the image.

    Args:
        size: The length of the shorter side, or (height, width). With `None`, the longer side becomes `max_size`.
        interpolation: `"bilinear"`, `"bicubic"`, `"nearest"` or `"nearest-exact"`, or torchvision's or Pillow's
            constant for one of them.
        max_size: The most that the longer side may be.
        antialias: Only `True` is supported.
    """

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: object = "bilinear",
        max_size: int | None = None,
        antialias: bool = True,
    ) -> None:
        super().__init__()
        self.size = None if size is None else size_or_sides("size", size)
        self._interpolation = interpolation_name(interpolation)
        check_antialias(antialias, self._interpolation)
        if max_size is not None and isinstance(self.size, tuple):
            raise ValueError("max_size is only for a size that is one number, or None")
        least = self.size + 1 if isinstance(self.size, int) else 1
        self._max_size = None if max_size is None and size is not None else integer("max_size", max_size, least)

    def _change(self, plan: SamplePlan) -> None:
        plan.resize(*self._sides(*plan.image.size), INTERPOLATIONS.index(self._interpolation))

    def _sides(self, height: int, width: int) -> tuple[int, int]:
        if isinstance(self.size, tuple):
            return self.size
        if self.size is not None:
            height, width = geometry.fit_shorter_side(height, width, self.size)
        longer = max(height, width)
        if self._max_size is None or (self.size is not None and longer <= self._max_size):
            return height, width
        return max(self._max_size * height // longer, 1), max(self._max_size * width // longer, 1)


class CenterCrop(Step):
    """Cuts out the middle, of `size`: one number, or (height, width). A smaller image is padded with 0."""

    def __init__(self, size: int | Sequence[int]) -> None:
        super().__init__()
        self.size = sides("size", size)

    def _change(self, plan: SamplePlan) -> None:
        plan.crop_middle(*self.size)


class RandomCrop(Step):
    """Cuts out a part at a random place.

    Args:
        size: One number, or (height, width).
        padding: Pixels to add first: one number, (left and right, top and bottom), or (left, top, right, bottom).
        pad_if_needed: Pad an image that is still too small. Otherwise that is an error.
        fill: The padding's value: a number, a colour, or a dict such as `{"image": 0, "mask": 255}`.
        padding_mode: `"constant"`, which uses `fill`, or `"edge"`, `"reflect"` or `"symmetric"`.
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
        self._padding = tuple(integer("padding", side, 0, 2**16) for side in listed * (4 // len(listed)))
        self._pad_if_needed = choice("pad_if_needed", pad_if_needed, False, True)
        self._fill, self._background = fill, background(fill)
        self._padding_mode = choice("padding_mode", padding_mode, *BORDERS)

    def _change(self, plan: SamplePlan) -> None:
        height, width = plan.image.size
        left, top, right, bottom = self._padding
        padded = height + top + bottom, width + left + right
        room = padded[0] - self.size[0], padded[1] - self.size[1]
        if min(room) < 0 and not self._pad_if_needed:
            raise ValueError(
                f"the crop of {self.size} is larger than the {'padded ' * any(self._padding)}image of {padded} "
                "(height, width): pass pad_if_needed=True, or resize first"
            )
        # An axis that is too short is padded on both sides by what it lacks.
        random = rng().random
        y, x = (int(random() * (abs(slack) + 1)) + min(slack, 0) for slack in room)
        plan.crop(Box(y - top, x - left, *self.size), BORDERS.index(self._padding_mode), self._background)


class RandomResizedCrop(Step):
    """Cuts out a part of random size and shape, and resizes it.

    Args:
        size: The result's size: one number, or (height, width).
        scale: The least and the most of the image's area that the part has.
        ratio: The least and the most that its width over its height is.
        interpolation: As for `Resize`.
        antialias: Only `True` is supported.
    """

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
        self._scale, self._ratio = bounds("scale", scale), positive_bounds("ratio", ratio)
        self._interpolation = interpolation_name(interpolation)
        check_antialias(antialias, self._interpolation)

    def _change(self, plan: SamplePlan) -> None:
        plan.crop(geometry.random_box(draw_key(), *plan.image.size, self._scale, self._ratio))
        plan.resize(*self.size, INTERPOLATIONS.index(self._interpolation))


class _Flip(Sometimes):
    _vertically: bool

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(p)
        self._moves_at_random = 0 < self._p < 1

    def _take(self, plan: SamplePlan) -> None:
        plan.flip(self._vertically)


class RandomHorizontalFlip(_Flip):
    """Swaps left and right, with probability `p`."""

    _vertically = False


class RandomVerticalFlip(_Flip):
    """Swaps top and bottom, with probability `p`."""

    _vertically = True
