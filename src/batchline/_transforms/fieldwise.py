"""The `transform` argument, which may be a list of steps or be given field by field, as one function."""

from collections.abc import Callable, Mapping

from batchline._collate.fieldwise import PerField, Spec, field_names, functions_in
from batchline._collate.tree import rebuild
from batchline._transforms.protocol import Transform, is_batch_transform, planning
from batchline._types import Sample


def as_transform(spec: Spec) -> Transform | None:
    return _compile(spec, plan=False)


def as_planner(spec: Spec) -> Transform | None:
    """The transform with each `BatchTransform` that ends a field's chain left to the default collation, or `None` if
    `spec` has none.
    """
    return _compile(spec, plan=True) if any(map(is_batch_transform, functions_in("transform", spec))) else None


def _compile(spec: Spec, plan: bool) -> Transform | None:
    if spec is None:
        return None
    if callable(spec):
        return planning(spec) if plan else spec
    if isinstance(spec, list):
        steps = [_compile(step, plan and place == len(spec) - 1) for place, step in enumerate(spec)]
        return _Steps([step for step in steps if step is not None])
    return _FieldTransform(spec, lambda part: _compile(part, plan))


def _moves_at_random(function: Transform) -> bool:
    return bool(getattr(function, "_moves_at_random", False))


class _Steps:
    def __init__(self, steps: list[Transform]) -> None:
        self._steps = steps

    def __call__(self, sample: Sample) -> Sample:
        for step in self._steps:
            sample = step(sample)
        return sample


class _FieldTransform(PerField):
    def __init__(
        self, spec: tuple[Spec, ...] | Mapping[Sample, Spec], compile_part: Callable[[Spec], Transform | None]
    ) -> None:
        super().__init__("transform", spec, lambda _, part: compile_part(part))
        parts = enumerate(spec) if isinstance(spec, tuple) else spec.items()
        # The fields that each draw a geometry of their own, until one sample has been looked at.
        self._moved_apart = [key for key, part in parts if any(map(_moves_at_random, functions_in("transform", part)))]

    def __call__(self, sample: Sample) -> Sample:
        keys, values, functions = self._match(sample)
        if len(self._moved_apart) > 1:
            from batchline._transforms.pairs import warn_of_pairs  # only images need what it imports

            named = dict(zip(keys if self._length else field_names(sample, keys), values, strict=True))
            moved, self._moved_apart = self._moved_apart, []
            warn_of_pairs({key: named[key] for key in moved})
        return rebuild(sample, keys, [v if f is None else f(v) for f, v in zip(functions, values, strict=True)])
