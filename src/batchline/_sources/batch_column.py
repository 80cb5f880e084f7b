"""An array of `Arrays` whose rows are best read many at a time."""

import abc

import numpy as np

from batchline._types import Indices, Sample


class BatchColumn(abc.ABC):
    name = ""  # for messages, if it is stored

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def _take(self, rows: Indices) -> np.ndarray | list[Sample]: ...

    def take(self, indices: Indices) -> np.ndarray | list[Sample]:
        """These rows, as the caller's own copy."""
        length = len(self)
        if (outside := indices[(indices < -length) | (indices >= length)]).size:
            raise IndexError(f"index {outside[0]} is out of range for a length of {length}")
        return self._take(indices % max(length, 1))
