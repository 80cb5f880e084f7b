"""The plain orders: as stored, and shuffled."""

from collections.abc import Sized

import numpy as np

from batchline._errors import integer
from batchline._native.core import mix, mix_each, permute
from batchline._order.protocol import Fingerprint, SamplerHooks
from batchline._types import Indices

MOST_POSITIONS = 2**62


def _length(n: int | Sized) -> int:
    # PyTorch's samplers take the dataset, and people write what they know.
    sized = type(n) is not int and isinstance(n, Sized) and getattr(n, "ndim", None) != 0
    return integer("n", len(n) if sized else n, 0, MOST_POSITIONS)  # type: ignore[arg-type]


class SequentialSampler(SamplerHooks):
    """The indices 0 … n-1, in order.

    Args:
        n: A length, or a dataset to measure.
    """

    def __init__(self, n: int | Sized) -> None:
        self.n = self._made_for = _length(n)

    def __len__(self) -> int:
        return self.n

    def indices_at(self, positions: Indices, seed: int) -> Indices:
        return np.array(positions, dtype=np.int64)

    def fingerprint(self) -> Fingerprint:
        return {"kind": "sequential", "n": self.n}


class RandomSampler(SamplerHooks):
    """A new permutation of 0 … n-1 in each epoch. It is computed on demand, so it takes no memory.

    Args:
        n: A length, or a dataset to measure.
        replacement: Draw each index independently, so that some repeat and some are missed.
        num_samples: The epoch's length: by default `n`. Past `n`, one new permutation follows another.
    """

    def __init__(self, n: int | Sized, replacement: bool = False, num_samples: int | None = None) -> None:
        self.n = self._made_for = _length(n)
        self.replacement = bool(replacement)
        self.num_samples = self.n if num_samples is None else integer("num_samples", num_samples, 0, MOST_POSITIONS)
        if self.num_samples and not self.n:
            raise ValueError(f"cannot draw num_samples={self.num_samples} from n=0 samples")

    def __len__(self) -> int:
        return self.num_samples

    def indices_at(self, positions: Indices, seed: int) -> Indices:
        positions = np.asarray(positions, dtype=np.int64)
        if self.replacement:
            return uniform_below(self.n, seed, positions)
        if self.num_samples <= self.n:
            return permute(positions, self.n, mix(seed, 0))
        cycles, indices = np.divmod(positions, self.n)
        starts = np.flatnonzero(np.diff(cycles, prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(cycles)], strict=False):
            indices[start:stop] = permute(indices[start:stop], self.n, mix(seed, int(cycles[start])))
        return indices

    def fingerprint(self) -> Fingerprint:
        return {"kind": "random", "n": self.n, "replacement": self.replacement}


def uniform_below(n: int, key: int, words: Indices) -> Indices:
    """For each word, an integer in 0 … n-1, all equally likely."""
    hashes = mix_each(key, words)
    # Hashes in the last, incomplete run of n values would favour small results, so those are drawn again.
    last_fair = np.uint64(2**64 - 1 - 2**64 % max(n, 1))
    while (unfair := hashes > last_fair).any():
        key = mix(key, 1)
        hashes[unfair] = mix_each(key, words[unfair])
    return (hashes % np.uint64(max(n, 1))).view(np.int64)
