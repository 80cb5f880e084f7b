"""A folder of bounded size for shards that were downloaded or decompressed, shared by a machine's processes.

An entry is NAME.tar with NAME.idx. The invariant: files appear, grow and go only under the folder's lock, a draft
(.part) has the size that it may reach, and a file that anyone has locked is never deleted. An entry's modification
time is its rank for eviction: when it was last used, or a time to come if it was fetched ahead of need.
"""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator

from batchline._io import locks
from batchline._io.locks import Lock

_AWAITED_SECONDS = 3600
_OURS = re.compile(r"([0-9a-f]{24}(?:-[0-9a-f]{24})?)\.(tar|idx|part)")


class CacheFull(OSError):
    """Every shard that could make room is in use."""


class Cache:
    def __init__(self, root: str, size: int | None) -> None:
        self.root, self.size = root, size
        self._folder = os.path.join(root, "shards")

    def path(self, name: str, suffix: str) -> str:
        return os.path.join(self._folder, f"{name}.{suffix}")

    def claim(self, source: str) -> Lock:
        """Wait to be the only one who fetches from this source. The locked file is the caller's to keep notes in."""
        try:
            os.makedirs(self._folder, exist_ok=True)
            return locks.own(self.path(source, "ref"))
        except OSError as error:
            advice = "remote and compressed shards need a cache_dir that can be written and locked"
            raise OSError(error.errno, f"cannot use the cache {self.root} ({error.strerror}); {advice}") from None

    def pin(self, name: str) -> Lock | None:
        """Keep an entry from being evicted, if it is there."""
        return locks.share(self.path(name, "tar"))

    @contextlib.contextmanager
    def draft(self, source: str, shown: str, ahead: bool) -> Iterator["Draft"]:
        """A new entry, for the holder of the source's claim. One that is `ahead` of need evicts none like itself."""
        draft = None
        try:
            with self.locked():
                draft = Draft(self, locks.own(self.path(source, "part")), shown, ahead)
                os.ftruncate(draft.file.fd, 0)
            yield draft
        except OSError as error:
            if isinstance(error, CacheFull) or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            advice = "free some space, lower cache_size, or choose another cache_dir"
            text = f"the disk of the cache {self.root} is full ({error.strerror}), so {shown} does not fit; {advice}"
            raise CacheFull(errno.ENOSPC, text) from None
        finally:
            if draft and not draft.finished:
                with draft.file:
                    _remove(draft.file.path)

    def discard(self, name: str) -> None:
        """Delete an entry that is outdated or damaged, unless it is in use."""
        with self.locked():
            self._evict(name)

    def locked(self) -> Lock:
        return locks.own(os.path.join(self._folder, "lock"))

    def make_room(self, more: int, shown: str, ahead: bool) -> None:
        """Call it under the lock."""
        sizes, ranks = self._survey()
        used, free = sum(sizes.values()), shutil.disk_usage(self._folder).free
        limit = (used + free) // 2 if self.size is None else self.size
        lacking = max(used + more - limit, more - free)
        for name in sorted(ranks, key=ranks.__getitem__) if more <= limit else ():
            if lacking <= 0 or (ahead and ranks[name] > time.time()):
                break
            if self._evict(name):
                size = sizes.pop(name)
                lacking, used, free = lacking - size, used - size, free + size
        if lacking <= 0:
            return
        if more > free:
            raise OSError(errno.ENOSPC, f"{free:,} bytes are free")
        default = ", half of the free disk," if self.size is None else ""
        raise CacheFull(
            errno.ENOSPC,
            f"cache_size{default} is too small: {shown} needs {more:,} more bytes, and shards in use or on their way "
            f"hold {used:,} of the {limit:,} in {self.root}. Allow at least two shards for each lane on this machine, "
            "or use fewer lanes; a sampler other than ShardSampler may need every shard at once",
        )

    def _survey(self) -> tuple[dict[str, int], dict[str, float]]:
        """The size of every name, and the rank of each entry. Clears away what killed processes have left."""
        sizes: dict[str, int] = {}
        ranks: dict[str, float] = {}
        for file in os.listdir(self._folder):
            if not (ours := _OURS.fullmatch(file)):
                continue
            name, suffix = ours.groups()
            if suffix == "part" and (abandoned := locks.try_lock(self.path(name, suffix))):
                with abandoned:
                    _remove(abandoned.path)
                continue
            with contextlib.suppress(FileNotFoundError):  # a draft that failed just now
                status = os.stat(self.path(name, suffix))
                sizes[name] = sizes.get(name, 0) + status.st_size
                if suffix != "part":
                    ranks[name] = status.st_mtime if suffix == "tar" else ranks.get(name, 0)
        return sizes, ranks

    def _evict(self, name: str) -> bool:
        path = self.path(name, "tar")
        if (entry := locks.try_lock(path)) is None and os.path.exists(path):
            return False
        with entry or contextlib.nullcontext():
            _remove(path)
            _remove(self.path(name, "idx"))
        if notes := locks.try_lock(self.path(name.partition("-")[0], "ref")):
            with notes:
                if name.encode() in os.pread(notes.fd, 4096, 0):
                    _remove(notes.path)
        return True


class Draft:
    def __init__(self, cache: Cache, file: Lock, shown: str, ahead: bool) -> None:
        self.file, self.size, self.finished = file, 0, False
        self._cache, self._shown, self._ahead = cache, shown, ahead
        self._reserved = 0

    def reserve(self, size: int) -> None:
        with self._cache.locked():
            if size > self._reserved:
                self._cache.make_room(size - self._reserved, self._shown, self._ahead)
            os.ftruncate(self.file.fd, size)
        self._reserved = size

    def write(self, piece: bytes | memoryview) -> None:
        if (end := self.size + len(piece)) > self._reserved:
            try:
                self.reserve(end + end // 8)  # how far compressed data expands is not known beforehand
            except OSError:
                self.reserve(end)
        rest = memoryview(piece)
        while rest:
            rest = rest[os.write(self.file.fd, rest) :]
        self.size = end

    def trim(self) -> None:
        """Give back what was reserved in vain, but for a little that the index may use."""
        self.reserve(min(self._reserved, self.size + self.size // 1024))

    def finish(self, name: str, index: bytes) -> Lock:
        """Publish the entry, and pin it."""
        self.reserve(self.size + len(index))
        os.fsync(self.file.fd)  # else a power cut could leave a file of the right size and the wrong content
        with self._cache.locked():
            os.ftruncate(self.file.fd, self.size)
            _remove(self._cache.path(name, "idx"))  # an old one may still be mapped
            with open(self._cache.path(name, "idx"), "wb") as file:
                file.write(index)
            fcntl.flock(self.file.fd, fcntl.LOCK_SH)
            os.rename(self.file.path, path := self._cache.path(name, "tar"))
            self.file.path, self.finished = path, True
        return self.file


def touch(path: str, awaited: bool = False) -> None:
    """Rank an entry as just used, or as `awaited`."""
    with contextlib.suppress(OSError):
        os.utime(path, (now := time.time() + _AWAITED_SECONDS * awaited, now))


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
