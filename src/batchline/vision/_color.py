"""Changes of colour. They leave masks and boxes as they are."""

from collections.abc import Sequence
from typing import TypeAlias

from batchline._context.running import rng
from batchline._native import image as native
from batchline._transforms.arguments import positive_bounds, sides
from batchline._transforms.sample_plan import SamplePlan
from batchline._transforms.steps import Step
from batchline.vision._arguments import Sometimes, number, uniform

Spread: TypeAlias = float | Sequence[float] | None

_LARGEST_FACTOR = 2**16


class ColorJitter(Step):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    Args:
        brightness: A number `b` draws a factor from `1 - b` to `1 + b`. A pair is the (least, most) factor.
        contrast: As for `brightness`.
        saturation: As for `brightness`.
        hue: A number `h` of up to 0.5 draws a shift from `-h` to `h` of the colour circle. A pair is (least, most).
    """

    def __init__(
        self, brightness: Spread = None, contrast: Spread = None, saturation: Spread = None, hue: Spread = None
    ) -> None:
        super().__init__()
        self._brightness = _range("brightness", brightness, 1, 0, _LARGEST_FACTOR)
        self._contrast = _range("contrast", contrast, 1, 0, _LARGEST_FACTOR)
        self._saturation = _range("saturation", saturation, 1, 0, _LARGEST_FACTOR)
        self._hue = _range("hue", hue, 0, -0.5, 0.5)

    def _change(self, plan: SamplePlan) -> None:
        draws = rng().random(8).tolist()
        codes = native.BRIGHTNESS, native.CONTRAST, native.SATURATE, native.HUE
        ranges = self._brightness, self._contrast, self._saturation, self._hue
        for which in sorted(range(4), key=draws.__getitem__):
            if found := ranges[which]:
                plan.image.change(codes[which], uniform(*found, draws[4 + which]))


def _range(name: str, value: Spread, middle: float, least: float, most: float) -> tuple[float, float] | None:
    if value is None:
        return None
    if not isinstance(value, tuple | list):
        spread = number(name, value, 0, most - middle)
        low, high = max(middle - spread, least), middle + spread
    elif len(value) == 2:
        low = number(name, value[0], least, most)
        high = number(name, value[1], low, most)
    else:
        raise TypeError(f"{name} must be one number or (least, most), not {value!r}")
    return None if low == high == middle else (low, high)


class RandomGrayscale(Sometimes):
    """Makes the image grey, with probability `p`. The number of channels stays the same."""

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p)

    def _take(self, plan: SamplePlan) -> None:
        plan.image.change(native.SATURATE, 0)


class GaussianBlur(Step):
    """Blurs the image by a random amount.

    Args:
        kernel_size: One odd number, or (width, height).
        sigma: The standard deviation in pixels, or the (least, most) to draw it from.
    """

    def __init__(self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)) -> None:
        super().__init__()
        self._kernel_size = sides("kernel_size", kernel_size)
        if not all(side % 2 for side in self._kernel_size):
            raise ValueError(f"kernel_size must be odd, not {kernel_size!r}")
        listed = list(sigma) if isinstance(sigma, tuple | list) else [sigma]
        self._sigma = positive_bounds("sigma", listed * 2 if len(listed) == 1 else listed)

    def _change(self, plan: SamplePlan) -> None:
        plan.image.change(native.BLUR, *self._kernel_size, uniform(*self._sigma, rng().random()))


class RandomSolarize(Sometimes):
    """Inverts the values from `threshold` up, with probability `p`."""

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        super().__init__(p)
        self._threshold = number("threshold", threshold, 0, 255)

    def _take(self, plan: SamplePlan) -> None:
        plan.image.solarize(self._threshold)
