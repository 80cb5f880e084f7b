"""Remote token files as a `Format`. A chunk is a range of bytes, and a sample is a block of tokens in it."""

import errno
from collections.abc import Mapping

import numpy as np

from batchline._errors import FormatError
from batchline._formats.protocol import Chunk, ChunkPlace, ChunkReader, Format, Span, StoredChunk, Unreadable
from batchline._formats.token_file import TokenFile
from batchline._io.cache import EntryWriter
from batchline._io.file import File, LocalFile, changed_error
from batchline._io.index_file import FileVersion
from batchline._native.columns import map_file
from batchline._types import Indices

BLOCK_TOKENS = 4096
CHUNK_TOKENS = 1024 * BLOCK_TOKENS


def token_spans(file: TokenFile) -> list[Span]:
    """They follow from the header, so no scan is needed."""
    block, step = BLOCK_TOKENS * file.dtype.itemsize, CHUNK_TOKENS * file.dtype.itemsize
    ranges = [(start, min(start + step, file.size)) for start in range(file.offset, file.size, step)]
    return [Span(-((start - stop) // block), start, stop) for start, stop in ranges]


class TokenBlocks(Format):
    """`versions` has, by name, the version of each file whose documents we know."""

    name, suffix = "tokens", "data"

    def __init__(self, dtype: np.dtype, versions: Mapping[str, FileVersion]) -> None:
        self._dtype, self._versions, self.settings = dtype, versions, dtype.str

    def may_read_in_place(self, url: str) -> bool:
        return False

    def scan(self, file: File) -> None:
        return None

    def unpack(self, place: ChunkPlace, out: EntryWriter) -> tuple[int, bytes]:
        file, span = place.file, place.span
        if not isinstance(file, LocalFile) and file.version().tag != self._versions[file.name].tag:
            raise changed_error(file.name)
        out.expect(span.stop - span.start)
        out.write(file.read(span.start, span.stop))
        if out.size != span.stop - span.start:
            raise FormatError(f"{file.name} ends at byte {span.start + out.size:,}, but should reach {span.stop:,}")
        return span.rows, b""

    def reader(self, starts: Indices) -> ChunkReader:
        return _BlockReader(starts, self._dtype, self._versions)


class _BlockReader(ChunkReader):
    def __init__(self, starts: Indices, dtype: np.dtype, versions: Mapping[str, FileVersion]) -> None:
        self._starts, self._dtype, self._versions = starts, dtype, versions
        self._tokens: dict[int, np.ndarray] = {}

    def open(self, number: int, stored: StoredChunk) -> Chunk:
        if stored.index.source.tag != self._versions[stored.name].tag:
            raise changed_error(stored.name)
        with open(stored.path, "rb", buffering=0) as file:
            self._tokens[number] = map_file(file.fileno(), stored.status.st_size).view(self._dtype)
        return _BlockChunk(self._tokens, number)

    def read_samples(self, indices: list[int]) -> list[np.ndarray]:
        numbers = self._starts.searchsorted(indices, "right") - 1
        firsts = (np.asarray(indices) - self._starts[numbers]) * BLOCK_TOKENS
        try:
            return [
                self._tokens[n][a : a + BLOCK_TOKENS] for n, a in zip(numbers.tolist(), firsts.tolist(), strict=True)
            ]
        except KeyError as missing:
            raise Unreadable(missing.args[0], errno.ENOENT) from None

    def read_fields(self, indices: Indices) -> None:
        return None

    def describe(self, index: int, name: str, row: int) -> str:
        return f"the block at token {row * BLOCK_TOKENS} of {name}"


class _BlockChunk(Chunk):
    def __init__(self, opened: dict[int, np.ndarray], number: int) -> None:
        self._opened, self._number, self._tokens = opened, number, opened[number]
        self.nbytes = self._tokens.nbytes

    def read(self, rows: Indices) -> list[np.ndarray]:
        return [self._tokens[row * BLOCK_TOKENS : (row + 1) * BLOCK_TOKENS] for row in rows.tolist()]

    def close(self) -> None:
        self._opened.pop(self._number, None)
