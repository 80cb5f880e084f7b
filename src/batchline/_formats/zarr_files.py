"""The files of a Zarr store, read through our own I/O, so that only a file which does not exist counts as missing."""

import asyncio
import contextlib
import json
import math
import os
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from batchline._errors import FormatError
from batchline._formats.array_paths import ZARR_METADATA, split_query
from batchline._io import remote
from batchline._io.file import Origin, changed_error
from batchline._io.index_file import FileVersion, local_version
from batchline._io.locations import is_remote, is_web, redact
from batchline._io.storage_options import Options


class ZarrFiles(Origin):
    """Those that one chunk is made from, with the version of each. A local one written after `opened` is an error."""

    def __init__(self, url: str, options: Options, opened: float = math.inf) -> None:
        self.url, self.name, self._options, self._opened = url, redact(url), options, opened
        self.versions: dict[str, str | None] = {}  # `None` for a file that does not exist
        self.error: Exception | None = None  # of the disk or the network, which is then no damage
        self._stats: dict[str, FileVersion] = {}

    def url_of(self, key: str) -> str:
        path, query = split_query(self.url)
        return f"{path}/{quote(key) if is_web(path) else key}{query}"

    def version(self) -> FileVersion:
        return FileVersion(json.dumps(self.versions), 0, False)

    def has_version(self, version: FileVersion) -> bool:
        def is_current(url: str, known: str | None) -> bool:
            try:
                if not is_remote(url):
                    return local_version(os.stat(url)).tag == known
                return remote.is_telling(found := remote.stat(url, self._options).tag) and found == known
            except FileNotFoundError:
                return known is None

        known = json.loads(version.tag).items()
        return remote.is_immutable(self.url) or all(is_current(self.url_of(key), tag) for key, tag in known)

    def read(self, key: str, part: slice) -> bytes | None:
        url, content, version = self.url_of(key), None, None
        try:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                content, version = (self._read_remote if is_remote(url) else self._read_local)(url, part)
            if self.versions.setdefault(key, version) != version or (not is_remote(url) and self._is_newer(url)):
                raise changed_error(redact(url))
        except Exception as error:
            self.error = error
            raise
        if content is not None and (not content or (part.stop and len(content) < part.stop - part.start)):
            raise FormatError(f"{redact(url)} is cut short")  # zarr would take an empty one for the fill value
        return content

    def _read_local(self, path: str, part: slice) -> tuple[bytes, str]:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            start, stop, _ = part.indices(status.st_size)
            file.seek(start)
            return file.read(max(stop - start, 0)), local_version(status).tag

    def _read_remote(self, url: str, part: slice) -> tuple[bytes, str]:
        if part != slice(None):
            version, size, ranges = self._stats[url] = self._stats.get(url) or remote.stat(url, self._options)
            if ranges:
                return remote.read_range(url, self._options, *part.indices(size)[:2], version), version
        download = remote.download(url, self._options)
        assert download is not None
        return b"".join(download.pieces)[part], download.version

    def _is_newer(self, path: str) -> bool:
        """A file that was deleted shows in the date of its folder."""
        while not os.path.exists(path):
            path = os.path.dirname(path)
        return min((status := os.stat(path)).st_mtime, status.st_ctime) > self._opened

    def folders(self, key: str) -> Iterator[str]:
        """The names of the arrays and groups directly in a group. A web server cannot be asked."""
        if not is_remote(url := self.url_of(f"{key}/" if key else "")):
            yield from (entry.name for entry in os.scandir(url) if entry.is_dir())
        elif not is_web(url):
            paths = (name.split("/") for name in remote.list_objects(url, self._options, True))
            yield from {path[0] for path in paths if len(path) == 2 and path[1] in ZARR_METADATA}


class ZarrStore(Store):
    """`ZarrFiles` as a store that zarr can only read."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, files: ZarrFiles) -> None:
        super().__init__(read_only=True)
        self._files = files

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        match byte_range:
            case None:
                part = slice(None)
            case RangeByteRequest(start, end):
                part = slice(start, end)
            case OffsetByteRequest(start):
                part = slice(start, None)
            case _:
                part = slice(-byte_range.suffix, None)
        # The loop's own threads are few, and are needed for unpacking.
        with ThreadPoolExecutor(1) if is_remote(self._files.url) else contextlib.nullcontext() as threads:
            content = await asyncio.get_running_loop().run_in_executor(threads, self._files.read, key, part)
        return None if content is None else prototype.buffer.from_bytes(content)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self._files.read, key, slice(0, 1)) is not None

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in self._files.folders(prefix):
            yield name

    def _refuse(self, *arguments: object) -> None:
        raise PermissionError(f"{self._files.name} is open only for reading its arrays")

    set = delete = list = list_prefix = _refuse
