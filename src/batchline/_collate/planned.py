"""Work that a transform has left to collation, so that it is done in the batch's memory."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from batchline._types import Batch

Plan = TypeVar("Plan")


class Planned(Generic[Plan]):
    """A field of a sample that is not computed yet. The field's batch is `run` of all the samples' plans."""

    __slots__ = ("plan", "run")

    def __init__(self, run: Callable[[Sequence[Plan]], Batch], plan: Plan) -> None:
        self.run = run
        self.plan = plan
