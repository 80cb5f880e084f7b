import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Integers = NDArray[np.int64]

WINDOW: int
LONGEST_ROW: int
IGNORED: int

class Packing(enum.Enum):
    SPLIT = 0
    TRUNCATE = 1
    CONCAT = 2

def plan(
    offsets: _Integers, first: int, stop: int, length: int, packing: Packing, seed: int, /
) -> tuple[NDArray[np.uint16], _Integers, _Integers]:
    """For these windows: their documents' order, their rows, and each one's numbers of rows and tokens dropped."""

def pieces_of(
    offsets: _Integers, order: NDArray[np.uint16], rows: _Integers, indices: _Integers, length: int, /
) -> _Integers:
    """For each piece of these rows: its place in the batch, document (-1: padding), first token and token count."""

def copy_pieces(tokens: np.ndarray, pieces: _Integers, out: Sequence[_Integers]) -> None:
    """`out` is one array for the tokens, or three: for the tokens, their positions, and the tokens again as labels."""

def finish_rows(pieces: _Integers, pad: int, out: Sequence[_Integers]) -> None:
    """Write the padding, and the label -100 at each piece's start."""

class TokenFiles:
    """Files whose tokens lie end to end, each after a header. They are mapped when first read."""

    def __init__(
        self, paths: Sequence[bytes], sizes: Sequence[int], headers: Sequence[int], kind: str, item: int, /
    ) -> None: ...
    def copy(self, pieces: _Integers, out: Sequence[_Integers]) -> tuple[int, int] | None:
        """On failure, the file's number and errno, which is 0 if the file has changed."""
