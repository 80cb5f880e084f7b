from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from batchline._types import Sample

class Damage(Exception):
    """Its arguments are the offset and what is wrong there."""

class Unreadable(Exception):
    """Its arguments are the shard's number and an errno: ENOENT also if it is not attached, 0 if it has changed."""

def is_header(start: bytes, /) -> bool: ...
def build_index(fd: int, size: int, /) -> bytes:
    """The offset index of a tar file. It opens with the number of samples, as a native `uint64`."""

class Splitter:
    def __init__(self, url: str, read_again: Callable[[int, int], bytes] | None) -> None: ...
    def feed(self, piece: bytes, samples: list[dict[str, Sample]], /) -> None: ...
    def finish(self, samples: list[dict[str, Sample]], /) -> None: ...

class Reader:
    def __init__(self, starts: NDArray[np.int64], /) -> None: ...
    def attach(
        self, number: int, url: str, path: bytes, index: int | bytes, start: int, size: int, mtime: int, cached: bool, /
    ) -> None:
        """The index lies from `start` on in a file, which is mapped, or in bytes."""
    def detach(self, number: int, /) -> None: ...
    def names(self, index: int, /) -> tuple[str, list[str]]:
        """A sample's key and fields."""
    def origins(self, indices: NDArray[np.int64], /) -> tuple[list[str], list[str]]:
        """The samples' keys and URLs."""
    def samples(self, indices: list[int], wanted: Sequence[Sequence[str]] | None) -> list[dict[str, Sample]]:
        """Raw samples with all their fields, or with the first that they have of each choice."""
    def fill(
        self,
        indices: NDArray[np.int64],
        columns: list[tuple[tuple[str, ...], np.ndarray | list[Sample], bytes | None]],
        whole: bool,
        ordered: bool = False,
        /,
    ) -> bool:
        """Fill each (choice, list or array, header of its rows). False if a sample does not fit.

        With `whole`, a sample with further fields does not fit.
        """
