"""A folder of bounded size for what was downloaded or unpacked, shared by a machine's processes.

An entry is a file and its index, NAME.idx. The invariant: files appear, grow and go only under the folder's lock; an
entry is made by whoever has locked NAME.part, which has the size that it may reach; and a file that anyone has locked
is never deleted. The index's modification time is the entry's rank for eviction: when it was last used, or a time to
come if it was fetched ahead of need. The lock file holds an upper bound of the folder's size.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import re
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from batchline._io import locks
from batchline._io.folders import hashed
from batchline._io.index_file import IndexFile, Notes, local_version, mark_checked, open_index, pack_index
from batchline._io.locks import Lock

if TYPE_CHECKING:
    from batchline._io.file import Origin

_AWAITED_SECONDS = 3600
_OURS = re.compile(r"([0-9a-f]{24}(?:-[0-9a-f]{24})?)\.(data|tar|idx|part|ref)")
_MANY_ENTRIES = 256
_MOST_PIECES = 1024  # that the system takes in one write


class CacheFull(OSError):
    """Every entry that could make room is in use."""


class FetchCancelled(Exception):
    """No one waits for this entry any more."""


@dataclass
class CacheEntry:
    """It stays in the cache until `pin` is released."""

    pin: Lock
    status: os.stat_result
    index: IndexFile

    def close(self) -> None:
        self.pin.release()
        self.index.close()


class Cache:
    """A source's version is asked for once on a machine after this is made.

    `size=None` is half of the free disk. A `scratch` cache holds what is quick to make again: it is not synced to the
    disk, and entries that are in use or awaited may exceed its size.
    """

    def __init__(self, root: str, folder: str, size: int | None, scratch: bool = False) -> None:
        self.root, self.folder, self.size, self.scratch = root, os.path.join(root, folder), size, scratch
        self.made = time.time()
        self._surveyed = False

    def get(
        self,
        name: str,
        source: "Origin",
        fill: Callable[["EntryWriter"], tuple[int, bytes]],
        room: int | None = None,
        stop: threading.Event | None = None,
        guard: contextlib.AbstractContextManager[None] | None = None,
    ) -> CacheEntry:
        """The entry with this file name. If need be, `fill` writes it, and gives its count and its index's body.

        With `room`, its likely size, the entry is ahead of need, and fails early if the cache is full of such. All
        use of `source` happens within `guard`.
        """
        path = os.path.join(self.folder, name)
        entry = self._find(path)
        if not entry or not entry.index.checked_since(self.made):
            if entry:
                entry.close()
            try:
                writer = EntryWriter(self, path, source.name, room is not None, stop)
                with contextlib.closing(writer), guard or contextlib.nullcontext():
                    entry = self._current(path, source) or writer.make(source, fill, room)
            except OSError as error:
                if isinstance(error, CacheFull) or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
                advice = "free some space, lower cache_size, or choose another cache_dir"
                text = f"the disk of the cache {self.root} is full ({error.strerror}), so {source.name} does not fit"
                raise CacheFull(errno.ENOSPC, f"{text}; {advice}") from None
        touch(path, awaited=room is not None)
        return entry

    def locked(self) -> Lock:
        try:
            os.makedirs(self.folder, exist_ok=True)
            return locks.own(os.path.join(self.folder, "lock"))
        except OSError as error:
            advice = "remote and compressed data need a cache_dir that can be written and locked"
            raise OSError(error.errno, f"cannot use the cache {self.root} ({error.strerror}); {advice}") from None

    def slot(self, count: int) -> Lock:
        """Wait to be one of at most `count` on this machine."""
        paths = [os.path.join(self.folder, f"slot-{number}") for number in range(count)]
        free = next(filter(None, (locks.try_lock(path, create=True) for path in paths)), None)
        return free or locks.own(paths[threading.get_native_id() % count])

    def _find(self, path: str) -> CacheEntry | None:
        """The entry, unless anything has written to it since it was made."""
        try:
            pin = locks.share(path)
        except NotADirectoryError:
            return None
        if pin is None:
            return None
        status, index = os.fstat(pin.fd), open_index(_beside(path, "idx"))
        if index and index.notes.get("stored") == self.stored_tag(status):
            return CacheEntry(pin, status, index)
        pin.release()
        if index:
            index.close()
        return None

    def _current(self, path: str, source: "Origin") -> CacheEntry | None:
        """The entry if its source has not changed. Any other is deleted, unless it is in use."""
        with contextlib.ExitStack() as cleanup:
            with self.locked():
                entry = self._find(path)
            if entry:
                cleanup.callback(entry.close)
                now = time.time()
                if entry.index.checked_since(self.made) or source.has_version(entry.index.source):
                    if not entry.index.checked_since(self.made):
                        mark_checked(_beside(path, "idx"), now)
                    cleanup.pop_all()
                    return entry
        if os.path.exists(path):
            with self.locked():
                _evict([path, _beside(path, "idx")])
        return None

    def stored_tag(self, status: os.stat_result) -> str:
        """What was not synced may have lost its content in a power cut, so it counts only until the next boot."""
        return local_version(status).tag + (_boot() if self.scratch else "")

    def make_room(self, lock: Lock, more: int, shown: str, ahead: bool) -> None:
        noted, free = os.pread(lock.fd, 20, 0), shutil.disk_usage(self.folder).free
        used = int(noted) if self._surveyed and len(noted) == 20 and noted.isdigit() else None
        if used is None or more > free or used + more > (free // 2 if self.size is None else self.size):
            used = self._evict_for(more, free, shown, ahead)
        os.pwrite(lock.fd, b"%020d" % (used + more), 0)

    def _evict_for(self, more: int, free: int, shown: str, ahead: bool) -> int:
        """Gives the number of bytes that stay."""
        files, sizes, ranks = self._survey()
        used = sum(sizes.values())
        limit = (used + free) // 2 if self.size is None else self.size
        lacking = max(used + more - limit, more - free)
        # A survey of many entries is slow, so one makes room for several more.
        extra = limit // 16 if lacking > 0 and len(ranks) > _MANY_ENTRIES else 0
        for name in sorted(ranks, key=ranks.__getitem__) if more <= limit or self.scratch else ():
            awaited = ranks[name] > time.time()
            if lacking + extra <= 0 or (awaited and (ahead or self.scratch or lacking <= 0)):
                break
            if _evict(files[name]):
                lacking, used, free = lacking - sizes[name], used - sizes[name], free + sizes[name]
        if more > free:
            raise OSError(errno.ENOSPC, f"{free:,} bytes are free")
        if lacking <= 0 or self.scratch:
            return used
        default = ", half of the free disk," if self.size is None else ""
        raise CacheFull(
            errno.ENOSPC,
            f"cache_size{default} is too small: {shown} needs {more:,} more bytes, and shards in use or on their way "
            f"hold {used:,} of the {limit:,} in {self.root}. Allow at least two shards for each lane on this machine, "
            "or use fewer lanes; a sampler other than ShardSampler may need every shard at once",
        )

    def _survey(self) -> tuple[dict[str, list[str]], dict[str, int], dict[str, float]]:
        """Each entry's files, size and rank. Clears away what killed processes have left."""
        files: dict[str, list[str]] = {}
        sizes: dict[str, int] = {}
        ranks: dict[str, float] = {}
        for ours in filter(None, map(_OURS.fullmatch, os.listdir(self.folder))):
            (name, suffix), path = ours.groups(), os.path.join(self.folder, ours[0])
            if suffix == "part" and _evict([path]):
                continue
            with contextlib.suppress(FileNotFoundError):  # its writer failed just now
                status = os.stat(path)
                sizes[name] = sizes.get(name, 0) + status.st_size
                if suffix != "part":
                    files.setdefault(name, []).append(path)
                    ranks[name] = status.st_mtime if suffix == "idx" else ranks.get(name, 0)
        self._surveyed = True
        return files, sizes, ranks


