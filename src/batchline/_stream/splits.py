"""The stages that divide a stream among ranks and workers. Their use of keys is part of the stored order."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from time import perf_counter

from batchline._context.own_globals import OwnGlobals
from batchline._context.running import running
from batchline._stream.context import StreamContext, StreamScope
from batchline._stream.node import Items, Node, Stage
from batchline._types import Sample

_BY_NODE, _BY_WORKER = 3, 4


class _Split(Stage):
    def share(self, context: StreamContext, first: int, step: int, purpose: int) -> Items:
        with self.items(context) as items:
            mine = islice(items, first, None, step)
            if context.seed is None or not self.before.user_code:
                yield from mine
            else:
                yield from _agreed(mine, context, self.before.key(context, context.seed, purpose))


def _agreed(items: Iterator[Sample], context: StreamContext, key: int) -> Items:
    """The items, made with random numbers that do not depend on what later stages draw, since all shares must agree.

    Changing the global generators is slow, so items that come quickly are taken together.
    """
    own_globals, scope = OwnGlobals(key if context.seeded else None), StreamScope(context, key)
    more = True
    while more:
        taken, failure, more = [], None, False
        outer, running.scope = running.scope, scope
        try:
            with own_globals:
                deadline = perf_counter() + 0.001 * context.seeded
                for item in items:
                    taken.append(item)
                    if more := len(taken) == 256 or perf_counter() >= deadline:
                        break
        except Exception as error:
            failure = error
        finally:
            running.scope = outer
        yield from taken
        if failure is not None:
            raise failure


class SplitByNode(_Split):
    label = "split_by_node"

    def __init__(self, before: Node) -> None:
        super().__init__(before)
        self.by_node = True

    def length(self, context: StreamContext) -> int | None:
        total = self.before.length(replace(context, dividing_ranks=context.world_size))
        return None if total is None else len(range(context.rank, total, context.world_size))

    def iterate(self, context: StreamContext) -> Items:
        if context.dividing_ranks > 1:
            raise ValueError(
                "split_by_node() is used within a dataset that is itself split over the ranks, which would lose most "
                "of the data: give the loader presplit=True"
            )
        return self.share(
            replace(context, dividing_ranks=context.world_size), context.rank, context.world_size, _BY_NODE
        )


class SplitByWorker(_Split):
    label = "split_by_worker"

    def __init__(self, before: Node) -> None:
        super().__init__(before)
        self.by_worker = True

    def length_from(self, count: int, context: StreamContext) -> int:
        return len(range(context.worker, count, context.workers))

    def iterate(self, context: StreamContext) -> Items:
        return self.share(context, context.worker, context.workers, _BY_WORKER)


class SingleNodeOnly(Stage):
    def iterate(self, context: StreamContext) -> Items:
        if context.world_size > 1:
            raise ValueError(
                f"the stream is marked single_node_only(), but this is rank {context.rank} of {context.world_size}: "
                "use split_by_node() in its place to give each rank its share"
            )
        return self.before.iterate(context)
