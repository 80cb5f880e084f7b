"""Remote objects, from any process. A read gives the bytes of one version, however often its connection breaks."""

import contextlib
import functools
import gzip
import io
import time
import zlib
from collections.abc import Callable
from typing import NamedTuple

from batchline._errors import FormatError
from batchline._io.buckets import settings_of
from batchline._io.exchange import (
    ObjectChanged,
    ObjectReply,
    ObjectRequest,
    PieceReader,
    Pieces,
    RangeRefused,
    ReplyHead,
)
from batchline._io.folders import hashed
from batchline._io.index_file import FileVersion
from batchline._io.locations import is_hub, is_web, redact, split_bucket, split_hub
from batchline._io.no_fork import no_fork
from batchline._io.retries import Retries
from batchline._io.storage_options import Options, client_options, hub_endpoint, portable

_OVERLAP = 2**16
_FRESH_SECONDS = 60  # as RFC 7232 allows for the difference between clocks
_PLACE = ("endpoint", "account_name", "region", "default_region", "use_emulator", "use_fabric_endpoint")


class Download(NamedTuple):
    """`size` is a hint: 0 if the server does not say, and before its `Content-Encoding` is undone."""

    version: str
    size: int
    pieces: Pieces


def download(url: str, options: Options, known: str | None = None) -> Download | None:
    """Starts to read an object, unless its version is still `known`."""
    if known and is_immutable(url):
        return None
    transfer = _ResumableRead(url, options)
    if (reply := transfer.open(ObjectRequest(unless_etag=known.split("\n")[0] if known else ""))) is None:
        return None
    if (version := _version(reply.head)) == known:
        reply.body.close()
        return None
    pieces = transfer.pieces(reply, 0, None)
    return Download(version, reply.head.size or 0, _gunzipped(pieces, url) if reply.head.gzipped else pieces)


def stat(url: str, options: Options) -> FileVersion:
    """Asks for one byte, as a presigned URL allows no HEAD. Without `ranges`, the size is only a hint."""
    transfer = _ResumableRead(url, options)
    try:
        reply = transfer.open(ObjectRequest(0, 1))
    except RangeRefused:  # it is empty
        reply = transfer.open(ObjectRequest())
    assert reply is not None
    head = reply.head
    with contextlib.closing(reply.body), contextlib.suppress(ConnectionError):
        next(reply.body, None)  # which frees the connection for the next request
    ranges = head.start is not None and head.size is not None and _allows_ranges(head) and not head.gzipped
    return FileVersion(_version(head), head.size or 0, ranges)


def read_range(url: str, options: Options, start: int, stop: int, version: str) -> bytes:
    """Exactly these bytes of this version, or an `OSError`."""
    if start >= stop:
        return b""
    if not is_telling(version):
        raise OSError(f"{redact(url)} cannot be read in parts, as its server sends neither an ETag nor a date")
    transfer = _ResumableRead(url, options)
    reply = transfer.reopen(start, stop)
    with contextlib.closing(reply.body):
        if _version(reply.head) != version:
            raise transfer.changed()
        if stop > (reply.head.size or stop):
            raise OSError(f"{redact(url)} has {reply.head.size} bytes, so none up to offset {stop}")
        return b"".join(transfer.pieces(reply, start, stop))


def identity(url: str, options: Options) -> str:
    """What tells this object from one with the same URL at another endpoint or account. It shows no secret."""
    if is_hub(url):  # a commit is the same to every account
        return hashed(hub_endpoint(options))
    if is_web(url):
        found = {"headers": headers} if (headers := client_options(url, options).get("default_headers")) else {}
    else:
        settings = settings_of(url, options)
        found = {name: settings[name] for name in _PLACE if name in settings}
        # Some S3 servers give each account buckets of its own. Temporary keys change from run to run.
        if "endpoint" in found and not settings.keys() & {"session_token", "token"}:
            found["account"] = settings.get("access_key_id")
    return hashed(repr(found)) if found else ""


def is_telling(version: str) -> bool:
    """False if the server sent neither an ETag nor a date, so that a change could go unseen."""
    return not version.startswith("\n0.0\n")


def is_immutable(url: str) -> bool:
    """Whether what was once read from it needs no request to be known as current."""
    return is_hub(url) and split_hub(url).is_pinned


def pinning(options: Options) -> Callable[[str], str]:
    """A function that ties URLs of the Hub to a commit, the same for each branch, and leaves others as they are."""

    @functools.cache
    def commit_of(repo: str, revision: str) -> str:
        with no_fork:
            from batchline._io import hub

        return hub.commit_of(repo, revision, options)

    def pin(url: str) -> str:
        if not is_hub(url):
            return url
        repo, revision, path = place = split_hub(url)
        return f"hf://datasets/{repo}@{revision if place.is_pinned else commit_of(repo, revision)}/{path}"

    return pin


