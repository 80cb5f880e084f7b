"""What a stream is made of: a tree of nodes, each of which yields items from those of the nodes before it."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import TypeAlias

from batchline._native.core import mix
from batchline._stream.context import StreamContext
from batchline._types import Sample

Items: TypeAlias = Generator[Sample, None, None]

END = object()  # what `next(items, END)` gives past the last item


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
        # It counts by class and is hashed into keys, so stages must not be merged into one class, or split.
        self.number: int = sum(type(node) is type(self) for node in self.nodes())

    def iterate(self, context: StreamContext) -> Items:
        raise NotImplementedError

    def length(self, context: StreamContext) -> int | None:
        """How many items `iterate` gives, if that is known without reading."""
        return None

    def nodes(self) -> Iterator["Node"]:
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += reversed(node.parts)

    def fingerprint(self) -> str:
        return self.label

    def key(self, context: StreamContext, seed: int, purpose: int, vary: bool = True) -> int:
        """Equal on the ranks and workers that have the same items here. It is part of the stored order."""
        place = context.rank if self.by_node else 0, context.worker if self.by_worker else 0
        return mix(seed, purpose, self.number, *place, *((context.epoch, context.repetition) if vary else ()))


class Stage(Node):
    """A node with one node before it."""

    def __init__(self, before: Node, user_code: bool = False, awaits: bool = False) -> None:
        super().__init__(before, user_code=user_code, awaits=awaits)
        self.before = before

    def items(self, context: StreamContext) -> "closing[Items]":
        return closing(self.before.iterate(context))

    def length(self, context: StreamContext) -> int | None:
        count = self.before.length(context)
        return None if count is None else self.length_from(count, context)

    def length_from(self, count: int, context: StreamContext) -> int | None:
        return count

    def fingerprint(self) -> str:
        return ".".join(filter(None, [self.before.fingerprint(), self.label]))
