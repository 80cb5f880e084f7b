"""What a file format gives `ChunkedSource`, which adds counts, buckets, the caches and prefetching."""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from batchline._io.cache import EntryWriter
from batchline._io.file import File, Origin
from batchline._io.index_file import IndexFile
from batchline._native.tar import Unreadable as Unreadable
from batchline._types import Batch, Indices, Sample


class Collated(NamedTuple):
    batch: Batch


# A batch, field by field: a finished array, any other finished field, or values that are still to be collated.
Field: TypeAlias = np.ndarray | Collated | list[Sample]
Fields: TypeAlias = dict[Hashable, Field] | tuple[Field, ...]


class Span(NamedTuple):
    """One chunk of a file. The format decides what `start` and `stop` count; by default it is the whole file."""

    rows: int
    start: int = 0
    stop: int = -1
    size: int = 0  # roughly its bytes once decoded, which decide a shuffle's lanes; 0 if it is copied, not decoded
    mark: int = 0  # for the format's own use


@dataclass
class Scan:
    spans: list[Span]
    header: str = ""  # what must be known of every file before any is read, such as its columns
    index: bytes = b""  # whatever else reading will need
    in_place: bool = False  # the file is read as it lies


@dataclass
class ChunkPlace:
    """Where a chunk is to be unpacked from."""

    file: File
    span: Span
    first: int  # the number of its first sample within the file
    index: Callable[[], bytes]  # the `index` of the file's scan
    origin: Origin  # the file, unless the format says otherwise


@dataclass
class StoredChunk:
    """A chunk in a local file: its own, or one in the cache, which may be evicted."""

    name: str
    path: str
    status: os.stat_result
    index: IndexFile
    cached: bool
    span: Span
    first: int


class Chunk(Protocol):
    """A chunk that this process has open."""

    nbytes: int  # the memory that it keeps mapped

    def read(self, rows: Indices) -> list[Sample]: ...

    def close(self) -> None:
        """Reads that are under way on other threads still end well."""


class ChunkReader(Protocol):
    """Reads across the chunks that one process has open, by index in the whole dataset: one call for a batch.

    A read raises `Unreadable(number, ENOENT)` for a chunk that is not open, and `Unreadable(number, 0)` for one whose
    file has changed.
    """

    def open(self, number: int, stored: StoredChunk) -> Chunk: ...

    def read_samples(self, indices: list[int]) -> list[Sample]: ...

    def read_fields(self, indices: Indices) -> Fields | None:
        """`None` if these samples must be read one by one."""

    def describe(self, index: int, name: str, row: int) -> str:
        """For an error about the sample that is number `row` of the file `name`."""


class Format(Protocol):
    name: str  # a file's scan is cached under this
    settings: str  # all else that `unpack` depends on
    suffix: str  # of its entries in the cache

    def may_read_in_place(self, url: str) -> bool:
        """As far as a local file's name tells."""

    def scan(self, file: File) -> Scan | None:
        """`None` if the file is one chunk, which must be unpacked to be counted."""

    def origin(self, file: File) -> Origin:
        """What a chunk is made from, if that is not the file alone. It is asked for its version after `unpack`."""
        return file

    def unpack(self, place: ChunkPlace, out: EntryWriter) -> tuple[int, bytes]:
        """Write a chunk in the form that the reader opens, and give its number of samples and its index."""

    def reader(self, starts: Indices) -> ChunkReader:
        """`starts` is the index of each chunk's first sample, and then the dataset's length."""
