"""Batches of samples of similar length."""

import copy
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchline._errors import integer
from batchline._native import core
from batchline._order.basic import MOST_POSITIONS
from batchline._order.inputs import amounts, digest, integers, positive, refuse, starts_of
from batchline._order.parts import key_for, members_by_group, shuffle_within
from batchline._order.protocol import Fingerprint, SamplerHooks
from batchline._types import Indices

# Lengths within this fraction of one another count as equal, so that batches vary even where no two lengths are.
_BAND_WIDTH = 1 / 64


class BucketSampler(SamplerHooks):
    """A batch sampler that puts samples of similar length together, so that batches need little padding.

    Pass it as `batch_sampler`. Batches come in random order. Every epoch has the same number of them, with other
    members. Give `batch_size`, `max_tokens` or both.

    Args:
        lengths: Each sample's length, which may be a float. Lengths within 1/64 of one another count as equal.
        batch_size: The most samples in a batch.
        max_tokens: The most that a batch's size times its longest length may be. A longer sample is an error.
        run: How many batches of similar length come in a row. With the world size, all ranks get about the same work
            in every step. When you resume, the saved state's value is used.
    """

    def __init__(
        self, lengths: ArrayLike, batch_size: int | None = None, max_tokens: float | None = None, *, run: int = 1
    ) -> None:
        if batch_size is None and max_tokens is None:
            raise ValueError("BucketSampler needs batch_size, max_tokens or both")
        self._batch_size = None if batch_size is None else integer("batch_size", batch_size, 1)
        self._max_tokens = None if max_tokens is None else positive("max_tokens", max_tokens)
        self._asked_run = self._run = integer("run", run, 1, MOST_POSITIONS)
        lengths = amounts("lengths", lengths)
        if self._max_tokens is not None:
            refuse("lengths", lengths, lengths > self._max_tokens, f"be at most max_tokens={max_tokens}")
        self._digest, self._made_for = digest(lengths), len(lengths)

        # The samples stand in a row, band after band. The cuts between batches are fixed; an epoch shuffles each band.
        tops = _band_tops(lengths)
        self._members, self._band_sizes = members_by_group(np.searchsorted(tops, lengths), len(tops))
        self._band_starts = starts_of("lengths", self._band_sizes)
        self._cuts = self._cut(tops)

    @property
    def batch_size(self) -> int | None:
        return self._batch_size

    @property
    def max_tokens(self) -> float | None:
        return self._max_tokens

    @property
    def run(self) -> int:
        return self._run

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def batches_at(self, positions: Indices, seed: int) -> list[Indices]:
        batches = self._batch_numbers(integers("positions", positions, len(self)), seed)
        sizes = self._cuts[batches + 1] - self._cuts[batches]
        edges = np.concatenate([[0], np.cumsum(sizes)])
        places = np.arange(edges[-1]) + np.repeat(self._cuts[batches] - edges[:-1], sizes)
        bands = np.searchsorted(self._band_starts, places, "right") - 1
        starts = self._band_starts[bands]
        offsets = shuffle_within(bands, places - starts, self._band_sizes[bands], key_for(seed, b"members"))
        indices = self._members[starts + offsets]
        return [indices[start:end] for start, end in pairwise(edges.tolist())]

    def fingerprint(self) -> Fingerprint:
        limits = {"batch_size": self._batch_size, "max_tokens": self._max_tokens}
        return {"kind": "bucket", "n": len(self._members), "lengths": self._digest, **limits, "run": self._run}

    def _adapt(self, world_size: int, saved: Fingerprint | None) -> Self:
        """A loaded state's `run` wins, so that `run=world_size` resumes on another number of ranks."""
        run = saved.get("run") if saved and saved.get("kind") == "bucket" else None
        if type(run) is not int or not 0 < run <= MOST_POSITIONS:
            run = self._asked_run
        if run == self._run:
            return self
        adapted = copy.copy(self)
        adapted._run = run
        return adapted

    def _cut(self, tops: NDArray[np.float64]) -> Indices:
        """Fill batches from the shortest band up, taking every sample to be as long as its band's longest."""
        cuts, opened = [np.zeros(1, np.int64)], 0
        for top, (start, end) in zip(tops.tolist(), pairwise(self._band_starts.tolist()), strict=True):
            room = min(self._batch_size or MOST_POSITIONS, len(self._members))
            if self._max_tokens is not None and top > 0:
                room = int(min(room, self._max_tokens // top))
            cuts.append(np.arange(max(opened + room, start), end, room, dtype=np.int64))
            opened = int(cuts[-1][-1]) if len(cuts[-1]) else opened
        return np.concatenate([*cuts, [len(self._members)]])

    def _batch_numbers(self, positions: Indices, seed: int) -> Indices:
        """Which batch, counted from the shortest, stands at each position."""
        run, (whole_runs, left_over) = self._run, divmod(len(self), self._run)
        # The incomplete run must come last to keep the others in step. It is cut out at another place in each epoch.
        gap = key_for(seed, b"gap") % (whole_runs + 1)
        runs, offsets = np.divmod(positions, run)
        whole = runs < whole_runs
        firsts = np.full(len(positions), gap * run)
        if whole_runs:
            chosen = core.permute(runs[whole], whole_runs, key_for(seed, b"runs"))
            firsts[whole] = chosen * run + np.where(chosen >= gap, left_over, 0)
        return firsts + shuffle_within(runs, offsets, np.where(whole, run, left_over), key_for(seed, b"ranks"))


def _band_tops(lengths: NDArray[np.float64]) -> NDArray[np.float64]:
    """The longest length of each band. A band starts at the shortest length that no band holds yet."""
    rising, tops, start = np.sort(lengths), [], 0
    while start < len(rising):
        start = int(np.searchsorted(rising, float(rising[start]) * (1 + _BAND_WIDTH), "right"))
        tops.append(rising[start - 1])
    return np.array(tops)
