"""The producer for a stream that splits itself by worker: each worker reads its share, and they take turns."""

import copy
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from batchline._context.running import WorkerInfo, heartbeat
from batchline._errors import EmptyError, StateError, integer
from batchline._loader.options import settled
from batchline._loader.position import IteratorState, Position
from batchline._loader.producer import MANY_READERS, EpochLength, Loaded, Loop, Result, SavingProducer
from batchline._loader.state import SavedState
from batchline._loader.stream.job import StreamJob
from batchline._loader.stream.reader import OwnState, RawBatch, Share, StreamReader
from batchline._loader.stream.spec import StreamSpec
from batchline._native.core import swap_allocator
from batchline._order.plan import epoch_seed, warn_of_repeats
from batchline._order.round_robin import RoundRobin
from batchline._stream.context import EmptyChecks
from batchline._stream.node import Node
from batchline._workers.failure import Failure
from batchline._workers.manager import WorkerLease
from batchline._workers.protocol import WorkerConfig


class WorkerState(NamedTuple):
    """How many batches a worker has given, and its stream's last own state by then."""

    batches: int = 0
    own: OwnState | None = None


@dataclass(slots=True)
class BatchRequest:
    """Asks a worker for its batch of this number. It has all that a new worker needs to get there."""

    worker: int
    number: int
    token: bytes  # tells passes apart
    start: Position
    share: Share
    own: OwnState | None
    wanted: bool  # or else it is replayed: only read


class BatchReply(NamedTuple):
    loaded: Loaded | Failure | None  # `None` where there is nothing to deliver
    own: OwnState | None
    repeats: int


class ShareEnded(NamedTuple):
    checks: EmptyChecks


class _WorkerStep(NamedTuple):
    end: int
    checkpoint: tuple[WorkerState, ...] | None


class _OpenShare:
    def __init__(self, node: Node, request: BatchRequest, seeded: bool) -> None:
        self.token = request.token
        offset = 0 if request.own is None else request.own.position
        self._number = offset // request.share.partition.width
        share = replace(request.share, worker=request.worker)
        self.reader = StreamReader(node, share, request.start._replace(offset=offset), request.own, seeded)
        self._batches = self.reader.batches()
        self._error: BaseException | None = None

    def read(self, number: int) -> RawBatch | None:
        if self._error is not None:
            raise self._error  # and never the end
        allocator = swap_allocator(None)  # only the batch belongs in the batch's memory
        try:
            with self.reader.own_globals:
                for _ in islice(self._batches, number - self._number):  # what a worker that died has given
                    heartbeat()
                raw = next(self._batches, None)
        except BaseException as error:
            error.add_note(f"while worker {self.reader.context.worker} read its share of the stream")
            self._error = error
            raise
        finally:
            swap_allocator(allocator)
        self._number = number + 1
        return raw


class _ThisWorker(threading.local):
    share: _OpenShare | None = None  # which ends with the worker's thread


_this_worker = _ThisWorker()


class ReadingJob:
    """Reads a worker's share of the stream, and has `assembling` make batches of it."""

    gathering = None

    def __init__(self, node: Node, assembling: StreamJob, seeded: bool) -> None:
        self._node, self.assembling, self._seeded = node, assembling, seeded

    def start(self, info: WorkerInfo, own_process: bool) -> None:
        self.assembling.start(info, own_process)

    def __call__(self, request: BatchRequest) -> BatchReply | ShareEnded:
        if _this_worker.share is None or _this_worker.share.token != request.token:
            _this_worker.share = None  # the old one is closed first
            _this_worker.share = _OpenShare(self._node, request, self._seeded)
        if (raw := _this_worker.share.read(request.number)) is None:
            return ShareEnded(_this_worker.share.reader.context.checks or {})
        try:
            return BatchReply(
                self.assembling(raw) if request.wanted and raw.samples else None, raw.checkpoint, raw.repeats
            )
        except Exception as error:
            return BatchReply(Failure(error), raw.checkpoint, raw.repeats)

    def describe(self, request: BatchRequest, place: int) -> str:
        batch = f"batch {request.number} of worker {request.worker}'s share of the stream"
        return batch if place < 0 else f"sample {place} of {batch}"


