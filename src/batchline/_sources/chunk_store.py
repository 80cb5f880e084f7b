"""The files behind a `ChunkedSource`: scans them, and brings their chunks to the local disk, once on a machine."""

import contextlib
import io
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from batchline._context.running import running
from batchline._errors import FormatError, integer, require
from batchline._formats.protocol import ChunkPlace, Format, Scan, Span, StoredChunk
from batchline._io import locks
from batchline._io.atomic import save_if_possible
from batchline._io.cache import Cache, CacheEntry, CacheFull, EntryWriter, entry_name
from batchline._io.file import File, LocalFile, Origin, changed_error
from batchline._io.folders import cache_root
from batchline._io.fork_gate import allowing_fork
from batchline._io.index_file import FileVersion, IndexFile, Notes, mark_checked, open_index, pack_index
from batchline._io.locations import is_remote, local_path, redact
from batchline._io.parallel import cores, in_parallel
from batchline._io.remote_file import RemoteFile
from batchline._io.storage_options import Options, portable

T = TypeVar("T")

REQUESTS_AT_ONCE = 16
DECODED_BYTES = 2**30
_DECODING_BYTES = 2**28  # under way at once on a machine, unless that would leave a core idle
_FAILURE_SECONDS = 5.0


class _FailedFetch(NamedTuple):
    until: float
    epoch: int | None
    kind: type[Exception]
    arguments: tuple[object, ...]


