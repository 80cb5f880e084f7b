"""Transforms and collate functions that are given field by field, as single functions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from batchline._collate.default import Path, collate, collate_at, split
from batchline._collate.tensors import one_kind
from batchline._collate.tree import check_depth, fields, rebuild

Function = Callable[[Any], Any]


def functions_in(name: str, spec: Any, depth: int = 0) -> Iterator[Function]:
    """The functions in a `transform` or `collate_fn` argument, which is checked on the way."""
    check_depth(depth)
    if callable(spec):
        yield spec
    elif isinstance(spec, tuple | Mapping) or (isinstance(spec, list) and name == "transform"):
        for part in spec.values() if isinstance(spec, Mapping) else spec:
            yield from functions_in(name, part, depth + 1)
    elif spec is not None:
        chain = ", a list of functions" if name == "transform" else ""
        raise TypeError(
            f"{name} must be a function{chain}, or a tuple or dict with one for each field, not {spec!r:.200}"
        )


def as_transform(spec: Any, defer: bool = False) -> Function | None:
    """With `defer`, a function that ends a field's chain may leave its work to collation, to write into the batch."""
    if spec is None:
        return None
    if callable(spec):
        return spec._defer if defer and defers(spec) else spec
    if isinstance(spec, list):
        steps = [as_transform(step, defer and place == len(spec) - 1) for place, step in enumerate(spec)]
        return _Chain([step for step in steps if step is not None])
    return _FieldTransform(spec, lambda part: as_transform(part, defer))


def defers(function: Any) -> bool:
    # A subclass with a __call__ of its own must not be bypassed.
    owner = next(
        (kind for kind in type(function).__mro__ if "__call__" in vars(kind) or "_defer" in vars(kind)), object
    )
    return "_defer" in vars(owner)


def as_collate(spec: Any) -> Function:
    return collate if spec is None else spec if callable(spec) else _FieldCollate(spec, ())


class _Chain:
    def __init__(self, steps: list[Function]) -> None:
        self._steps = steps

    def __call__(self, sample: Any) -> Any:
        for step in self._steps:
            sample = step(sample)
        return sample


class _PerField:
    _name: str

    def __init__(self, spec: Any) -> None:
        self._length = len(spec) if isinstance(spec, tuple) else None
        self._parts: dict[Any, Any] = dict(enumerate(spec) if isinstance(spec, tuple) else spec)

    def _match(self, sample: Any) -> tuple[Sequence[Any], Sequence[Any], list[Any]]:
        """The sample's keys and values, and the function for each."""
        found = fields(sample)
        if self._length is not None:
            if not isinstance(sample, tuple | list) or len(sample) != self._length:
                has = (
                    f"has {len(sample)} fields" if isinstance(sample, tuple | list) else f"is a {type(sample).__name__}"
                )
                raise ValueError(f"{self._name} is a tuple for {self._length} fields, but the sample {has}")
            return range(self._length), sample, list(self._parts.values())
        if found is None:
            raise ValueError(f"{self._name} is a dict of fields, but the sample is a {type(sample).__name__}")
        names = getattr(sample, "_fields", found[0]) if isinstance(sample, tuple) else found[0]
        if missing := [name for name in self._parts if name not in names]:
            raise ValueError(f"{self._name} names the field {missing[0]!r}, but the sample has only {list(names)}")
        return *found, [self._parts.get(name) for name in names]


class _FieldTransform(_PerField):
    _name = "transform"

    def __init__(self, spec: Any, compile_part: Callable[[Any], Function | None]) -> None:
        super().__init__(spec)
        self._parts = {key: compile_part(part) for key, part in self._parts.items()}

    def __call__(self, sample: Any) -> Any:
        keys, values, functions = self._match(sample)
        return rebuild(sample, keys, [v if f is None else f(v) for f, v in zip(functions, values, strict=True)])


class _FieldCollate(_PerField):
    _name = "collate_fn"

    def __init__(self, spec: Any, path: Path) -> None:
        super().__init__(spec)
        self._path = path
        for key, part in self._parts.items():
            if part is not None and not callable(part):
                self._parts[key] = _FieldCollate(part, (*path, key))

    def __call__(self, samples: Sequence[Any]) -> Any:
        functions = self._match(samples[0])[2]
        keys, columns = split(self._path, samples)
        values = []
        for key, column, function in zip(keys, columns, functions, strict=True):
            path = (*self._path, key)
            try:
                values.append(collate_at(path, column) if function is None else function(list(column)))
            except Exception as error:
                if function is not None and not isinstance(function, _FieldCollate):
                    error.add_note("in the field sample" + "".join(f"[{part!r}]" for part in path))
                raise
        batch = rebuild(samples[0], keys, values)
        return batch if self._path else one_kind(batch)
