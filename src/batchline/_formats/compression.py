"""Undoing gzip, bzip2, xz and zstd, known by content, in pieces of bounded size.

This drives the libraries' decompressor objects, since their file readers let damage pass for the end of the data:
`bz2.open` and `lzma.open` stop in silence at a later stream whose start is damaged, and zstandard's at a cut.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from batchline._errors import FormatError, require
from batchline._io.no_fork import no_fork
from batchline._native.tar import is_header

PIECE = 2**18
FREE_EXPANSION = 2**29
GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_BITE = 2**12  # its decompressor takes no limit, and four bytes can stand for 128 KiB

Piece = TypeVar("Piece", bound=bytes | bytearray | memoryview)


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    @property
    def decompress(self) -> Callable[..., bytes]: ...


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


def plain_pieces(pieces: Iterator[Piece], name: str) -> tuple[str | None, Iterator[Piece | bytes]]:
    """How a file is compressed, and its pieces without that."""
    taken, start = [], b""
    while len(start) < 512 and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        start += bytes(memoryview(piece)[:512])
    kind = compression(start)
    whole = itertools.chain(taken, pieces)
    return kind, decompress(whole, kind, name) if kind else whole


def most_expanded(size: int) -> int:
    """What a compressed table of this size may expand to. Real ones shrink 3 to 30 times."""
    return max(FREE_EXPANSION, 200 * size)


def plain_bytes(data: bytes, name: str) -> bytes:
    """A whole table's bytes, without their compression if they have any."""
    pieces, size, most = [], 0, most_expanded(len(data))
    for piece in plain_pieces(iter([data]), name)[1]:
        pieces.append(piece)
        if (size := size + len(piece)) > most:
            raise FormatError(
                f"{name} expands past the limit of {most >> 20} MiB; if it is sound, store it uncompressed"
            )
    return b"".join(pieces)


def decompress(pieces: Iterator[Piece], kind: str, name: str) -> Iterator[bytes]:
    """Reads streams that were joined end to end as one. Zeros between or after them are padding."""
    with no_fork:
        make, errors = _decompressor(kind)
    state: _Decompressor | None = None
    offset = 0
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


def _decompressor(kind: str) -> tuple[Callable[[], _Decompressor], type[Exception]]:
    if kind in ("gzip", "zlib"):
        return lambda: zlib.decompressobj(zlib.MAX_WBITS | 16 * (kind == "gzip")), zlib.error
    if kind == "bzip2":
        import bz2

        return bz2.BZ2Decompressor, OSError
    if kind == "xz":
        import lzma

        return lzma.LZMADecompressor, lzma.LZMAError
    zstd = require("zstandard", "formats")
    return lambda: zstd.ZstdDecompressor(max_window_size=2**31).decompressobj(), zstd.ZstdError


def _drain(state: _Decompressor, data: bytes, kind: str) -> Iterator[bytes]:
    if kind == "zstd":
        yield state.decompress(data)
        return
    while not state.eof and (plain := state.decompress(data, PIECE)):
        yield plain
        # zlib hands back the input that it has not used; the other two keep it.
        data = state.unconsumed_tail if kind in ("gzip", "zlib") else b""  # type: ignore[attr-defined]
