"""Undoing gzip, bzip2, xz and zstd, known by content, in pieces of bounded size."""

import itertools
import os
import threading
import zlib
from collections.abc import Iterator
from typing import Any

from batchline._errors import FormatError, require
from batchline._native.tar import is_header

PIECE = 2**18
GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_BITE = 2**12  # its decompressor takes no limit, and four bytes can stand for 128 KiB

# A child that is forked while a download thread imports a decompressor would wait for that import for ever.
_importing = threading.RLock()
os.register_at_fork(before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release)


def compression(start: bytes) -> str | None:
    """How a file is compressed, from its first 512 bytes."""
    if is_header(start):  # a member's name may open like anything
        return None
    if start.startswith(GZIP_MAGIC):
        return "gzip"
    if start.startswith(b"BZh") and start[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return "bzip2"
    if start.startswith(b"\xfd7zXZ\0"):
        return "xz"
    if start.startswith(b"\x28\xb5\x2f\xfd") or (start[1:4] == b"\x2a\x4d\x18" and start[0] >> 4 == 5):
        return "zstd"
    return None


def plain_pieces(pieces: Iterator[Any], name: str) -> tuple[str | None, Iterator[Any]]:
    """How a tar file is compressed, and its pieces without that."""
    taken, start = [], b""
    while len(start) < 512 and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        start += bytes(memoryview(piece)[:512])
    kind = compression(start)
    whole = itertools.chain(taken, pieces)
    return kind, decompress(whole, kind, name) if kind else whole


def decompress(pieces: Iterator[Any], kind: str, name: str) -> Iterator[bytes]:
    """Reads streams that were joined end to end as one. Zeros between or after them are padding."""
    with _importing:
        make, errors = _decompressor(kind)
    state, offset = None, 0
    for piece in pieces:
        whole = memoryview(piece)
        bite = _ZSTD_BITE if kind == "zstd" else PIECE // 4
        for start in range(0, len(whole), bite):
            rest = bytes(whole[start : start + bite])
            offset += len(rest)
            while rest := (rest if state else rest.lstrip(b"\0")):
                state = state or make()
                try:
                    yield from _drain(state, rest, kind)
                except errors as error:
                    raise FormatError(f"{name}, before offset {offset}: the {kind} data is damaged ({error})") from None
                state, rest = (None, state.unused_data) if state.eof else (state, b"")
    if state:
        raise FormatError(f"{name}, offset {offset}: the {kind} data is cut off")


def _decompressor(kind: str) -> tuple[Any, Any]:
    if kind == "gzip":
        return lambda: zlib.decompressobj(zlib.MAX_WBITS | 16), zlib.error
    if kind == "bzip2":
        import bz2

        return bz2.BZ2Decompressor, OSError
    if kind == "xz":
        import lzma

        return lzma.LZMADecompressor, lzma.LZMAError
    zstd = require("zstandard", "formats")
    return lambda: zstd.ZstdDecompressor(max_window_size=2**31).decompressobj(), zstd.ZstdError


def _drain(state: Any, data: bytes, kind: str) -> Iterator[bytes]:
    if kind == "zstd":
        yield state.decompress(data)
        return
    while not state.eof and (plain := state.decompress(data, PIECE)):
        yield plain
        data = state.unconsumed_tail if kind == "gzip" else b""
