"""Mixing the parts of a `Concat` at chosen shares, which may change in stages."""

import copy
import math
import re
from collections.abc import Iterator, Mapping, Sized
from typing import Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from batchline._errors import StateError, integer
from batchline._native.core import mix
from batchline._order.basic import MOST_POSITIONS
from batchline._order.inputs import digest, integers, refuse, starts_of, weights_of
from batchline._order.parts import Recent, Turns, key_for, shuffle_within
from batchline._order.protocol import Fingerprint, Sampler, SamplerHooks
from batchline._order.shard import ShardSampler
from batchline._types import Indices, StateDict


@runtime_checkable
class Concatenation(Protocol):
    """What a `Concat` tells of its parts."""

    sizes: tuple[int, ...]

    def _shuffler(self, part: int, saved: Fingerprint | None) -> Sampler:
        """What `shuffle=True` would use for a part, given the fingerprint in a loaded state."""


class _MixStage:
    def __init__(self, name: str, given: ArrayLike, sizes: Indices) -> None:
        weights = weights_of(name, given)
        if len(sizes) != len(weights):
            raise ValueError(f"there are {len(sizes)} sizes but {len(weights)} {name}: each part needs one of each")
        refuse(name, weights, (sizes == 0) & (weights > 0), "be zero for an empty part")
        relative = weights / weights.max()
        self.digest = digest(relative)
        # Whole shares keep the turns exact at any position. `fsum`, unlike `sum`, is the same on every CPU.
        self.turns = Turns(np.ceil(relative / math.fsum(relative) * 2.0**62).astype(np.int64))


