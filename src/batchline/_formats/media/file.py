"""A sample's sound or video file, whether that is bytes, a path or a Hugging Face cell."""

import contextlib
import os
import stat
import struct
from collections.abc import Iterator, Mapping

import numpy as np

from batchline._errors import FormatError
from batchline._io.fork_gate import delaying_fork
from batchline._io.locations import local_only
from batchline._native.process import memory_file
from batchline._types import Sample

SOUND_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".m4a")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")

_ID3V1_BYTES = 128
_APE_FOOTER = struct.Struct("<8s4xI4xI8x")


class MediaFile:
    """It lives for one call, so no worker ever inherits a decoder."""

    def __init__(self, content: bytes | str) -> None:
        self._data, self._fd = content if isinstance(content, bytes) else None, -1
        if isinstance(content, bytes):
            self.size = len(content)
        elif stat.S_ISREG((status := os.stat(content)).st_mode):
            self.size, self._fd = status.st_size, os.open(content, os.O_RDONLY)
        else:
            raise FormatError("it is not a regular file")

    def read(self, start: int, count: int) -> bytes:
        """Fewer at the file's end."""
        if (count := min(count, self.size - start)) <= 0:
            return b""
        return os.pread(self._fd, count, start) if self._data is None else self._data[start : start + count]

    def fileno(self) -> int:
        """For a library, which reads a descriptor without the GIL, and cannot take its name for a URL."""
        if self._fd < 0 and self._data is not None:
            self._fd = memory_file()
            with open(self._fd, "wb", closefd=False) as copy:
                copy.write(self._data)
        os.lseek(self._fd, 0, os.SEEK_SET)
        return self._fd

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def after_tags(self) -> int:
        """Where the content begins, past any ID3 tags."""
        start = 0
        while len(head := self.read(start, 10)) == 10 and head.startswith(b"ID3"):
            size = sum((byte & 127) << shift for byte, shift in zip(head[6:], (21, 14, 7, 0), strict=True))
            start += size + (20 if head[5] & 16 else 10)
        return start

    def before_tags(self) -> int:
        """Where the content ends, before an APE tag and an ID3 tag."""
        end = self.size
        if end >= _ID3V1_BYTES and self.read(end - _ID3V1_BYTES, 3) == b"TAG":
            end -= _ID3V1_BYTES
        if end >= _APE_FOOTER.size:
            magic, size, flags = _APE_FOOTER.unpack(self.read(end - _APE_FOOTER.size, _APE_FOOTER.size))
            if magic == b"APETAGEX":
                end -= size + _APE_FOOTER.size * (flags >> 31)
        return max(end, 0)

    def unknown(self, expected: str) -> FormatError:
        return FormatError(f"expected {expected}, but found {self.size:,} bytes that start with {self.read(0, 16)!r}")


def container_kind(head: bytes) -> str | None:
    """From a file's first 12 bytes."""
    if head[:4] in (b"RIFF", b"RIFX", b"RF64"):
        return {b"WAVE": "wav", b"AVI ": "avi"}.get(head[8:12])
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip"):
        return "mp4"
    if head[:3] == b"ID3" or (len(head) > 1 and head[0] == 255 and head[1] & 0xE6 == 0xE2):
        return "mp3"
    return {b"fLaC": "flac", b"OggS": "ogg", b"\x1a\x45\xdf\xa3": "matroska"}.get(head[:4])


def cut_short(finding: str) -> FormatError:
    return FormatError(f"the file is cut short: {finding}")


@contextlib.contextmanager
def open_media(value: Sample, what: str) -> Iterator[MediaFile]:
    """A `FormatError` within the block gets the file's name. `what` is "sound" or "video"."""
    content, name = _content(value, what)
    try:
        with delaying_fork(), contextlib.closing(MediaFile(content)) as file:
            if not file.size:
                raise FormatError("the file is empty")
            yield file
    except FormatError as error:
        error.args = (f"cannot decode the {what}{f' in {name}' if name else ''}: {error}",)
        raise


def is_cell(value: Sample) -> bool:
    """Whether this is what the `datasets` library stores for a file."""
    return isinstance(value, Mapping) and 0 < len(value) <= 2 and set(value) <= {"bytes", "path"}


def _content(value: Sample, what: str) -> tuple[bytes | str, str | None]:
    if is_cell(value):
        if value.get("bytes") is not None:
            return _content(value["bytes"], what)[0], value.get("path")
        value = value.get("path")
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value), None
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1:
        return value.tobytes(), None
    if isinstance(value, str | os.PathLike):
        return (path := local_only(value)), path
    if value is None:
        raise FormatError(f"the sample has no {what}: it is null")
    advice = ""
    if type(value).__name__.endswith("Decoder") or (isinstance(value, Mapping) and "sampling_rate" in value):
        feature = "Audio" if what == "sound" else "Video"
        advice = f"; leave the column encoded, with dataset.cast_column(name, {feature}(decode=False))"
    elif isinstance(value, tuple | list):
        advice = "; to decode one field of a sample, write transform=(decode, None)"
    elif isinstance(value, Mapping):
        advice = "; to decode one field of a sample, write transform={field: decode}"
    raise TypeError(f"expected the bytes or the path of a {what} file, not {type(value).__name__}{advice}")