class EntryWriter:
    """The right to make one entry, within the cache's size. One that is `ahead` of need evicts none like itself.

    This is no `TempFile`: others wait on its lock, and count its size, while it is written.
    """

    def __init__(self, cache: Cache, path: str, shown: str, ahead: bool, stop: threading.Event | None) -> None:
        cache.locked().release()  # which makes the folder, or says why it cannot be used
        self._lock = locks.claim(_beside(path, "part"))
        self._cache, self._path, self._shown, self._ahead, self._stop = cache, path, shown, ahead, stop
        self.fd, self.size, self._reserved, self._published = self._lock.fd, 0, 0, False

    def make(
        self, source: "Origin", fill: Callable[["EntryWriter"], tuple[int, bytes]], room: int | None
    ) -> CacheEntry:
        if os.fstat(self.fd).st_size:  # a killed writer's
            os.ftruncate(self.fd, 0)
        if room:
            self.expect(room)
        started = time.time()
        count, body = fill(self)
        notes = Notes(source=source.version(), count=count, stored="")
        self._reserve(self.size + len(pack_index(notes, b"", started)) + 128 + len(body))
        if not self._cache.scratch:
            os.fsync(self.fd)  # else a power cut could leave a file of the right size and the wrong content
        with self._cache.locked():
            os.ftruncate(self.fd, self.size)
            os.utime(self.fd, (started - 2, started - 2))  # so that even a write within this tick of the clock shows
            _remove(index_path := _beside(self._path, "idx"))  # an old one may still be mapped
            os.rename(self._lock.path, self._path)
            self._lock.path = self._path
            notes["stored"] = self._cache.stored_tag(status := os.fstat(self.fd))
            with open(index_path, "wb") as file:
                file.write(pack_index(notes, body, started))
            index = IndexFile(open(index_path, "rb", buffering=0), verify_body=False)  # noqa: SIM115
            fcntl.flock(self.fd, fcntl.LOCK_SH)
        self._published = True
        return CacheEntry(self._lock, status, index)

    def expect(self, size: int) -> None:
        """Make room for this much, and for a small index, or give back what was reserved beyond it."""
        self._reserve(size + size // 1024 + 512)

    def write(self, *pieces: bytes | memoryview) -> None:
        """Pieces that come in one call let the system use large pages, which are quicker to fill and to read."""
        if self._stop and self._stop.is_set():
            raise FetchCancelled
        if (end := self.size + sum(map(len, pieces))) > self._reserved:
            try:
                self._reserve(end + end // 8)  # how far compressed data expands is not known beforehand
            except OSError:
                self._reserve(end)
        rest = deque(memoryview(piece) for piece in pieces)
        while rest:
            written = os.writev(self.fd, list(itertools.islice(rest, _MOST_PIECES)))
            while rest and written >= len(rest[0]):
                written -= len(rest.popleft())
            if written:
                rest[0] = rest[0][written:]
        self.size = end

    def _reserve(self, size: int) -> None:
        with self._cache.locked() as lock:
            if size > self._reserved:
                self._cache.make_room(lock, size - self._reserved, self._shown, self._ahead)
            os.ftruncate(self.fd, size)
        self._reserved = size

    def close(self) -> None:
        if not self._published:
            with self._lock:
                _remove(self._lock.path)


def entry_name(*key: object, suffix: str = "data") -> str:
    return f"{hashed(repr(key))}.{suffix}"


def touch(path: str, awaited: bool = False) -> None:
    """Rank an entry as just used, or as `awaited`."""
    with contextlib.suppress(OSError):
        os.utime(_beside(path, "idx"), (now := time.time() + _AWAITED_SECONDS * awaited, now))


def _boot() -> str:
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read()
    return ""


def _beside(path: str, suffix: str) -> str:
    return f"{path.rpartition('.')[0]}.{suffix}"


def _evict(paths: list[str]) -> bool:
    """Delete an entry's files, unless it is in use."""
    with contextlib.ExitStack() as held:
        for path in paths:
            if lock := locks.try_lock(path):
                held.enter_context(lock)
            elif os.path.exists(path):
                return False
            elif path.endswith(".part"):  # another writer may make it anew at any moment
                return True
        for path in paths:
            _remove(path)
    return True


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
