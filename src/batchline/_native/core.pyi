from array import array
from collections.abc import Callable, Iterable, Sequence
from random import Random
from types import ModuleType
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from batchline._types import Batch, Sample

_Allocator: TypeAlias = Callable[[int], NDArray[np.uint8]]
# For an array in a mapped file: views of the mapping with the bytes that they must start with, and the error if not.
_Guard: TypeAlias = tuple[Sequence[tuple[np.ndarray, bytes]], Callable[[], Exception]]
# A mapping of a slot, its address, and how many of its bytes may be used.
_Usable: TypeAlias = tuple[object, int, int]
_Reduced: TypeAlias = tuple[Callable[..., object], tuple[object, ...]]

def mix(key: int, /, *words: int) -> int:
    """A new 64-bit key, from hashing in each word in turn."""

def mix_each(key: int, words: ArrayLike, /) -> NDArray[np.uint64]:
    """`mix(key, word)` for each word."""

def permute(positions: ArrayLike, n: int, seed: int, /) -> NDArray[np.int64]:
    """What stands at `positions` in the seed's permutation of 0 … n-1."""

def empty(shape: int | Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """An uninitialised array in batch memory, which is reused once no view of it is left."""

def free_idle_memory() -> None:
    """Free the blocks that wait to be reused."""

def swap_allocator(allocator: _Allocator | None) -> _Allocator | None:
    """Make `empty` take its larger arrays from `allocator` on this thread; returns the one before."""

def stack(arrays: Sequence[object], /) -> np.ndarray | None:
    """The arrays stacked in batch memory, or `None` unless all are plain, contiguous and alike."""

def stack_tensors(tensors: Sequence[object], out: Batch, /) -> bool:
    """Fill the tensor `out`, unless its rows and the tensors are not all plain, contiguous and alike."""

class Gather:
    """Picks the same rows from each of several arrays. The indices are checked."""

    def __init__(self, arrays: Iterable[np.ndarray], guards: Sequence[_Guard | None] | None = None) -> None: ...
    def __call__(self, indices: ArrayLike, /) -> tuple[np.ndarray, ...]: ...
    def row(self, index: int, /) -> np.ndarray | np.generic:
        """One row of the first array, in ordinary memory."""

class Gatherers:
    """Native threads that run gathers in the order given."""

    def __init__(self, count: int, /) -> None: ...
    def submit(self, gather: Gather, indices: ArrayLike, /) -> None: ...
    def take(self) -> tuple[tuple[np.ndarray, ...], float]:
        """The oldest gather's result, and the seconds that it took."""

    def close(self) -> None: ...

class SampleLoop:
    """Reads and transforms one batch's samples. `slowest` is the place of the slowest, but for the first `ignored`."""

    place: int
    slowest: int
    slowest_seconds: float
    transform_seconds: float

    def __init__(self, ignored: int, /) -> None: ...
    def run(
        self,
        keys: Iterable[Sample],
        read: Callable[[Sample], Sample] | None,
        transform: Callable[[Sample], Sample] | None,
        samples: list[Sample],
        progress: memoryview,
        scope: object = None,
        first: int = 0,
        stride: int = 0,
    ) -> None:
        """Append `transform(read(key))` for each key, with `scope.word` at `first + place * stride`.

        After an exception, `place` is the sample's that raised, and another call goes on with the next.
        """

def run_steps(steps: tuple[Callable[[Sample], Sample], ...], seconds: array[float], value: Sample) -> Sample:
    """The value after each step in turn, whose time is added to its cell."""

def collate_flat(
    samples: Sequence[Sample], otherwise: Callable[[tuple[Sample, ...], Sequence[Sample]], Batch], /
) -> Batch | None:
    """The batch of like dicts or tuples, else `None`. Fields of other kinds go to `otherwise(path, values)`."""

def use_torch(module: ModuleType, /) -> None:
    """Make this module know tensors."""

def flat_tensors(batch: Batch, always: bool, /) -> Batch | None:
    """An array or tensor, or a dict or tuple of them, with tensors throughout: `always`, or if it has any.

    `None` for any other batch, and where an array cannot become a tensor as it is.
    """

class Twisters:
    """The global generators of `random` and NumPy, by the addresses of their states, which `owners` keep valid."""

    def __init__(
        self,
        python: Random,
        seed: Callable[[int], object],
        owners: object,
        python_words: int,
        numpy_words: int,
        numpy_normal: int,
        /,
    ) -> None: ...
    def seed(self, key: int, torch: object, /) -> None:
        """Seed both, and PyTorch's generator if one is given."""

class SavedTwisters:
    """Calling it puts the generators back as they were when it was made."""

    def __init__(self, twisters: Twisters, torch: object, /) -> None: ...
    def __call__(self) -> None: ...

class SlotArena:
    """A worker's writing of one result. `grow(size)` must make the slot's first `size` bytes usable."""

    used: int

    def __init__(self, grow: Callable[[int], _Usable], otherwise: Callable[[Sample], _Reduced], /) -> None: ...
    def begin(self, ready: _Usable | None, /) -> None: ...
    def end(self) -> list[object] | None:
        """The base of the arrays that were given out, if any of them is still alive."""

    def allocate(self, size: int, /) -> NDArray[np.uint8]: ...
    def write(self, data: bytes, /) -> tuple[int, int]:
        """Where the bytes start and stop."""

    def reduce(self, value: Sample, /) -> _Reduced:
        """For pickle: a plain array or tensor as its place in the slot, to which it is copied if need be."""

def read_slot(
    loads: Callable[[memoryview], Batch], owner: object, address: int, start: int, stop: int, copy_below: int, /
) -> Batch:
    """Unpickle a result. Its arrays are views that keep `owner` alive, but for small ones, which are copies."""
