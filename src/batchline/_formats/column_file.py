"""A decoded chunk's columns in a file that every process of a machine maps, and none copies."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from batchline._formats.table_columns import Column, Objects, Ragged, Struct
from batchline._io.cache import EntryWriter
from batchline._types import Sample

VERSION = 1
_ALIGNMENT = 64


def write_columns(columns: Sequence[Column], faults: Mapping[int, str], out: EntryWriter) -> bytes:
    """Gives the description that `read_columns` needs."""
    content = _Pieces()
    layout = [_write(column, content) for column in columns]
    content.write(b"\0")  # an empty file cannot be mapped
    out.expect(content.size)
    out.write(*content.pieces)
    return json.dumps([layout, list(faults.items())]).encode()


def read_columns(description: bytes, mapped: np.ndarray) -> tuple[list[Column], dict[int, str]]:
    layout, faults = json.loads(description)
    return [_read(each, mapped) for each in layout], dict(faults)


class _Pieces:
    """A file to Arrow. It keeps what it is given, and copies nothing."""

    closed = False

    def __init__(self) -> None:
        self.pieces: list[memoryview] = []
        self.size = 0

    def write(self, piece: bytes | memoryview) -> None:
        self.pieces.append(memoryview(piece))
        self.size += len(piece)


def _write(column: Column, out: _Pieces) -> list[object]:
    if isinstance(column, Struct):
        return ["struct", {name: _write(field, out) for name, field in column.fields.items()}]
    if isinstance(column, Ragged):
        return ["ragged", _write(column.values, out), _write(column.offsets, out)]
    out.write(bytes(-out.size % _ALIGNMENT))
    start = out.size
    if isinstance(column, np.ndarray):
        out.write(np.ascontiguousarray(column).reshape(-1).view(np.uint8).data)
        return ["array", start, out.size, column.dtype.str, column.shape]
    table = pa.table([column.array], [""])
    with pa.ipc.new_stream(pa.PythonFile(out, "w"), table.schema) as writer:
        writer.write_table(table)
    return ["arrow", start, out.size]


def _read(layout: list[Sample], mapped: np.ndarray) -> Column:
    kind, *rest = layout
    if kind == "struct":
        return Struct({name: _read(field, mapped) for name, field in rest[0].items()})
    if kind == "ragged":
        return Ragged(*(_read(part, mapped) for part in rest))  # type: ignore[arg-type]
    stored = mapped[rest[0] : rest[1]]
    if kind == "array":
        return stored.view(rest[2]).reshape(rest[3])
    array = pa.ipc.open_stream(pa.py_buffer(stored)).read_all().column(0)
    return Objects(array.chunk(0) if array.num_chunks == 1 else array)
