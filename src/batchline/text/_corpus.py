"""A corpus is its documents' tokens end to end, and the offsets at which each begins.

Tokens are read by pieces: rows of (place in the output, document, first token, count), where document -1 is padding.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from batchline._formats.mapped_array import changed
from batchline._formats.protocol import Scan
from batchline._formats.token_blocks import BLOCK_TOKENS, TokenBlocks, token_spans
from batchline._formats.token_file import TokenFile
from batchline._io.folders import cache_root, hashed
from batchline._io.index_file import FileVersion
from batchline._native.text import TokenFiles, copy_pieces
from batchline._sources.chunk_store import ChunkStore
from batchline._sources.chunked import ChunkedSource, scanned_files
from batchline._sources.layout import ChunkId, ChunkLayout, Groups
from batchline._types import Indices
from batchline._workers.prepared import Prepared

CacheDir: TypeAlias = "str | os.PathLike[str] | None"

# Remote data is shuffled in groups of about this many tokens. It is part of a stored order.
GROUP_TOKENS = 2**24


class TokenStore(Protocol):
    dtype: np.dtype
    remote: bool = False

    def copy(self, pieces: Indices, out: list[Indices]) -> None:
        """`out` is one array for the tokens, or three: for the tokens, their positions, and the tokens again."""

    def cached_chunks(self, pieces: Indices) -> list[ChunkId]:
        return []

    def read(self, start: int, stop: int) -> Indices:
        out = np.empty(stop - start, np.int64)
        self.copy(np.array([[0, 0, start, stop - start]]), [out])
        return out


class PreparedTokens(TokenStore):
    def __init__(self, prepared: Prepared, name: str) -> None:
        self._prepared, self._name, self.dtype = prepared, name, prepared[name].dtype

    def copy(self, pieces: Indices, out: list[Indices]) -> None:
        copy_pieces(self._prepared[self._name], pieces, out)


class LocalTokens(TokenStore):
    def __init__(self, files: list[TokenFile]) -> None:
        self._files, self.dtype = files, files[0].dtype
        paths, sizes, headers = zip(*((os.fsencode(file.path), file.size, file.offset) for file in files), strict=True)
        self._native = TokenFiles(paths, sizes, headers, self.dtype.kind, self.dtype.itemsize)

    def __reduce__(self) -> tuple[object, ...]:
        return LocalTokens, (self._files,)

    def copy(self, pieces: Indices, out: list[Indices]) -> None:
        if failure := self._native.copy(pieces, out):
            path, code = self._files[failure[0]].path, failure[1]
            raise OSError(code, os.strerror(code), path) if code else changed(path)


class RemoteTokens(TokenStore):
    """Reads the blocks that hold some pieces from a `ChunkedSource`."""

    remote = True

    def __init__(
        self, urls: list[str], files: list[TokenFile], versions: Mapping[str, FileVersion], cache_dir: CacheDir
    ) -> None:
        self.dtype = files[0].dtype
        store = ChunkStore(urls, TokenBlocks(self.dtype, versions), cache_dir)
        self._source = ChunkedSource(store, *scanned_files([Scan(token_spans(file)) for file in files]))
        self._first_tokens = np.cumsum([0, *(file.tokens for file in files)])
        self._first_blocks = np.cumsum([0, *(-(-file.tokens // BLOCK_TOKENS) for file in files)])

    def _locate(self, tokens: Indices) -> tuple[Indices, Indices]:
        """The block of each token, and how far into it the token lies."""
        files = self._first_tokens.searchsorted(tokens, "right") - 1
        blocks, within = np.divmod(tokens - self._first_tokens[files], BLOCK_TOKENS)
        return self._first_blocks[files] + blocks, within

    def _blocks(self, pieces: Indices) -> Indices:
        first, last = self._locate(pieces[:, 2])[0], self._locate(pieces[:, 2] + pieces[:, 3] - 1)[0]
        counts = last + 1 - first
        return np.unique(np.repeat(last + 1 - np.cumsum(counts), counts) + np.arange(counts.sum()))

    def copy(self, pieces: Indices, out: list[Indices]) -> None:
        if len(pieces := _with_tokens(pieces)):
            wanted = self._blocks(pieces)
            blocks = self._source.read_samples(wanted.tolist())
            first, within = self._locate(pieces[:, 2])
            pieces[:, 2] = np.cumsum([0, *map(len, blocks)])[wanted.searchsorted(first)] + within
            copy_pieces(np.concatenate(blocks), pieces, out)

    def cached_chunks(self, pieces: Indices) -> list[ChunkId]:
        return self._source.cached_chunks(self._blocks(_with_tokens(pieces)))


def _with_tokens(pieces: Indices) -> Indices:
    return pieces[(pieces[:, 1] >= 0) & (pieces[:, 3] > 0)]


@dataclass(frozen=True)
class Corpus:
    """`key` tells it from any other corpus; without one, nothing that follows from it may be cached."""

    prepared: Prepared
    tokens: TokenStore
    labels: TokenStore | None
    key: str | None
    cache_dir: CacheDir
    describe: Callable[[int], str]

    @property
    def offsets(self) -> Indices:
        return self.prepared["offsets"]


def folder_for(key: str | None, cache_dir: CacheDir, small: bool) -> str | None:
    """Where to keep what a pass makes. What is `small` is made again each time, unless the user has named a cache."""
    if key is None or (small and cache_dir is None):
        return None
    return os.path.join(cache_root(cache_dir), "text", hashed(f"1 {key}"))


class CorpusLayout(ChunkLayout):
    """For samples made of the `pieces` of a corpus. `counts` gives the number of samples in each group."""

    chunked, chunk_bytes = True, 0

    def __init__(
        self, tokens: TokenStore, length: int, counts: Callable[[], Indices], pieces: Callable[[Indices], Indices]
    ) -> None:
        self._tokens, self._length, self._counts, self._pieces = tokens, length, counts, pieces
        self.cached = tokens.remote

    def __len__(self) -> int:
        return self._length

    def groups(self) -> Groups:
        return Groups(self._counts(), None)

    def cached_chunks(self, indices: Indices) -> list[ChunkId]:
        return self._tokens.cached_chunks(self._pieces(indices)) if self.cached else []
