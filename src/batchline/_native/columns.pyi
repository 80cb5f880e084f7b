from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from batchline._types import Sample

def locate(
    starts: NDArray[np.int64], is_open: NDArray[np.bool_], indices: NDArray[np.int64], out: NDArray[np.int64], /
) -> int:
    """The two rows of `out` become each index's chunk, and its row there. Gives a chunk that is not open, or -1."""

def chunks_of(starts: NDArray[np.int64], indices: NDArray[np.int64], /) -> list[int]:
    """The chunks that hold these indices, each once, in the order of first use."""

def take_rows(
    chunks: list[memoryview] | dict[int, memoryview],
    which: NDArray[np.int64],
    rows: NDArray[np.int64],
    out: np.ndarray,
    /,
) -> None:
    """Row i of `out` becomes row `rows[i]` of `chunks[which[i]]`."""

def take_strings(
    chunks: list[tuple[memoryview, memoryview, memoryview]] | dict[int, tuple[memoryview, memoryview, memoryview]],
    which: NDArray[np.int64],
    rows: NDArray[np.int64],
    text: bool,
    /,
) -> list[str | bytes | None]:
    """A chunk is `int64` offsets, the bytes that they point into, and a mask that is 0 for a null, or is empty."""

def map_file(fd: int, size: int, /) -> NDArray[np.uint8]:
    """A read-only mapping that holds no descriptor, and lasts as long as any view of it."""

def first_written(files: list[tuple[bytes, int, int]], /) -> int:
    """Which (path, inode, modification time) has been written to, or -1. One that was deleted or replaced has not."""

class JsonSurvey:
    """Counts the kinds of value under each key, over the sound lines of a file."""

    def add(self, text: bytes, /) -> tuple[int, int]:
        """Takes whole lines, and gives the number of rows, which are the lines that are not blank, and of lines."""

    def summary(self) -> dict[str, Sample]:
        """A count for each kind, and `bytes`, `crowded`, `members` by key and, for lists, `items`."""

    def first_fault(self) -> tuple[int, str]:
        """The first bad line, counting from 0, and what is wrong with it."""

# A key, the name of a type, and the members.
ColumnSpec: TypeAlias = tuple[str, str, list["ColumnSpec"]]
# A byte for each value that is 0 for a null, `int64` offsets, the data, and the members.
ColumnBuffers: TypeAlias = tuple[NDArray[np.uint8], NDArray[np.uint8], NDArray[np.uint8], list["ColumnBuffers"]]

def parse_json(text: bytes, record: ColumnSpec, /) -> tuple[ColumnBuffers, int, int, list[tuple[int, int, str]]]:
    """The sound rows, the number of rows and of lines, and the row, line and fault of each bad one."""

def record_length(start: bytes, /) -> int:
    """That of the TFRecord which starts so, or -1 if it fails its checksum."""

def parse_examples(
    content: bytes, most_features: int, /
) -> tuple[int, int, dict[bytes, tuple[int, int, bytes, bytes, bytes, bytes]], dict[int, str]]:
    """Of the whole records at the start: their bytes, how many are sound, their features, and the others' faults."""

def take_sparse(
    chunks: list[Sample], which: NDArray[np.int64], rows: NDArray[np.int64], out: np.ndarray, kind: str, size: int, /
) -> None:
    """As `take_rows`. A chunk is `int64` row starts, 32-bit columns, and values of this NumPy kind and size."""
