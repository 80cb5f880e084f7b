"""What is done with samples once they are read."""

from batchline._collate.fieldwise import Spec, as_collate, functions_in
from batchline._collate.tensors import one_kind
from batchline._context.timing import StepTimes
from batchline._context.user_code import runs_user_code
from batchline._transforms.fieldwise import as_planner, as_transform
from batchline._types import Batch, Sample


class Processing:
    """A loader's functions, and its `on_error`. `batched` is false where samples go out one by one."""

    def __init__(
        self, transform: Spec, collate_fn: Spec, batched: bool, on_error: str, batch_transform: Spec = None
    ) -> None:
        self.transform_spec, self.collate_spec, self.batched, self.on_error = transform, collate_fn, batched, on_error
        collates = [function for function in functions_in("collate_fn", collate_fn) if function is not list]
        transforms = [*functions_in("transform", transform), *functions_in("batch_transform", batch_transform)]
        self.user_code = any(map(runs_user_code, transforms + collates))
        self.step_times = times = StepTimes()
        self.batch_transform_spec, self.batch_transform = batch_transform, as_transform(batch_transform, times)
        self.padded_size: int | None = None  # under `pad_last`, what every batch is filled up to
        self.plain = batched and transform is None and collate_fn is None
        self.transform = as_transform(transform, times)
        # The same transform, leaving what it can to collation, which does that for the whole batch at once.
        self.planner = as_planner(transform, times) if batched and collate_fn is None else None
        # Without batches, collate_fn takes the one sample, as in PyTorch.
        self._collate = as_collate(collate_fn) if batched else as_transform(collate_fn)
        self._may_mix_kinds = not batched or callable(collate_fn)

    @property
    def specs(self) -> tuple[Spec, Spec, Spec]:
        return self.transform_spec, self.collate_spec, self.batch_transform_spec

    def with_specs(self, transform: Spec, collate_fn: Spec, batch_transform: Spec) -> "Processing":
        other = Processing(transform, collate_fn, self.batched, self.on_error, batch_transform)
        other.padded_size = self.padded_size
        return other

    def collate(self, samples: list[Sample]) -> Batch:
        given = samples if self.batched else samples[0]
        batch = given if self._collate is None else self._collate(given)
        return one_kind(batch) if self._may_mix_kinds else batch
