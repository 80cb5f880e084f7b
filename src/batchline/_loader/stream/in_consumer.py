"""The producer for a stream that the consumer's process reads. The workers get its raw samples."""

import copy
from collections.abc import Iterator

from batchline._errors import StateError
from batchline._loader.position import IteratorState, Position
from batchline._loader.producer import ONE_READER, EpochLength, Loop, Result, SavingProducer
from batchline._loader.state import SavedState
from batchline._loader.stream.job import StreamJob
from batchline._loader.stream.reader import OwnState, StreamReader
from batchline._loader.stream.session import PAUSE, ReadSession, TaskSupplier
from batchline._loader.stream.spec import StreamSpec
from batchline._order.plan import epoch_seed, warn_of_repeats
from batchline._workers.manager import WorkerLease
from batchline._workers.protocol import Interrupted, WorkerConfig


class StreamProducer(SavingProducer):
    """A position's checkpoint is the stream's last `OwnState`, if it keeps one. From there on it is replayed.

    Invariant: a session is closed, or else in `_sessions` under a pass that goes on, or in `_peeked`.
    """

    reading = ONE_READER

    def __init__(self, spec: StreamSpec, job: StreamJob) -> None:
        self._spec, self._job, self.runs_user_code = spec, job, job.processing.user_code
        self._sessions: dict[IteratorState, ReadSession] = {}
        self._suppliers: dict[IteratorState, TaskSupplier] = {}
        self._peeked: ReadSession | None = None
        self._begun: IteratorState | None = None  # the last pass to move a stream that keeps a state

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_sessions": {}, "_suppliers": {}, "_peeked": None}

    def length(self) -> EpochLength:
        return self._spec.length([self._spec.share()])

    def step_at(self, offset: int) -> int:
        return -(-offset // self._spec.share().partition.width)

    def save(self, position: Position) -> SavedState:
        order = self._spec.order(0)
        if self._spec.stateful is None:
            return SavedState(position, order)
        own = _checkpoint(position) or OwnState.take(self._spec.stateful, 0)
        if own.position < position.offset:
            order["replay"] = position.offset - own.position
        return SavedState(position, order, copy.deepcopy(own.state))

    def restore(self, state: SavedState) -> Position:
        order, position = dict(state.order), state.position
        replay = order.pop("replay", 0)
        self._spec.check(state._replace(order=order), 0)
        if type(replay) is not int or not 0 <= replay <= position.offset:
            raise StateError(f"the state is damaged: its replay is {replay!r:.200}")
        if self._spec.stateful is not None:
            self.close()
        self._begun = None
        own = None if state.extra is None else OwnState(position.offset - replay, copy.deepcopy(state.extra))
        return position._replace(checkpoint=own)

    def run(self, state: IteratorState, lease: WorkerLease, loop: Loop) -> Iterator[Result]:
        self._job.pass_seed = epoch_seed(state.start.seed, state.start.epoch)
        session = self._session(state, lease.config, loop)
        supplier = self._suppliers[state] = TaskSupplier(session, lease.config)
        alone, unreceived = self._spec.ranks().world_size == 1, session.unreceived
        try:
            if state.dropped:
                raise Interrupted("the loader was closed while its stream was opened")
            for raw, loaded in lease.run(self._job, supplier.tasks(state.position.offset)):
                if raw is PAUSE:
                    continue
                supplier.in_flight -= 1
                warn_of_repeats(raw.repeats)
                if alone and isinstance(loaded, tuple) and not loaded[1]:
                    raw.samples = []  # the step is dropped, and would be again
                yield raw, loaded
                del raw, loaded
                if not (state.first and state.barely_begun):  # a peek's batch serves the next pass too
                    while unreceived and state.last is not None and unreceived[0].end <= state.last.end:
                        unreceived.popleft()
        except BaseException as error:
            session.reported(error)
            raise
        finally:
            del self._suppliers[state]
            if state.dropped:
                self.wake(state)
                if session is not self._peeked and session not in self._sessions.values():
                    session.close()

    def _session(self, state: IteratorState, config: WorkerConfig, loop: Loop) -> ReadSession:
        spec, start = self._spec, state.position
        session = self._sessions.get(state)
        if session is not None and (not session.failed or spec.has_iterator):
            return session
        if spec.stateful is not None:
            self._begun = state
            if start.checkpoint is None:
                state.record_start(OwnState.take(spec.stateful, 0))
        peeked, self._peeked = self._peeked, None
        if peeked is not None and peeked.start == start[:3] and (peeked.loop in (None, loop) or not spec.node.awaits):
            session = peeked
        else:
            if peeked is not None:
                peeked.close()
            reader = StreamReader(spec.node, spec.share(), start, _checkpoint(start), spec.seeded)
            # The user's blocking code stays on the consumer's thread, unless waiting for it must be possible to end.
            free = not spec.node.user_code or spec.node.awaits
            threaded = bool(config.count) and (free or bool(config.timeout) or loop is not None)
            session = ReadSession(reader, start[:3], threaded, loop)
        self._sessions[state] = session
        return session

    def wake(self, state: IteratorState) -> None:
        if (supplier := self._suppliers.get(state)) is not None:
            supplier.interrupt()
        if state.dropped and (session := self._sessions.pop(state, None)) is not None:
            if state.was_peek and self._worth_keeping(state, session):
                self._peeked = session
            else:
                session.close()

    def _worth_keeping(self, peek: IteratorState, session: ReadSession) -> bool:
        """Whether the next pass should go on with a peek's session, since a new one may not give the same items."""
        if self._spec.stateful is None:
            return self._spec.has_iterator
        return peek is self._begun and not session.failed and not self._spec.node.awaits

    def close(self) -> None:
        peeked, self._peeked = self._peeked, None
        if peeked is not None:
            peeked.close()


def _checkpoint(position: Position) -> OwnState | None:
    return position.checkpoint if isinstance(position.checkpoint, OwnState) else None
