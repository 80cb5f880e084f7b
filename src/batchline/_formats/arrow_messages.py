"""Where the messages of an Arrow file or stream lie. Arrow's readers cannot pass over a batch without reading it.

Headers are FlatBuffers, whose fields go by their number in Arrow's Message.fbs and File.fbs. Damage raises
`struct.error`.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from batchline._errors import FormatError
from batchline._formats.table_format import MOST_ROW_BYTES, File, FileReader

FILE_START, STREAM_START = b"ARROW1\0\0", b"\xff\xff\xff\xff"
DICTIONARY, BATCH = 2, 3
_LIKELY_HEADER = 2**11


class FlatTable(NamedTuple):
    content: bytes
    start: int

    def _at(self, place: int, kind: str) -> int:
        if place < 0:
            raise struct.error("an offset points before the header")
        return struct.unpack_from("<" + kind, self.content, place)[0]

    def _place(self, field: int) -> int:
        layout = self.start - self._at(self.start, "i")
        offset = self._at(layout + 4 + 2 * field, "H") if 4 + 2 * field < self._at(layout, "H") else 0
        return offset and self.start + offset

    def has(self, field: int) -> bool:
        return bool(self._place(field))

    def number(self, field: int, kind: str = "Q") -> int:
        return self._at(place, kind) if (place := self._place(field)) else 0

    def table(self, field: int) -> "FlatTable":
        return FlatTable(self.content, self._place(field) + self.number(field, "I"))

    def structs(self, field: int, kinds: str) -> list[tuple[int, ...]]:
        start = self.table(field).start + 4
        stop = start + (self._at(start - 4, "I") * struct.calcsize(kinds) if self.has(field) else 0)
        if stop > len(self.content):
            raise struct.error("a list reaches past the header")
        return list(struct.iter_unpack(kinds, self.content[start:stop]))


class Message(NamedTuple):
    start: int
    body: int
    stop: int
    kind: int
    header: FlatTable


def find_messages(file: File) -> tuple[pa.Schema, Iterator[Message]]:
    size, head = file.size(), file.read(0, 8)
    tail = file.read(max(size - 10, 0), size)
    if head.startswith(STREAM_START):
        if not tail.endswith(STREAM_START + bytes(4)):  # cut between two batches, it would read as a shorter one
            raise FormatError(f"{file.name} is cut short: it lacks the mark that ends an Arrow stream")
        first = _message(file, 0)
        return pa.ipc.read_schema(pa.py_buffer(file.read(0, first.stop))), _following(file, first.stop, size - 8)
    if head != FILE_START or tail[4:] != FILE_START[:6]:
        raise FormatError(f"{file.name} is cut short, or is not Arrow: the footer that lists its batches is missing")
    schema = pa.ipc.open_file(FileReader(file), options=pa.ipc.IpcReadOptions(use_threads=False)).schema
    footer = _root(file.read(max(size - 10 - int.from_bytes(tail[:4], "little"), 0), size - 10))
    return schema, (_message(file, block[0]) for field in (2, 3) for block in footer.structs(field, "<QI4xQ"))


def _following(file: File, start: int, end: int) -> Iterator[Message]:
    while start < end:
        message = _message(file, start)
        if message.kind not in (DICTIONARY, BATCH):
            raise struct.error(f"the message at byte {start:,} is neither a batch nor a dictionary")
        yield message
        start = message.stop


def _message(file: File, start: int) -> Message:
    head = file.read(start, start + _LIKELY_HEADER) if start < file.size() else b""
    prefix = 8 if head.startswith(STREAM_START) else 4  # before Arrow 0.15, there was only the length
    end = prefix + struct.unpack_from("<I", head, prefix - 4)[0]
    if end > MOST_ROW_BYTES:
        raise struct.error(f"the header at byte {start:,} is too long")
    root = _root((head if end <= len(head) else file.read(start, start + end))[prefix:end])
    if (stop := start + end + root.number(3)) > file.size():
        raise struct.error(f"the message at byte {start:,} reaches past the end")
    return Message(start, start + end, stop, root.number(1, "B"), root.table(2))


def _root(content: bytes) -> FlatTable:
    return FlatTable(content, int.from_bytes(content[:4], "little"))
