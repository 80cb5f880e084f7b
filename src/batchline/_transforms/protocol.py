"""The seam between the loader and a transform that can work on a whole batch at once."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, TypeGuard, TypeVar

from batchline._collate.planned import Planned
from batchline._types import Batch, Sample

Transform: TypeAlias = Callable[[Sample], Sample]
Plan = TypeVar("Plan")


class BatchTransform(Protocol[Plan]):
    """A transform in two halves: `_run([_plan(s) for s in samples])` equals `collate([self(s) for s in samples])`.

    A class takes part by inheriting from this one. The loader uses the halves when the transform comes last in its
    field and there is no `collate_fn`. If they raise, it calls the transform sample by sample to find the bad one.
    """

    @abstractmethod
    def __call__(self, sample: Sample, /) -> Sample:
        """The result for one sample."""

    @abstractmethod
    def _plan(self, sample: Sample, /) -> Plan:
        """Make every random draw, while `rng()` is the sample's. The plan may not share memory that can change."""

    @abstractmethod
    def _run(self, plans: Sequence[Plan], /) -> Batch:
        """Do the work of a whole batch, without the GIL, into memory from `_native.core.empty`."""


def is_batch_transform(function: object) -> TypeGuard[BatchTransform[object]]:
    """False for a subclass with a `__call__` of its own, which the two halves would bypass."""
    classes = type(function).__mro__
    if BatchTransform not in classes:
        return False
    return "_plan" in next(found for found in map(vars, classes) if "__call__" in found or "_plan" in found)


def planning(function: Transform) -> Transform:
    """`function`, changed to leave its work to collation if it can."""
    return _Planner(function) if is_batch_transform(function) else function


class _Planner:
    def __init__(self, transform: BatchTransform[object]) -> None:
        self._transform = transform

    def __call__(self, sample: Sample) -> Planned[object]:
        return Planned(self._transform._run, self._transform._plan(sample))
