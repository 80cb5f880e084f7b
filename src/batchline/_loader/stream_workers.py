"""The feed of a stream that splits itself by worker: each worker reads a lane, and they take turns."""

import copy
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from batchline._context.running import running
from batchline._errors import EmptyError, StateError, integer
from batchline._loader.cursor import Mark, Progress
from batchline._loader.job import Loaded, Processing
from batchline._loader.options import settled
from batchline._loader.state import State, check_order
from batchline._loader.stream_job import CutJob
from batchline._loader.stream_lane import Cut, Lane, Saved, Share
from batchline._loader.stream_spec import StreamSpec
from batchline._native.core import swap_allocator
from batchline._order.partition import RankPartition
from batchline._order.plan import warn_of_repeats
from batchline._workers.failure import Failure
from batchline._workers.manager import WorkerLease
from batchline._workers.protocol import WorkerConfig


class Place(NamedTuple):
    """How many batches a lane has given, and the stream's last own state by then."""

    batches: int = 0
    saved: Saved | None = None


@dataclass(slots=True)
class Turn:
    """Asks a worker for the batch of this number. It has all that a new worker needs to get there."""

    worker: int
    number: int
    token: bytes  # tells passes apart
    mark: Mark
    share: Share
    saved: Saved | None
    wanted: bool  # or else it is replayed: only read


class Reply(NamedTuple):
    result: Loaded | Failure | None  # `None` where there is nothing to hand over
    saved: Saved | None
    repeats: int


class Ended(NamedTuple):
    checks: dict[tuple[int, int], str | None]


class Step(NamedTuple):
    """What the pass is given in place of a task. Positions count steps here."""

    worker: int
    number: int
    end: int
    places: tuple[Place, ...]
    stride: int = 1


class _OpenLane:
    def __init__(self, job: "LaneJob", turn: Turn) -> None:
        self.token = turn.token
        start = 0 if turn.saved is None else turn.saved.position
        self.number = start // turn.share.partition.width
        share = replace(turn.share, worker=turn.worker)
        self.lane = Lane(job.node, share, turn.mark._replace(position=start), turn.saved, job.seeds_stream)
        self._cuts = self.lane.cuts()
        self._error: BaseException | None = None

    def read(self, number: int) -> Cut | None:
        if self._error is not None:
            raise self._error  # and never the end
        allocator = swap_allocator(None)  # only the batch belongs in the batch's memory
        try:
            with self.lane.own_globals:
                cut = next(islice(self._cuts, number - self.number, None), None)
        except BaseException as error:
            error.add_note(f"while worker {self.lane.run.worker} read its share of the stream")
            self._error = error
            raise
        finally:
            swap_allocator(allocator)
        self.number = number + 1
        return cut


class _Held(threading.local):
    """A worker's lane, which ends with its thread."""

    lane: _OpenLane | None = None


_held = _Held()


class LaneJob(CutJob):
    def __init__(
        self, spec: StreamSpec, processing: Processing, seeded: bool, init: Callable[[int], Any] | None
    ) -> None:
        super().__init__(spec.dataset, processing, seeded, init)
        self.node, self.seeds_stream = spec.node, seeded

    def __call__(self, task: Any) -> Any:
        return self._answer(task)

    def _answer(self, turn: Turn) -> Reply | Ended:
        if _held.lane is None or _held.lane.token != turn.token:
            _held.lane = None  # the old one is closed first
            _held.lane = _OpenLane(self, turn)
        if (cut := _held.lane.read(turn.number)) is None:
            return Ended(_held.lane.lane.run.checks or {})
        try:
            return Reply(self.assemble(cut) if turn.wanted and cut.samples else None, cut.saved, cut.repeats)
        except Exception as error:
            return Reply(Failure(error), cut.saved, cut.repeats)

    def name(self, task: Any, index: Any) -> str:
        return super().name(task, index) + ("" if running.worker is None else f" in worker {running.worker.id}")

    def describe(self, task: Any, place: int) -> str:
        if isinstance(task, Cut):
            return super().describe(task, place)
        batch = f"batch {task.number} of worker {task.worker}'s share of the stream"
        return batch if place < 0 else f"sample {place} of {batch}"


@dataclass(frozen=True, slots=True)
class _LanesDeal(RankPartition):
    """Each lane may end in a short step of its own."""

    lengths: tuple[int, ...] = ()

    def steps(self, total: int) -> int:
        return sum(RankPartition.steps(self, length) for length in self.lengths)


