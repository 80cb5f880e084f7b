"""The one source for samples that lie in chunks of files, whatever their format."""

import contextlib
import errno
import operator
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from batchline._collate.default import collate, collate_at
from batchline._collate.tensors import one_kind
from batchline._errors import FormatError
from batchline._formats.protocol import Chunk, Collated, Field, Scan, Span, Unreadable
from batchline._io.cache import CacheEntry
from batchline._io.file import changed_error
from batchline._io.parallel import in_parallel
from batchline._native.columns import chunks_of
from batchline._sources.chunk_store import DECODED_BYTES, ChunkStore
from batchline._sources.layout import ChunkId, ChunkLayout, Groups
from batchline._sources.protocol import Source
from batchline._types import Batch, Indices, Sample

T = TypeVar("T")
Wanted = TypeVar("Wanted", Indices, list[int])

# By whether they are cached: the system allows about 65,000 mappings, and that of an evicted chunk still takes space.
_MOST_OPEN = {False: 16_384, True: 512}
_LARGE_CHUNK = 2**20


class _OpenChunk(NamedTuple):
    chunk: Chunk
    path: str


def whole_files(counts: Indices) -> tuple[Indices, Indices]:
    """The `files` and `spans` of a `ChunkedSource` in which each file is one chunk."""
    spans = np.tile(np.array(Span(0), np.int64), (len(counts), 1))
    spans[:, 0] = counts
    return np.arange(len(counts)), spans


def scanned_files(scans: list[Scan]) -> tuple[Indices, Indices]:
    """The `files` and `spans` of a `ChunkedSource`, from each file's scan."""
    files = np.repeat(np.arange(len(scans)), [len(scan.spans) for scan in scans])
    return files, np.array([span for scan in scans for span in scan.spans], np.int64).reshape(-1, len(Span._fields))


