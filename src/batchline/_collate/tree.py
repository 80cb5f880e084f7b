"""The containers that samples and batches are made of."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import TypeAlias

import numpy as np

from batchline._types import Sample

# What names a field: a position, a mapping's key or an attribute's name.
Key: TypeAlias = Hashable

MOST_LEVELS = 64

_PLAIN = frozenset((str, bytes, int, float, bool, complex, type(None)))


def is_tensor(value: object) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and isinstance(value, tensor)


def fields(value: Sample) -> tuple[Sequence[Key], Sequence[Sample]] | None:
    """A container's keys and values, or `None` for a leaf."""
    if isinstance(value, (tuple, list)):
        return range(len(value)), value
    if isinstance(value, (dict, Mapping)):
        return list(value), list(value.values())
    if hasattr(type(value), "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(value)]
        return names, [getattr(value, name) for name in names]
    return None


def rebuild(like: Sample, keys: Sequence[Key], values: list[Sample]) -> Sample:
    """A container of the type of `like`, with new values under its keys."""
    kind = type(like)
    if kind is list:
        return values
    if kind is tuple:
        return tuple(values)
    if kind is dict:
        return dict(zip(keys, values, strict=True))
    if isinstance(like, tuple | list):
        try:
            # Past a named tuple's own __new__, whose checks and arguments are for one sample.
            return tuple.__new__(kind, values) if hasattr(like, "_fields") else kind(values)
        except TypeError:
            return tuple(values) if isinstance(like, tuple) else values
    if isinstance(like, MutableMapping):
        return _rebuild_mutable(like, dict(zip(keys, values, strict=True)))
    if isinstance(like, Mapping):
        items = dict(zip(keys, values, strict=True))
        try:
            return kind(items)
        except TypeError:
            return items
    clone = copy.copy(like)
    for name, value in zip(keys, values, strict=True):
        object.__setattr__(clone, str(name), value)
    return clone


def _rebuild_mutable(like: MutableMapping[Key, Sample], items: dict[Key, Sample]) -> Sample:
    # A copy keeps what a constructor cannot know: a defaultdict's factory, a tokenizer's encodings. A mapping that
    # only wraps a dict would share it with its copy, and writing to that would change the sample.
    clone = copy.copy(like)
    if getattr(like, "__dict__", None) is like:  # its keys are its attributes
        clone.__dict__ = clone  # type: ignore[assignment]
        clone.update(items)
        return clone
    state = getattr(clone, "__dict__", None)
    if state is None and not isinstance(clone, dict) and not hasattr(clone, "__copy__"):
        try:
            return type(like)(items)  # type: ignore[call-arg]
        except TypeError:
            return items
    for name, value in list((state or {}).items()):
        if isinstance(value, dict | list) and value is not like:
            vars(clone)[name] = copy.copy(value)
    for key, value in items.items():
        clone[key] = value
    return clone


def map_leaves(function: Callable[[Sample], Sample], value: Sample, depth: int = 0) -> Sample:
    """Apply `function` to every leaf but plain numbers and text. A container in which nothing changed is kept."""
    kind = type(value)
    if kind is np.ndarray or kind.__name__ == "Tensor":
        return function(value)
    if kind in _PLAIN or (kind is list and _PLAIN.issuperset(map(type, value))):
        return value
    # A tuple that can move itself, such as a PackedSequence, knows which of its fields must stay behind.
    if (found := fields(value)) is None or (isinstance(value, tuple) and callable(getattr(kind, "to", None))):
        return function(value)
    check_depth(depth)
    mapped = [map_leaves(function, item, depth + 1) for item in found[1]]
    for new, old in zip(mapped, found[1], strict=True):
        if new is not old:
            return rebuild(value, found[0], mapped)
    return value


def leaves(value: Sample) -> list[Sample]:
    """What `map_leaves` visits."""
    found: list[Sample] = []

    def note(leaf: Sample) -> Sample:
        found.append(leaf)
        return leaf

    map_leaves(note, value)
    return found


def copied(value: Sample, depth: int = 0) -> Sample:
    """A deep copy, made quickly for what samples usually hold. What cannot be copied is shared."""
    kind = type(value)
    if kind in _PLAIN or depth >= MOST_LEVELS:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy("K")
    if kind is tuple or kind is list:
        return kind([item if type(item) in _PLAIN else copied(item, depth + 1) for item in value])
    if kind is dict:
        return {key: item if type(item) in _PLAIN else copied(item, depth + 1) for key, item in value.items()}
    if is_tensor(value):
        return value.clone()  # deepcopy would take the whole storage behind a view
    if (found := fields(value)) is not None:
        return rebuild(value, found[0], [copied(item, depth + 1) for item in found[1]])
    try:
        return copy.deepcopy(value)
    except Exception:
        return value


def check_depth(depth: int) -> None:
    if depth >= MOST_LEVELS:
        raise ValueError(f"a sample is nested more than {MOST_LEVELS} levels deep, or contains itself")
