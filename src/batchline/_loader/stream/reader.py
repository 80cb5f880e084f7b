"""One reading of a stream, cut into a rank's batches. The consumer has one, or else each worker has."""

import copy
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from time import perf_counter
from typing import NamedTuple

from batchline._context.own_globals import OwnGlobals
from batchline._context.running import running
from batchline._context.seeding import seed_globals
from batchline._context.timing import Detail, Probe
from batchline._context.user_code import Stateful, is_stateful
from batchline._errors import StateError
from batchline._loader.position import Position
from batchline._native.core import mix
from batchline._order.partition import RankPartition
from batchline._order.plan import Task, epoch_seed
from batchline._sources.dataset import hooks
from batchline._stream.context import StreamContext, StreamScope
from batchline._stream.hugging_face import forget_loaded_state, state_is_partial
from batchline._stream.node import Items, Node
from batchline._stream.sources import IterableNode
from batchline._types import Sample

_READER, _HOOK = 0x6C616E65, 0x686F6F6B  # part of the stored order
_MOST_ASKED = 256


class OwnState(NamedTuple):
    """What a stream's own `state_dict()` gave once `position` items had been read."""

    position: int
    state: object

    @classmethod
    def take(cls, stream: Stateful, position: int) -> "OwnState":
        return cls(position, copy.deepcopy(stream.state_dict()))


class RawBatch(Task):
    """A task that brings its samples. `checkpoint` is the stream's last own state at or before `end`."""

    __slots__ = ("checkpoint", "origin", "reading", "repeats", "samples")

    def __init__(self, epoch: int, seed: int, first: int, stride: int, samples: list[Sample], origin: range) -> None:
        super().__init__(epoch, seed, first, stride, list(range(len(samples))), 0)
        self.samples = samples
        self.origin = origin  # the samples' positions in the stream, as this reader sees it
        self.checkpoint: OwnState | None = None
        self.repeats = 0
        self.reading: tuple[float, tuple[Detail, ...]] = 0.0, ()  # how long the stream took to give the samples

    def __reduce__(self) -> tuple[object, ...]:
        arguments = self.epoch, self.seed, self.first, self.stride, self.samples, self.origin
        return RawBatch, arguments, (None, {"reading": self.reading, "filler": self.filler})


@dataclass(frozen=True, slots=True)
class Share:
    """Whose samples a reader has. With `own`, the stream is this rank's alone, and `partition` is for one rank."""

    partition: RankPartition
    rank: int
    world_size: int
    own: bool
    worker: int = 0
    workers: int = 1

    def context(self, node: Node) -> StreamContext:
        return StreamContext(
            rank=self.rank,
            world_size=self.world_size,
            worker=self.worker,
            workers=self.workers,
            dividing_ranks=self.partition.world_size,
            presplit=self.own and not node.by_node,
        )

    @property
    def number(self) -> tuple[int, int]:
        """This reader's number among all that have samples of their own, and their count."""
        if not self.own:
            return self.worker, self.workers
        return self.worker * self.world_size + self.rank, self.workers * self.world_size


def stateful_source(node: Node) -> Stateful | None:
    """The stream's source, if it resumes through a state of its own and not by replay."""
    data = node.data if isinstance(node, IterableNode) else None
    return data if is_stateful(data) and not state_is_partial(data) else None


def sources(node: Node) -> list[IterableNode]:
    return [part for part in node.nodes() if isinstance(part, IterableNode)]


