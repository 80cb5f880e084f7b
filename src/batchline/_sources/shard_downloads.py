"""The threads that bring shards into the cache for one pass."""

import os
import threading
from typing import TypeAlias

from batchline._io.cache import CacheFull, touch
from batchline._io.locks import Lock
from batchline._sources.shard_files import REQUESTS_AT_ONCE, ShardFiles

Shard: TypeAlias = tuple[ShardFiles, int]

_AHEAD_AT_ONCE = 8


class Downloads:
    """Needed shards go first and are pinned. Expected ones follow while there is room, and stay evictable.

    All state is guarded by `_lock`. A thread ends when it finds nothing to do, and `proceed` starts new ones. Errors
    other than a full cache are dropped here: the reader meets them again at the sample's turn.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._stop = threading.Event()
        self._needed: dict[Shard, None] = {}
        self._expected: dict[Shard, None] = {}
        self._pins: dict[Shard, Lock | None] = {}
        self._awaited: dict[Shard, str] = {}
        self._threads = self._urgent = self._largest = 0
        self._crowded = False
        self._owner = os.getpid()
        self._error: CacheFull | None = None

    def expect(self, shard: Shard) -> None:
        with self._lock:
            self._expected[shard] = None

    def need(self, shard: Shard) -> None:
        with self._lock:
            self._expected.pop(shard, None)
            self._awaited.pop(shard, None)
            self._needed[shard] = self._pins[shard] = None

    def release(self, shard: Shard) -> None:
        with self._lock:
            self._needed.pop(shard, None)
            self._crowded = False
            if pin := self._pins.pop(shard, None):
                touch(pin.path)
                pin.release()

    def proceed(self) -> None:
        with self._lock:
            if self._error:
                raise self._error
            waiting = len(self._needed) or (0 if self._crowded or self._urgent else len(self._expected))
            limit = REQUESTS_AT_ONCE if self._needed else _AHEAD_AT_ONCE
            for _ in range(0 if self._stop.is_set() else min(waiting, limit - self._threads)):
                threading.Thread(target=self._serve, name="batchline-download", daemon=True).start()
                self._threads += 1

    def close(self) -> None:
        if self._owner != os.getpid():
            return
        with self._lock:
            self._stop.set()
            for shard in list(self._pins):
                self.release(shard)
            while self._awaited:
                touch(self._awaited.popitem()[1])

    def _serve(self) -> None:
        while job := self._take():
            shard, urgent = job
            entry = full = None
            try:
                entry = shard[0].fetch(shard[1], None if urgent else self._largest, self._stop)
            except CacheFull as error:
                full = error
            except Exception:
                pass
            with self._lock:
                self._urgent -= urgent
                if full and urgent and shard in self._pins:
                    self._error = full
                elif full and not urgent and shard not in self._pins:
                    self._expected, self._crowded = {shard: None} | self._expected, True
                if entry:
                    self._largest = max(self._largest, entry.size)
                    self._keep(shard, entry.pin, urgent)
                if not self._error:
                    self.proceed()

    def _take(self) -> tuple[Shard, bool] | None:
        with self._lock:
            idle = self._crowded or self._urgent or self._threads > _AHEAD_AT_ONCE
            queue = self._needed or ({} if idle else self._expected)
            if not queue or self._stop.is_set() or self._error:
                self._threads -= 1
                return None
            del queue[shard := next(iter(queue))]
            self._urgent += (urgent := queue is self._needed)
            return shard, urgent

    def _keep(self, shard: Shard, pin: Lock, urgent: bool) -> None:
        if shard in self._pins and self._pins[shard] is None:
            self._pins[shard] = pin
            return
        if urgent or self._stop.is_set():
            touch(pin.path)
        else:
            self._awaited[shard] = pin.path
        pin.release()
