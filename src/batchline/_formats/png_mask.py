"""The usual file of a mask, a palette or grey PNG, read several times faster than Pillow reads it."""

import struct
import zlib

import numpy as np

from batchline._native.image import unfilter

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_GREY, _PALETTE = 0, 3
_KINDS = {(8, _GREY), (8, _PALETTE), (4, _PALETTE), (2, _PALETTE), (1, _PALETTE)}
_MOST_PIXELS = 1 << 26


def read_mask(data: bytes, size: tuple[int, int]) -> np.ndarray | None:
    """The values, if the file is of that kind and size and has no flaw. Any other is Pillow's to read or to explain."""
    if not data.startswith(_START) or len(data) < 33:
        return None
    width, height, bits, colours, methods = struct.unpack_from(">IIBB3s", data, len(_START))
    if (height, width) != size or height * width > _MOST_PIXELS or (bits, colours) not in _KINDS or any(methods):
        return None
    row = (width * bits + 7) // 8
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)  # past zlib's header and its slow checksum: the chunks have theirs
    try:
        filtered = inflater.decompress(_pixel_data(memoryview(data))[2:], height * (row + 1) + 1)
    except (zlib.error, struct.error):
        return None
    values = np.empty((height, row), np.uint8)
    if not (inflater.eof and unfilter(filtered, values)):
        return None
    if bits == 8:
        return values
    unpacked = (
        np.arange(256, dtype=np.uint8)[:, None] >> np.arange(8 - bits, -1, -bits, dtype=np.uint8) & (1 << bits) - 1
    )
    return unpacked.view(f"u{8 // bits}").ravel().take(values).view(np.uint8)[:, :width]


def _pixel_data(file: memoryview) -> bytes:
    """Nothing if a checksum is wrong."""
    parts, at, kind = [], 8, b""
    while kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", file, at)
        end = at + 8 + length
        if (zlib.crc32(file[at + 4 : end]),) != struct.unpack_from(">I", file, end):
            return b""
        if kind == b"IDAT":
            parts.append(file[at + 8 : end])
        at = end + 4
    return b"".join(parts)
