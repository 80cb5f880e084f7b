"""Where the loader stands, and where its next pass begins."""

import os
from typing import NamedTuple

from batchline._loader.options import Placement


class Mark(NamedTuple):
    seed: int
    epoch: int
    position: int


class Progress:
    """How far one pass has come. The pass writes it; the cursor reads it while that pass is the newest."""

    __slots__ = ("dropped", "ended", "epoch", "first", "indices", "last", "position", "received", "seed", "start")

    def __init__(self, mark: Mark, first: bool) -> None:
        self.seed, self.epoch, self.position = mark
        self.start = mark.position
        self.first = first  # since construction, a loaded state or set_epoch
        self.received = 0
        self.last: object = None  # the task of the batch last handed out
        self.indices: object = None  # and the indices of the samples in it
        self.ended = self.dropped = False

    @property
    def was_peek(self) -> bool:
        return self.first and self.dropped and not self.ended and self.received <= 1


class Cursor:
    """Invariant: the state follows `progress` if there is one, and else stands at `_chosen`."""

    def __init__(self, seed: int | None, ranks: Placement) -> None:
        self._seed, self._ranks = seed, ranks
        self._fresh_seed = int.from_bytes(os.urandom(6))  # small enough for any JSON reader
        self._chosen = (0, 0)
        self._loaded = (0, 0)
        self.progress: Progress | None = None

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
    def running(self) -> Progress | None:
        """The pass that the state stands in."""
        return None if self.progress is None or self.progress.ended else self.progress

    @property
    def epoch(self) -> int:
        return self._chosen[0] if self.progress is None else self.progress.epoch + self.progress.ended

    @property
    def mark(self) -> Mark:
        """Where the state stands."""
        if (running := self.running) is not None:
            return Mark(running.seed, running.epoch, running.position)
        return self.upcoming

    @property
    def upcoming(self) -> Mark:
        """Where the next pass begins."""
        if self.progress is None or self.progress.was_peek:
            return Mark(self.seed, *self._chosen)
        return Mark(self.seed, self.progress.epoch + 1, 0)

    def begin(self) -> Progress:
        self._spend_loaded()
        self.progress = Progress(self.upcoming, first=self.progress is None)
        return self.progress

    def _spend_loaded(self) -> None:
        """A loaded position serves until a pass that is more than a peek has begun."""
        if self.progress is not None and not self.progress.was_peek:
            self._loaded = (0, 0)

    def set_epoch(self, epoch: int) -> None:
        self._spend_loaded()
        self._chosen = self._loaded if self._loaded[0] == epoch else (epoch, 0)
        self.progress = None

    def load(self, mark: Mark) -> None:
        self._seed = mark.seed
        self._chosen = self._loaded = (mark.epoch, mark.position)
        self.progress = None