class StreamReader:
    """Whoever takes from `batches()` does so within `own_globals`. `own` is a state for the stream to start from."""

    def __init__(self, node: Node, share: Share, start: Position, own: OwnState | None, seeded: bool) -> None:
        self._node, self._share, self._start, self._own = node, share, start.offset, own
        self._stateful = stateful_source(node)
        # Where one item in means one out, a batch's worth may as well cross from the event loop together.
        one_for_one = self._stateful is None and not any(part.label for part in node.nodes())
        self.context = replace(
            share.context(node),
            epoch=start.epoch,
            seed=start.seed,
            seeded=seeded and node.user_code and not node.awaits,  # tasks on a loop share the globals
            ahead=min(share.partition.width, _MOST_ASKED) if one_for_one else 1,
            checks={} if share.workers > 1 else None,
        )
        self._epoch_seed = epoch_seed(start.seed, start.epoch)
        self._key = mix(self._epoch_seed, _READER, share.number[0])
        self._scope = StreamScope(self.context, self._key)
        self.own_globals = OwnGlobals(self._key if self.context.seeded else None)

    def batches(self) -> Generator[RawBatch | None, None, None]:
        """A raw batch for each step, empty where this rank has no share in it; `None` for a step that is replayed."""
        with closing(self.context.runner), closing(self._items()) as items:
            batches, probe = self._cut(items), Probe(self.context.counts.times)
            while True:
                outer, running.scope = running.scope, self._scope
                begun = probe.begin() if (started := perf_counter()) >= probe.due else None
                try:
                    if (raw := next(batches)) is not None:
                        raw.reading = perf_counter() - started, () if begun is None else (probe.end(begun),)
                except StopIteration:
                    return
                finally:
                    running.scope = outer
                yield raw
                del raw

    def _items(self) -> Items:
        self._call_hooks()
        source, own = self._stateful, self._own
        if source is not None and own is not None:
            source.load_state_dict(copy.deepcopy(own.state))
            sources(self._node)[0].was_read = False
        self._reseed(0 if own is None else own.position)
        with closing(self._node.iterate(self.context)) as items:
            first = list(islice(items, 1))
            if source is not None and own is not None:
                forget_loaded_state(source)
            yield from chain(first, items)
        if not first and own is not None and not self._start:
            # The state is from after the last epoch, and this kind of stream has only now finished that.
            yield from self._node.iterate(self.context)

    def _call_hooks(self) -> None:
        context, node = self.context, self._node
        # Where a stage does the splitting, all who share the source must seed it alike.
        key = mix(self._epoch_seed, _HOOK, 0 if node.by_node or node.by_worker else self._share.number[0])
        for number, source in enumerate(sources(node)):
            for set_epoch in hooks(source.data, "set_epoch"):
                set_epoch(context.epoch)
            for seed in hooks(source.data, "seed") if context.seeded or node.awaits else ():
                seed(mix(key, number) >> 32)

    def _reseed(self, position: int) -> None:
        """A stream's own state leaves out our generators, so they start afresh wherever one is taken."""
        if self._stateful is not None:
            self._scope.word = position
            if self.context.seeded:
                seed_globals(mix(self._key, position))

    def _cut(self, items: Iterator[Sample]) -> Iterator[RawBatch | None]:
        partition, start, own = self._share.partition, self._start, self._own
        read = 0 if own is None else own.position
        while read < start:
            skipped = sum(1 for _ in islice(items, min(partition.width, start - read)))
            if not skipped:
                if self._share.own and self._share.world_size > 1:
                    return  # the state is that of a rank with a longer share
                raise StateError(f"the state is at position {start}, but the stream ends after {read}")
            read += skipped
            yield None
        # The last run may borrow from this one, which shows only in what follows.
        lends = partition.world_size > 1 and partition.lends
        held: list[Sample] = []
        while True:
            held += islice(items, partition.width - len(held))
            latest = own
            if len(held) == partition.width:
                if self._stateful is not None:
                    latest = OwnState.take(self._stateful, start + partition.width)
                    self._reseed(latest.position)
                if lends:
                    held += islice(items, partition.world_size)
            total = start + len(held)
            if not partition.runs(start, total):
                return
            stop = partition.stop(start, total)
            if latest is not None and latest.position <= stop:
                own = latest
            yield self._raw_batch(held, start, stop, own)
            held, start = held[stop - start :], stop

    def _raw_batch(self, held: list[Sample], start: int, stop: int, own: OwnState | None) -> RawBatch:
        partition, total = self._share.partition, start + len(held)
        mine = partition.share(start, total)
        number, count = self._share.number
        samples = held[mine.start - start : stop - start : mine.step]
        raw = RawBatch(
            self.context.epoch, self._epoch_seed, mine.start * count + number, mine.step * count, samples, mine
        )
        raw.end, raw.checkpoint, raw.repeats = stop, own, partition.repeats(start, total)
        raw.filler = partition.is_filler(start, total)
        return raw
