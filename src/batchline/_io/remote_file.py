"""A remote object as a `File`."""

from collections.abc import Callable, Iterator

from batchline._io import remote
from batchline._io.cache import CacheEntry
from batchline._io.file import File, changed_error, read_at
from batchline._io.fork_gate import allowing_fork
from batchline._io.index_file import FileVersion
from batchline._io.locations import redact
from batchline._io.storage_options import Options


class RemoteFile(File):
    """Makes no request that it can do without. Where the server has no ranges, they come from `fetch_copy(self)`."""

    def __init__(
        self, url: str, options: Options, fetch_copy: Callable[[File], CacheEntry], expected: FileVersion | None = None
    ) -> None:
        self.name, self.key = redact(url), f"{url}\n{remote.identity(url, options)}"
        self._url, self._options, self._fetch_copy = url, options, fetch_copy
        self._expected = self._version = expected
        self._download: remote.Download | None = None  # begun for the version, and not read yet
        self._begun: list[remote.Download] = []
        self._copy: CacheEntry | None = None

    def size(self) -> int:
        return self.version().size if self.version().ranges else self._copied().status.st_size

    def version(self) -> FileVersion:
        if self._version is None:
            with allowing_fork():
                self._version = remote.stat(self._url, self._options)
        return self._version

    def has_version(self, version: FileVersion) -> bool:
        if remote.is_immutable(self._url):
            self._version = self._version or version
            return True
        if not remote.is_telling(version.tag):
            return False
        if self._version is None and not version.ranges:
            self._download = self._begin(version.tag)
            self._version = self._version or version
        return self.version().tag == version.tag

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size())
        if not self.version().ranges:
            return read_at(self._copied().pin.fd, start, stop)
        with allowing_fork():
            return remote.read_range(self._url, self._options, start, stop, self.version().tag)

    def stream(self) -> Iterator[bytes | memoryview]:
        download, self._download = self._download or self._begin(None), None
        assert download is not None
        return iter(allowing_fork()(lambda: next(download.pieces, None)), None)

    def close(self) -> None:
        while self._begun:
            self._begun.pop().pieces.close()
        if self._copy:
            self._copy.close()

    def _begin(self, known: str | None) -> remote.Download | None:
        with allowing_fork():
            download = remote.download(self._url, self._options, known)
        if download:
            self._begun.append(download)
            if self._expected and self._expected.tag != download.version:
                raise changed_error(self.name)
            if self._version is None or self._version.tag != download.version:
                self._version = FileVersion(download.version, download.size, False)
        return download

    def _copied(self) -> CacheEntry:
        with allowing_fork():
            self._copy = self._copy or self._fetch_copy(self)
        if self._copy.index.source.tag != self.version().tag:
            raise changed_error(self.name)
        return self._copy