def list_objects(folder: str, options: Options, deep: bool) -> list[str]:
    """The names of the objects in a folder or below it, from there on."""
    with no_fork:
        from batchline._io import bucket_client, hub

    if is_hub(folder):
        return [path.removeprefix(split_hub(folder).path) for path in hub.list_files(folder, options, deep)]
    prefix = split_bucket(folder)[1]
    return [key[len(prefix) :] for key in bucket_client.list_keys(folder, portable(options), deep)]


def _version(head: ReplyHead) -> str:
    return f"{head.etag}\n{head.etag or head.modified}\n{head.size or 0}"


def _has_strong_etag(head: ReplyHead) -> bool:
    return bool(head.etag) and not head.etag.startswith("W/")


def _allows_ranges(head: ReplyHead) -> bool:
    """A date counts whole seconds, so one that is not yet past could be that of the next version too."""
    return _has_strong_etag(head) or 0 < head.modified < time.time() - _FRESH_SECONDS


class _ResumableRead:
    """One read of an object, over as many requests as it takes."""

    def __init__(self, url: str, options: Options) -> None:
        self._url, self._options, self._retries = url, portable(options), Retries(options)

    def open(self, request: ObjectRequest) -> ObjectReply | None:
        return self._retries.call(lambda: self._get(request._replace(is_retry=self._retries.has_failed)))

    def reopen(self, start: int, stop: int | None) -> ObjectReply:
        """For bytes that the object is known to have had."""
        with contextlib.suppress(RangeRefused):
            if reply := self.open(ObjectRequest(start, stop)):
                return reply
        raise self.changed()

    def changed(self) -> OSError:
        return ObjectChanged(f"{redact(self._url)} changed while it was being read")

    def pieces(self, reply: ObjectReply, start: int, stop: int | None) -> Pieces:
        """The bytes from `start` to `stop`, from this reply and those that take over when one breaks off.

        A strong ETag proves that a later reply is of the same version. Without one, what that reply repeats must match
        as well: everything so far, or, where a date allows a range, the last bytes.
        """
        first, done = reply.head, start
        end = first.size if stop is None else stop
        trusted, ranges = _has_strong_etag(first) and end is not None, _allows_ranges(first)
        given = _Checksum(start)
        while True:
            position, done_before = reply.head.start or 0, done
            repeated = _Checksum(start)
            failure = ConnectionError(f"cannot read {redact(self._url)}: its server sends less than it announces")
            try:
                with contextlib.closing(reply.body):
                    if position > done:
                        raise ConnectionError(f"cannot read {redact(self._url)}: its server sends the wrong range")
                    for piece in reply.body:
                        view = memoryview(piece)[: None if end is None else end - position]
                        old, new = view[: max(done - position, 0)], view[max(done - position, 0) :]
                        if old and not trusted:
                            repeated.add(old, position)
                            if position + len(old) == done and not repeated.matches(given):
                                raise self.changed()
                        position += len(view)
                        if new:
                            if not trusted:
                                given.add(new, done)
                            done = position
                            self._retries.progress()
                            yield new
                        if position == end:
                            return
                if end is None and position < done:
                    raise self.changed()
                if end in (None, position):
                    return
            except ConnectionError as error:
                failure = error
            self._retries.wait_after(failure)
            overlap = 0 if trusted else _OVERLAP if done > done_before else 1
            reply = self.reopen(max(done - overlap, start) if ranges else start, stop)
            sizes = {first.size, reply.head.size} - {None}
            if (reply.head.etag or reply.head.modified) != (first.etag or first.modified) or len(sizes) > 1:
                reply.body.close()
                raise self.changed()

    def _get(self, request: ObjectRequest) -> ObjectReply | None:
        with no_fork:  # not at the top, as the modules for TLS and HTTP are slow to load
            from batchline._io import bucket_client, hub, web

        if is_hub(self._url):
            return hub.get(self._url, self._options, request)
        if is_web(self._url):
            return web.get(self._url, client_options(self._url, self._options), request, self._url)
        return bucket_client.get(self._url, self._options, request, self._retries.throttled)


class _Checksum:
    """Of the bytes from `start` on, with the last of them."""

    def __init__(self, start: int) -> None:
        self._start, self._count, self._crc, self.tail = start, 0, 0, b""

    def add(self, piece: memoryview, position: int) -> None:
        piece = piece[max(self._start - position, 0) :]
        self._count, self._crc = self._count + len(piece), zlib.crc32(piece, self._crc)
        self.tail = (self.tail + piece[-_OVERLAP:])[-_OVERLAP:]

    def matches(self, whole: "_Checksum") -> bool:
        """Whether these are the bytes that `whole` ends in."""
        return self._crc == whole._crc if self._count == whole._count else whole.tail.endswith(self.tail)


def _gunzipped(pieces: Pieces, url: str) -> Pieces:
    """Undo `Content-Encoding: gzip`. An object that was uploaded with that label, but plain, is left as it is."""
    with io.BufferedReader(PieceReader(pieces)) as packed:
        plain = gzip.GzipFile(fileobj=packed) if packed.peek(1).startswith(b"\x1f") else packed
        try:
            while piece := plain.read1(2**18):
                yield piece
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise FormatError(f"{redact(url)} is sent with gzip, which is damaged ({error})") from None
