"""What the loader reads indexed data through. `as_source` gives one for any dataset."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from batchline._native.core import Gather
from batchline._sources.layout import ChunkLayout
from batchline._types import Batch, Indices, Sample

ReadSamples: TypeAlias = Callable[[list[int]], list[Sample]]
ReadBatch: TypeAlias = Callable[[Indices], Batch]


class NativeBatch(NamedTuple):
    """A batch that is one native gather, and so can be read by threads that never take the GIL."""

    prepare: Callable[[Indices], tuple[Gather, Indices]]
    finish: Callable[[tuple[np.ndarray, ...]], Batch]


class Source(Protocol):
    """Samples by index. A class that inherits from this needs only `__len__` and `read`."""

    # Where none of the user's code runs, threads serve as workers and the global generators need no seeding.
    runs_user_code: bool = False
    # Faster ways to read many samples: as a list, as a finished batch, and natively.
    read_samples: ReadSamples | None = None
    read_batch: ReadBatch | None = None
    native_batch: NativeBatch | None = None

    def __len__(self) -> int: ...

    def read(self, index: int, /) -> Sample: ...

    def describe(self, index: int, /) -> str:
        """Where a sample is stored, for an error's note. Empty if there is nothing to add to its index."""
        return ""

    def layout(self) -> ChunkLayout | None:
        """Which chunks the samples lie in, if they lie in any."""
        return None


def describe_index(source: Source, index: int) -> str:
    """A sample's index, with its place in storage where the source knows that."""
    try:
        place = source.describe(index)
    except Exception:  # the error being described matters more
        place = ""
    return f"index {index!r} ({place})" if place else f"index {index!r}"
