"""The samples of a tar file, read once from start to end."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO

from batchline._errors import FormatError
from batchline._formats.compression import PIECE, Piece, plain_pieces
from batchline._io.locations import redact
from batchline._native.tar import Damage, Splitter
from batchline._types import Sample

_ALWAYS_PLAUSIBLE = 2**30
_PLAUSIBLE_RATIO = 2000  # gzip cannot reach it


def unpacked(stored: Iterator[Piece], name: str) -> tuple[str | None, Iterator[Piece | bytes]]:
    """How a shard is compressed, and its pieces without that. A small file must not fill the memory or the disk."""
    taken = 0

    def counted(piece: Piece) -> Piece:
        nonlocal taken
        taken += len(piece)
        return piece

    def bounded(size: int = 0) -> Iterator[Piece | bytes]:
        for piece in pieces:
            if (size := size + len(piece)) > max(_ALWAYS_PLAUSIBLE, _PLAUSIBLE_RATIO * taken):
                limit = f"{_ALWAYS_PLAUSIBLE >> 30} GiB and {_PLAUSIBLE_RATIO:,} times its size"
                raise FormatError(f"{name} expands past the limit of {limit}; if it is sound, compress it with gzip")
            yield piece

    kind, pieces = plain_pieces(map(counted, stored), name)
    return kind, bounded()


def damage_error(damage: Damage, name: str, compression: str | None) -> FormatError:
    offset, what = damage.args
    return FormatError(f"{name}, offset {offset}{f' after undoing {compression}' if compression else ''}: {what}")


def read_samples(reader: BinaryIO, url: str) -> Iterator[dict[str, Sample]]:
    """Dicts of `__key__`, `__url__` and each field's bytes. The caller closes `reader`.

    A sample is given only once it is known to be whole, so damage is raised in place of the sample just before it.
    """
    name = redact(url)
    read_again = _second_reader(reader)
    kind, pieces = unpacked(iter(partial(reader.read, PIECE), b""), name)
    splitter = Splitter(name, None if kind else read_again)
    samples: list[dict[str, Sample]] = []
    try:
        for piece in pieces:
            splitter.feed(piece, samples)
            yield from samples
            samples.clear()
        splitter.finish(samples)
    except Damage as damage:
        yield from samples
        raise damage_error(damage, name, kind) from None
    yield from samples


def _second_reader(reader: BinaryIO) -> Callable[[int, int], bytes] | None:
    """A way back to the target of a hard link, if the reader has one."""
    if not reader.seekable():
        return None
    start = reader.tell()

    def read(offset: int, size: int) -> bytes:
        here = reader.tell()
        reader.seek(start + offset, os.SEEK_SET)
        data = reader.read(size)
        reader.seek(here)
        return data

    return read
