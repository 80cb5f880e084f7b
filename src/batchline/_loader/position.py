"""Where a loader stands, and where its next pass begins: the one account of position and resume."""

import os
from collections.abc import Callable, Sized
from typing import NamedTuple, Protocol

from batchline._context.ranks import Ranks
from batchline._errors import integer


class Position(NamedTuple):
    """`offset` is how much of the epoch has been received. `checkpoint` is whatever else the producer needs to go on
    from there, such as a stream's own state; only the producer looks into it.
    """

    seed: int
    epoch: int
    offset: int = 0
    checkpoint: object = None


class StepEnd(Protocol):
    """What a batch was made from. Receiving the batch moves the position to `end`, and to any `checkpoint`."""

    @property
    def end(self) -> int: ...

    @property
    def checkpoint(self) -> object: ...


class IteratorState:
    """How far one pass has come. Its iterator writes it; the tracker reads it while that pass is the newest."""

    __slots__ = ("dropped", "ended", "first", "indices", "last", "received", "start")

    def __init__(self, start: Position, first: bool) -> None:
        self.start = start
        self.first = first  # since construction, a loaded state or set_epoch
        self.received = 0
        self.last: StepEnd | None = None  # of the batch last handed out
        self.indices: Sized = ()  # of the samples in that batch
        self.ended = self.dropped = False

    @property
    def position(self) -> Position:
        seed, epoch, _, checkpoint = self.start
        if (last := self.last) is None:
            return self.start
        return Position(seed, epoch, last.end, checkpoint if last.checkpoint is None else last.checkpoint)

    def record_start(self, checkpoint: object) -> None:
        """For a producer that learns only as the pass begins what it would need to begin it again."""
        self.start = self.start._replace(checkpoint=checkpoint)

    @property
    def barely_begun(self) -> bool:
        return self.received <= 1 and not self.ended

    @property
    def was_peek(self) -> bool:
        """A look at one batch, as in `next(iter(loader))`, does not use up an epoch, so one rank alone may take it."""
        return self.first and self.dropped and self.barely_begun


class EpochTracker:
    """Invariant: the loader stands in the pass `current` until that has ended, and else at `upcoming`."""

    def __init__(self, seed: int | None, ranks: Callable[[], Ranks] = Ranks) -> None:
        self._seed, self._ranks = seed, ranks
        self._fresh_seed = int.from_bytes(os.urandom(6))  # small enough for any JSON reader
        self._loaded: Position | None = None
        self._chosen: int | None = None  # by `set_epoch`, since the last pass began
        self._last: IteratorState | None = None

    @property
    def seed(self) -> int:
        """The next pass's."""
        if self._seed is not None:
            return self._seed
        return 0 if self._ranks().world_size > 1 else self._fresh_seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed = seed

    @property
    def current(self) -> IteratorState | None:
        """The newest pass, unless another epoch has been chosen since."""
        return self._last if self._chosen is None else None

    @property
    def running(self) -> IteratorState | None:
        return None if (current := self.current) is None or current.ended else current

    @property
    def loaded(self) -> Position | None:
        """A loaded position serves until a pass that is more than a peek has begun."""
        return self._loaded if self._last is None or self._last.was_peek else None

    @property
    def epoch(self) -> int:
        return self._next_start().epoch if (running := self.running) is None else running.start.epoch

    @property
    def position(self) -> Position:
        return self.upcoming if (running := self.running) is None else running.position

    @property
    def upcoming(self) -> Position:
        """Where the next pass begins."""
        return self._next_start()._replace(seed=self.seed)

    def _next_start(self) -> Position:
        last, chosen = self._last, self._chosen
        if last is None:
            start = self._loaded or Position(0, 0)
        else:
            start = last.start if last.was_peek else Position(0, last.start.epoch + 1)
        if chosen is None or chosen == start.epoch:
            return start
        if (loaded := self.loaded) is not None and loaded.epoch == chosen:
            return loaded
        # A checkpoint from an epoch's start serves any epoch.
        return Position(0, chosen, 0, None if start.offset else start.checkpoint)

    def begin(self) -> IteratorState:
        state = IteratorState(self.upcoming, first=self.current is None)
        self._loaded, self._chosen, self._last = self.loaded, None, state
        return state

    def set_epoch(self, epoch: int) -> None:
        self._chosen = integer("epoch", epoch, 0, 2**63 - 1)

    def load(self, position: Position) -> None:
        self._seed, self._loaded, self._chosen, self._last = position.seed, position, None, None
