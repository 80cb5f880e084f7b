"""A NumPy generator from a key, in a fraction of the time that `SeedSequence` takes: each sample may want one."""

from typing import Self

import numpy as np
from numpy.random import PCG64, Generator
from numpy.random.bit_generator import ISpawnableSeedSequence
from numpy.typing import DTypeLike

from batchline._native.core import mix, mix_each


class _KeySequence(ISpawnableSeedSequence):
    def __init__(self, key: int) -> None:
        self._key, self._children = key, 0

    def generate_state(self, n_words: int, dtype: DTypeLike = np.uint32) -> np.ndarray:
        return mix_each(self._key, np.arange(n_words)).astype(dtype, copy=False)

    def spawn(self, n_children: int) -> list[Self]:
        self._children += n_children
        return [type(self)(mix(self._key, -1, child)) for child in range(self._children - n_children, self._children)]


def generator(key: int) -> Generator:
    return Generator(PCG64(_KeySequence(key)))  # type: ignore[arg-type]
