"""The files behind `Shards`: counts them, and hands them to the native reader as they are first needed."""

import contextlib
import errno
import os
import socket
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from batchline._errors import FormatError, require
from batchline._formats.compression import compression
from batchline._formats.tar.index import START, FileVersion, count_in, make_index, open_index, settle, stamp_of
from batchline._io.atomic import save_if_possible
from batchline._io.cache import CacheFull
from batchline._io.folders import hashed
from batchline._io.locations import is_remote, local_path, redact
from batchline._io.parallel import cores, in_parallel
from batchline._io.shard_list import read_stats
from batchline._io.urls import COMPRESSED_SUFFIXES, Options
from batchline._native.tar import Reader, Unreadable
from batchline._sources.shard_fetch import Entry, Fetcher
from batchline._types import Indices

T = TypeVar("T")

REQUESTS_AT_ONCE = 16
# Of mapped indices: the system allows about 65,000 mappings, and that of an evicted shard still takes disk space.
_MOST_ATTACHED = {False: 16_384, True: 512}


class ShardFiles:
    """Holds no lock and no thread between calls, so it may be forked and used from any thread."""

    def __init__(self, urls: list[str], root: str, cache_size: int | None, options: Options) -> None:
        self.urls = urls
        if any(is_remote(url) for url in urls if "://" in url):
            require("obstore.store", "remote")  # now, as a fork during a download thread's import would hang
        self._root, self._options = root, options
        self._folder = os.getcwd()
        self._fetcher = Fetcher(root, cache_size, options)
        self._seen: dict[int, FileVersion] = {}  # plain local files, as they were counted
        self._compressed: set[int] = set()
        self._damaged: dict[int, str] = {}
        self._unsaved: dict[int, bytes] = {}  # indices that the cache would not take
        self._host = socket.gethostname()

    def count(self, known: dict[int, int] | Indices) -> None:
        """Learn every shard's number of samples, touching only those that nothing else tells of."""
        if isinstance(known, dict):
            self.counts = np.full(len(self.urls), -1, np.int64)
            self.counts[list(known)] = list(known.values())
            self._count_by_stats(np.flatnonzero(self.counts < 0).tolist())
        else:
            self.counts = known
        unknown = np.flatnonzero(self.counts < 0).tolist()
        threads = REQUESTS_AT_ONCE // 2 if unknown and is_remote(self.urls[unknown[0]]) else min(max(cores(), 2), 16)
        try:
            self.counts[unknown] = in_parallel(self._count, unknown, threads, "Indexing shards")
        except CacheFull:
            self.counts[unknown] = in_parallel(self._count, unknown, 1, "Indexing shards")
        self.starts = np.concatenate([[0], np.cumsum(self.counts)])
        self.any_cached = any(map(self.is_cached, range(len(self.urls))))
        self._start_reader()

    def _count_by_stats(self, numbers: list[int]) -> None:
        def stats(number: int) -> int:
            found = read_stats(self._address(number), self._options)
            return -1 if found is None else found

        if numbers and (first := stats(numbers[0])) >= 0:
            others = in_parallel(stats, numbers[1:], REQUESTS_AT_ONCE, "Reading the shards' stats")
            self.counts[numbers] = [first, *others]

    def _count(self, number: int) -> int:
        if not is_remote(self.urls[number]):
            path = self._address(number)
            stamp = self._stamp(number)
            if saved := open_index(self._index_path(path), stamp, verify=False):
                saved[0].close()
                self._seen[number] = stamp
                return saved[1]
            if index := self._index(number, stamp):
                self._seen[number] = stamp
                return count_in(index)
        return self._fetcher.count(self._address(number))

    def _start_reader(self) -> None:
        self.reader = Reader(self.starts)
        self._attached: dict[bool, dict[int, None]] = {False: {}, True: {}}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("reader", "_attached")} | {
            "_unsaved": {}
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._host != socket.gethostname():  # another machine may have its own copy, with other dates
            self._seen = {}
        self._start_reader()

    def name(self, number: int) -> str:
        return redact(self.urls[number])

    def numbers(self, indices: ArrayLike) -> Indices:
        """The shard of each sample."""
        return self.starts.searchsorted(indices, "right") - 1

    def is_cached(self, number: int) -> bool:
        """Whether a shard passes through the disk cache. The name decides for a file that was not looked at yet."""
        if number in self._seen:
            return False
        url = self.urls[number]
        return number in self._compressed or is_remote(url) or url.lower().endswith(COMPRESSED_SUFFIXES)

    def read(self, method: Callable[..., T], indices: Sequence[int] | Indices, *arguments: Any) -> T:
        """Call a method of `reader` that needs the shards of `indices`."""
        try:
            return method(*arguments)
        except Unreadable as failure:
            number, code = failure.args
        with contextlib.ExitStack() as pins:
            needed = set(self.numbers(indices).tolist())
            while True:
                self._forget(number, code)
                absent = sorted(n for n in needed if n not in self._attached[False] and n not in self._attached[True])
                threads = REQUESTS_AT_ONCE if sum(map(self.is_cached, absent)) > 1 else 1
                in_parallel(lambda n: self._attach(n, pins), absent, threads)
                try:
                    result = method(*arguments)
                except Unreadable as failure:  # evicted, or let go by another thread, in between
                    number, code = failure.args
                else:
                    self._trim()
                    return result

    def _forget(self, number: int, code: int) -> None:
        """Act on a failed read: attaching the shard again will bring it back, or say what became of it."""
        if code not in (0, errno.ENOENT):
            raise OSError(code, os.strerror(code), self.name(number))
        if not code and number not in self._attached[True] and number in self._seen:
            raise self._changed(number)
        for attached in self._attached.values():
            attached.pop(number, None)
        self.reader.detach(number)

    def _trim(self) -> None:
        for cached, attached in self._attached.items():
            if (extra := len(attached) - _MOST_ATTACHED[cached]) > 0:
                for number in list(attached)[: extra + _MOST_ATTACHED[cached] // 8]:
                    self._forget(number, errno.ENOENT)

    def fetch(self, number: int, room: int | None = None, stop: threading.Event | None = None) -> Entry:
        """Bring a shard into the cache. The caller releases its pin."""
        with self._remembering_damage(number):
            return self._fetcher.fetch(self._address(number), room, stop)

    @contextlib.contextmanager
    def _remembering_damage(self, number: int) -> Iterator[None]:
        """So that a damaged shard is not downloaded or scanned again for each of its samples."""
        if number in self._damaged:
            raise FormatError(self._damaged[number])
        try:
            yield
        except FormatError as error:
            self._damaged[number] = str(error)
            raise

    def _attach(self, number: int, pins: contextlib.ExitStack) -> None:
        if is_remote(self.urls[number]) or not self._attach_plain(number):
            entry = self.fetch(number)
            pins.enter_context(entry.pin)
            with open(entry.index_path, "rb", buffering=0) as file:
                self._hand_over(number, entry.pin.path, file.fileno(), entry.count, FileVersion(entry.size), True)

    def _attach_plain(self, number: int) -> bool:
        """False if the file is compressed."""
        path, stamp = self._address(number), self._stamp(number)
        if self._seen.get(number, stamp)[:2] != stamp[:2]:
            raise self._changed(number)
        index, saved = b"", open_index(self._index_path(path), stamp)
        if saved is None:
            with self._remembering_damage(number):
                if not (index := self._unsaved.get(number) or self._index(number, stamp)):
                    return False
            saved = open_index(self._index_path(path), stamp)
        self._seen[number] = stamp
        if saved is None:
            self._hand_over(number, path, index, count_in(index), stamp, False)
            self._unsaved.pop(number, None)
        else:
            with saved[0] as file:
                self._hand_over(number, path, file.fileno(), saved[1], stamp, False)
        return True

    def _hand_over(
        self, number: int, path: str, index: int | bytes, count: int, stamp: FileVersion, cached: bool
    ) -> None:
        if count != self.counts[number]:
            raise FormatError(
                f"{self.name(number)} has {count} samples, but {self.counts[number]} were expected; "
                "correct `counts`, the shard list or the _stats.json file, or open the shards anew if they have changed"
            )
        self.reader.attach(number, self.name(number), os.fsencode(path), index, START, *stamp[:2], cached)
        self._attached[cached][number] = None

    def _index(self, number: int, stamp: FileVersion) -> bytes:
        """Scan a local file and save its index, which is empty if the file is compressed."""
        path = self._address(number)
        settle(stamp)
        with open(path, "rb", buffering=0) as file:
            if compression(file.read(512)):
                self._compressed.add(number)
                return b""
            index = make_index(file.fileno(), stamp, self.name(number))
            if stamp_of(path)[:2] != stamp[:2]:
                raise self._changed(number)
        if not save_if_possible(self._index_path(path), index):
            self._unsaved[number] = index
        return index

    def _stamp(self, number: int) -> FileVersion:
        status = os.stat(self._address(number))
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{self.name(number)} is not a regular file; Stream.shards reads pipes")
        return FileVersion(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def _changed(self, number: int) -> FormatError:
        return FormatError(f"{self.name(number)} has changed since it was opened; open the shards anew")

    def _address(self, number: int) -> str:
        url = self.urls[number]
        return url if is_remote(url) else os.path.join(self._folder, local_path(url))

    def _index_path(self, path: str) -> str:
        return os.path.join(self._root, "index", f"{hashed(os.path.abspath(path))}.idx")
