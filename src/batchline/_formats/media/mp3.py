"""MP3. A file says neither how long it is nor where a sample lies, unless its frames are counted."""

import functools
import re
from array import array
from bisect import bisect_right

import numpy as np

from batchline._errors import FormatError
from batchline._formats.media.ffmpeg import decode_frames
from batchline._formats.media.file import MediaFile, cut_short
from batchline._native.media import mp3_frame_ends

_HEADER = re.compile(rb"\xff(?=[\xe2\xe3\xf2\xf3\xfa\xfb]..)", re.S)  # layer III of MPEG 2.5, 2 and 1
_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_PIECE = 2**18
_MOST_PADDING = 2**13  # between the tags and the first frame
_DECODER_DELAY = 529
# A frame's data may begin up to 511 bytes back, not counting headers, which can be most of a small frame.
_RESERVOIR_BYTES = 4096


class Mp3:
    def __init__(self, file: MediaFile) -> None:
        self._file, end = file, file.before_tags()
        first = self._first_frame(file.after_tags(), end)
        head = file.read(first, 200)
        self.rate, sizes = _rate_and_sizes(head[1], head[2] & 12)
        self.channels, mpeg1 = 1 if head[3] >> 6 == 3 else 2, bool(head[1] & 8)
        self._frame_samples = 1152 if mpeg1 else 576
        self._bounds = array("q", [at := first])
        while ends := mp3_frame_ends(file.read(at, min(_PIECE, end - at)), head[1], sizes):
            self._bounds.frombytes((np.array(ends, np.int64) + at).tobytes())
            at = self._bounds[-1]
        _check_rest(file, at, end)
        self._skipped, padding = self._read_tag(head, 4 + ((9, 17), (17, 32))[mpeg1][self.channels - 1])
        self.length = max((len(self._bounds) - 1) * self._frame_samples - self._skipped - padding, 0)

    def read(self, start: int, stop: int) -> np.ndarray:
        start, stop, bounds = start + self._skipped, stop + self._skipped, self._bounds
        # A frame's sound overlaps that of the two before it.
        overlapped = max(start // self._frame_samples - 2, 0)
        first = max(bisect_right(bounds, bounds[overlapped] - _RESERVOIR_BYTES) - 1, 0)
        last = -(-stop // self._frame_samples)
        data = self._file.read(bounds[first], bounds[last] - bounds[first])
        samples = decode_frames("mp3float", data, (last - first) * self._frame_samples)
        return samples[:, start - first * self._frame_samples : stop - first * self._frame_samples]

    def _first_frame(self, start: int, end: int) -> int:
        data = self._file.read(start, min(2 * _MOST_PADDING, end - start))
        padding = len(data) - len(data.lstrip(b"\0"))
        if not _HEADER.match(data, padding) or not _rate_and_sizes(data[padding + 1], data[padding + 2] & 12)[0]:
            raise FormatError(f"expected an MP3 frame at byte {start + padding:,}, found {data[padding:][:8]!r}")
        return start + padding

    def _read_tag(self, head: bytes, at: int) -> tuple[int, int]:
        """Drops a first frame that only describes the file. Gives the samples that the encoder added at each end."""
        if head[at : at + 4] not in (b"Xing", b"Info"):
            if head[36:40] == b"VBRI":
                del self._bounds[0]
            return 0, 0
        del self._bounds[0]
        flags, found = int.from_bytes(head[at + 4 : at + 8]), len(self._bounds) - 1
        stated = int.from_bytes(head[at + 8 : at + 12]) if flags & 1 else 0
        at += 8 + sum(size for bit, size in enumerate((4, 4, 100, 4)) if flags >> bit & 1)
        gapless = head[at : at + 4] in (b"LAME", b"Lavf", b"Lavc")
        if found < stated - (not gapless):  # other encoders may count this frame too
            raise cut_short(f"its header announces {stated:,} frames, and it has {found:,}")
        if not gapless:
            return 0, 0
        delay, padding = divmod(int.from_bytes(head[at + 21 : at + 24]), 4096)
        return delay + _DECODER_DELAY, max(padding - _DECODER_DELAY, 0) if found == stated else 0


def _check_rest(file: MediaFile, at: int, end: int) -> None:
    """After the last frame there may be only padding, or lyrics."""
    rest = file.read(at, min(_PIECE, end - at))
    if rest.startswith(b"\xff") and len(rest) < 1441:
        raise cut_short("its last MP3 frame is not whole")
    if (rest.strip(b"\0") or len(rest) == _PIECE) and not rest.startswith(b"LYRICSBEGIN"):
        raise FormatError(
            f"the file is damaged: expected an MP3 frame like the first at byte {at:,}, found {rest[:8]!r}"
        )


@functools.cache
def _rate_and_sizes(second_byte: int, rate_bits: int) -> tuple[int, list[int]]:
    """The sample rate, and the size of a frame of that rate for each value of its header's third byte."""
    mpeg1 = bool(second_byte & 8)
    rate = (44100, 48000, 32000, 0)[rate_bits >> 2] // (1 if mpeg1 else 2 if second_byte & 16 else 4)
    sizes = [0] * 256
    for byte in range(256):
        if rate and byte & 12 == rate_bits and (kilobits := _KILOBITS[mpeg1][byte >> 4]):
            sizes[byte] = (144_000 if mpeg1 else 72_000) * kilobits // rate + (byte >> 1 & 1)
    return rate, sizes
