"""The small files in which the cache keeps what it has learned: notes in JSON, then a body that may be mapped.

They can always be made again, so one that is damaged counts as absent.
"""

import contextlib
import functools
import io
import json
import os
import struct
import sys
import time
import zlib
from typing import BinaryIO, NamedTuple, Self, TypedDict

_MAGIC = b"BLINDEX" + (b"2" if sys.byteorder == "little" else b"@")
# The magic, when the source was last found unchanged, and the lengths and CRCs of the notes and the body.
_HEAD = struct.Struct("=8sd2Q2I")
_parse_notes = functools.lru_cache(64)(json.loads)  # a file's scan lists all its chunks, and is opened for each


class FileVersion(NamedTuple):
    """The `tag` changes whenever the content does. A file without `ranges` can only be read from its start."""

    tag: str
    size: int
    ranges: bool


class Notes(TypedDict, total=False):
    source: tuple[str, int, bool]  # the version of the file that this was learned from
    spans: list[tuple[int, ...]]  # from a scan, as are the next two
    header: str
    in_place: bool
    count: int  # of an entry in the cache, as is the next
    stored: str


def pack_index(notes: Notes, body: bytes, checked: float) -> bytes:
    text = json.dumps(notes).encode()
    text += b" " * (-len(text) % 8)
    return _HEAD.pack(_MAGIC, checked, len(text), len(body), zlib.crc32(text), zlib.crc32(body)) + text + body


class IndexFile:
    """An open index, whose body begins at `start`. It takes over `file`, and raises `ValueError` if that is damaged."""

    def __init__(self, file: BinaryIO, verify_body: bool = True) -> None:
        self.file = file
        magic, self._checked, notes_size, self.size, notes_crc, body_crc = _HEAD.unpack(file.read(_HEAD.size))
        self.start: int = _HEAD.size + notes_size
        if magic != _MAGIC or file.seek(0, os.SEEK_END) != self.start + self.size:
            raise ValueError("not a whole index")
        file.seek(_HEAD.size)
        text, crc = file.read(notes_size), 0
        while verify_body and (piece := file.read(min(self.size, 2**18))):
            crc = zlib.crc32(piece, crc)
        if zlib.crc32(text) != notes_crc or (verify_body and crc != body_crc):
            raise ValueError("a damaged index")
        self.notes: Notes = _parse_notes(text)
        self.source = FileVersion(*self.notes["source"])

    def body(self) -> bytes:
        self.file.seek(self.start)
        return self.file.read()

    def mappable(self) -> int | bytes:
        """The file's descriptor, or its content if it could not be saved."""
        return self.file.getvalue() if isinstance(self.file, io.BytesIO) else self.file.fileno()

    def checked_since(self, moment: float) -> bool:
        return moment <= self._checked <= time.time()

    def close(self) -> None:
        self.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_index(path: str, verify_body: bool = True) -> IndexFile | None:
    with contextlib.suppress(OSError, ValueError, struct.error), contextlib.ExitStack() as cleanup:
        index = IndexFile(cleanup.enter_context(open(path, "rb", buffering=0)), verify_body)
        cleanup.pop_all()
        return index
    return None


def mark_checked(path: str, moment: float) -> None:
    """Tell the machine's other processes that they need not ask for the source's version again."""
    with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
        os.pwrite(file.fileno(), struct.pack("=d", moment), len(_MAGIC))


def local_version(status: os.stat_result) -> FileVersion:
    """It changes whenever a file is written, even if its modification time is set back."""
    return FileVersion(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}", status.st_size, True)
