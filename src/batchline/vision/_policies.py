"""Policies that pick from fourteen operations. Unlike torchvision's, they move masks and boxes with the image."""

import functools
import math
from typing import NamedTuple

import numpy as np

from batchline._context.running import rng
from batchline._errors import integer
from batchline._native import image as native
from batchline._transforms.geometry import Box
from batchline._transforms.moves import INTERPOLATIONS, Matrix
from batchline._transforms.sample_plan import SamplePlan
from batchline._transforms.steps import Step
from batchline.vision._arguments import FillArgument, background, interpolation_name

OPERATIONS = (
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness", "Color", "Contrast"),
    *("Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize"),
)
_FACTORS = {
    "Brightness": native.BRIGHTNESS,
    "Color": native.SATURATE,
    "Contrast": native.CONTRAST,
    "Sharpness": native.SHARPEN,
}


class _Extremes(NamedTuple):
    """What the operations do at the greatest magnitude."""

    shear: float
    across: float  # pixels
    down: float
    degrees: float
    factor: float  # from 1
    bits: int  # lost


class _Policy(Step):
    _moves_at_random = True

    def __init__(self, num_magnitude_bins: int, interpolation: object, fill: FillArgument) -> None:
        super().__init__()
        self._num_magnitude_bins = integer("num_magnitude_bins", num_magnitude_bins, 2)
        self._interpolation = interpolation_name(interpolation, ("nearest", "bilinear"))
        self._fill, self._background = fill, background(fill)

    def _pick(self, plan: SamplePlan, magnitude: int, limits: _Extremes) -> None:
        random = rng().random
        name = OPERATIONS[int(random() * len(OPERATIONS))]
        bins, sign = self._num_magnitude_bins, 1 if random() < 0.5 else -1
        if name == "Posterize":
            amount: float = round(8 - magnitude * limits.bits / (bins - 1))
        elif name == "Solarize":
            amount = _spaced(1, 0, bins, magnitude)
        else:
            most = {"TranslateX": limits.across, "TranslateY": limits.down, "Rotate": limits.degrees}
            amount = sign * _spaced(
                0, most.get(name, limits.factor if name in _FACTORS else limits.shear), bins, magnitude
            )
        self._operate(plan, name, amount)

    def _operate(self, plan: SamplePlan, name: str, amount: float) -> None:
        """`amount` is what torchvision calls the magnitude."""
        height, width = plan.image.size
        if name in _FACTORS:
            plan.image.change(_FACTORS[name], 1 + amount)
        elif name == "Posterize":
            plan.image.change(native.POSTERIZE, amount)
        elif name == "Solarize":
            plan.image.change(native.SOLARIZE, 255 * amount)
        elif name in ("AutoContrast", "Equalize"):
            plan.image.change(native.AUTOCONTRAST if name == "AutoContrast" else native.EQUALIZE)
        elif name in ("TranslateX", "TranslateY"):
            top, left = (0, -int(amount)) if name == "TranslateX" else (-int(amount), 0)
            plan.crop(Box(top, left, height, width), background=self._background)
        elif name != "Identity" and amount:
            plan.warp(_matrix(name, amount, height, width), INTERPOLATIONS.index(self._interpolation), self._background)


@functools.lru_cache(1024)
def _spaced(first: float, last: float, count: int, place: int) -> float:
    """`torch.linspace(first, last, count)[place]`, whose rounding makes half of 32 pixels 15 and not 16."""
    step = float(np.float32(last - first) / np.float32(count - 1))
    start, steps = (first, place) if place < count // 2 else (last, place - count + 1)
    return float(np.float32(float(np.float32(start)) + step * steps))


def _matrix(name: str, amount: float, height: int, width: int) -> Matrix:
    """A shear keeps the top left corner in place, and a rotation the middle."""
    if name != "Rotate":
        return (1, amount, 0, 0, 1, 0) if name == "ShearX" else (1, 0, 0, amount, 1, 0)
    cos, sin, x, y = math.cos(math.radians(amount)), math.sin(math.radians(amount)), width / 2, height / 2
    return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y


class TrivialAugmentWide(_Policy):
    """Applies one of fourteen operations, chosen at random, at a random strength. Masks and boxes move with the image.

    Args:
        num_magnitude_bins: The number of strengths.
        interpolation: `"nearest"` or `"bilinear"`, for rotations and shears.
        fill: What shows where a move leaves no pixel, as for `RandomCrop`.
    """

    def __init__(
        self, num_magnitude_bins: int = 31, interpolation: object = "nearest", fill: FillArgument = None
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)

    def _change(self, plan: SamplePlan) -> None:
        self._pick(plan, int(rng().random() * self._num_magnitude_bins), _Extremes(0.99, 32, 32, 135, 0.99, 6))


class RandAugment(_Policy):
    """Applies several of fourteen operations, chosen at random, at one strength. Masks and boxes move with the image.

    Args:
        num_ops: The number of operations.
        magnitude: Their strength, from 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: The number of strengths.
        interpolation: `"nearest"` or `"bilinear"`, for rotations and shears.
        fill: What shows where a move leaves no pixel, as for `RandomCrop`.
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: object = "nearest",
        fill: FillArgument = None,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)
        self._num_ops = integer("num_ops", num_ops)
        self._magnitude = integer("magnitude", magnitude, 0, self._num_magnitude_bins - 1)

    def _change(self, plan: SamplePlan) -> None:
        height, width = plan.image.size
        for _ in range(self._num_ops):
            self._pick(plan, self._magnitude, _Extremes(0.3, 150 / 331 * width, 150 / 331 * height, 30, 0.9, 4))
