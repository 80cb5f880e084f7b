"""The steps that end a chain. They cost no pass of their own: all are done as the pixels are written out."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from batchline._context.running import rng
from batchline._errors import choice, require
from batchline._transforms.arguments import bounds, positive_bounds
from batchline._transforms.conversions import Cast, Standardise
from batchline._transforms.geometry import Box
from batchline._transforms.sample_plan import SamplePlan
from batchline._transforms.steps import Step
from batchline._types import Sample
from batchline.vision._arguments import Sometimes, by_role, per_channel, refuse_inplace, uniform

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = ("uint8", "int16", "uint16", "int32", "int64")
_ATTEMPTS = 10


class ToImage(Step):
    """Makes the image a tensor with its channels first, and its masks and boxes tensors too."""

    def __init__(self) -> None:
        super().__init__()
        require("torch", "torch")

    def _change(self, plan: SamplePlan) -> None:
        plan.give_tensors()


class ToTensor(ToImage):
    """`ToImage`, and then from `uint8` to `float32` in 0 … 1."""

    def _change(self, plan: SamplePlan) -> None:
        plan.give_tensors()
        if plan.image.dtype == np.uint8:
            plan.image.convert(Cast("float32", True))


class ToDtype(Step):
    """Converts the image to another type.

    Args:
        dtype: A PyTorch or NumPy type, or a dict such as `{"image": torch.float32, "mask": torch.int64}`.
        scale: Map the 0 … 255 of `uint8` to the 0 … 1 of floats, or back. Masks and boxes are never scaled.
    """

    def __init__(self, dtype: Sample, scale: bool = False) -> None:
        super().__init__()
        self._dtype, self._scale = dtype, choice("scale", scale, False, True)
        given = by_role("dtype", dtype) if isinstance(dtype, Mapping) else {"image": dtype}
        allowed = {
            "image": (*_FLOATS, "uint8") if scale else _FLOATS + _INTEGERS,
            "mask": ("bool", *_INTEGERS, "float16", "float32", "float64"),
            "boxes": ("float32", "float64"),
        }
        self._names = {role: _type_name(kind, allowed[role]) for role, kind in given.items() if kind is not None}
        if not self._names:
            raise ValueError(f"dtype must name a type, not {dtype!r}")
        image = self._names.get("image")
        self._cast = None if image is None else Cast(image.replace("bfloat16", "float32"), scale)

    def _change(self, plan: SamplePlan) -> None:
        if self._cast is not None:
            plan.image.convert(self._cast)
            plan.image.bfloat16 = self._names["image"] == "bfloat16"
        for part, role in (*((mask, "mask") for mask in plan.masks), (plan.boxes, "boxes")):
            if part is not None and role in self._names:
                part.dtype = np.dtype(self._names[role])


def _type_name(dtype: Sample, allowed: tuple[str, ...]) -> str:
    try:
        name = str(dtype).removeprefix("torch.") if str(dtype).startswith("torch.") else np.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    return str(choice("dtype", name, *allowed))


class Normalize(Step):
    """Subtracts a mean from each channel of an image of floats, and divides by a standard deviation.

    Args:
        mean: One number, or one for each channel.
        std: One number, or one for each channel.
        inplace: Only `False` is supported. A chain writes its result just once anyway.
    """

    def __init__(self, mean: Sequence[float], std: Sequence[float], inplace: bool = False) -> None:
        super().__init__()
        self.mean = per_channel("mean", mean)
        self.std = per_channel("std", std)
        if not all(self.std):
            raise ValueError(f"std must not be 0, as it is in {std!r}")
        refuse_inplace(inplace)

    def _change(self, plan: SamplePlan) -> None:
        plan.image.convert(Standardise(self.mean, self.std))


class RandomErasing(Sometimes):
    """Overwrites a random box of the image.

    Args:
        p: The probability that it does.
        scale: The least and the most of the image's area that the box has.
        ratio: The least and the most that its height over its width is.
        value: What to write: a number, a colour, or `"random"` for noise.
        inplace: Only `False` is supported.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0.0,
        inplace: bool = False,
    ) -> None:
        super().__init__(p)
        self._scale, self._ratio = bounds("scale", scale), positive_bounds("ratio", ratio)
        if self._scale[1] > 1:
            raise ValueError(f"scale must lie in 0 … 1, not {scale!r}")
        self._value = choice("value", value, "random") if isinstance(value, str) else per_channel("value", value)
        refuse_inplace(inplace)

    def _take(self, plan: SamplePlan) -> None:
        image = plan.image
        if (box := self._box(*image.size)) is None:
            return
        if self._value == "random":
            values = rng().standard_normal((box.height, box.width, image.channels), np.float32)
        elif len(self._value) in (1, image.channels):
            values = np.array(self._value)
        else:
            raise ValueError(f"value has {len(self._value)} numbers, but the image is grey")
        # Negative numbers wrap round in bytes, as they do in PyTorch.
        image.erase(box, (values if image.dtype.kind == "f" else values.astype(np.int64)).astype(image.dtype))

    def _box(self, height: int, width: int) -> Box | None:
        random = rng().random
        for _ in range(_ATTEMPTS):
            area = height * width * uniform(*self._scale, random())
            aspect = self._ratio[0] * (self._ratio[1] / self._ratio[0]) ** random()
            h, w = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if h < height and w < width:
                return Box(int(random() * (height - h + 1)), int(random() * (width - w + 1)), h, w)
        return None
