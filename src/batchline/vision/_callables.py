"""Other people's callables as steps of a chain. What is planned before one is computed, and planning resumes after."""

import sys
from collections.abc import Iterator

import numpy as np

from batchline._collate.tensors import to_array, to_tensor, torch_module
from batchline._collate.tree import is_tensor
from batchline._formats.images import pillow
from batchline._transforms.inputs import file_bytes, is_picture
from batchline._transforms.protocol import Transform, is_batch_transform
from batchline._transforms.sample_plan import Roles, SamplePlan, pick
from batchline._transforms.steps import Step, ViewList, computed, opened
from batchline._types import Sample

_FROM_PILLOW = {"ToTensor", "PILToTensor"}
_TO_TENSORS = _FROM_PILLOW | {"ToImage", "ToPureTensor"}


def as_step(function: Transform) -> Step:
    if bool(is_batch_transform(function)) and isinstance(function, Step):
        return function
    from_torchvision = any(kind.__module__.startswith("torchvision.") for kind in type(function).__mro__)
    return _TorchvisionStep(function) if from_torchvision else _FunctionStep(function)


class _FunctionStep(Step):
    """The function gets what the chain would return at this point, and so never an image that is still encoded."""

    def __init__(self, function: Transform) -> None:
        self._function = function
        self._moves_at_random = isinstance(function, Step) and function._moves_at_random

    def _apply(self, value: Sample, roles: Roles) -> Sample:
        if roles.image is None:
            return self._function(computed(value if file_bytes(value) is None else opened(value, roles)))
        sample = computed(opened(value, roles))
        try:
            return self._function(sample)
        except Exception as error:
            error.add_note(f"in a Compose with image={roles.image!r}, a function gets and returns the whole sample")
            raise


class _TorchvisionStep(_FunctionStep):
    """torchvision passes over NumPy arrays in silence, so it gets tensors, with masks and boxes marked as such."""

    def __init__(self, function: Transform) -> None:
        super().__init__(function)
        names = set(_class_names(function))
        self._from_pillow, self._to_tensors = bool(names & _FROM_PILLOW), bool(names & _TO_TENSORS)
        self._takes_samples = any(".v2." in kind.__module__ for kind in type(function).__mro__)

    def _apply(self, value: Sample, roles: Roles) -> Sample:
        value = opened(value, roles)
        if type(value) is ViewList:
            return ViewList(self._apply(view, roles) for view in value)
        if type(value) is not SamplePlan:  # a batch, as for MixUp
            return self._function(value)
        tensors, flat = value.image.output == "torch" or self._to_tensors, value.image.flat
        sample = computed(value)
        if roles.image is None:
            return _taken(self._function(self._given(sample)), tensors, flat)

        plan = SamplePlan(sample, Roles(roles.image))
        image = self._given(plan.field(roles.image))
        if not roles.masks and roles.boxes is None:
            return plan.replaced({roles.image: _taken(self._function(image), tensors, flat)})
        if not self._takes_samples:
            raise TypeError(
                f"{self._function!r} would move the image without its masks and boxes: use torchvision's v2"
            )
        marks = sys.modules["torchvision"].tv_tensors
        stacks = [mask.stacked or plan.field(key).ndim == 2 for key, mask in zip(roles.masks, value.masks, strict=True)]
        if not all(stacks):
            raise TypeError(f"{self._function!r} cannot take a mask with its channels last")
        given = {"image": image, "masks": [marks.Mask(to_tensor(plan.field(key))) for key in roles.masks]}
        if roles.boxes is not None:
            boxes = to_tensor(plan.field(roles.boxes))
            given["boxes"] = marks.BoundingBoxes(boxes, format="XYXY", canvas_size=value.image.size)
            given["labels"] = torch_module().arange(len(boxes))  # to learn which boxes it drops
        result = self._function(given)

        changes = {roles.image: _taken(result["image"], tensors, flat)}
        for key, tensor in (*zip(roles.masks, result["masks"], strict=True), (roles.boxes, result.get("boxes"))):
            if key is not None:
                plain = tensor.as_subclass(torch_module().Tensor)
                changes[key] = plain if tensors or is_tensor(plan.field(key)) else to_array(plain)
        for key in roles.labels:
            changes.setdefault(key, pick(plan.field(key), result["labels"].numpy(), tensors))
        return SamplePlan(plan.replaced(changes), roles)  # which clips the boxes

    def _given(self, image: Sample) -> Sample:
        if not isinstance(image, np.ndarray):
            return image
        if self._from_pillow and image.dtype == np.uint8:
            return pillow().fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
        return to_tensor(np.atleast_3d(image)).permute(2, 0, 1)


def _taken(image: Sample, tensor: bool, flat: bool) -> Sample:
    """What torchvision returned, in the form that the chain had before."""
    if not (is_tensor(image) and is_picture(image)):
        return image
    image = image.as_subclass(torch_module().Tensor)
    if tensor:
        return image
    pixels = np.ascontiguousarray(to_array(image.permute(1, 2, 0)))
    return pixels[..., 0] if flat and len(image) == 1 else pixels


def _class_names(transform: object) -> Iterator[str]:
    yield type(transform).__name__
    for part in getattr(transform, "transforms", ()):
        yield from _class_names(part)
