"""The stages that divide a stream among ranks and workers. Their use of keys is part of the stored order."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from time import perf_counter
from typing import Any

from batchline._context.running import running
from batchline._stream.node import Flow, Node, Stage
from batchline._stream.run import OwnGlobals, Run, RunScope

_BY_NODE, _BY_WORKER = 3, 4


class _Split(Stage):
    def share(self, run: Run, first: int, step: int, purpose: int) -> Flow:
        with self.items(run) as items:
            mine = islice(items, first, None, step)
            if run.seed is None or not self.before.user_code:
                yield from mine
            else:
                yield from _agreed(mine, run, self.before.key(run, run.seed, purpose))


def _agreed(items: Iterator[Any], run: Run, key: int) -> Flow:
    """The items, made with random numbers that do not depend on what later stages draw, since all sharers must agree.

    Changing the global generators is slow, so items that come quickly are taken together.
    """
    own_globals, scope = OwnGlobals(key if run.seeded else None), RunScope(run, key)
    more = True
    while more:
        taken, failure, more = [], None, False
        outer, running.scope = running.scope, scope
        try:
            with own_globals:
                deadline = perf_counter() + 0.001 * run.seeded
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

    def length(self, run: Run) -> int | None:
        total = self.before.length(replace(run, sharers=run.world_size))
        return None if total is None else len(range(run.rank, total, run.world_size))

    def flow(self, run: Run) -> Flow:
        if run.sharers > 1:
            raise ValueError(
                "split_by_node() is used within a dataset that is itself split over the ranks, which would lose most "
                "of the data: give the loader presplit=True"
            )
        return self.share(replace(run, sharers=run.world_size), run.rank, run.world_size, _BY_NODE)


class SplitByWorker(_Split):
    label = "split_by_worker"

    def __init__(self, before: Node) -> None:
        super().__init__(before)
        self.by_worker = True

    def length_from(self, count: int, run: Run) -> int:
        return len(range(run.worker, count, run.workers))

    def flow(self, run: Run) -> Flow:
        return self.share(run, run.worker, run.workers, _BY_WORKER)


class SingleNodeOnly(Stage):
    def flow(self, run: Run) -> Flow:
        if run.world_size > 1:
            raise ValueError(
                f"the stream is marked single_node_only(), but this is rank {run.rank} of {run.world_size}: "
                "use split_by_node() in its place to give each rank its share"
            )
        return self.before.flow(run)
