"""Remote objects, from any process."""

from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

from batchline._io import objects, relay


class Download(NamedTuple):
    version: str
    size: int
    pieces: Generator[Any, None, None]


def download(url: str, options: Mapping[str, Any] | None, known: str | None = None) -> Download | None:
    """Starts to read an object, unless its version is still `known`."""
    pieces = relay.run(objects.get, url, dict(options or {}), known)
    head = next(pieces, None)
    return None if head is None else Download(head[0], head[1], pieces)


def list_objects(folder: str, options: Mapping[str, Any] | None, deep: bool) -> list[str]:
    return [key for page in relay.run(objects.keys, folder, dict(options or {}), deep) for key in page]