class ChunkStore:
    """Holds no lock and no thread between calls, so it may be forked and used from any thread."""

    def __init__(
        self,
        urls: list[str],
        format: Format,
        cache_dir: "str | os.PathLike[str] | None" = None,
        cache_size: float | None = None,
        options: Options = None,
    ) -> None:
        if isinstance(cache_size, float) and cache_size.is_integer():
            cache_size = int(cache_size)
        size = None if cache_size is None else integer("cache_size, in bytes,", cache_size, 1)
        self._remote = any(is_remote(url) for url in urls if "://" in url)
        if self._remote:
            require("obstore.store", "remote")  # now, as a fork during a download thread's import would hang
        self.urls, self.format, self._options = urls, format, portable(options)
        root = cache_root(cache_dir)
        self._downloads = Cache(root, "shards", size)
        self._decoded = Cache(root, "decoded", size or DECODED_BYTES, scratch=True)
        self._folder, self._host = os.getcwd(), socket.gethostname()
        self._versions: dict[int, FileVersion] = {}  # of the files whose offsets we rely on
        self._in_place: dict[int, bool] = {}
        self._sizes: dict[int, int] = {}
        self._unsaved: dict[str, bytes] = {}  # scans that the cache would not take
        self._failures: dict[tuple[int, int], _FailedFetch] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_unsaved": {}, "_failures": {}}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if self._host != socket.gethostname():  # another machine may have its own copy, with other dates
            self._versions = {number: found for number, found in self._versions.items() if is_remote(self.urls[number])}

    def name(self, number: int) -> str:
        return redact(self.urls[number])

    def address(self, number: int) -> str:
        url = self.urls[number]
        return url if is_remote(url) else os.path.join(self._folder, local_path(url))

    def is_cached(self, number: int) -> bool:
        """Whether a file's chunks pass through the cache. The name decides for a file that was not looked at yet."""
        if (in_place := self._in_place.get(number)) is None:
            return is_remote(url := self.urls[number]) or not self.format.may_read_in_place(url)
        return not in_place

    def expect(self, number: int, size: int, in_place: bool) -> None:
        """Take a list's word for what a file's scan would find. The size is checked when the file is read."""
        self._sizes[number], self._in_place[number] = size, in_place

    def scan_all(self, numbers: list[int], title: str) -> list[Scan]:
        """Each file's scan, without its index. Every one is saved as it ends, so an interrupted pass goes on."""

        def scan(number: int) -> Scan:
            with contextlib.closing(self.open(number)) as file, self._scan(number, file, False) as saved:
                notes = saved.notes
                return Scan([Span(*span) for span in notes["spans"]], notes["header"], in_place=notes["in_place"])

        paths = (self._scan_path(self.address(number), self.format.name) for number in numbers)
        if len(numbers) <= 64 and all(map(os.path.exists, paths)):
            return list(map(scan, numbers))  # local files that were scanned before: quicker than starting threads
        return self.for_each(scan, numbers, title)

    def summaries(self, kind: str, summarize: Callable[[int, File], str], title: str) -> list[str]:
        """A text for each file, which is found and kept as its scan is. `kind` is all else that it depends on."""

        def summary(number: int) -> str:
            def scan() -> tuple[Scan, FileVersion]:
                return Scan([], summarize(number, file)), file.version()

            with contextlib.closing(self.open(number)) as file, self._kept(number, file, kind, scan, False) as saved:
                return saved.notes["header"]

        return self.for_each(summary, list(range(len(self.urls))), title)

    def fetches_at_once(self) -> int:
        """Decoding keeps a core busy. One more thread covers the waits; still more would only take memory."""
        return REQUESTS_AT_ONCE if self._remote else min(cores() + 1, REQUESTS_AT_ONCE)

    def for_each(self, work: Callable[[int], T], numbers: list[int], title: str | None, unit: str = "file") -> list[T]:
        """Work on files or chunks, on as many threads as suit the place where they lie."""
        threads = REQUESTS_AT_ONCE // 2 if self._remote else self.fetches_at_once()
        try:
            return in_parallel(work, numbers, threads, title, unit)
        except CacheFull:
            return in_parallel(work, numbers, 1, title, unit)

    @contextlib.contextmanager
    def stored(self, number: int, span: Span, first: int) -> Iterator[tuple[StoredChunk, int]]:
        """A chunk on the local disk, where it stays during the block, and its number of samples."""
        if not is_remote(self.urls[number]) and self._in_place.get(number, True):
            file = LocalFile(self.address(number), self.name(number), self._versions.get(number))
            with contextlib.closing(file), self._remembering_failure(number, span):
                self._check_size(number, file)
                saved = self._scan(number, file, True)
            with saved:
                if saved.notes["in_place"]:
                    count = span.rows if span.size else saved.notes["spans"][0][0]
                    yield StoredChunk(file.name, file.path, file.status, saved, False, span, first), count
                    return
        with contextlib.closing(self.fetch(number, span, first)) as entry:
            chunk = StoredChunk(self.name(number), entry.pin.path, entry.status, entry.index, True, span, first)
            yield chunk, entry.index.notes["count"]

    def fetch(
        self, number: int, span: Span, first: int, room: int | None = None, stop: threading.Event | None = None
    ) -> CacheEntry:
        """Bring a chunk into the cache; see `Cache.get`. The caller closes the entry."""
        with contextlib.closing(self.open(number)) as file:
            return self._fetch(number, file, span, first, room, stop)

    def place(self, number: int, file: File, span: Span, first: int, origin: Origin | None = None) -> ChunkPlace:
        def index() -> bytes:
            with allowing_fork(), self._scan(number, file, True) as saved:  # which may wait for another's scan
                return saved.body()

        self._check_size(number, file)
        return ChunkPlace(file, span, first, index, origin or file)

    def _check_size(self, number: int, file: File) -> None:
        if (listed := self._sizes.get(number)) and (size := file.version().size) not in (0, listed):
            raise FormatError(
                f"{file.name} has changed since it was counted: it has {size:,} bytes, and its list says {listed:,}; "
                "write the list again"
            )

    def _fetch(
        self, number: int, file: File, span: Span, first: int, room: int | None, stop: threading.Event | None
    ) -> CacheEntry:
        cache = self._decoded if span.size and isinstance(file, LocalFile) else self._downloads
        origin = self.format.origin(file)

        def fill(out: EntryWriter) -> tuple[int, bytes]:
            at_once = max(cores(), _DECODING_BYTES // max(span.size, 1))
            with cache.slot(at_once) if at_once < REQUESTS_AT_ONCE and span.size else contextlib.nullcontext():
                return self.format.unpack(self.place(number, file, span, first, origin), out)

        name = entry_name(file.key, self.format.name, self.format.settings, *span[1:3], suffix=self.format.suffix)
        entry = cache.get(name, origin, fill, room, stop, self._remembering_failure(number, span))
        if (
            isinstance(origin, RemoteFile)
            and self._versions.get(number, entry.index.source).tag != entry.index.source.tag
        ):
            entry.close()
            raise changed_error(file.name)
        if span.size:  # the file's other chunks must come from the same version
            self._versions.setdefault(number, entry.index.source)
        return entry

    def open(self, number: int) -> File:
        """The caller closes it."""
        if is_remote(self.urls[number]):
            return RemoteFile(self.urls[number], self._options, self._fetch_copy, self._versions.get(number))
        return LocalFile(self.address(number), self.name(number), self._versions.get(number))

    def _fetch_copy(self, file: File) -> CacheEntry:
        def fill(out: EntryWriter) -> tuple[int, bytes]:
            out.expect(file.version().size)
            for piece in file.stream():
                out.write(piece)
            return 0, b""

        return self._downloads.get(entry_name(file.key), file, fill)

    def _scan_path(self, key: str, kind: str) -> str:
        return f"{self._downloads.root}/index/{entry_name(key, kind, suffix='idx')}"

    def _scan(self, number: int, file: File, verify: bool) -> IndexFile:
        def scan() -> tuple[Scan, FileVersion]:
            if found := self.format.scan(file):
                return found, file.version()
            with contextlib.closing(self._fetch(number, file, Span(0), 0, None, None)) as entry:
                return Scan([Span(entry.index.notes["count"])]), entry.index.source

        saved = self._kept(number, file, self.format.name, scan, verify)
        spans, self._in_place[number] = saved.notes["spans"], saved.notes["in_place"]
        if saved.notes["in_place"] or any(span[3] for span in spans):
            self._versions[number] = saved.source
        return saved

    def _kept(
        self, number: int, file: File, kind: str, scan: Callable[[], tuple[Scan, FileVersion]], verify: bool
    ) -> IndexFile:
        path = self._scan_path(file.key, kind)
        if saved := self._saved_scan(number, path, file, verify, ask=False):
            return saved
        with _alone(f"{path}.lock"):
            return self._saved_scan(number, path, file, verify, ask=True) or self._save(path, time.time(), *scan())

    def _saved_scan(self, number: int, path: str, file: File, verify: bool, ask: bool) -> IndexFile | None:
        """A server is asked for a file's version only with `ask`, and only if no process here has done so lately."""
        saved = IndexFile(io.BytesIO(self._unsaved[path])) if path in self._unsaved else open_index(path, verify)
        if saved is None:
            return None
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(saved)
            now = time.time()
            if isinstance(file, LocalFile):
                current = file.has_version(saved.source)
            elif saved.checked_since(self._downloads.made):
                current = self._versions.get(number, saved.source).tag == saved.source.tag
            elif current := ask and file.has_version(saved.source):
                mark_checked(path, now)
            if current:
                cleanup.pop_all()
            return saved if current else None

    def _save(self, path: str, started: float, scan: Scan, version: FileVersion) -> IndexFile:
        notes = Notes(source=version, spans=list(scan.spans), header=scan.header, in_place=scan.in_place)
        content = pack_index(notes, scan.index, started)
        self._unsaved.pop(path, None)
        if save_if_possible(path, content) and (saved := open_index(path, False)):
            if saved.source == version:
                return saved
            saved.close()
        self._unsaved[path] = content
        return IndexFile(io.BytesIO(content))

    @contextlib.contextmanager
    def _remembering_failure(self, number: int, span: Span) -> Iterator[None]:
        """A failed batch is tried again sample by sample, and each would fetch the chunk or sit through the retries.

        A failure is forgotten after a while, and in another epoch. Damage is remembered while its epoch still meets it.
        """
        key, started = (number, span.start), time.time()
        epoch = running.scope.epoch if running.scope else None
        if (known := self._failures.get(key)) and started < known.until:
            if epoch is None:
                raise known.kind(*known.arguments)
            if known.epoch in (None, epoch):
                until = max(known.until, started + _FAILURE_SECONDS) if known.kind is FormatError else known.until
                self._failures[key] = known._replace(until=until, epoch=epoch)
                raise known.kind(*known.arguments)
        try:
            yield
        except (FormatError, ConnectionError, FileNotFoundError, PermissionError) as error:
            if not isinstance(error, OSError) or error.errno is None:  # the server's, and not the disk's
                now = time.time()
                until = now + max(_FAILURE_SECONDS, now - started)
                self._failures[key] = _FailedFetch(until, epoch, type(error), error.args)
            raise


@contextlib.contextmanager
def _alone(path: str) -> Iterator[None]:
    """One process at a time, where the cache can be written."""
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            cleanup.enter_context(locks.own(path))
            cleanup.callback(os.unlink, path)
        yield
