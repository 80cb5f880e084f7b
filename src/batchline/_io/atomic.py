"""Writing a file that appears whole or not at all.

A temporary file is locked for as long as its writer lives, so one that can be locked was left by a killed process.
"""

import contextlib
import fcntl
import os
import re
import time
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from batchline._io import locks

_MACHINE = f"{zlib.crc32(os.fsencode(os.uname().nodename)) & 0xFFFF:04x}"
_TEMPORARY = re.compile(r"(?s)\.(.{1,50})\.([0-9a-f]{4})[0-9a-f]{8}\.part")

_next_search: dict[str, float] = {}


class TempFile:
    """A hidden file that takes the place of `path` when it is published. A link keeps pointing at the file."""

    def __init__(self, path: str) -> None:
        self._path = os.path.realpath(path)
        folder, name = os.path.split(self._path)
        os.makedirs(folder, exist_ok=True)
        if (started := time.monotonic()) >= _next_search.get(folder, 0):
            remove_abandoned(folder, re.escape(name[:50]))
            # Among very many files, searches take at most a twentieth of the time.
            _next_search[folder] = started + 20 * (time.monotonic() - started)
        while True:
            self._hidden = os.path.join(folder, f".{name[:50]}.{_MACHINE}{os.urandom(4).hex()}.part")
            self.file: BinaryIO = open(self._hidden, "xb")  # noqa: SIM115
            with contextlib.suppress(OSError):  # where there are no locks, nothing is taken for abandoned either
                fcntl.flock(self.file, fcntl.LOCK_EX)
            if os.path.exists(self._hidden):
                return
            self.file.close()  # another process removed it before it was locked

    def publish(self, durable: bool = True) -> None:
        """With `durable`, the name appears only once the content is on the disk."""
        with open(os.dup(self.file.fileno()), "wb"):  # keeps the lock
            with self.file:
                if durable:
                    self.file.flush()
                    os.fsync(self.file.fileno())
            os.replace(self._hidden, self._path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        with contextlib.suppress(OSError):
            os.unlink(self._hidden)


def remove_abandoned(folder: str, names: str) -> None:
    """Remove what killed writers have left: on this machine, or anywhere for a file whose name fits the regex `names`.

    Other machines' other files stay, as some shared file systems show a lock only on the machine that holds it.
    """
    with contextlib.suppress(OSError):
        for found in filter(None, map(_TEMPORARY.fullmatch, os.listdir(folder))):
            is_ours = found[2] == _MACHINE or re.fullmatch(names, found[1])
            if is_ours and (lock := locks.try_lock(os.path.join(folder, found[0]))):
                with lock:
                    os.unlink(lock.path)


@contextlib.contextmanager
def new_file(path: str, durable: bool = True) -> Iterator[BinaryIO]:
    """A temporary file that is published when the block ends, unless it raises."""
    temporary = TempFile(path)
    try:
        yield temporary.file
        temporary.publish(durable)
    except BaseException:
        temporary.discard()
        raise


def save_if_possible(path: str, content: bytes) -> bool:
    """Write a file that can be made again, and say whether that worked."""
    try:
        with new_file(path, durable=False) as file:
            file.write(content)
    except OSError:
        return False
    return True
