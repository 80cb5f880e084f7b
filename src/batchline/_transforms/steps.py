"""The base of every image transform: steps add to a plan in Python, and one native call carries a batch's plans out."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from batchline._collate.default import collate
from batchline._collate.planned import Planned
from batchline._context.running import draw_key, keyed, running
from batchline._formats.images import pillow
from batchline._native.core import empty
from batchline._transforms.inputs import is_picture
from batchline._transforms.moves import Job, render
from batchline._transforms.protocol import BatchTransform
from batchline._transforms.sample_plan import Roles, SamplePlan
from batchline._types import Batch, Sample

_ONE_IMAGE = Roles()


class Result(Protocol):
    """An array that is planned but not computed."""

    def detach(self) -> None:
        """Let go of given pixels, which their owner may change before the batch is made."""

    def layout(self) -> tuple[tuple[int, ...], np.dtype, Hashable]:
        """The shape, the type, and whatever else must be equal for results to share a batch."""

    def jobs(self, out: np.ndarray) -> list[Job]:
        """The native work that fills `out`."""

    def finish(self, out: np.ndarray) -> None:
        """Whatever is left to do after the jobs."""

    def wrap(self, out: np.ndarray, batched: bool) -> Sample:
        """What the user gets for one filled array, or for a batch of them."""


class ViewList(list[Sample]):
    """Several views of a sample. A later step applies to each."""


class _Pending(NamedTuple):
    value: Sample  # a `SamplePlan`, a `ViewList`, or what a user's function returned
    results: list[Result]


class Step(BatchTransform[_Pending]):
    """A transform of images. A subclass gives `_change`, or `_apply` if it is made of other steps."""

    _user_code = False
    _moves_at_random = False

    def __init__(self) -> None:
        pillow()  # a missing package should stop the program here, not count as a bad sample later

    def __call__(self, *sample: Sample) -> Sample:
        given = sample[0] if len(sample) == 1 else sample
        if running.scope is not None:
            return computed(self._planned(given))
        with keyed(draw_key()):  # so that the steps share one generator, which is slow to seed
            return computed(self._planned(given))

    def __repr__(self) -> str:
        taken = inspect.signature(type(self)).parameters
        shown = {name: value for name, value in vars(self).items() if name[0] != "_" or name[1:] in taken}
        arguments = (f"{name.lstrip('_')}={value!r}" for name, value in shown.items())
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _change(self, plan: SamplePlan) -> None:
        raise NotImplementedError

    def _apply(self, value: Sample, roles: Roles) -> Sample:
        """The next state of a chain. `value` is as in `_Pending`, or the sample that the chain was given."""
        if type(value) is ViewList:
            return ViewList(self._apply(view, roles) for view in value)
        plan = value if type(value) is SamplePlan else SamplePlan(value, roles)
        self._change(plan)
        return plan

    def _planned(self, sample: Sample) -> Sample:
        return self._apply(sample, _ONE_IMAGE)

    def _plan(self, sample: Sample) -> _Pending:
        value = self._planned(sample)
        results = results_of(value)
        for result in results:
            result.detach()
        return _Pending(value, results)

    def _run(self, plans: Sequence[_Pending]) -> Batch:
        first = plans[0].results
        layouts = [result.layout() for result in first]
        if any([result.layout() for result in plan.results] != layouts for plan in plans):
            return collate(list(map(_compute_one, plans)))  # which joins them if it can, or else says how they differ
        batches = [empty((len(plans), *shape), dtype) for shape, dtype, _ in layouts]
        _fill([(result, batch[row]) for row, plan in enumerate(plans) for result, batch in zip(plan.results, batches)])  # noqa: B905
        wrapped = [result.wrap(batch, True) for result, batch in zip(first, batches, strict=True)]
        if all(type(plan.value) is SamplePlan and plan.value.roles.image is None for plan in plans):
            return wrapped[0]
        fields = [Planned(_always(batch), None) for batch in wrapped]
        return collate([assembled(plan.value, iter(fields)) for plan in plans])


def opened(value: Sample, roles: Roles) -> Sample:
    """A sample that no step has touched, as a plan, so that it comes out decoded like the others."""
    is_plan = type(value) in (SamplePlan, ViewList)
    return SamplePlan(value, roles) if not is_plan and (roles.image is not None or is_picture(value)) else value


def computed(value: Sample) -> Sample:
    """A state of a chain as the user sees it."""
    return _compute_one(_Pending(value, results_of(value)))


def _compute_one(plan: _Pending) -> Sample:
    work = [(result, np.empty(*result.layout()[:2])) for result in plan.results]
    _fill(work)
    return assembled(plan.value, (result.wrap(out, False) for result, out in work))


def results_of(value: Sample) -> list[Result]:
    if type(value) is ViewList:
        return [result for view in value for result in results_of(view)]
    return [*value.results()] if type(value) is SamplePlan else []


def assembled(value: Sample, results: Iterator[Sample]) -> Sample:
    if type(value) is ViewList:
        return [assembled(view, results) for view in value]
    return value.assemble(results) if type(value) is SamplePlan else value


def _fill(work: list[tuple[Result, np.ndarray]]) -> None:
    jobs = [job for result, out in work for job in result.jobs(out)]
    # JPEGs first and in their order, so that no mask comes between two views of one.
    jobs.sort(key=lambda job: not isinstance(job[0], bytes))
    if jobs:
        render(jobs)
    for result, out in work:
        result.finish(out)


def _always(batch: Batch) -> Callable[[Sequence[None]], Batch]:
    return lambda _: batch
