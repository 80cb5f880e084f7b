"""A NumPy generator from a key, in a fraction of the time that `SeedSequence` takes: each sample may want one."""

from typing import Any

import numpy as np
from numpy.random import PCG64, Generator
from numpy.random.bit_generator import ISpawnableSeedSequence

from batchline._native.core import mix, mix_each


class _Key(ISpawnableSeedSequence):
    def __init__(self, key: int) -> None:
        self._key, self._children = key, 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return mix_each(self._key, np.arange(n_words)).astype(dtype, copy=False)

    def spawn(self, n_children: int) -> list[Any]:
        self._children += n_children
        return [_Key(mix(self._key, -1, child)) for child in range(self._children - n_children, self._children)]


def generator(key: int) -> Generator:
    return Generator(PCG64(_Key(key)))  # type: ignore[arg-type]
