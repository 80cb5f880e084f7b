"""Where the own state of a Hugging Face `IterableDataset` would lose samples."""

from batchline._context.user_code import Stateful


def _is_theirs(data: object) -> bool:
    return any(kind.__module__ == "datasets.iterable_dataset" for kind in type(data).__mro__)


def state_is_partial(data: object) -> bool:
    """The state leaves out what a shuffle buffer holds, and in a worker it does not load at all."""
    pending = [getattr(data, "_ex_iterable", None)] if _is_theirs(data) else []
    while pending:
        if type(stage := pending.pop()).__name__ == "BufferShuffledExamplesIterable":
            return True
        inner = getattr(stage, "ex_iterable", None)
        pending += getattr(stage, "ex_iterables", ()) if inner is None else [inner]
    return False


def forget_loaded_state(data: Stateful) -> None:
    """Call it once a pass has begun. Otherwise every later pass of that epoch would start from the same state."""
    if _is_theirs(data):
        data.load_state_dict({})
