"""One file, local or remote, for as long as one scan or one chunk takes to read."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from typing import Protocol

from batchline._errors import FormatError
from batchline._io.index_file import FileVersion, local_version

_CLOCK_TICK = 0.011
_PIECE = 2**20


class Origin(Protocol):
    """What an entry in the cache is made from."""

    name: str  # for messages: it holds no secret

    def version(self) -> FileVersion: ...

    def has_version(self, version: FileVersion) -> bool:
        """False also if a change could go unseen."""


class File(Origin, Protocol):
    key: str  # for the cache: it tells this file from any other

    def size(self) -> int: ...

    def read(self, start: int, stop: int) -> bytes:
        """These bytes, or fewer at the file's end."""

    def stream(self) -> Iterator[bytes | memoryview]:
        """All bytes, in pieces."""

    def close(self) -> None: ...


def changed_error(name: str) -> FormatError:
    return FormatError(f"{name} has changed since it was opened; open it anew")


class LocalFile(File):
    """With `expected`, a file that has been written since then is an error."""

    def __init__(self, path: str, name: str, expected: FileVersion | None = None) -> None:
        self.path, self.name, self.key = path, name, os.path.abspath(path)
        self.status = os.stat(path)
        if not stat.S_ISREG(self.status.st_mode):
            raise FormatError(f"{name} is not a regular file; Stream.shards reads pipes")
        self._version = local_version(self.status)
        self._fd = -1
        if expected and _content_tag(expected) != _content_tag(self._version):
            raise changed_error(name)

    def size(self) -> int:
        return self.status.st_size

    def version(self) -> FileVersion:
        return self._version

    def has_version(self, version: FileVersion) -> bool:
        return version == self._version

    def fileno(self) -> int:
        if self._fd < 0:
            # Wait out the tick of the file system's clock in which another write would leave the version as it is.
            changed = self.status.st_ctime_ns
            tick = _CLOCK_TICK if changed % 10**9 else 1 + _CLOCK_TICK
            if 0 <= (age := time.time() - changed / 1e9) < tick:
                time.sleep(tick - age)
            self._fd = os.open(self.path, os.O_RDONLY)
        return self._fd

    def check_unchanged(self) -> None:
        if _content_tag(local_version(os.fstat(self.fileno()))) != _content_tag(self._version):
            raise changed_error(self.name)

    def read(self, start: int, stop: int) -> bytes:
        content = read_at(self.fileno(), start, min(stop, self.size()))
        self.check_unchanged()
        return content

    def stream(self) -> Iterator[bytes]:
        return (self.read(start, start + _PIECE) for start in range(0, self.size(), _PIECE))

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


class MappedFile(LocalFile):
    """Its reads copy nothing. It holds no descriptor, and the mapping lasts as long as anything read from it."""

    def __init__(self, path: str, name: str, expected: FileVersion) -> None:
        from batchline._native.columns import map_file

        super().__init__(path, name, expected)
        with contextlib.closing(self):
            self._content = map_file(self.fileno(), self.size()).data
            self.check_unchanged()
        self.stamp = (os.fsencode(path), self.status.st_ino, self.status.st_mtime_ns)

    def read(self, start: int, stop: int) -> memoryview:  # type: ignore[override]
        return self._content[start:stop]


def _content_tag(version: FileVersion) -> str:
    """Leaves out the change time, which a new link or owner moves too."""
    return version.tag.rpartition(" ")[0]


def read_at(fd: int, start: int, stop: int) -> bytes:
    pieces = []
    while start < stop and (piece := os.pread(fd, stop - start, start)):  # one call reads at most 2 GiB
        pieces.append(piece)
        start += len(piece)
    return b"".join(pieces)
