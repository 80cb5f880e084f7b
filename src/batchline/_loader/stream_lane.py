"""A lane: one reading of a stream, cut into a rank's batches. The consumer has one, or else each worker has."""

import copy
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple

from batchline._context.running import running
from batchline._context.seeding import seed_globals
from batchline._errors import StateError
from batchline._loader.cursor import Mark
from batchline._native.core import mix
from batchline._order.partition import RankPartition
from batchline._order.plan import Task, epoch_seed
from batchline._sources.dataset import hooks
from batchline._stream.hugging_face import forget_loaded_state, state_is_partial
from batchline._stream.node import Flow, Node
from batchline._stream.run import OwnGlobals, Run, RunScope
from batchline._stream.sources import Source, is_stateful

_LANE, _HOOK = 0x6C616E65, 0x686F6F6B  # part of the stored order
_MOST_ASKED = 256


class Saved(NamedTuple):
    """What a stream's own `state_dict()` gave once `position` items had been read."""

    position: int
    state: Any


class Cut(Task):
    """A task that brings its samples. `saved` is the last state of the stream's own at or before `end`."""

    __slots__ = ("origin", "repeats", "samples", "saved")

    def __init__(self, epoch: int, seed: int, first: int, stride: int, samples: list[Any], origin: range) -> None:
        super().__init__(epoch, seed, first, stride, range(len(samples)), 0)
        self.samples = samples
        self.origin = origin  # the samples' positions in their lane
        self.saved: Saved | None = None
        self.repeats = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Cut, (self.epoch, self.seed, self.first, self.stride, self.samples, self.origin)


@dataclass(frozen=True, slots=True)
class Share:
    """Whose samples a lane has. With `own`, the stream is this rank's alone, and `partition` is for one rank."""

    partition: RankPartition
    rank: int
    world_size: int
    own: bool
    worker: int = 0
    workers: int = 1

    def run(self, node: Node) -> Run:
        return Run(
            rank=self.rank,
            world_size=self.world_size,
            worker=self.worker,
            workers=self.workers,
            sharers=self.partition.world_size,
            presplit=self.own and not node.by_node,
        )

    @property
    def lane(self) -> tuple[int, int]:
        """This lane's number among all that have samples of their own, and their count."""
        if not self.own:
            return self.worker, self.workers
        return self.worker * self.world_size + self.rank, self.workers * self.world_size


def stateful_source(node: Node) -> Source | None:
    """The stream's source, if it resumes through a state of its own and not by replay."""
    return node if isinstance(node, Source) and is_stateful(node.data) and not state_is_partial(node.data) else None


def sources(node: Node) -> list[Source]:
    return [part for part in node.nodes() if isinstance(part, Source)]


def snapshot(source: Source, position: int) -> Saved:
    return Saved(position, copy.deepcopy(source.data.state_dict()))


class Lane:
    """Whoever takes from `cuts()` does so within `own_globals`. `saved` is a state for the stream to start from."""

    def __init__(self, node: Node, share: Share, mark: Mark, saved: Saved | None, seeded: bool) -> None:
        self._node, self._share, self._start, self._saved = node, share, mark.position, saved
        self._stateful = stateful_source(node)
        # Where one item in means one out, a batch's worth may as well cross from the event loop together.
        one_for_one = self._stateful is None and not any(part.label for part in node.nodes())
        self.run = replace(
            share.run(node),
            epoch=mark.epoch,
            seed=mark.seed,
            seeded=seeded and node.user_code and not node.awaits,  # tasks on a loop share the globals
            ahead=min(share.partition.width, _MOST_ASKED) if one_for_one else 1,
            checks={} if share.workers > 1 else None,
        )
        self._epoch_seed = epoch_seed(mark.seed, mark.epoch)
        self._key = mix(self._epoch_seed, _LANE, share.lane[0])
        self._scope = RunScope(self.run, self._key)
        self.own_globals = OwnGlobals(self._key if self.run.seeded else None)

    def cuts(self) -> Generator[Cut | None, None, None]:
        """A cut for each step, empty where this rank has no share in it. While replaying, a `None` for each step."""
        with closing(self.run.bridge), closing(self._flow()) as items:
            cuts = self._cuts(items)
            while True:
                outer, running.scope = running.scope, self._scope
                try:
                    cut = next(cuts)
                except StopIteration:
                    return
                finally:
                    running.scope = outer
                yield cut
                del cut

    def _flow(self) -> Flow:
        self._call_hooks()
        source, saved = self._stateful, self._saved
        if source is not None and saved is not None:
            source.data.load_state_dict(copy.deepcopy(saved.state))
            source.was_read = False
        self._reseed(0 if saved is None else saved.position)
        with closing(self._node.flow(self.run)) as items:
            first = list(islice(items, 1))
            if source is not None and saved is not None:
                forget_loaded_state(source.data)
            yield from chain(first, items)
        if not first and saved is not None and not self._start:
            # The state is from after the last epoch, and this kind of stream has only now finished that.
            yield from self._node.flow(self.run)

    def _call_hooks(self) -> None:
        run, node = self.run, self._node
        # Where a stage does the splitting, all who share the source must seed it alike.
        key = mix(self._epoch_seed, _HOOK, 0 if node.by_node or node.by_worker else self._share.lane[0])
        for number, source in enumerate(sources(node)):
            for set_epoch in hooks(source.data, "set_epoch"):
                set_epoch(run.epoch)
            for seed in hooks(source.data, "seed") if run.seeded or node.awaits else ():
                seed(mix(key, number) >> 32)

    def _reseed(self, position: int) -> None:
        """A stream's own state leaves out our generators, so they start afresh wherever one is taken."""
        if self._stateful is not None:
            self._scope.word = position
            if self.run.seeded:
                seed_globals(mix(self._key, position))

    def _cuts(self, items: Iterator[Any]) -> Iterator[Cut | None]:
        partition, start, saved = self._share.partition, self._start, self._saved
        read = 0 if saved is None else saved.position
        while read < start:
            skipped = sum(1 for _ in islice(items, min(partition.width, start - read)))
            if not skipped:
                if self._share.own and self._share.world_size > 1:
                    return  # the state is that of a rank with a longer share
                raise StateError(f"the state is at position {start}, but the stream ends after {read}")
            read += skipped
            yield None
        # The last run may borrow from this one, which shows only in what follows.
        lends = (
            partition.world_size > 1 and partition.batch_size > 1 and partition.even_steps and not partition.drop_last
        )
        held: list[Any] = []
        while True:
            held += islice(items, partition.width - len(held))
            latest = saved
            if len(held) == partition.width:
                if self._stateful is not None:
                    latest = snapshot(self._stateful, start + partition.width)
                    self._reseed(latest.position)
                if lends:
                    held += islice(items, partition.world_size)
            total = start + len(held)
            if not partition.runs(start, total):
                return
            stop = partition.stop(start, total)
            if latest is not None and latest.position <= stop:
                saved = latest
            yield self._cut(held, start, stop, saved)
            held, start = held[stop - start :], stop

    def _cut(self, held: list[Any], start: int, stop: int, saved: Saved | None) -> Cut:
        partition, total = self._share.partition, start + len(held)
        mine = partition.share(start, total)
        lane, lanes = self._share.lane
        samples = held[mine.start - start : stop - start : mine.step]
        cut = Cut(self.run.epoch, self._epoch_seed, mine.start * lanes + lane, mine.step * lanes, samples, mine)
        cut.end, cut.saved, cut.repeats = stop, saved, partition.repeats(start, total)
        return cut
