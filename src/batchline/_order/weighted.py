"""Drawing indices in proportion to weights."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchline._errors import choice, integer
from batchline._native import sampling
from batchline._order.basic import MOST_POSITIONS
from batchline._order.inputs import digest, frozen, integers, weights_of
from batchline._order.parts import Proportional, Recent, key_for
from batchline._order.protocol import Fingerprint, SamplerHooks
from batchline._types import Indices


class WeightedRandomSampler(SamplerHooks):
    """Draws index i in proportion to `weights[i]`.

    Args:
        weights: A finite number for each sample, not negative and not all zero. A weight of zero is never drawn.
        num_samples: The epoch's length: by default the number of weights, or without `replacement` of positive ones.
        replacement: With `False`, each draw is among the indices that are left. Every rank then sorts all weights
            when an epoch begins or resumes.
    """

    def __init__(self, weights: ArrayLike, num_samples: int | None = None, replacement: bool = True) -> None:
        self._weights = weights_of("weights", weights)
        relative = self._weights / self._weights.max()
        self._digest, self._made_for = digest(relative), len(relative)
        self._draws = Proportional(relative) if choice("replacement", replacement, True, False) else None
        self._races = Recent[Indices]()

        available = len(self._weights) if replacement else int(np.count_nonzero(self._weights))
        self._length = available if num_samples is None else integer("num_samples", num_samples, 1, MOST_POSITIONS)
        if not replacement and self._length > available:
            raise ValueError(
                f"num_samples is {self._length}, but only {available} weights are positive: "
                "ask for fewer, or pass replacement=True"
            )

    @property
    def weights(self) -> NDArray[np.float64]:
        return frozen(self._weights)

    @property
    def num_samples(self) -> int:
        return self._length

    @property
    def replacement(self) -> bool:
        return self._draws is not None

    def __len__(self) -> int:
        return self._length

    def indices_at(self, positions: Indices, seed: int) -> Indices:
        positions = integers("positions", positions, self._length)
        if self._draws is not None:
            return self._draws.at(positions, seed)
        return self._races.get(seed, self._race)[positions]

    def fingerprint(self) -> Fingerprint:
        return {"kind": "weighted", "n": len(self._weights), "weights": self._digest, "replacement": self.replacement}

    def _race(self, seed: int) -> Indices:
        key = key_for(seed, b"race")
        entries = np.empty(len(self._weights), np.uint64)
        sampling.start_race(self._weights, key, entries)
        entries.sort()
        finishers = entries[: np.count_nonzero(self._weights)]
        sampling.finish_race(self._weights, key, finishers)
        return finishers.view(np.int64)
