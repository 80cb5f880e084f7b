"""Megatron's `.idx` file, which says where the documents of a `.bin` file lie.

After its header come an int32 length for each sequence, an int64 byte offset for each, and then, as int64, the number
of each document's first sequence, and last the number of sequences.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchline._errors import FormatError
from batchline._io.file import File
from batchline._types import Indices

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, document bounds
_TYPES = {1: "u1", 2: "i1", 3: "i2", 4: "i4", 5: "i8", 6: "f8", 7: "f4", 8: "u2"}
_CODES = {np.dtype(name): code for code, name in _TYPES.items()}
_WRITTEN_AT_ONCE = 2**20


class MegatronIndex(NamedTuple):
    path: str
    dtype: np.dtype
    sequences: int
    bounds: int
    tokens: int

    @property
    def documents(self) -> int:
        """A writer that never marked a document's end has left one document for each sequence."""
        return self.bounds - 1 if self.bounds > 1 else self.sequences


def read_index_header(file: File) -> MegatronIndex | None:
    """`None` if the file is another tool's."""
    path, head = file.name, file.read(0, _HEADER.size)
    if not _MAGIC.startswith(head[: len(_MAGIC)]):
        return None
    if len(head) < _HEADER.size:
        raise FormatError(f"the Megatron index {path} is cut short in its header")
    _, version, code, sequences, bounds = _HEADER.unpack(head)
    if version != 1 or code not in _TYPES:
        raise FormatError(f"the Megatron index {path} has an unknown version ({version}) or type ({code})")
    size, expected = file.size(), len(head) + 12 * sequences + 8 * bounds
    if size not in (expected, expected + sequences):  # a multimodal one ends with a byte for each sequence
        raise FormatError(
            f"the Megatron index {path} {'is cut short' if size < expected else 'has bytes left over'}, or is "
            f"another tool's, such as fairseq's: its header calls for {expected} bytes, but it has {size}"
        )
    dtype, tokens = np.dtype(_TYPES[code]), 0
    if sequences:
        (length,) = struct.unpack("<i", file.read(len(head) + 4 * sequences - 4, len(head) + 4 * sequences))
        (offset,) = struct.unpack("<q", file.read(len(head) + 12 * sequences - 8, len(head) + 12 * sequences))
        tokens = offset // dtype.itemsize + length
    return MegatronIndex(path, dtype, sequences, bounds, tokens)


def document_ends(index: MegatronIndex, file: File, first: int, stop: int) -> Indices:
    """The token at which each of these documents ends."""

    def numbers(kind: str, base: int, start: int, end: int) -> Indices:
        base, size = _HEADER.size + base * index.sequences, int(kind[-1])
        content = file.read(base + size * start, base + size * end) if start < end else b""
        return np.frombuffer(content, kind).astype(np.int64)

    bounds = numbers("<i8", 12, first, stop + 1) if index.bounds > 1 else np.arange(first, stop + 1)
    wrong = (bounds < 0) | (bounds > index.sequences) | (np.diff(bounds, prepend=0) < 0)
    wrong[0] |= first == 0 and bounds[0] != 0
    wrong[-1] |= stop == index.documents and bounds[-1] != index.sequences
    if wrong.any():
        place = int(wrong.argmax())
        raise FormatError(
            f"the Megatron index {index.path} is damaged: document {first + place} cannot start at sequence "
            f"{bounds[place]} of {index.sequences}"
        )
    low, high, item = int(bounds[0]), int(bounds[-1]), index.dtype.itemsize
    lengths, starts = numbers("<i4", 0, low, high), numbers("<i8", 4, low, min(high + 1, index.sequences))
    if high == index.sequences:
        starts = np.append(starts, index.tokens * item)
    outside = (starts < 0) | (starts > index.tokens * item) | (starts % item != 0)
    outside[0] |= low == 0 and starts[0] != 0
    if (wrong := (lengths < 0) | (np.diff(starts) != lengths * item) | outside[:-1] | outside[1:]).any():
        place = int(wrong.argmax())
        raise FormatError(
            f"the Megatron index {index.path} disagrees with its .bin file of {index.tokens} tokens: sequence "
            f"{low + place} has {lengths[place]} tokens, but lies from byte {starts[place]} to {starts[place + 1]}"
        )
    return starts[bounds[1:] - low] // item


def megatron_type(dtype: np.dtype) -> np.dtype:
    """The type to write such tokens in: Megatron has no unsigned one above 16 bits."""
    return dtype if dtype in _CODES else np.dtype(f"i{dtype.itemsize}")


def index_bytes(offsets: Indices, dtype: np.dtype) -> Iterator[bytes]:
    """The index of documents that start at these tokens, each as one sequence, in pieces."""
    count = len(offsets) - 1
    blocks = [(first, min(first + _WRITTEN_AT_ONCE, count)) for first in range(0, count, _WRITTEN_AT_ONCE)]
    yield _HEADER.pack(_MAGIC, 1, _CODES[dtype], count, count + 1)
    for first, stop in blocks:
        if (lengths := np.diff(offsets[first : stop + 1])).max() >= 2**31:
            raise ValueError(f"document {first + lengths.argmax()} has more tokens than Megatron's index can count")
        yield lengths.astype("<i4").tobytes()
    for first, stop in blocks:
        yield (offsets[first:stop] * dtype.itemsize).astype("<i8").tobytes()
    for first, stop in [*blocks, (count, count + 1)]:
        yield np.arange(first, stop, dtype="<i8").tobytes()
