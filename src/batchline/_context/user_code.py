"""Telling the user's objects from ours, and from other libraries' without importing those."""

import sys
from typing import TYPE_CHECKING, Protocol, TypeGuard

if TYPE_CHECKING:
    from jax.sharding import Sharding


class Stateful(Protocol):
    """A user's sampler or stream that keeps a state of its own."""

    def state_dict(self) -> object: ...

    def load_state_dict(self, state: object, /) -> object: ...


def is_stateful(thing: object) -> TypeGuard[Stateful]:
    return callable(getattr(thing, "state_dict", None)) and callable(getattr(thing, "load_state_dict", None))


def length_of(thing: object) -> int | None:
    try:
        return len(thing)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        return None


def is_sharding(device: object) -> "TypeGuard[Sharding]":
    return is_a(device, "jax.sharding", "Sharding")


def is_ours(thing: object) -> bool:
    """Whether batchline defines this function, or this object's very class. A user's subclass is not ours."""
    return str(getattr(thing, "__module__", "")).startswith("batchline.")


def runs_user_code(function: object) -> bool:
    """Whether a transform or collate function may run code that is not ours. Ours set `_user_code = False`."""
    return not is_ours(function) or bool(getattr(function, "_user_code", True))


def is_a(value: object, module: str, name: str) -> bool:
    """Imports nothing: if the library has not been imported, nothing can be an instance of its class."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)
