"""The stages that reshape samples: their fields, and batches of them."""

import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import islice

import numpy as np

from batchline._collate.fieldwise import Spec, as_collate, functions_in
from batchline._collate.tree import check_depth, fields, is_tensor, rebuild
from batchline._context.user_code import runs_user_code
from batchline._formats.codecs import Choice, pick
from batchline._io.locations import shown
from batchline._stream.calls import note
from batchline._stream.context import StreamContext
from batchline._stream.node import Items, Node, Stage
from batchline._stream.skipping import StageErrors
from batchline._types import Batch, Sample


class FieldStage(Stage):
    """Applies one of our own functions to samples that are mappings."""

    def __init__(self, before: Node, name: str, function: Callable[[Sample], Sample], on_error: str) -> None:
        super().__init__(before)
        self._name, self._function, self._on_error = name, function, on_error

    def length_from(self, count: int, context: StreamContext) -> int | None:
        return None if self._on_error == "skip" else count

    def iterate(self, context: StreamContext) -> Items:
        function, errors = self._function, StageErrors(self._on_error, context)
        with self.items(context) as items:
            for number, item in enumerate(items):
                if type(item) is not dict and not isinstance(item, Mapping):
                    hint = "; shard URLs need read_tars() first" if isinstance(item, str) else ""
                    raise TypeError(f"{self._name}() takes dicts, but item {number} is a {type(item).__name__}{hint}")
                try:
                    result = function(item)
                except Exception as error:
                    errors.handle(error, number, note(self._name, number, None))
                else:
                    yield result


def as_tuple(choices: tuple[Choice, ...], sample: Mapping[str, Sample]) -> tuple[Sample, ...]:
    return tuple([pick(sample, choice) for choice in choices])


def renamed(choices: dict[str, Choice], old: frozenset[str], sample: Mapping[str, Sample]) -> dict[str, Sample]:
    kept = {name: value for name, value in sample.items() if name not in old}
    return kept | {name: pick(sample, choice) for name, choice in choices.items()}


class Batched(Stage):
    def __init__(self, before: Node, size: int, collate_fn: Spec, drop_last: bool) -> None:
        functions = [function for function in functions_in("collate_fn", collate_fn) if function is not list]
        super().__init__(before, any(map(runs_user_code, functions)))
        self._size, self._collate, self._drop_last = size, as_collate(collate_fn), drop_last
        self._by_default = collate_fn is None
        self.label = f"batched({size}, {drop_last})"

    def length_from(self, count: int, context: StreamContext) -> int:
        return count // self._size if self._drop_last else -(-count // self._size)

    def iterate(self, context: StreamContext) -> Items:
        with self.items(context) as items:
            start = 0
            while len(samples := list(islice(items, self._size))) >= (self._size if self._drop_last else 1):
                try:
                    batch = self._collate(samples)
                except Exception as error:
                    where = f"in batched(), at the batch that starts with item {start} of the stream"
                    StageErrors("raise", context).handle(error, None, where)
                else:
                    yield _marked(batch, samples[0]) if self._by_default else batch
                start += self._size


class FieldList(list[Sample]):
    """A list in a batch that has an entry for each field, and so is not to be taken for a list of samples."""


def _marked(batch: Batch, sample: Sample) -> Sample:
    """The batch with a `FieldList` wherever the samples' lists were collated entry by entry."""
    if (columns := fields(batch)) is None or (values := fields(sample)) is None:
        return batch
    marked = list(map(_marked, columns[1], values[1]))
    if type(batch) is list:
        return FieldList(marked)
    return batch if all(map(operator.is_, marked, columns[1])) else rebuild(batch, columns[0], marked)


class Unbatched(Stage):
    label = "unbatched"

    def length(self, context: StreamContext) -> None:
        return None

    def iterate(self, context: StreamContext) -> Items:
        with self.items(context) as batches:
            for number, batch in enumerate(batches):
                try:
                    samples = _rows(batch, 0)
                except (TypeError, ValueError) as error:
                    error.add_note(note("unbatched", number, None))
                    raise
                yield from samples


def _rows(batch: Batch, depth: int) -> Sequence[Sample]:
    """A list or array has a value for each sample; any other container has a field in each place."""
    if isinstance(batch, FieldList):
        return list(map(list, _rows(tuple(batch), depth)))
    if isinstance(batch, list) or ((isinstance(batch, np.ndarray) or is_tensor(batch)) and batch.ndim):
        return list(batch)
    if (found := fields(batch)) is None:
        raise TypeError(f"a batch is made of arrays and lists with a value for each sample, not of {shown(batch)}")
    check_depth(depth)
    keys, columns = found[0], [_rows(value, depth + 1) for value in found[1]]
    if len(set(map(len, columns))) > 1:
        raise ValueError(f"a batch's fields differ in length: {dict(zip(keys, map(len, columns), strict=True))}")
    return [rebuild(batch, keys, list(values)) for values in zip(*columns, strict=True)]
