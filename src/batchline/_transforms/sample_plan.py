"""An image with its masks and boxes, moved as one."""

import copy
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from batchline._collate.fieldwise import field_names
from batchline._collate.tensors import to_tensor
from batchline._collate.tree import Key, fields, is_tensor, rebuild
from batchline._transforms.annotations import Boxes, MaskPlan
from batchline._transforms.geometry import Box, centered
from batchline._transforms.image_plan import ImagePlan
from batchline._transforms.inputs import is_picture, picture
from batchline._transforms.moves import Background, Matrix
from batchline._types import Sample

_BLACK = Background()


class Roles(NamedTuple):
    """Which fields of a sample are what. With no `image`, the sample itself is the image."""

    image: Key | None = None
    masks: tuple[Key, ...] = ()
    boxes: Key | None = None
    labels: tuple[Key, ...] = ()
    exif: bool = False


class SamplePlan:
    """What is to be done to one sample. Every move goes to the image, the masks and the boxes alike."""

    def __init__(self, sample: Sample, roles: Roles) -> None:
        self.roles, self._sample = roles, sample
        self.masks: list[MaskPlan] = []
        self.boxes: Boxes | None = None
        value = sample if roles.image is None else self.field(roles.image)
        if roles.image is not None and not is_picture(value):
            raise TypeError(f"the field {roles.image!r} should hold the image, but it is {value!r:.80}")
        found = picture(value, roles.exif)
        pixel_tensor = not isinstance(value, (bytes, np.ndarray)) and is_tensor(value) and value.ndim > 1
        flat = not isinstance(value, np.ndarray) or value.ndim == 2
        self.image = ImagePlan(found, "torch" if pixel_tensor else "numpy", flat)
        self.image.bfloat16 = pixel_tensor and str(value.dtype) == "torch.bfloat16"
        size = found.height, found.width
        for key in roles.masks:
            self.masks.append(MaskPlan(self.field(key), repr(key), size, roles.exif))
        if roles.boxes is not None:
            self.boxes = Boxes(self.field(roles.boxes), repr(roles.boxes), size)
            for key in roles.labels:
                _check_labels(self.field(key), key, self.boxes.count)

    def _place(self, key: Key) -> int:
        if (found := fields(self._sample)) is None:
            raise TypeError(f"Compose names the field {key!r}, but the sample is a {type(self._sample).__name__}")
        names = field_names(self._sample, found[0])
        if key in names:
            return names.index(key)
        if isinstance(self._sample, tuple | list) and isinstance(key, int) and -len(names) <= key < len(names):
            return key
        raise ValueError(f"Compose names the field {key!r}, but the sample has only the fields {list(names)}")

    def field(self, key: Key) -> Sample:
        place, found = self._place(key), fields(self._sample)
        assert found is not None
        return found[1][place]

    def _parts(self) -> list[ImagePlan | MaskPlan | Boxes]:
        return [self.image, *self.masks] if self.boxes is None else [self.image, *self.masks, self.boxes]

    def copy(self) -> Self:
        other = copy.copy(self)
        other.image, other.masks = self.image.copy(), [mask.copy() for mask in self.masks]
        other.boxes = self.boxes and self.boxes.copy()
        return other

    def crop(self, box: Box, border: int = 0, background: Background = _BLACK) -> None:
        """Show `box`, with padding where it sticks out."""
        height, width = self.image.size
        inside = 0 <= box.top <= height - box.height and 0 <= box.left <= width - box.width
        for part in self._parts():
            if inside:
                part.crop(box)
            else:
                part.pad(box, border, background)

    def crop_middle(self, height: int, width: int) -> None:
        top, left = map(centered, self.image.size, (height, width))
        self.crop(Box(top, left, height, width))

    def flip(self, vertically: bool) -> None:
        for part in self._parts():
            part.flip(vertically)

    def resize(self, height: int, width: int, interpolation: int) -> None:
        for part in self._parts():
            part.resize(height, width, interpolation)

    def warp(self, matrix: Matrix, interpolation: int, background: Background) -> None:
        for part in self._parts():
            part.warp(matrix, interpolation, background)

    def give_tensors(self) -> None:
        self.image.output = "torch"
        for part in (*self.masks, self.boxes):
            if part is not None:
                part.tensor = True

    def results(self) -> list[ImagePlan | MaskPlan]:
        """The arrays to compute. Call it once, when planning is over."""
        if self.boxes is not None and len(self.boxes.kept) < self.boxes.count:
            for mask in self.masks:
                if mask.stacked and len(mask) == self.boxes.count:  # one for each box
                    mask.keep(self.boxes.kept)
        return [self.image, *self.masks]

    def assemble(self, computed: Iterator[Sample]) -> Sample:
        """The sample, given the values of its `results`."""
        roles = self.roles
        if roles.image is None:
            return next(computed)
        changes = {key: next(computed) for key in (roles.image, *roles.masks)}
        if self.boxes is not None:
            changes[roles.boxes] = self.boxes.result()
            for key in roles.labels:
                if key not in changes:
                    changes[key] = pick(self.field(key), self.boxes.kept, self.boxes.tensor)
        return self.replaced(changes)

    def replaced(self, changes: dict[Key, Sample]) -> Sample:
        """The sample as it was given, but for these fields."""
        found = fields(self._sample)
        assert found is not None
        values = list(found[1])
        for key, value in changes.items():
            values[self._place(key)] = value
        return rebuild(self._sample, found[0], values)


def pick(labels: Sample, kept: np.ndarray, tensor: bool) -> Sample:
    if isinstance(labels, list | tuple):
        return type(labels)(labels[place] for place in kept.tolist())
    return to_tensor(labels[kept]) if tensor else labels[kept]


def _check_labels(labels: Sample, key: Key, count: int) -> None:
    listed = isinstance(labels, list | tuple) or ((isinstance(labels, np.ndarray) or is_tensor(labels)) and labels.ndim)
    if not listed or len(labels) != count:
        found = f"it has {len(labels)}" if listed else f"it is {labels!r:.80}"
        raise ValueError(f"the field {key!r} must have an entry for each of the {count} boxes, but {found}")
