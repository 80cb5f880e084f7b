"""How an epoch's positions are divided among steps and ranks. Pure arithmetic."""

from typing import NamedTuple


class RankPartition(NamedTuple):
    """Each step takes a run of `batch_size × world_size` positions and gives them to the ranks in turn."""

    batch_size: int
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    even_steps: bool = True
    pad_last: bool = False

    @property
    def width(self) -> int:
        """The positions in a whole run."""
        return self.batch_size * self.world_size

    @property
    def reach(self) -> int:
        """A run that starts at least this far from the epoch's end is whole and is not the last."""
        return 2 * self.width if self.drop_last else self.width + self.world_size

    @property
    def lends(self) -> bool:
        """Whether the last run, if it has too few positions for all ranks, takes some from the one before."""
        return self.even_steps and not self.drop_last and not self.pad_last and self.batch_size > 1

    def runs(self, start: int, total: int) -> int:
        """How many runs remain from `start`."""
        whole, rest = divmod(total - start, self.width)
        return whole + bool(rest and not self.drop_last)

    def steps(self, total: int) -> int:
        """This rank's steps in a whole epoch."""
        runs = self.runs(0, total)
        return runs - (runs > 0 and not self.share(self.start_of(runs - 1, total), total))

    def stop(self, start: int, total: int) -> int:
        """Where the run from `start` stops."""
        left = total - start - self.width
        if left <= 0:
            return total
        if left < self.world_size and self.lends:
            return total - self.world_size  # lends the last run what it needs for every rank to get one
        return start + self.width

    def after(self, start: int, total: int) -> int:
        """The position once the run from `start` is done: its stop, or the epoch's end if the rest is dropped."""
        stop = self.stop(start, total)
        return stop if self.runs(stop, total) else total

    def share(self, start: int, total: int) -> range:
        """This rank's positions in the run from `start`."""
        stop = self.stop(start, total)
        first = self.rank % (stop - start) if self.even_steps else self.rank
        return range(start + first, stop, self.world_size)

    def repeats(self, start: int, total: int) -> int:
        """How many ranks repeat another's position in the run from `start`."""
        return max(0, self.world_size - (total - start)) if self.even_steps and not self.pad_last else 0

    def is_filler(self, start: int, total: int) -> bool:
        """Whether this rank's share of the run from `start` repeats another's only to give its padding a shape."""
        return self.pad_last and self.rank >= total - start

    def start_of(self, step: int, total: int) -> int:
        """Where a step starts in an uninterrupted epoch."""
        return self.after((step - 1) * self.width, total) if step else 0

    def step_at(self, position: int, total: int) -> int:
        """How many of this rank's steps of an uninterrupted epoch lie before `position`."""
        if position >= total:
            return self.steps(total)
        step = position // self.width
        return step + (self.after(step * self.width, total) <= position)
