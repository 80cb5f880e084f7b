"""torchvision's forms of arguments. What is not supported is refused by its name."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from batchline._context.running import rng
from batchline._errors import choice
from batchline._transforms.arguments import mode_name
from batchline._transforms.moves import INTERPOLATIONS, NEAREST, Background
from batchline._transforms.sample_plan import SamplePlan
from batchline._transforms.steps import Step
from batchline._types import Sample

Color: TypeAlias = float | Sequence[float] | None
FillArgument: TypeAlias = Color | Mapping[object, Color]

_PILLOW_MODES: dict[object, str] = {0: "nearest", 2: "bilinear", 3: "bicubic"}
# By the key in lower case, or its name if it is one of torchvision's classes.
_ROLES = {"image": "image", "tensor": "image", "mask": "mask", "masks": "mask", "others": "others"}
_ROLES |= {"boxes": "boxes", "boundingboxes": "boxes"}


class Sometimes(Step):
    """A step that is taken with probability `p`."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self._p = number("p", p, 0, 1)

    def _change(self, plan: SamplePlan) -> None:
        if rng().random() < self._p:
            self._take(plan)

    def _take(self, plan: SamplePlan) -> None:
        raise NotImplementedError


def number(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (least <= float(value) <= most and math.isfinite(value)):
        raise ValueError(f"{name} must be finite and lie in {least:g} … {most:g}, not {value!r}")
    return float(value)


def per_channel(name: str, value: Sample) -> tuple[float, ...]:
    """One number, or three. They may be in an array or a tensor."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    listed = plain if isinstance(plain, tuple | list) else [plain]
    if len(listed) not in (1, 3):
        raise ValueError(f"{name} must be one number or one for each of three channels, not {value!r}")
    return tuple(number(name, item) for item in listed)


def interpolation_name(interpolation: object, allowed: Sequence[str] = INTERPOLATIONS) -> str:
    name = mode_name(interpolation)
    return str(choice("interpolation", _PILLOW_MODES.get(name, name) if isinstance(name, int) else name, *allowed))


def check_antialias(antialias: object, interpolation: str) -> None:
    if antialias is not True and INTERPOLATIONS.index(interpolation) < NEAREST:
        raise ValueError(f"antialias={antialias!r} is not supported: resizing is always antialiased")


def refuse_inplace(inplace: object) -> None:
    if inplace:
        raise ValueError("inplace=True is not supported, or needed: a chain writes its result once, so leave it out")


def by_role(name: str, given: Mapping[object, Sample]) -> dict[str, Sample]:
    """A dict keyed by torchvision's classes, or by their names, as one keyed by "image", "mask" and "boxes"."""
    found = {}
    for key, value in given.items():
        word = key.__name__ if isinstance(key, type) else str(key)
        if word.lower() not in _ROLES:
            raise ValueError(f"{name} has the key {key!r}, but supports only 'image', 'mask', 'boxes' and 'others'")
        found[_ROLES[word.lower()]] = value
    return {role: found.get(role, found.get("others")) for role in ("image", "mask", "boxes")}


def background(fill: FillArgument) -> Background:
    """One number fills masks too, as in torchvision. A colour leaves them 0."""
    if isinstance(fill, Mapping):
        fills = by_role("fill", fill)
        return Background(background(fills["image"]).image, background(fills["mask"]).mask)
    values = per_channel("fill", 0 if fill is None else fill)
    return Background(values, values[0] if len(values) == 1 else 0)


def uniform(least: float, most: float, unit: float) -> float:
    return least + (most - least) * unit
