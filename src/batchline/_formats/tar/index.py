"""Until `batchline index` calls `Tar().scan`."""

import os
import struct

from batchline._formats.tar.format import _index


def stamp_of(path: str) -> int:
    return os.path.getsize(path)


def make_index(fd: int, size: int, name: str) -> bytes:
    return _index(fd, size, name)[1]


def count_in(index: bytes) -> int:
    return struct.unpack_from("=Q", index)[0]
