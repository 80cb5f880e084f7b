"""The `transform` argument, which may be a list of steps or be given field by field, as one function."""

from array import array
from collections.abc import Callable, Mapping

from batchline._collate.fieldwise import PerField, Spec, field_names, functions_in
from batchline._collate.tree import rebuild
from batchline._context.timing import StepTimes, name_of
from batchline._native.core import run_steps
from batchline._transforms.protocol import Transform, is_batch_transform, planning
from batchline._types import Sample


def as_transform(spec: Spec, times: StepTimes | None = None) -> Transform | None:
    """With `times`, the functions are timed there, unless there is only one."""
    return _compile(spec, False, None if callable(spec) else times)


def as_planner(spec: Spec, times: StepTimes | None = None) -> Transform | None:
    """The transform with each `BatchTransform` that ends a field's chain left to the default collation, or `None` if
    `spec` has none.
    """
    if not any(map(is_batch_transform, functions_in("transform", spec))):
        return None
    return _compile(spec, True, None if callable(spec) else times)


def _compile(spec: Spec, plan: bool, times: StepTimes | None) -> Transform | None:
    if spec is None:
        return None
    if callable(spec) and times is None:
        return planning(spec) if plan else spec
    if not (callable(spec) or isinstance(spec, list)):
        return _FieldTransform(spec, lambda part: _compile(part, plan, times))
    steps: list[Transform] = []
    names = []
    for place, step in enumerate(chain := spec if isinstance(spec, list) else [spec]):
        if (
            function := _compile(step, plan and place == len(chain) - 1, None if callable(step) else times)
        ) is not None:
            steps.append(function)
            names.append(f"its step {name_of(step)}" if callable(step) else "")
    return _Steps(tuple(steps), (times or StepTimes()).cells(names))


def _moves_at_random(function: Transform) -> bool:
    return bool(getattr(function, "_moves_at_random", False))


class _Steps:
    def __init__(self, steps: tuple[Transform, ...], seconds: "array[float]") -> None:
        self._steps, self._seconds = steps, seconds

    def __call__(self, sample: Sample) -> Sample:
        return run_steps(self._steps, self._seconds, sample)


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
