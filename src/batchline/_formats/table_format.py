"""The base of a table's file format: it finds a file's chunks, and reads one of them as an Arrow table.

Everything else comes from `Table`: buckets, caches, counts, types, nulls, shuffling and resume.
"""

import abc
import contextlib
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from batchline._errors import FormatError
from batchline._formats.compression import most_expanded, plain_pieces
from batchline._formats.protocol import ChunkPlace as ChunkPlace
from batchline._formats.protocol import Span as Span
from batchline._io.file import File as File
from batchline._io.fork_gate import allowing_fork
from batchline._io.parallel import in_parallel
from batchline._io.remote_file import RemoteFile
from batchline._types import Sample

MOST_ROW_BYTES = 2**28
MOST_CHUNK_BYTES = 2**32
_LARGEST_GAP = 2**13  # between two ranges that one request fetches
_REQUESTS_AT_ONCE = 8


@dataclass
class TableScan:
    """What a file holds. It is found once and cached."""

    schema: pa.Schema
    spans: list[Span]  # their rows and sizes decide the order of a shuffle, so they must follow from the file alone
    index: bytes = b""  # whatever else `read` will need; it comes back as `place.index()`
    column_bytes: dict[str, int] = field(default_factory=dict)  # once decoded, if known; 0 for a column of only nulls
    mappable: bool = False  # `read` copies nothing, so a local file can be read where it lies


class Rows(NamedTuple):
    """A chunk's sound rows. `faults` has the message for each of the others, by its number within the chunk."""

    table: pa.Table
    faults: Mapping[int, str] = {}


class ListedFile(NamedTuple):
    """An entry in a list of files. With `scan`, the file is not touched until it is read, and must then have `size`."""

    name: str
    scan: TableScan | None = None
    size: int = 0


class TableFormat(abc.ABC):
    """Any thread may call it. A `FormatError` must name the file; Arrow's own errors are turned into one."""

    name: str  # in messages, and in the keys of the cache
    # Rows may lack keys. The table then has those of all its files, and a field is `nullable` only if it has gaps.
    sparse = False
    maps = False  # whether a scan can be `mappable`

    def __init__(self, allow_pickle: bool = False) -> None:
        self.allow_pickle = allow_pickle

    @abc.abstractmethod
    def scan(self, file: File) -> TableScan: ...

    @abc.abstractmethod
    def read(self, place: ChunkPlace, schema: pa.Schema) -> Rows:
        """The chunk at `place.span`. `schema` has the wanted columns, with the types that they have in the whole table.

        The caller drops other columns, casts to those types, and fills a column that is missing with nulls.
        """

    def describe(self, span: Span) -> str:
        """The format's own words for a chunk, such as "row group 3"."""
        return ""

    def decoder(self, column: pa.Field) -> Callable[[bytes], Sample] | None:
        """For a column of bytes that stand for what Arrow has no type for. It must be picklable."""
        return None

    def list_files(self, document: Mapping[str, Sample], name: str) -> list[ListedFile] | None:
        """The files in the JSON list that the format keeps in its folders, or `None` if this is no such list."""
        return None


@contextlib.contextmanager
def read_as(kind: str, name: str) -> Iterator[None]:
    """Turns Arrow's errors into one that names the file. Those of the disk and the network stay as they are."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and _is_from_storage(error)):
            raise
        raise FormatError(f"{name} is damaged, or is not {kind}: {error}") from None


def _is_from_storage(error: OSError) -> bool:
    """Arrow reports some damage as a plain `OSError` with no number."""
    return error.errno is not None or type(error) is not OSError


def check_chunk_size(size: int, name: str) -> None:
    if size > MOST_CHUNK_BYTES:
        raise FormatError(
            f"{name} has a chunk that unpacks to at least {size:,} bytes, past the limit of "
            f"{MOST_CHUNK_BYTES >> 30} GiB; if it is sound, write it again in smaller parts"
        )


def unpacked(file: File) -> tuple[str | None, Iterator[bytes | memoryview]]:
    """How a file is compressed, if it is, and its plain bytes in pieces. A compressed file must be one chunk."""
    kind, pieces = plain_pieces(file.stream(), file.name)
    return kind, bounded(pieces, file) if kind else pieces


def bounded(pieces: Iterator[bytes | memoryview], file: File) -> Iterator[bytes | memoryview]:
    """The plain bytes of a file that is one chunk, as far as the limits allow."""
    size, most = 0, most_expanded(file.version().size)
    for piece in pieces:
        check_chunk_size(size := size + len(piece), file.name)
        if size > most:
            raise FormatError(
                f"{file.name} unpacks past the limit of {most >> 20} MiB for its size; if it is sound, store it "
                "uncompressed"
            )
        yield piece


class FileReader(io.RawIOBase):
    """A `File` as a Python file, which Arrow's readers take."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0
        self._fetched: list[tuple[int, bytes]] = []

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Fetch what is about to be read, with few requests that run at once."""
        if not isinstance(self._file, RemoteFile):
            return
        joined: list[list[int]] = []
        for start, stop in sorted(ranges):
            if joined and start - joined[-1][1] <= _LARGEST_GAP:
                joined[-1][1] = max(stop, joined[-1][1])
            else:
                joined.append([start, stop])
        self._file.size()  # once, and not by each thread
        with allowing_fork():
            pieces = in_parallel(lambda at: self._file.read(*joined[at]), range(len(joined)), _REQUESTS_AT_ONCE)
        self._fetched = [(start, piece) for (start, _), piece in zip(joined, pieces, strict=True)]

    def read_range(self, start: int, stop: int) -> bytes | memoryview:
        for first, piece in self._fetched:
            if first <= start and stop <= first + len(piece):
                return memoryview(piece)[start - first : stop - first]
        return self._file.read(start, stop)

    def read(self, size: int = -1, /) -> bytes | memoryview:
        content = self.read_range(self._position, self._file.size() if size < 0 else self._position + size)
        self._position += len(content)
        return content

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        base = self._file.size() if whence == io.SEEK_END else self._position if whence == io.SEEK_CUR else 0
        self._position = base + offset
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
