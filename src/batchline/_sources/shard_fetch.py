"""Brings a remote or compressed shard into the disk cache as a plain tar file with its index."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from batchline._formats.compression import PIECE, plain_pieces
from batchline._formats.tar.index import FileVersion, count_in, make_index, open_index, settle, stamp_of
from batchline._io.atomic import save_if_possible
from batchline._io.cache import Cache, Draft, touch
from batchline._io.folders import hashed
from batchline._io.locations import is_remote, redact
from batchline._io.locks import Lock
from batchline._io.objects import is_telling
from batchline._io.remote import Download, download
from batchline._io.urls import Options

_FAILURE_SECONDS = 5.0


class Cancelled(Exception):
    """No one waits for this download any more."""


class Entry(NamedTuple):
    """A shard in the cache, which stays there until `pin` is released."""

    pin: Lock
    index_path: str
    size: int
    count: int  # type: ignore[assignment]
    version: str


class Fetcher:
    """A shard's version is asked for once on a machine after this is made; the answer is noted for other processes."""

    def __init__(self, root: str, size: int | None, options: Options) -> None:
        self._cache = Cache(root, size)
        self._options = options
        self._made = time.time()
        self._failures: dict[str, tuple[float, type[OSError], tuple[Any, ...]]] = {}

    def fetch(self, url: str, room: int | None = None, stop: threading.Event | None = None) -> Entry:
        """With `room`, its likely size, the shard is ahead of need, and fails early if the cache is full of such."""
        source = hashed(url)
        with self._cache.claim(source) as claim, contextlib.ExitStack() as cleanup:
            notes = _parse(os.pread(claim.fd, 4096, 0))
            if entry := notes and self._entry(notes["name"], notes["version"]):
                cleanup.enter_context(entry.pin)
            if not entry or not self._made <= notes["checked"] <= time.time():
                checked = time.time()
                try:
                    with self._remembering_failure(url):
                        entry = self._refresh(url, source, entry or None, room, stop)
                except BaseException:
                    if not entry:
                        os.unlink(claim.path)
                    raise
                cleanup.enter_context(entry.pin)
                name = os.path.basename(entry.pin.path).removesuffix(".tar")
                os.pwrite(
                    claim.fd, json.dumps({"name": name, "version": entry.version, "checked": checked}).encode(), 0
                )
            touch(entry.pin.path, awaited=room is not None)
            cleanup.pop_all()
            return entry

    @contextlib.contextmanager
    def _remembering_failure(self, url: str) -> Iterator[None]:
        """A failed batch is tried again in several ways, and sample by sample. Each would sit through the retries."""
        started = time.time()
        if (known := self._failures.get(url)) and started < known[0]:
            raise known[1](*known[2])
        try:
            yield
        except (ConnectionError, FileNotFoundError, PermissionError) as error:
            if is_remote(url) and error.errno is None:  # the server's, and not the cache's
                now = time.time()
                self._failures[url] = now + max(_FAILURE_SECONDS, now - started), type(error), error.args
            raise

    def count(self, url: str) -> int:
        """A shard's number of samples, which is remembered after the shard is evicted."""
        path = os.path.join(self._cache.root, "index", f"{hashed(url)}.count")
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
            notes = _parse(file.read())
            if notes and is_telling(notes["version"]):
                if (found := self._open(url, notes["version"])) is None:
                    return notes["count"]
                found.pieces.close()
        entry = self.fetch(url)
        entry.pin.release()
        save_if_possible(path, json.dumps({"version": entry.version, "count": entry.count}).encode())
        return entry.count

    def _entry(self, name: str, version: str) -> Entry | None:
        if (pin := self._cache.pin(name)) is None:
            return None
        size, index_path = os.fstat(pin.fd).st_size, self._cache.path(name, "idx")
        if (index := open_index(index_path, FileVersion(size))) is None:
            pin.release()
            self._cache.discard(name)
            return None
        index[0].close()
        return Entry(pin, index_path, size, index[1], version)

    def _refresh(
        self, url: str, source: str, old: Entry | None, room: int | None, stop: threading.Event | None
    ) -> Entry:
        with self._cache.draft(source, redact(url), ahead=room is not None) as draft:
            if room and not old:
                draft.reserve(_with_index(room))
            found = self._open(url, old.version if old and is_telling(old.version) else None)
            if found is None:
                assert old
                return old
            with contextlib.closing(found.pieces):
                if old:
                    old.pin.release()
                    self._cache.discard(os.path.basename(old.pin.path).removesuffix(".tar"))
                index = _fill(draft, found, redact(url), stop)
            name = f"{source}-{hashed(found.version if is_telling(found.version) else str(time.time_ns()))}"
            pin = draft.finish(name, index)
        return Entry(pin, self._cache.path(name, "idx"), draft.size, count_in(index), found.version)

    def _open(self, url: str, known: str | None) -> Download | None:
        if is_remote(url):
            return download(url, self._options, known)
        stamp = stamp_of(url)
        if (version := str(tuple(stamp))) == known:
            return None
        settle(stamp)
        return Download(version, stamp.size, _read_file(url))


def _fill(draft: Draft, found: Download, name: str, stop: threading.Event | None) -> bytes:
    draft.reserve(_with_index(found.size))
    compression, pieces = plain_pieces(found.pieces, name)
    for piece in pieces:
        if stop and stop.is_set():
            raise Cancelled
        draft.write(piece)
    draft.trim()
    return make_index(draft.file.fd, FileVersion(draft.size), name, compression)


def _with_index(size: int) -> int:
    """Enough for the index of large samples, which spares a second look through the cache for room."""
    return size + size // 1024


def _read_file(path: str) -> Generator[bytes, None, None]:
    with open(path, "rb", buffering=0) as file:
        while piece := file.read(4 * PIECE):
            yield piece


def _parse(text: bytes) -> dict[str, Any]:
    """Notes are overwritten in place, so the tail of longer ones may follow."""
    try:
        return json.JSONDecoder().raw_decode(text.decode())[0]
    except ValueError:
        return {}
