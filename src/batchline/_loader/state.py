"""The saved state's format."""

import copy
import json
from collections.abc import Mapping
from typing import NamedTuple

from batchline._errors import StateError, integer
from batchline._loader.position import Position
from batchline._types import Sample, StateDict

VERSION = 1
_MOST_CHARACTERS = 400  # of a fingerprint, so that a state stays under 1 KB


class SavedState(NamedTuple):
    """`order` tells this data and order from others. `extra` is the position's checkpoint, as the producer saves it."""

    position: Position
    order: StateDict
    extra: object = None

    def as_dict(self) -> StateDict:
        seed, epoch, offset, _ = self.position
        state = {
            "version": VERSION,
            "seed": seed,
            "epoch": epoch,
            "position": offset,
            "order": copy.deepcopy(self.order),
        }
        return state if self.extra is None else {**state, "extra": self.extra}


def parse(state: object) -> SavedState:
    if not isinstance(state, Mapping):
        raise StateError(f"a state is the dict that state_dict() returns, not {type(state).__name__}")
    if "version" not in state or not {"seed", "position", "order"} & set(state):
        raise StateError(f"this is not a batchline loader's state: its keys are {list(state)!r:.300}")
    try:
        if (version := integer("its version", state["version"], 1)) <= VERSION:
            seed, epoch, offset = (
                integer(f"its {key}", state[key], 0, 2**64 - 1) for key in ("seed", "epoch", "position")
            )
            if not isinstance(state["order"], Mapping):
                raise TypeError(f"its order must be a dict, not {state['order']!r:.200}")
            return SavedState(Position(seed, epoch, offset), plain(dict(state["order"])), state.get("extra"))
    except KeyError as error:
        raise StateError(f"the state is damaged: it has no {error}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise StateError(f"the state is damaged: {error}") from None
    raise StateError(f"the state has version {version}, and this batchline reads up to {VERSION}: upgrade batchline")


def plain(value: object) -> Sample:
    """The value as it would come back from JSON."""

    def convert(item: object) -> object:
        if isinstance(item, Mapping):
            return dict(item)
        if hasattr(item, "tolist"):
            return item.tolist()
        raise TypeError(f"{item!r:.200} is not JSON")

    return json.loads(json.dumps(value, default=convert))


def brief(fingerprint: object) -> object:
    """A fingerprint as JSON, or its digest if it is long."""
    value = plain(fingerprint)
    text = json.dumps(value, sort_keys=True)
    if len(text) <= _MOST_CHARACTERS:
        return value
    import hashlib

    return {"sha256": hashlib.sha256(text.encode()).hexdigest()}


def check_order(saved: StateDict, own: StateDict) -> None:
    """The comparison is strict, so a key that is added to an order would refuse every stored state."""
    if saved != own:
        raise StateError(
            "the state was saved for other data or another order.\n"
            f"  the state's: {json.dumps(saved, sort_keys=True):.1000}\n"
            f"  this loader's: {json.dumps(own, sort_keys=True)}"
        )
