"""File locks between threads and processes. The system drops them when a process dies, however it dies."""

import fcntl
import os
from typing import Self

_held: set["Lock"] = set()


class Lock:
    """An open, locked file."""

    def __init__(self, path: str, fd: int) -> None:
        self.path, self.fd = path, fd
        _held.add(self)

    def release(self) -> None:
        fd, self.fd = self.fd, -1
        _held.discard(self)
        if fd >= 0:
            try:
                fcntl.flock(fd, fcntl.LOCK_UN)  # closing is not enough if a fork has copied the descriptor
            finally:
                os.close(fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def own(path: str) -> Lock:
    """Wait to have a file alone, making it if need be. Its holder may delete it."""
    while (lock := _take(path, os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX)) is None:
        pass
    return lock


def claim(path: str) -> Lock:
    """As `own`, for a file whose holder may rename it and go on sharing it. That must not keep the next one waiting."""
    while True:
        try:
            if lock := _take(path, os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX | fcntl.LOCK_NB):
                return lock
        except BlockingIOError:
            if waited := share(path):
                waited.release()


def share(path: str) -> Lock | None:
    """Keep anyone from having a file alone. `None` if it is not there."""
    try:
        return _take(path, os.O_RDONLY, fcntl.LOCK_SH)
    except FileNotFoundError:
        return None


def try_lock(path: str, create: bool = False) -> Lock | None:
    """Have a file alone, if it is there and no one holds it."""
    try:
        return _take(path, os.O_RDWR | (os.O_CREAT if create else 0), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (FileNotFoundError, BlockingIOError, PermissionError):
        return None


def _take(path: str, flags: int, operation: int) -> Lock | None:
    """`None` if the file was deleted or replaced before the lock was had."""
    lock = Lock(path, os.open(path, flags, 0o666))
    try:
        fcntl.flock(lock.fd, operation)
        if os.path.samestat(os.fstat(lock.fd), os.stat(path)):
            return lock
    except FileNotFoundError:
        pass
    except BaseException:
        lock.release()
        raise
    lock.release()
    return None


def _forget_in_child() -> None:
    while _held:
        lock = _held.pop()
        fd, lock.fd = lock.fd, -1
        if fd >= 0:
            os.close(fd)


os.register_at_fork(after_in_child=_forget_in_child)
