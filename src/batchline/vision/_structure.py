"""Chains and choices of steps."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from batchline._collate.tree import Key
from batchline._context.running import rng
from batchline._context.user_code import runs_user_code
from batchline._errors import choice
from batchline._transforms.protocol import Transform
from batchline._transforms.sample_plan import Roles, SamplePlan
from batchline._transforms.steps import Step, ViewList, computed, opened
from batchline._types import Sample
from batchline.vision._arguments import number
from batchline.vision._callables import as_step


class _Container(Step):
    def __init__(self, name: str, transforms: Iterable[Transform]) -> None:
        super().__init__()
        if not isinstance(transforms, Iterable) or isinstance(transforms, str):
            raise TypeError(f"{name} must be a list of transforms, not {transforms!r:.80}")
        self._transforms = tuple(transforms)
        if not self.transforms:
            raise ValueError(f"{name} must hold at least one transform")
        for step in self.transforms:
            if not callable(step) or isinstance(step, type):
                raise TypeError(f"{name} must hold transforms, such as ToImage() with its brackets, not {step!r:.80}")
        self._steps = list(map(as_step, self.transforms))
        self._user_code = any(map(runs_user_code, self.transforms))
        self._moves_at_random = any(step._moves_at_random for step in self._steps)

    @property
    def transforms(self) -> tuple[Transform, ...]:
        """The transforms that it was given. To change them, make a new one."""
        return self._transforms

    def _apply_all(self, value: Sample, roles: Roles) -> Sample:
        for step in self._steps:
            value = step._apply(value, roles)
        return value


class Compose(_Container):
    """Applies transforms in turn to an image, encoded or not, or to a sample with an image, masks and boxes.

    Args:
        transforms: A list of this package's transforms, torchvision's, or any other callables.
        image: The key or position of the image in a sample. With it, the chain takes and gives the whole sample,
            and every crop, resize and flip moves the masks and boxes with the image.
        masks: The fields that are masks. They are resized by nearest neighbour, and keep their palette indices.
        boxes: The field with the boxes, as rows of (x1, y1, x2, y2) in pixels. They are clipped to the image, and
            those that end up empty are dropped.
        labels: The fields with an entry for each box, which is dropped with its box.
        exif: First turn the image upright, as its EXIF orientation says.
    """

    def __init__(
        self,
        transforms: Iterable[Transform],
        *,
        image: Key | None = None,
        masks: Key | Sequence[Key] = (),
        boxes: Key | None = None,
        labels: Key | Sequence[Key] = (),
        exif: bool = False,
    ) -> None:
        super().__init__("transforms", transforms)
        roles = self._roles = Roles(image, _keys(masks), boxes, _keys(labels), choice("exif", exif, False, True))
        if image is None and (roles.masks or boxes is not None):
            raise ValueError("masks and boxes need an image: name its field too, as in Compose(steps, image=0, ...)")
        if roles.labels and boxes is None:
            raise ValueError("labels are the fields with an entry for each box, so they need boxes=")
        named = [key for key in (image, *roles.masks, boxes) if key is not None]
        if len(set(named)) < len(named) or {image, boxes} & set(roles.labels):
            raise ValueError(f"image, masks, boxes and labels must name different fields, not {roles[:4]}")

    def __repr__(self) -> str:
        named = (
            f", {name}={value!r}" for name, value in self._roles._asdict().items() if value != getattr(Roles(), name)
        )
        return f"Compose({list(self.transforms)}{''.join(named)})"

    def _apply(self, value: Sample, roles: Roles) -> Sample:
        if self._roles.image is not None:
            value, roles = computed(value), self._roles._replace(exif=self._roles.exif or roles.exif)
        elif self._roles.exif:
            roles = roles._replace(exif=True)
        if roles.exif:  # before a function of the user's can see the image as it is stored
            value = opened(value, roles)
        return self._apply_all(value, roles)


def _keys(given: Key | Sequence[Key]) -> tuple[Key, ...]:
    return tuple(given) if isinstance(given, tuple | list) else () if given is None else (given,)


class RandomApply(_Container):
    """Applies all of `transforms`, with probability `p`."""

    def __init__(self, transforms: Iterable[Transform], p: float = 0.5) -> None:
        super().__init__("transforms", transforms)
        self._p = number("p", p, 0, 1)

    def _apply(self, value: Sample, roles: Roles) -> Sample:
        if type(value) is ViewList:
            return super()._apply(value, roles)
        return self._apply_all(value, roles) if rng().random() < self._p else opened(value, roles)


class RandomChoice(_Container):
    """Applies one of `transforms`. `p` gives their weights, which are equal by default."""

    def __init__(self, transforms: Iterable[Transform], p: Sequence[float] | None = None) -> None:
        super().__init__("transforms", transforms)
        weights = [1.0] * len(self._steps) if p is None else [number("p", weight, 0) for weight in p]
        if len(weights) != len(self._steps) or not sum(weights):
            raise ValueError(f"p must have a weight for each of the {len(self._steps)} transforms, not all 0: {p!r}")
        self._p = [weight / sum(weights) for weight in weights]
        self._ends = list(itertools.accumulate(weights))

    def _apply(self, value: Sample, roles: Roles) -> Sample:
        if type(value) is ViewList:
            return super()._apply(value, roles)
        return self._steps[bisect.bisect(self._ends, rng().random() * self._ends[-1])]._apply(value, roles)


class Views(_Container):
    """Gives a list of several views of one image, which is decoded only once. A later transform applies to each view.

    Args:
        chains: For each view, a transform or a list of transforms.
    """

    def __init__(self, chains: Iterable[Transform | list[Transform]]) -> None:
        listed = [Compose(c) if isinstance(c, list) else c for c in chains] if isinstance(chains, Iterable) else chains
        super().__init__("chains", listed)

    def __repr__(self) -> str:
        return f"Views({list(self.transforms)})"

    def _apply(self, value: Sample, roles: Roles) -> Sample:
        if type(value) is ViewList:
            return super()._apply(value, roles)
        plan = value if type(value) is SamplePlan else SamplePlan(value, roles)
        return ViewList(step._apply(plan.copy(), roles) for step in self._steps)
