"""Functions that are given field by field, and the `collate_fn` argument as one function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from batchline._collate.default import Path, collate, collate_at, field_name, split
from batchline._collate.tensors import one_kind
from batchline._collate.tree import Key, check_depth, fields, rebuild
from batchline._types import Batch, Sample

Function: TypeAlias = Callable[[Sample], Sample]
# A `transform` or `collate_fn` argument. Only a transform may be a list.
Spec: TypeAlias = "Function | list[Spec] | tuple[Spec, ...] | Mapping[Sample, Spec] | None"


def functions_in(name: str, spec: object, depth: int = 0) -> Iterator[Function]:
    """The functions in a `transform` or `collate_fn` argument, which is checked on the way."""
    check_depth(depth)
    if callable(spec):
        yield spec
    elif isinstance(spec, tuple | Mapping) or (isinstance(spec, list) and name != "collate_fn"):
        for part in spec.values() if isinstance(spec, Mapping) else spec:
            yield from functions_in(name, part, depth + 1)
    elif spec is not None:
        chain = "" if name == "collate_fn" else ", a list of functions"
        raise TypeError(
            f"{name} must be a function{chain}, or a tuple or dict with one for each field, not {spec!r:.200}"
        )


def as_collate(spec: Spec) -> Function:
    function = _collate_part((), spec)
    return collate if function is None else function


def _collate_part(path: Path, spec: Spec) -> Function | None:
    assert not isinstance(spec, list)  # `functions_in` refuses it
    return spec if spec is None or callable(spec) else _FieldCollate(spec, path)


class PerField:
    """A function for each field of a sample, from a tuple or a dict. `name` is the argument that gave them."""

    def __init__(
        self,
        name: str,
        spec: tuple[Spec, ...] | Mapping[Sample, Spec],
        compile_part: Callable[[Key, Spec], Function | None],
    ) -> None:
        self._name = name
        self._length = len(spec) if isinstance(spec, tuple) else None
        parts = enumerate(spec) if isinstance(spec, tuple) else spec.items()
        self._parts = {key: compile_part(key, part) for key, part in parts}

    def _match(self, sample: Sample) -> tuple[Sequence[Key], Sequence[Sample], list[Function | None]]:
        """The sample's keys and values, and the function for each."""
        if self._length is not None:
            if not isinstance(sample, tuple | list) or len(sample) != self._length:
                has = (
                    f"has {len(sample)} fields" if isinstance(sample, tuple | list) else f"is a {type(sample).__name__}"
                )
                raise ValueError(f"{self._name} is a tuple for {self._length} fields, but the sample {has}")
            return range(self._length), sample, list(self._parts.values())
        if (found := fields(sample)) is None:
            raise ValueError(f"{self._name} is a dict of fields, but the sample is a {type(sample).__name__}")
        names = field_names(sample, found[0])
        if missing := [name for name in self._parts if name not in names]:
            raise ValueError(f"{self._name} names the field {missing[0]!r}, but the sample has only {list(names)}")
        return *found, [self._parts.get(name) for name in names]


def field_names(sample: Sample, keys: Sequence[Key]) -> Sequence[Key]:
    """What a user calls the fields: their keys, or a named tuple's names."""
    return getattr(sample, "_fields", keys) if isinstance(sample, tuple) else keys


class _FieldCollate(PerField):
    def __init__(self, spec: tuple[Spec, ...] | Mapping[Sample, Spec], path: Path) -> None:
        super().__init__("collate_fn", spec, lambda key, part: _collate_part((*path, key), part))
        self._path = path

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        functions = self._match(samples[0])[2]
        keys, columns = split(self._path, samples)
        values = []
        for key, column, function in zip(keys, columns, functions, strict=True):
            path = (*self._path, key)
            try:
                values.append(collate_at(path, column) if function is None else function(list(column)))
            except Exception as error:
                if function is not None and not isinstance(function, _FieldCollate):
                    error.add_note(f"in the field {field_name(path)}")
                raise
        batch = rebuild(samples[0], keys, values)
        return batch if self._path else one_kind(batch)
