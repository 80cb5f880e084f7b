"""Remote objects, from any process."""

from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

from batchline._io import objects, relay
from batchline._io.locations import redact
from batchline._io.objects import is_telling as is_telling


class Download(NamedTuple):
    version: str
    size: int
    pieces: Generator[Any, None, None]


class Stat(NamedTuple):
    """Without `ranges`, the object can only be downloaded whole: its server has no ranges, or names no version."""

    version: str
    size: int
    ranges: bool


def stat(url: str, options: Mapping[str, Any] | None) -> Stat:
    found = download(url, options)
    assert found is not None
    found.pieces.close()
    return Stat(found.version, found.size, is_telling(found.version))


def read_range(url: str, options: Mapping[str, Any] | None, start: int, stop: int, version: str) -> bytes:
    """Exactly these bytes of this version, or an `OSError`."""
    if start >= stop:
        return b""
    (found, _), content = relay.run(objects.get_range, url, dict(options or {}), start, stop)
    if found != version:
        raise OSError(f"{redact(url)} changed while it was being read")
    return content


def identity(url: str, options: Mapping[str, Any] | None) -> str:
    """What tells this object from one with the same URL at another endpoint or account. It holds no secret."""
    return objects.identity(url, options or {})


def download(url: str, options: Mapping[str, Any] | None, known: str | None = None) -> Download | None:
    """Starts to read an object, unless its version is still `known`."""
    pieces = relay.run(objects.get, url, dict(options or {}), known)
    head = next(pieces, None)
    return None if head is None else Download(head[0], head[1], pieces)


def list_objects(folder: str, options: Mapping[str, Any] | None, deep: bool) -> list[str]:
    return [key for page in relay.run(objects.keys, folder, dict(options or {}), deep) for key in page]
