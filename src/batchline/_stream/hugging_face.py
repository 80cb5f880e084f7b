"""Where the own state of a Hugging Face `IterableDataset` would lose samples."""

from typing import Any


def _is_theirs(data: Any) -> bool:
    return any(kind.__module__ == "datasets.iterable_dataset" for kind in type(data).__mro__)


def state_is_partial(data: Any) -> bool:
    """The state leaves out what a shuffle buffer holds, and in a worker it does not load at all."""
    pending: list[Any] = [getattr(data, "_ex_iterable", None)] if _is_theirs(data) else []
    while pending:
        if type(stage := pending.pop()).__name__ == "BufferShuffledExamplesIterable":
            return True
        pending += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", ())
    return False


def forget_loaded_state(data: Any) -> None:
    """Call it once a pass has begun. Otherwise every later pass of that epoch would start from the same state."""
    if _is_theirs(data):
        data.load_state_dict({})