class WorkerStreamProducer(SavingProducer):
    """Offsets count steps. A position's checkpoint is each `WorkerState`, if the stream keeps a state of its own.
    Any other stream is replayed.
    """

    reading = MANY_READERS
    runs_user_code = True  # even our own stages are Python, which only processes run side by side

    def __init__(self, spec: StreamSpec, job: ReadingJob, workers: WorkerConfig) -> None:
        self._spec, self._job, self._workers = spec, job, workers

    def _count(self) -> int:
        return settled(self._workers, self._spec.ranks(), True, False).count

    def length(self) -> EpochLength:
        share = replace(self._spec.share(), workers=self._count())
        # Without our own split, the length is what the dataset claims, as in PyTorch.
        workers = range(share.workers if self._spec.node.by_worker else 1)
        return self._spec.length([replace(share, worker=worker) for worker in workers])

    def step_at(self, offset: int) -> int:
        return offset

    def save(self, position: Position) -> SavedState:
        extra = [
            {"batches": batches} if own is None else {"batches": batches, **copy.deepcopy(own._asdict())}
            for batches, own in _checkpoint(position) or ()
        ]
        return SavedState(position, self._spec.order(self._count()), extra or None)

    def restore(self, state: SavedState) -> Position:
        self._spec.check(state, count := self._count())
        if state.extra is None:
            return state.position
        return state.position._replace(checkpoint=_parse(state.extra, count, self._spec.share().partition.width))

    def run(self, state: IteratorState, lease: WorkerLease, loop: Loop) -> Iterator[Result]:
        start, job, share = state.position, self._job, replace(self._spec.share(), workers=lease.config.count)
        job.assembling.pass_seed = epoch_seed(start.seed, start.epoch)
        known = _checkpoint(start)
        turns = _WorkerTurns(Position(start.seed, start.epoch), share, known or (WorkerState(),) * share.workers)
        offset = start.offset if known else 0
        # No more is asked for than steps are missing, so that no batch that is wanted is only read.
        while offset < start.offset and turns.order:
            requests = islice(turns.requests(wanted=False), start.offset - offset)
            offset += sum(turns.take_in(*answered) is not None for answered in lease.run(job, requests))
        if offset < start.offset and not (share.own and share.world_size > 1):
            raise StateError(f"the state is at step {start.offset}, but the stream ends after {offset}")
        for answered in lease.run(job, turns.requests(wanted=True)):
            if (reply := turns.take_in(*answered)) is not None:
                offset += 1
                warn_of_repeats(reply.repeats)
                if reply.loaded is not None:
                    yield (
                        _WorkerStep(offset, None if self._spec.stateful is None else tuple(turns.states)),
                        reply.loaded,
                    )
            del answered, reply
        if not known and (complaint := next(filter(None, turns.checks.values()), None)):
            raise EmptyError(complaint)


class _WorkerTurns:
    """One pass's requests, and what the replies say of the workers."""

    def __init__(self, start: Position, share: Share, states: tuple[WorkerState, ...]) -> None:
        self._start, self._share, self._token = start, share, os.urandom(8)
        self.states = list(states)
        self.order = RoundRobin([state.batches for state in states])
        self.checks: EmptyChecks = {}

    def requests(self, wanted: bool) -> Iterator[BatchRequest]:
        while self.order:
            worker, number = self.order.take()
            yield BatchRequest(worker, number, self._token, self._start, self._share, self.states[worker].own, wanted)

    def take_in(self, request: BatchRequest, reply: BatchReply | ShareEnded | Failure) -> BatchReply | None:
        """The reply, if it is a step."""
        if isinstance(reply, Failure):  # of the stream or the worker, and not of a sample
            raise reply.take()
        if isinstance(reply, ShareEnded):
            self.order.end(request.worker)
            for check, complaint in reply.checks.items():
                self.checks[check] = complaint and self.checks.get(check, complaint)
            return None
        self.states[request.worker] = WorkerState(request.number + 1, reply.own)
        return reply


def _checkpoint(position: Position) -> tuple[WorkerState, ...] | None:
    return position.checkpoint if position.offset and isinstance(position.checkpoint, tuple) else None


def _parse(extra: object, workers: int, width: int) -> tuple[WorkerState, ...]:
    try:
        if not isinstance(extra, list | tuple):
            raise TypeError(f"it must be a list, not {extra!r:.200}")
        if len(extra) != workers:
            raise ValueError(f"it has {len(extra)} entries for {workers} workers")
        states = []
        for entry in copy.deepcopy(extra):
            batches, own = integer("batches", entry["batches"]), None
            if "state" in entry:
                own = OwnState(integer("position", entry["position"], 0, batches * width), entry["state"])
            states.append(WorkerState(batches, own))
    except (KeyError, TypeError, ValueError) as error:
        raise StateError(f"the state's 'extra' is damaged: {error}") from None
    return tuple(states)
