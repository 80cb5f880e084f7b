"""The file that holds a shard's offset index. It is only a cache: one that is stale or damaged is made again."""

import contextlib
import os
import struct
import sys
import time
import zlib
from typing import BinaryIO, NamedTuple

from batchline._formats.tar.stream import damage_error
from batchline._native.tar import Damage, build_index

_MAGIC = b"BLINDEX" + (b"1" if sys.byteorder == "little" else b"!")
# The magic, the shard's stamp, the number of samples, and the length and CRC of the rest.
_HEAD = struct.Struct("=8s3q3Q")
START = _HEAD.size
_CLOCK_TICK = 0.011


class FileVersion(NamedTuple):
    """Changes whenever a file is written, even if its modification time is set back."""

    size: int
    modified: int = 0
    changed: int = 0


def stamp_of(file: int | str) -> FileVersion:
    status = os.stat(file)
    return FileVersion(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def settle(stamp: FileVersion) -> None:
    """Wait out the tick of the file system's clock in which another write would leave this stamp as it is."""
    tick = _CLOCK_TICK if stamp.changed % 10**9 else 1 + _CLOCK_TICK
    if 0 <= (age := time.time() - stamp.changed / 1e9) < tick:
        time.sleep(tick - age)


def make_index(fd: int, stamp: FileVersion, name: str, compression: str | None = None) -> bytes:
    try:
        body = build_index(fd, stamp.size)
    except Damage as damage:
        raise damage_error(damage, name, compression) from None
    return _HEAD.pack(_MAGIC, *stamp, struct.unpack_from("=Q", body)[0], len(body), zlib.crc32(body)) + body


def count_in(index: bytes) -> int:
    return _HEAD.unpack_from(index)[4]


def open_index(path: str, stamp: FileVersion, verify: bool = True) -> tuple[BinaryIO, int] | None:
    """The open file and its number of samples, if it is the index of a shard with this stamp."""
    with contextlib.suppress(OSError, struct.error), contextlib.ExitStack() as cleanup:
        file = cleanup.enter_context(open(path, "rb", buffering=0))
        magic, *found, count, length, expected = _HEAD.unpack(file.read(START))
        if (magic, *found, length) != (_MAGIC, *stamp, os.fstat(file.fileno()).st_size - START):
            return None
        if os.pread(file.fileno(), 8, START) != struct.pack("=Q", count):
            return None
        crc = 0
        while verify and (piece := file.read(min(length, 2**18))):
            crc = zlib.crc32(piece, crc)
        if not verify or crc == expected:
            cleanup.pop_all()
            return file, count
    return None
