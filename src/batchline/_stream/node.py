"""What a stream is made of: a tree of nodes, each of which yields items from those of the nodes before it."""

import errno
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, TypeAlias

from batchline._errors import Skip, WorkerError
from batchline._native.core import mix
from batchline._stream.bridge import Cancelled
from batchline._stream.run import Run

Flow: TypeAlias = Generator[Any, None, None]


class Node:
    """It never changes, and keeps nothing of a pass. What it says of itself holds for all nodes before it too."""

    label = ""  # for a saved state, which leaves out the stages that only change items

    def __init__(self, *parts: "Node", user_code: bool = False, awaits: bool = False) -> None:
        self.parts = parts
        self.user_code: bool = user_code or any(part.user_code for part in parts)
        self.awaits: bool = awaits or any(part.awaits for part in parts)
        self.by_node: bool = any(part.by_node for part in parts)
        self.by_worker: bool = any(part.by_worker for part in parts)
        # Parts the random numbers of stages of one kind. Adding a stage of another kind changes none.
        self.number: int = sum(type(node) is type(self) for node in self.nodes())

    def flow(self, run: Run) -> Flow:
        raise NotImplementedError

    def length(self, run: Run) -> int | None:
        """How many items `flow` gives, if that is known without reading."""
        return None

    def nodes(self) -> Iterator["Node"]:
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += reversed(node.parts)

    def fingerprint(self) -> str:
        return self.label

    def key(self, run: Run, seed: int, purpose: int, vary: bool = True) -> int:
        """Equal on the ranks and workers that have the same items here. It is part of the stored order."""
        place = run.rank if self.by_node else 0, run.worker if self.by_worker else 0
        return mix(seed, purpose, self.number, *place, *((run.epoch, run.lap) if vary else ()))


class Stage(Node):
    """A node with one node before it."""

    def __init__(self, before: Node, user_code: bool = False, awaits: bool = False) -> None:
        super().__init__(before, user_code=user_code, awaits=awaits)
        self.before = before

    def items(self, run: Run) -> "closing[Flow]":
        return closing(self.before.flow(run))

    def length(self, run: Run) -> int | None:
        count = self.before.length(run)
        return None if count is None else self.length_from(count, run)

    def length_from(self, count: int, run: Run) -> int | None:
        return count

    def fingerprint(self) -> str:
        return ".".join(filter(None, [self.before.fingerprint(), self.label]))


def pass_over(error: Exception, on_error: str, note: str, lost: str = "an item") -> None:
    """Raise an item's exception with a note, or else log it."""
    if isinstance(error, Skip):
        return
    error.add_note(note)
    # These are no item's fault, and would skip them all.
    general = isinstance(error, Cancelled | ImportError | MemoryError) or (
        isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EMFILE)
    )
    if on_error == "skip" and not general:
        import logging

        logging.getLogger("batchline").warning("skipped %s after %s: %s; %s", lost, type(error).__name__, error, note)
    elif isinstance(error, StopIteration | StopAsyncIteration):
        raise WorkerError(f"{type(error).__name__} was raised {note}") from error
    else:
        raise error