class LanesFeed:
    sampler = None
    user_code = True  # even our own stages are Python, which only processes run side by side

    def __init__(self, spec: StreamSpec, job: LaneJob, config: WorkerConfig) -> None:
        self.dataset, self.job = spec.dataset, job
        self._spec, self._config = spec, config
        self._loaded: tuple[Mark, tuple[Place, ...]] | None = None

    def _share(self) -> Share:
        return replace(self._spec.share(), workers=settled(self._config, self._spec.ranks(), True, False).count)

    def extent(self) -> tuple[RankPartition, int]:
        share = self._share()
        partition = share.partition
        if not self._spec.node.by_worker:
            return partition, self._spec.length(share)  # as in PyTorch, where it is what the dataset claims
        lengths = tuple(self._spec.length(replace(share, worker=worker)) for worker in range(share.workers))
        lanes = _LanesDeal(
            partition.batch_size,
            partition.rank,
            partition.world_size,
            partition.drop_last,
            partition.even_steps,
            lengths,
        )
        return lanes, sum(lengths)

    def step_at(self, position: int) -> int:
        return position

    def _places(self, mark: Mark, progress: Progress | None) -> tuple[Place, ...] | None:
        """Where the lanes stand at `mark`, if the stream has a state of its own. Any other is replayed."""
        if self._spec.stateful is None or not mark.position:
            return None
        if progress is not None and isinstance(progress.last, Step):
            return progress.last.places
        return self._loaded[1] if self._loaded is not None and self._loaded[0][1:] == mark[1:] else None

    def save(self, mark: Mark, running: Progress | None) -> State:
        share = self._share()
        extra = [
            {"batches": batches} if saved is None else {"batches": batches, **copy.deepcopy(saved._asdict())}
            for batches, saved in self._places(mark, running) or ()
        ]
        return State(mark, self._spec.order(share, share.workers), extra or None)

    def restore(self, state: State) -> None:
        share = self._share()
        check_order(state.order, self._spec.order(share, share.workers))
        if state.extra is not None and self._spec.stateful is None:
            raise StateError(f"the state does not fit: {type(self.dataset).__name__} has no state of its own")
        self._loaded = None if state.extra is None else (state.mark, _parse_places(state.extra, share))

    def run(self, progress: Progress, lease: WorkerLease[Any, Any], loop: Any) -> Iterator[tuple[Any, Any]]:
        mark = Mark(progress.seed, progress.epoch, progress.position)
        share = replace(self._spec.share(), workers=lease.config.count)
        places = self._places(mark, progress)
        rota = _Rota(mark, share, places or (Place(),) * share.workers)
        position = 0 if places is None else mark.position
        # No more turns are given out than steps are missing, so that none that is wanted is only read.
        while position < mark.position and rota.live:
            turns = islice(rota.turns(wanted=False), mark.position - position)
            position += sum(rota.note(turn, reply) for turn, reply in lease.run(turns))
        if position < mark.position and not (share.own and share.world_size > 1):
            raise StateError(f"the state is at step {mark.position}, but the stream ends after {position}")
        for turn, reply in lease.run(rota.turns(wanted=True)):
            if rota.note(turn, reply) and isinstance(reply, Reply):
                position += 1
                warn_of_repeats(reply.repeats)
                if reply.result is not None:
                    yield Step(turn.worker, turn.number, position, tuple(rota.places)), reply.result
            del reply
        if places is None and (complaint := next(filter(None, rota.checks.values()), None)):
            raise EmptyError(complaint)

    def wake(self, progress: Progress) -> None:
        """All waiting is for the workers."""

    def close(self) -> None:
        """The lanes end with the workers."""


class _Rota:
    """The fixed order of turns: by batch number, then by worker, leaving out those whose lanes have ended."""

    def __init__(self, mark: Mark, share: Share, places: tuple[Place, ...]) -> None:
        self._mark, self._share, self._token = mark, share, os.urandom(8)
        self.places = list(places)
        self.live = {worker: place.batches for worker, place in enumerate(places)}  # each one's next turn
        self.checks: dict[tuple[int, int], str | None] = {}

    def turns(self, wanted: bool) -> Iterator[Turn]:
        while self.live:
            worker = min(self.live, key=self.live.__getitem__)
            number = self.live[worker]
            self.live[worker] += 1
            yield Turn(worker, number, self._token, self._mark, self._share, self.places[worker].saved, wanted)

    def note(self, turn: Turn, reply: Reply | Ended | Failure) -> bool:
        """Take in a reply, and tell whether it was a step."""
        if isinstance(reply, Failure):  # of the stream or the worker, and not of a sample
            raise reply.take()
        if isinstance(reply, Ended):
            self.live.pop(turn.worker, None)
            for check, complaint in reply.checks.items():
                self.checks[check] = complaint and self.checks.get(check, complaint)
            return False
        self.places[turn.worker] = Place(turn.number + 1, reply.saved)
        return True


def _parse_places(extra: Any, share: Share) -> tuple[Place, ...]:
    try:
        if len(extra) != share.workers:
            raise ValueError(f"it has {len(extra)} entries for {share.workers} workers")
        places = []
        for entry in copy.deepcopy(extra):
            batches, saved = integer("batches", entry["batches"]), None
            if "state" in entry:
                saved = Saved(
                    integer("position", entry["position"], 0, batches * share.partition.width), entry["state"]
                )
            places.append(Place(batches, saved))
    except (KeyError, TypeError, ValueError) as error:
        raise StateError(f"the state's 'extra' is damaged: {error}") from None
    return tuple(places)
