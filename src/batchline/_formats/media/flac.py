"""FLAC. Each frame's header has its position, so a stretch is found by a search over the bytes."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchline._errors import FormatError
from batchline._formats.media.ffmpeg import decode_frames
from batchline._formats.media.file import MediaFile, cut_short
from batchline._native.media import crc16

_SYNC = re.compile(rb"\xff[\xf8\xf9]")
_LONGEST_HEADER = 16
# By their code. For 6 and 7 the size follows the frame's number.
_BLOCK_SIZES = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << n for n in range(8)))


def _crc8_of(byte: int) -> int:
    for _ in range(8):
        byte = (byte << 1 ^ (0x107 if byte & 128 else 0)) & 255
    return byte


_CRC8 = bytes(map(_crc8_of, range(256)))


class _Boundary(NamedTuple):
    byte: int
    sample: int


class Flac:
    def __init__(self, file: MediaFile) -> None:
        self._file = file
        at = file.after_tags() + 4
        self._header = file.read(at + 4, 34)
        while len(block := file.read(at, 4)) == 4:
            at += 4 + int.from_bytes(block[1:])
            if block[0] & 128:
                break
        end = file.before_tags()
        facts = int.from_bytes(self._header[10:18])
        self.rate, self.channels, bits = facts >> 44, (facts >> 41 & 7) + 1, (facts >> 36 & 31) + 1
        self._block_size = int.from_bytes(self._header[2:4])
        # A frame that does not compress is stored as it is, with a bit more for the difference of two channels.
        self._largest = max(int.from_bytes(self._header[7:10]), self._block_size * self.channels * (bits + 1) // 8) + 64
        if at >= end:
            raise cut_short("it has no FLAC frame")
        self._start, self._end = _Boundary(at, 0), _Boundary(end, self._last_sample(at, end))
        self.length = self._end.sample
        if (stated := facts & (2**36 - 1)) not in (0, self.length):  # an encoder that writes to a pipe states 0
            finding = f"its header announces {stated:,} samples, and its frames hold {self.length:,}"
            raise cut_short(finding) if stated > self.length else FormatError(f"the file is damaged: {finding}")

    def read(self, start: int, stop: int) -> np.ndarray:
        first = self._frame_with(start)[0] if start else self._start
        last = self._frame_with(stop - 1)[1] if stop < self.length else self._end
        data = self._file.read(first.byte, last.byte - first.byte)
        if not data or crc16(data):
            raise FormatError(f"the file is damaged: a checksum is wrong in bytes {first.byte:,} to {last.byte:,}")
        samples = decode_frames("flac", data, last.sample - first.sample, self._header)
        return samples[:, start - first.sample : stop - first.sample]

    def _last_sample(self, start: int, end: int) -> int:
        start = max(start, end - self._largest)
        tail = self._file.read(start, end - start)
        for at, _, stop in reversed(list(self._headers(tail))):
            if not crc16(tail[at:]):
                return stop
        raise cut_short("its last FLAC frame is not whole")

    def _frame_with(self, sample: int) -> tuple[_Boundary, _Boundary]:
        """Where the frame that holds a sample begins and ends."""
        low, high = self._start, self._end
        for attempt in itertools.count(1):
            # Aim a frame early. Every fourth attempt halves the range, in case the sound is very uneven.
            share = (sample - self._block_size - low.sample) / (high.sample - low.sample) if attempt % 4 else 0.5
            guess = low.byte + max(int(share * (high.byte - low.byte)), 0)
            begin, end = self._frame_from(guess) or (self._end, self._end)
            if end.sample <= sample:
                low = end
            elif begin.sample <= sample:
                return begin, end
            elif guess > low.byte:
                high = _Boundary(guess, begin.sample)
            else:
                break
        raise FormatError(f"the file is damaged: no FLAC frame holds sample {sample:,}")

    def _frame_from(self, byte: int) -> tuple[_Boundary, _Boundary] | None:
        """The next frame. Sound can look like a header, so one counts only if its successor's header follows."""
        data = self._file.read(byte, min(2 * self._largest + _LONGEST_HEADER, self._end.byte - byte))
        by_stop: dict[int, _Boundary] = {}
        for at, first, stop in self._headers(data):
            if first in by_stop:
                return by_stop[first], _Boundary(byte + at, first)
            by_stop.setdefault(stop, _Boundary(byte + at, first))
        return (by_stop[self.length], self._end) if self.length in by_stop else None

    def _headers(self, data: bytes) -> Iterator[tuple[int, int, int]]:
        """For all that looks like a frame's header: its offset, its first sample, and the one after its last."""
        for sync in _SYNC.finditer(data):
            head = data[sync.start() : sync.start() + _LONGEST_HEADER].ljust(_LONGEST_HEADER, b"\0")
            ones = 8 - (head[4] ^ 255).bit_length()  # the number is coded as a character is in UTF-8
            if ones in (1, 8):
                continue
            number, at = head[4] & 127 >> ones, 4 + max(ones, 1)
            for byte in head[5:at]:
                number = number << 6 | byte & 63
            size_bytes, rate_bytes = {6: 1, 7: 2}.get(head[2] >> 4, 0), {12: 1, 13: 2, 14: 2}.get(head[2] & 15, 0)
            size = int.from_bytes(head[at : at + size_bytes]) + 1 if size_bytes else _BLOCK_SIZES[head[2] >> 4]
            crc = 0
            for byte in head[: at + size_bytes + rate_bytes + 1]:
                crc = _CRC8[crc ^ byte]
            if not crc and 0 < size <= self._block_size:
                first = number if head[1] & 1 else number * self._block_size
                yield sync.start(), first, first + size
