"""The threads that bring chunks into the cache for one pass."""

import os
import threading

from batchline._io.cache import CacheFull, touch
from batchline._io.locks import Lock
from batchline._sources.layout import ChunkId

_AHEAD_AT_ONCE = 8


class ChunkFetcher:
    """Needed chunks go first and are pinned. Expected ones follow while there is room, and stay evictable.

    All state is guarded by `_lock`. A thread ends when it finds nothing to do, and `proceed` starts new ones. Errors
    other than a full cache are dropped here: the reader meets them again at the sample's turn.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._stop = threading.Event()
        self._needed: dict[ChunkId, None] = {}
        self._expected: dict[ChunkId, None] = {}
        self._pins: dict[ChunkId, Lock | None] = {}
        self._awaited: dict[ChunkId, str] = {}
        self._threads = self._most_threads = self._urgent = self._largest = 0
        self._cache_full = False
        self._owner = os.getpid()
        self._error: CacheFull | None = None

    def expect(self, chunk: ChunkId) -> None:
        with self._lock:
            self._expected[chunk] = None
            self._most_threads = max(self._most_threads, chunk[0].store.fetches_at_once())

    def need(self, chunk: ChunkId) -> None:
        with self._lock:
            self._expected.pop(chunk, None)
            self._awaited.pop(chunk, None)
            self._needed[chunk] = self._pins[chunk] = None

    def release(self, chunk: ChunkId) -> None:
        with self._lock:
            self._needed.pop(chunk, None)
            self._cache_full = False
            if pin := self._pins.pop(chunk, None):
                touch(pin.path)
                pin.release()

    def proceed(self) -> None:
        with self._lock:
            if self._error:
                raise self._error
            waiting = len(self._needed) or (0 if self._cache_full or self._urgent else len(self._expected))
            limit = self._most_threads if self._needed else min(self._most_threads, _AHEAD_AT_ONCE)
            for _ in range(0 if self._stop.is_set() else min(waiting, limit - self._threads)):
                threading.Thread(target=self._serve, name="batchline-download", daemon=True).start()
                self._threads += 1

    def close(self) -> None:
        if self._owner != os.getpid():
            return
        with self._lock:
            self._stop.set()
            for chunk in list(self._pins):
                self.release(chunk)
            while self._awaited:
                touch(self._awaited.popitem()[1])

    def _serve(self) -> None:
        while job := self._take():
            chunk, urgent = job
            entry = full = None
            try:
                entry = chunk[0].fetch(chunk[1], None if urgent else self._largest, self._stop)
            except CacheFull as error:
                full = error
            except Exception:
                pass
            with self._lock:
                self._urgent -= urgent
                if full and urgent and chunk in self._pins:
                    self._error = full
                elif full and not urgent and chunk not in self._pins:
                    self._expected, self._cache_full = {chunk: None} | self._expected, True
                if entry:
                    self._largest = max(self._largest, entry.status.st_size)
                    entry.index.close()
                    self._keep(chunk, entry.pin, urgent)
                if not self._error:
                    self.proceed()

    def _take(self) -> tuple[ChunkId, bool] | None:
        with self._lock:
            idle = self._cache_full or self._urgent or self._threads > _AHEAD_AT_ONCE
            queue = self._needed or ({} if idle else self._expected)
            if not queue or self._stop.is_set() or self._error:
                self._threads -= 1
                return None
            del queue[chunk := next(iter(queue))]
            self._urgent += (urgent := queue is self._needed)
            return chunk, urgent

    def _keep(self, chunk: ChunkId, pin: Lock, urgent: bool) -> None:
        if chunk in self._pins and self._pins[chunk] is None:
            self._pins[chunk] = pin
            return
        if urgent or self._stop.is_set():
            touch(pin.path)
        else:
            self._awaited[chunk] = pin.path
        pin.release()
