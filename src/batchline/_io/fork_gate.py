"""Keeps a fork, and the interpreter's exit, from catching another thread inside a library that would not survive it.

A child would wait for ever on the locks and half-done imports of a thread that it has not got, and a daemon thread
that is ended inside C++ aborts the process.
"""

import atexit
import contextlib
import logging  # noqa: F401  # a fork takes its lock, so its hook must be older than the gate's
import os
import threading
from collections.abc import Iterator

import batchline._io.no_fork  # noqa: F401  # as for logging


class ForkGate:
    """No thread gets inside while anyone is waiting for those inside to leave.

    Before a fork, later hooks run first. So threads inside may take any lock whose hook is older than the gate.
    """

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(before=self.close, after_in_parent=self.open, after_in_child=self.reset)
        atexit.register(self.at_exit)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self.enter()
        try:
            yield
        finally:
            self.leave()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self.inside: set[int] = set()
        self._waiting = 0
        self._exiting = False

    def enter(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting)
            if self._exiting and threading.current_thread().daemon:
                raise RuntimeError("cannot decode a chunk, as the interpreter is exiting")
            self.inside.add(threading.get_ident())

    def leave(self) -> None:
        with self._changed:
            self.inside.discard(threading.get_ident())
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._waiting += 1
            self._changed.wait_for(lambda: self.inside <= {threading.get_ident()})

    def open(self) -> None:
        with self._changed:
            self._waiting -= 1
            self._changed.notify_all()

    def at_exit(self) -> None:
        self._exiting = True
        self.close()
        self.open()


_gate = ForkGate()
delaying_fork = _gate.held


@contextlib.contextmanager
def allowing_fork() -> Iterator[None]:
    """For a wait of unknown length within `delaying_fork`, as for a server."""
    if threading.get_ident() not in _gate.inside:
        yield
        return
    _gate.leave()
    try:
        yield
    finally:
        _gate.enter()