class ChunkedSource(Source, ChunkLayout):
    """Opens chunks as they are first needed, and keeps a bounded number open. Any thread may call it.

    For each chunk, `files` has the number of its file in the store, and `spans` its `Span`.
    """

    chunked = True

    def __init__(self, store: ChunkStore, files: Indices, spans: Indices, runs_user_code: bool = False) -> None:
        self.store, self._files, self._spans, self.runs_user_code = store, files, spans, runs_user_code
        self.counts = spans[:, 0].copy()
        self.counts.flags.writeable = False
        self._starts = np.concatenate([[0], np.cumsum(self.counts)])
        self._length = int(self._starts[-1])
        self.chunk_bytes = int(spans[:, 3].sum()) // max(int(np.count_nonzero(self.counts)), 1)
        # A full shuffle of more mapped chunks than can stay open would open one for nearly every sample.
        too_many = bool(self.chunk_bytes) and len(spans) > _MOST_OPEN[False]
        self.cached = too_many or any(map(store.is_cached, range(len(store.urls))))
        self._all_decoded = bool(self.chunk_bytes) and all(map(store.is_cached, range(len(store.urls))))
        self._start_reader()

    def _start_reader(self) -> None:
        self._reader = self.store.format.reader(self._starts)
        self._open: dict[bool, dict[int, _OpenChunk]] = {False: {}, True: {}}
        self._holds_too_much = False

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("_reader", "_open")}

    def __setstate__(self, state: Mapping[str, object]) -> None:
        vars(self).update(state)
        self.counts.flags.writeable = False
        self._start_reader()

    def __len__(self) -> int:
        return self._length

    def read(self, index: int, /) -> Sample:
        index = self._checked(index)
        number = int(self._starts.searchsorted(index, "right")) - 1

        def read_row(indices: Indices) -> list[Sample]:
            if (found := self._open[False].get(number) or self._open[True].get(number)) is None:
                raise Unreadable(number, errno.ENOENT)
            return found.chunk.read(indices - self._starts[number])

        return self._with_chunks(read_row, np.array([index]))[0]

    def read_samples(self, indices: Iterable[int], /) -> list[Sample]:
        return self._with_chunks(self._reader.read_samples, list(map(self._checked, indices)))

    def read_batch(self, indices: ArrayLike, /) -> Batch:
        wanted, fields = np.asarray(indices), None
        if wanted.ndim == 1 and wanted.size and wanted.dtype.kind == "i":
            wanted = np.ascontiguousarray(wanted, np.int64)
            if wanted.view(np.uint64).max() < self._length:
                fields = self._with_chunks(self._reader.read_fields, wanted)
        if fields is None:
            return collate(self.read_samples(wanted.tolist()))
        pairs = fields.items() if isinstance(fields, dict) else enumerate(fields)
        batch = {key: _collated(key, field) for key, field in pairs}
        return one_kind(batch if isinstance(fields, dict) else tuple(batch.values()))

    def describe(self, index: int, /) -> str:
        index = self._checked(index)
        file, _, first = self._place(number := int(self._numbers(index)))
        return self._reader.describe(index, self.store.name(file), first + index - int(self._starts[number]))

    def layout(self) -> ChunkLayout:
        return self

    def groups(self) -> Groups:
        return Groups(self.counts, None)

    def cached_chunks(self, indices: Indices) -> list[ChunkId]:
        numbers = chunks_of(self._starts, indices)
        if not self._all_decoded:
            numbers = [number for number in numbers if self._is_cached(number)]
        return [(self, number) for number in numbers]

    def fetch(self, number: int, room: int | None, stop: threading.Event) -> CacheEntry:
        return self.store.fetch(*self._place(number), room, stop)

    def _checked(self, index: int) -> int:
        index = operator.index(index)
        if not -self._length <= index < self._length:
            raise IndexError(f"index {index} is out of range for a length of {self._length}")
        return index % self._length

    def _numbers(self, indices: ArrayLike) -> Indices:
        """The chunk of each sample."""
        return self._starts.searchsorted(indices, "right") - 1

    def _place(self, number: int) -> tuple[int, Span, int]:
        """A chunk's file, its span, and the number of its first sample within the file."""
        file = int(self._files[number])
        first = self._starts[number] - self._starts[self._files.searchsorted(file)]
        return file, Span(*self._spans[number].tolist()), int(first)

    def _is_cached(self, number: int) -> bool:
        return self.store.is_cached(int(self._files[number]))

    def _with_chunks(self, read: Callable[[Wanted], T], indices: Wanted) -> T:
        """Call a method of the reader, and open the chunks that it turns out to lack."""
        if self._holds_too_much:  # where many lanes change their chunk at once, one batch needs the old and the new
            self._trim(set(self._numbers(indices).tolist()))
        try:
            return read(indices)
        except Unreadable as failure:
            number, code = failure.args
        with contextlib.ExitStack() as pins:
            needed = set(self._numbers(indices).tolist())
            while True:
                self._recover(number, code)
                absent = sorted(n for n in needed if n not in self._open[False] and n not in self._open[True])
                threads = self.store.fetches_at_once() if sum(map(self._is_cached, absent)) > 1 else 1
                in_parallel(lambda n: self._open_chunk(n, pins), absent, threads)
                self._trim(needed)
                try:
                    return read(indices)
                except Unreadable as failure:  # evicted, or closed by another thread, in between
                    number, code = failure.args

    def _recover(self, number: int, code: int) -> None:
        """Act on a failed read: opening the chunk again will bring it back, or say what became of it."""
        name = self.store.name(int(self._files[number]))
        if code not in (0, errno.ENOENT):
            raise OSError(code, os.strerror(code), name)
        if not code and number in self._open[False]:
            raise changed_error(name)
        self._close(number)

    def _open_chunk(self, number: int, pins: contextlib.ExitStack) -> None:
        with contextlib.ExitStack() as cleanup:
            stored, count = cleanup.enter_context(self.store.stored(*self._place(number)))
            if count != self.counts[number]:
                raise FormatError(
                    f"{stored.name} has {count} samples, but {self.counts[number]} were expected; correct `counts`, "
                    "the list of files or the _stats.json file, or open the data anew if it has changed"
                )
            self._open[stored.cached][number] = _OpenChunk(self._reader.open(number, stored), stored.path)
            stored.index.close()
            if stored.cached:
                pins.enter_context(cleanup.pop_all())

    def _close(self, number: int) -> None:
        for chunks in self._open.values():
            if found := chunks.pop(number, None):
                found.chunk.close()

    def _trim(self, needed: set[int]) -> None:
        """Close the oldest chunks past the limits, and large ones that the cache has evicted."""
        for cached, chunks in self._open.items():
            if (extra := len(chunks) - _MOST_OPEN[cached]) > 0:
                for number in [n for n in list(chunks) if n not in needed][: extra + _MOST_OPEN[cached] // 8]:
                    self._close(number)
        oldest_first = list(self._open[True].items())
        held = sum(chunk.nbytes for _, (chunk, _) in oldest_first)
        for number, (chunk, path) in oldest_first:
            if number in needed or (held <= DECODED_BYTES and chunk.nbytes <= _LARGE_CHUNK):
                continue
            if held <= DECODED_BYTES and os.path.exists(path):  # the cache evicts the oldest first, too
                break
            held -= chunk.nbytes
            self._close(number)
        self._holds_too_much = held > DECODED_BYTES


def _collated(key: Hashable, field: Field) -> Batch:
    if isinstance(field, Collated):
        return field.batch
    return collate_at((key,), field) if isinstance(field, list) else field
