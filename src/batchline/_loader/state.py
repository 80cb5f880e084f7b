"""The saved state's format."""

import copy
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from batchline._errors import StateError, integer
from batchline._loader.cursor import Mark

VERSION = 1
_MOST_CHARACTERS = 400  # of a fingerprint, so that a state stays under 1 KB


class State(NamedTuple):
    mark: Mark
    order: dict[str, Any]
    extra: Any = None

    def as_dict(self) -> dict[str, Any]:
        state = {"version": VERSION, **self.mark._asdict(), "order": copy.deepcopy(self.order)}
        return state if self.extra is None else {**state, "extra": self.extra}


def parse(state: Any) -> State:
    if not isinstance(state, Mapping):
        raise StateError(f"a state is the dict that state_dict() returns, not {type(state).__name__}")
    if "version" not in state or not {"seed", "position", "order"} & set(state):
        raise StateError(f"this is not a batchline loader's state: its keys are {list(state)!r:.300}")
    try:
        if (version := integer("its version", state["version"], 1)) <= VERSION:
            mark = Mark(*(integer(f"its {key}", state[key], 0, 2**64 - 1) for key in Mark._fields))
            if not isinstance(state["order"], Mapping):
                raise TypeError(f"its order must be a dict, not {state['order']!r:.200}")
            return State(mark, plain(dict(state["order"])), state.get("extra"))
    except KeyError as error:
        raise StateError(f"the state is damaged: it has no {error}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise StateError(f"the state is damaged: {error}") from None
    raise StateError(f"the state has version {version}, and this batchline reads up to {VERSION}: upgrade batchline")


def plain(value: Any) -> Any:
    """The value as it would come back from JSON."""

    def convert(item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item)
        if hasattr(item, "tolist"):
            return item.tolist()
        raise TypeError(f"{item!r:.200} is not JSON")

    return json.loads(json.dumps(value, default=convert))


def brief(fingerprint: Any) -> Any:
    """A fingerprint as JSON, or its digest if it is long."""
    value = plain(fingerprint)
    text = json.dumps(value, sort_keys=True)
    if len(text) <= _MOST_CHARACTERS:
        return value
    import hashlib

    return {"sha256": hashlib.sha256(text.encode()).hexdigest()}


def check_order(saved: dict[str, Any], own: dict[str, Any]) -> None:
    if saved != own:
        raise StateError(
            "the state was saved for other data or another order.\n"
            f"  the state's: {json.dumps(saved, sort_keys=True):.1000}\n"
            f"  this loader's: {json.dumps(own, sort_keys=True)}"
        )