class MixSampler(SamplerHooks):
    """Draws from the parts of a `Concat`, each in proportion to its weight.

    Any run of consecutive samples has the parts in these proportions. Within an epoch a part is used up before it
    repeats, in a new order each time.

    Args:
        sizes: The `Concat`, whose parts are then shuffled as `shuffle=True` would shuffle each; or only their lengths.
        weights: A number for each part. To change the mixture in stages, give a dict from the position at which each
            stage starts to its weights, such as `{0: [0.7, 0.3], 1_000_000: [0.2, 0.8]}`.
        num_samples: The epoch's length: by default the sum of the sizes.
    """

    def __init__(
        self,
        sizes: ArrayLike | Concatenation,
        weights: ArrayLike | Mapping[int, ArrayLike],
        num_samples: int | None = None,
    ) -> None:
        # NumPy would read every sample of every dataset before it found that they are not numbers.
        if isinstance(sizes, list | tuple) and any(isinstance(it, Sized) and getattr(it, "ndim", 1) for it in sizes):
            raise ValueError("sizes must be a Concat or its parts' lengths, not datasets: pass Concat(*datasets)")
        self._concat = sizes if isinstance(sizes, Concatenation) else None
        self._sizes = integers("sizes", sizes.sizes if isinstance(sizes, Concatenation) else sizes).copy()
        self._stages = _stages(weights, self._sizes)
        self._offsets = starts_of("sizes", self._sizes)
        total = self._made_for = int(self._offsets[-1])
        self._length = total if num_samples is None else integer("num_samples", num_samples, 1, MOST_POSITIONS)
        if (last := max(self._stages)) >= self._length:
            raise ValueError(
                f"the stage at position {last} would never begin, since an epoch has {self._length} positions: "
                "give a larger num_samples"
            )
        self._stage_starts = np.array(list(self._stages))
        self._earlier_turns = Recent[Indices]()
        self._chunked = self._chunked_parts(None)

    @property
    def num_samples(self) -> int:
        return self._length

    def __len__(self) -> int:
        return self._length

    def indices_at(self, positions: Indices, seed: int) -> Indices:
        parts, turns = self._turns_at(positions, seed)
        members = shuffle_within(parts, turns, self._sizes[parts], key_for(seed, b"members"))
        for places, sampler, offsets, key in self._laps(parts, turns, seed):
            members[places] = sampler.indices_at(offsets, key)
        return self._offsets[parts] + members

    def fingerprint(self) -> StateDict:
        """What tells this order from others. It covers the first stage; a state adds the rest as they begin."""
        sizes, weights = digest(self._sizes), self._stages[0].digest
        found: StateDict = {"kind": "mix", "n": int(self._offsets[-1]), "sizes": sizes, "weights": weights}
        if self._chunked:
            found["chunked"] = f"{sum(1 << part for part in self._chunked):x}"
            found["chunks"] = digest(np.concatenate([[own.lanes, *own.counts] for own in self._chunked.values()]))
        return found

    def _chunked_parts(self, saved: int | None) -> dict[int, ShardSampler]:
        """The parts that are shuffled chunk by chunk. `saved` has a bit for each part that a loaded state says is.

        A part's turns fall on all ranks alike, so more ranks call for no more lanes.
        """
        found = {}
        for part in range(len(self._sizes)):
            kind = None if saved is None else {"kind": "shard" if saved >> part & 1 else "random"}
            if self._concat is not None and isinstance(sampler := self._concat._shuffler(part, kind), ShardSampler):
                found[part] = sampler
        return found

    def _adapt(self, world_size: int, saved: Fingerprint | None) -> Self:
        """A state's shuffles hold, also if the parts have since moved to a bucket or from one."""
        if self._concat is None or not saved or saved.get("kind") != "mix":
            return self
        if not re.fullmatch("[0-9a-f]+", bits := str(saved.get("chunked", "0"))):
            return self  # the loader reports a state that does not fit
        adapted = copy.copy(self)
        adapted._chunked = self._chunked_parts(int(bits, 16))
        return adapted

    def _replacements(self, positions: Indices, seed: int, count: int) -> Indices | None:
        """From each position's own part. The loader's choice, which a plain mixture keeps, may lie in any stage."""
        if len(self._stages) == 1 and not self._chunked:
            return None
        parts, turns = self._turns_at(positions, seed)
        key, sizes = key_for(seed, b"spares"), self._sizes[parts]
        members = np.stack([shuffle_within(parts, turns, sizes, mix(key, attempt)) for attempt in range(count)])
        for places, sampler, offsets, key in self._laps(parts, turns, seed):
            members[:, places] = sampler._replacements(offsets, key, count)
        return self._offsets[parts] + members

    def _begun_stages(self, epoch: int, position: int) -> dict[str, str]:
        return {str(at): stage.digest for at, stage in self._stages.items() if at and (epoch or at < position)}

    def _check_stages(self, saved: StateDict, epoch: int, position: int) -> None:
        fingerprint, later = saved.get("sampler"), saved.get("stages", {})
        if not (isinstance(fingerprint, dict) and isinstance(later, dict)):
            return
        if fingerprint.get("sizes") != digest(self._sizes):
            return
        theirs = {"0": fingerprint.get("weights"), **later}
        ours = {"0": self._stages[0].digest, **self._begun_stages(epoch, position)}
        for start in sorted(theirs | ours, key=lambda start: (len(start), start)):
            if theirs.get(start) != ours.get(start):
                change = "is new" if start not in theirs else "is missing" if start not in ours else "has other weights"
                raise StateError(
                    f"the state was saved for another order: the mixture's stage at position {start} {change}, but the "
                    f"state is at position {position} of epoch {epoch}. Only a stage that has not begun may change"
                )

    def _turns_at(self, positions: Indices, seed: int) -> tuple[Indices, Indices]:
        """Each position's part, and how many turns that part has had in the epoch before."""
        positions = integers("positions", positions, self._length)
        if len(self._stages) == 1:
            return self._stages[0].turns.at(positions, seed)
        earlier = self._earlier_turns.get(seed, self._count_earlier_turns)
        numbers = self._stage_starts.searchsorted(positions, "right") - 1
        parts, turns = np.empty_like(positions), np.empty_like(positions)
        for number in np.unique(numbers).tolist():
            start, places = int(self._stage_starts[number]), numbers == number
            parts[places], turns[places] = self._stages[start].turns.at(positions[places] - start, _seed(seed, start))
        return parts, turns + earlier[numbers, parts]

    def _count_earlier_turns(self, seed: int) -> Indices:
        """For each stage, the turns that each part has had before it."""
        spans = zip(self._stages.items(), self._stage_starts[1:].tolist(), strict=False)
        counts = [stage.turns.before(stop - start, _seed(seed, start)) for (start, stage), stop in spans]
        return np.cumsum([np.zeros_like(self._sizes), *counts], 0)

    def _laps(self, parts: Indices, turns: Indices, seed: int) -> Iterator[tuple[Indices, ShardSampler, Indices, int]]:
        """For each run through a chunked part: which of these turns lie in it, and its sampler, positions and seed."""
        for part in self._chunked.keys() & np.unique(parts).tolist() if self._chunked else ():
            places = np.flatnonzero(parts == part)
            laps, offsets = np.divmod(turns[places], self._sizes[part])
            for lap in np.unique(laps).tolist():
                key = mix(key_for(seed, b"laps"), part, lap)
                yield places[laps == lap], self._chunked[part], offsets[laps == lap], key


def _stages(weights: ArrayLike | Mapping[int, ArrayLike], sizes: Indices) -> dict[int, _MixStage]:
    if not isinstance(weights, Mapping):
        return {0: _MixStage("weights", weights, sizes)}
    given = {integer("a key of weights, a stage's starting position,", at): own for at, own in weights.items()}
    if 0 not in given:
        raise ValueError(f"weights needs a stage that starts at position 0, but has only {sorted(given)}")
    return {start: _MixStage(f"weights[{start}]", given[start], sizes) for start in sorted(given)}


def _seed(seed: int, start: int) -> int:
    """The first stage is the mixture with no stages, so that one can be given more."""
    return mix(key_for(seed, b"stages"), start) if start else seed
