"""Checks that a container is whole. Libraries read a file that is cut short as a shorter one, and skip over damage."""

import struct
import zlib

from batchline._errors import FormatError
from batchline._formats.media.file import MediaFile, cut_short

_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
# Timestamp, position, previous size, blocks, block groups, silent tracks, and the two that may stand anywhere.
_IN_CLUSTER = {b"\xe7", b"\xa7", b"\xab", b"\xa3", b"\xa0", b"\x58\x54", b"\xec", b"\xbf"}
_OGG_HEAD = struct.Struct("<5sB8x4s4x4sB")
_LONGEST_OGG_PAGE = _OGG_HEAD.size + 255 * 256
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def check_riff(file: MediaFile) -> None:
    """For WAV and AVI."""
    head = file.read(0, 36)
    order, at = ">" if head.startswith(b"RIFX") else "<", 12 if head[8:12] == b"WAVE" else 0
    while len(chunk := file.read(at, 8)) == 8:
        name, size = struct.unpack(f"{order}4sI", chunk)
        if name == b"data" and head.startswith(b"RF64"):
            size = int.from_bytes(head[28:36], "little")
        elif 0x7FFF0000 <= size <= 0x80000000 or size >= 0xFFFF0000:  # what programs write to a pipe, not knowing
            return
        if name in (b"data", b"RIFF") and at + 8 + size > file.size:
            raise cut_short(f"its header announces {at + 8 + size:,} bytes, and it has {file.size:,}")
        if name == b"data" or not name.isascii() or not name[0]:
            return
        at += 8 + size + size % 2


def check_mp4(file: MediaFile) -> None:
    at, name = 0, b""
    while len(head := file.read(at, 16)) >= 8:
        size, name = struct.unpack_from(">I4s", head)
        if (size := int.from_bytes(head[8:]) if size == 1 else size) < 8:  # 0 means the rest of the file
            return
        if at + size > file.size and name in (b"moov", b"moof", b"mdat"):  # cameras append data of their own
            raise cut_short(f"its {name.decode()} box ends at byte {at + size:,}, and it has {file.size:,}")
        at += size
    if name == b"moof":
        raise cut_short("its last fragment has no data")


def check_matroska(file: MediaFile) -> None:
    """Visits every block, since FFmpeg would go on at the next cluster and so number the later frames wrongly."""
    at, end, cluster_end = 0, file.size, 0
    while at < end:
        head = file.read(at, 12).ljust(12, b"\x01")
        name = head[: 9 - head[0].bit_length()]
        digits = 9 - head[len(name)].bit_length()
        size = int.from_bytes(head[len(name) : len(name) + digits]) & (unknown := (1 << 7 * digits) - 1)
        body = at + len(name) + digits
        stop = body + (0 if size == unknown else size)
        known = name in _IN_CLUSTER or (len(name) == 4 and at >= cluster_end)
        if not known or digits > 8 or at < cluster_end < stop:
            raise FormatError(f"the file is damaged: there is no Matroska element at byte {at:,}")
        if stop > file.size:
            raise cut_short(f"an element ends at byte {stop:,}, and it has {file.size:,}")
        if name == _CLUSTER:
            cluster_end = stop
        elif name == _SEGMENT and size != unknown:
            end = stop
        at = body if name in (_SEGMENT, _CLUSTER) else stop


def check_ogg_end(file: MediaFile) -> int:
    """Gives the position in the sound at which the last page begins."""
    end = file.before_tags()
    tail = file.read(start := max(end - 2 * _LONGEST_OGG_PAGE, 0), end - start)
    at = len(tail)
    while (at := tail.rfind(b"OggS", 0, at)) >= 0:
        if _ogg_page_end(tail, at) == len(tail):
            _, flags, stream, _, _ = _OGG_HEAD.unpack_from(tail, at)
            if stream != file.read(14, 4):
                raise FormatError("it is an Ogg file of several streams, and only one would be read")
            if flags & 4:
                while (at := tail.rfind(b"OggS", 0, at)) >= 0 and not _ogg_page_end(tail, at):
                    pass
                return int.from_bytes(tail[at + 6 : at + 14], "little", signed=True) if at >= 0 else 0
    raise cut_short("it does not end with the last page of an Ogg stream")


def check_ogg_pages(file: MediaFile, start: int, stop: int) -> None:
    """Checks that whole pages follow one another over these bytes."""
    first, stop = max(start - _LONGEST_OGG_PAGE, 0), min(stop, file.before_tags())
    data, at, number = file.read(first, stop + _LONGEST_OGG_PAGE - first), 0, None
    while first and at >= 0 and not _ogg_page_end(data, at):
        at = data.find(b"OggS", at + 1, start - first + 4)
    while first + at < stop:
        end = at >= 0 and _ogg_page_end(data, at)
        before, number = number, int.from_bytes(data[at + 18 : at + 22], "little")
        if not end or before not in (None, number - 1):
            raise FormatError(f"the file is damaged: an Ogg page is missing or wrong near byte {first + max(at, 0):,}")
        at = end


def _ogg_page_end(data: bytes, at: int) -> int:
    """0 unless a whole page with the right checksum begins at `at`."""
    if len(data) < at + _OGG_HEAD.size:
        return 0
    magic, _, _, checksum, segments = _OGG_HEAD.unpack_from(data, at)
    body = at + _OGG_HEAD.size + segments
    if magic != b"OggS\0" or (end := body + sum(data[at + _OGG_HEAD.size : body])) > len(data):
        return 0
    # Ogg's checksum is zlib's with all bits in reverse order, and nothing inverted.
    page = (data[at : at + 22] + bytes(4) + data[at + 26 : end]).translate(_REVERSED_BITS)
    found = (zlib.crc32(page, 0xFFFFFFFF) ^ 0xFFFFFFFF).to_bytes(4).translate(_REVERSED_BITS)
    return end if found == checksum else 0
