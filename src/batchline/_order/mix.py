"""Mixing the parts of a `Concat` at chosen shares."""

import math

import numpy as np
from numpy.typing import ArrayLike

from batchline._errors import integer
from batchline._order.basic import MOST_POSITIONS
from batchline._order.inputs import digest, integers, refuse, starts_of, weights_of
from batchline._order.parts import Blend
from batchline._order.protocol import Fingerprint, SamplerHooks
from batchline._types import Indices


class MixSampler(SamplerHooks):
    """Takes from parts of `sizes` samples that lie end to end, as in a `Concat`, each in proportion to its weight.

    Every stretch of positions has the parts at their shares. Within an epoch a part is used up before it repeats, in
    a new order each time. An epoch has `num_samples` positions: by default the sum of the sizes.
    """

    def __init__(self, sizes: ArrayLike, weights: ArrayLike, num_samples: int | None = None) -> None:
        sizes, weights = integers("sizes", sizes).copy(), weights_of(weights)
        if len(sizes) != len(weights):
            raise ValueError(f"there are {len(sizes)} sizes but {len(weights)} weights: each part needs one of each")
        refuse("weights", weights, (sizes == 0) & (weights > 0), "be zero for an empty part")
        total = self._made_for = int(starts_of("sizes", sizes)[-1])
        self._length = total if num_samples is None else integer("num_samples", num_samples, 1, MOST_POSITIONS)

        relative = weights / weights.max()
        self._fingerprint = {"kind": "mix", "n": total, "sizes": digest(sizes), "weights": digest(relative)}
        # Whole shares keep the turns exact at any position. `fsum`, unlike `sum`, is the same on every CPU.
        self._blend = Blend(sizes, np.ceil(relative / math.fsum(relative) * 2.0**62).astype(np.int64))

    @property
    def num_samples(self) -> int:
        return self._length

    def __len__(self) -> int:
        return self._length

    def indices_at(self, positions: Indices, seed: int) -> Indices:
        return self._blend.at(integers("positions", positions, self._length), seed)

    def fingerprint(self) -> Fingerprint:
        return dict(self._fingerprint)
