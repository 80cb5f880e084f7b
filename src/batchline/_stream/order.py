"""The stages that decide which items come, and in what order. Their use of keys is part of the stored order."""

import os
from bisect import bisect_right
from contextlib import ExitStack, closing
from itertools import accumulate, chain, count, islice

import numpy as np

from batchline._errors import EmptyError
from batchline._native.core import mix, permute
from batchline._stream.context import StreamContext, hashes
from batchline._stream.node import END, Items, Node, Stage
from batchline._stream.splits import SplitByNode, SplitByWorker

_SHUFFLE, _MIX = 1, 2


class StageSeed:
    """The seed given, else the loader's, else 0 where ranks must agree, else one drawn when the stage was made."""

    def __init__(self, given: int | None) -> None:
        self.given = given
        self._drawn = int.from_bytes(os.urandom(8))

    def __call__(self, context: StreamContext) -> int:
        if self.given is not None:
            return self.given
        return context.seed if context.seed is not None else 0 if context.dividing_ranks > 1 else self._drawn


class Shuffle(Stage):
    def __init__(self, before: Node, buffer: int, seed: int | None, vary: bool) -> None:
        super().__init__(before)
        self._buffer, self._seed, self._vary = buffer, StageSeed(seed), vary
        self.label = f"shuffle({buffer}, {seed}, {vary})"

    def iterate(self, context: StreamContext) -> Items:
        key = self.key(context, self._seed(context), _SHUFFLE, self._vary)
        with self.items(context) as items:
            held = list(islice(items, self._buffer))
            if len(held) == self._buffer:
                size = np.uint64(self._buffer)
                for place in chain.from_iterable((block % size).tolist() for block in hashes(key)):
                    yield held[place]
                    if (item := next(items, END)) is END:
                        del held[place]
                        break
                    held[place] = item
        if held:
            order = permute(np.arange(len(held), dtype=np.int64), len(held), mix(key, _SHUFFLE))
            held = [held[place] for place in order.tolist()]
        while held:
            yield held.pop()


class CheckEmpty(Stage):
    def __init__(self, before: Node, message: str | None) -> None:
        super().__init__(before)
        self._message = message

    def iterate(self, context: StreamContext) -> Items:
        with self.items(context) as items:
            first = next(items, END)
            complaint = None if first is not END else self._message or self._complaint(context)
            if context.checks is not None:
                context.checks[self.number, context.repetition] = complaint
            elif complaint:
                raise EmptyError(complaint)
            if not complaint:
                yield first
                del first
                yield from items

    def _complaint(self, context: StreamContext) -> str:
        if self.by_node and context.world_size > 1:
            rank = f"rank {context.rank} of {context.world_size}"
            return f"the stream has no items on {rank}; are there fewer shards than ranks?"
        return "the stream has no items"


class Slice(Stage):
    def __init__(self, before: Node, bounds: slice) -> None:
        super().__init__(before)
        self._bounds = bounds
        self.label = f"slice({bounds.start}, {bounds.stop}, {bounds.step})"

    def length_from(self, count: int, context: StreamContext) -> int:
        return len(range(count)[self._bounds])

    def iterate(self, context: StreamContext) -> Items:
        with self.items(context) as items:
            yield from islice(items, self._bounds.start, self._bounds.stop, self._bounds.step)


class Repeat(Stage):
    label = "repeat"

    def __init__(self, before: Node, times: int | None) -> None:
        super().__init__(before)
        self._times = times

    def length_from(self, count: int, context: StreamContext) -> int | None:
        return None if self._times is None else count * self._times

    def iterate(self, context: StreamContext) -> Items:
        counts, endless = context.counts, self._times is None
        for repetition in count() if self._times is None else range(self._times):
            counts.repetitions += endless
            skipped = counts.skipped
            with self.items(context.repeated(repetition)) as items:
                if (first := next(items, END)) is not END:
                    yield first
                    del first
                    yield from items
                elif endless and (repetition or counts.skipped > skipped):
                    cause = ": all were skipped after errors, which were logged" if counts.skipped > skipped else ""
                    raise EmptyError(f"repeat() found no items in repetition {repetition + 1} of its stream{cause}")
                elif endless:
                    return  # a stream that has no items at all


class WithEpoch(Stage):
    label = "with_epoch"

    def __init__(self, before: Node, size: int) -> None:
        super().__init__(before)
        self._size = size

    def length(self, context: StreamContext) -> int:
        return context.dividing_ranks * (
            len(range(context.worker, self._size, context.workers)) if self.by_worker else self._size
        )

    def iterate(self, context: StreamContext) -> Items:
        left = self.length(context)
        for repetition in count():
            if not (before := left):
                return
            with self.items(context.repeated(repetition)) as items:
                for item in islice(items, left):
                    left -= 1
                    yield item
            if left == before:
                who = [f"worker {context.worker} of {context.workers}"] * (self.by_worker and context.workers > 1)
                who += [f"rank {context.rank} of {context.world_size}"] * (self.by_node and context.world_size > 1)
                where = f" for {' on '.join(who)}; each needs at least one shard or item" if who else ""
                raise EmptyError(f"with_epoch({self._size}) has no items to cycle through{where}")


class Mix(Node):
    def __init__(self, parts: list[Node], weights: list[float], seed: int | None) -> None:
        # A part that is not split would come once from each rank or worker.
        if any(part.by_node for part in parts):
            parts = [part if part.by_node else SplitByNode(part) for part in parts]
        if any(part.by_worker for part in parts):
            parts = [part if part.by_worker else SplitByWorker(part) for part in parts]
        super().__init__(*parts)
        self._weights, self._seed = weights, StageSeed(seed)

    def fingerprint(self) -> str:
        return f"mix([{', '.join(part.fingerprint() for part in self.parts)}], {self._weights}, {self._seed.given})"

    def length(self, context: StreamContext) -> int | None:
        lengths = [part.length(context) for part in self.parts]
        return None if None in lengths else sum(filter(None, lengths))

    def iterate(self, context: StreamContext) -> Items:
        blocks = hashes(self.key(context, self._seed(context), _MIX))
        draws = chain.from_iterable(((block >> np.uint64(11)) * 2.0**-53).tolist() for block in blocks)
        with ExitStack() as stack:
            contexts = [context.repeated(mix(_MIX, place)) for place in range(len(self.parts))]
            iterators = [
                stack.enter_context(closing(part.iterate(its))) for part, its in zip(self.parts, contexts, strict=True)
            ]
            weights = list(self._weights)
            while iterators:
                *bounds, total = accumulate(weights)
                for draw in draws:
                    place = bisect_right(bounds, draw * total)
                    if (item := next(iterators[place], END)) is END:
                        del iterators[place], weights[place]
                        break
                    yield item
