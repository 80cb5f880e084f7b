"""Rows from the chunks of a table that one process has open. A batch takes one native call for each column."""

import errno
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from batchline._collate.default import collate_at
from batchline._errors import FormatError
from batchline._formats.column_file import read_columns
from batchline._formats.protocol import Chunk, ChunkPlace, ChunkReader, Collated, Fields, StoredChunk, Unreadable
from batchline._formats.table_columns import Column, Objects, Struct, take
from batchline._io.file import MappedFile
from batchline._native.columns import first_written, map_file, take_rows, take_strings
from batchline._native.core import empty
from batchline._types import Batch, Indices, Sample

if TYPE_CHECKING:
    from batchline._sources.table_chunks import TableChunks


class _Part(NamedTuple):
    """A column of one chunk. Parts with the same `form` are read together, from their `buffers`."""

    column: Column
    form: Hashable
    buffers: Sample


_Parts: TypeAlias = Sequence[_Part]


class _Places(NamedTuple):
    """Sample i is row `rows[i]` of the chunk `which[i]`, among those that a read touches."""

    which: Indices
    rows: Indices


class TableChunk(Chunk):
    def __init__(
        self, reader: "TableReader", number: int, columns: Sequence[Column], faults: Mapping[int, str], nbytes: int
    ) -> None:
        self._reader, self._number, self.nbytes = weakref.proxy(reader), number, nbytes
        self.parts, self.faults = list(map(_part, columns)), faults
        self.bad_rows = np.array(sorted(faults), np.int64)
        self.mapped: MappedFile | None = None

    def read(self, rows: Indices) -> list[Sample]:
        return self._reader.read_samples(rows + self._reader.starts[self._number])

    def close(self) -> None:
        self._reader.chunks.pop(self._number, None)


class TableReader(ChunkReader):
    def __init__(self, table: "TableChunks", starts: Indices) -> None:
        self._table, self.starts = table, starts
        self._keys, self._decoders = list(table.keys), [table.decoders.get(key) for key in table.keys]
        self.chunks: dict[int, TableChunk] = {}
        self._mapped: weakref.WeakValueDictionary[str, MappedFile] = weakref.WeakValueDictionary()

    def open(self, number: int, stored: StoredChunk) -> Chunk:
        if stored.cached:
            with open(stored.path, "rb", buffering=0) as file:
                content = map_file(file.fileno(), stored.status.st_size)
            chunk = TableChunk(self, number, *read_columns(stored.index.body(), content), len(content))
        else:
            mapped = self._mapped.get(stored.path) or MappedFile(stored.path, stored.name, stored.index.source)
            self._mapped[stored.path] = mapped
            place = ChunkPlace(mapped, stored.span, stored.first, stored.index.body, mapped)
            chunk = TableChunk(self, number, *self._table.decode(place), 0)
            chunk.mapped = mapped
        self.chunks[number] = chunk
        return chunk

    def read_samples(self, indices: list[int] | Indices) -> list[Sample]:
        if not len(indices):
            return []
        columns, places = self._find(np.asarray(indices, np.int64))
        values = [_values(parts, places, decoder) for parts, decoder in zip(columns, self._decoders, strict=True)]
        return [dict(zip(self._keys, row, strict=True)) for row in zip(*values, strict=True)]

    def read_fields(self, indices: Indices) -> Fields:
        columns, places = self._find(indices)
        return {
            key: _values(parts, places, decoder) if decoder else Collated(_batch((key,), parts, places))
            for key, parts, decoder in zip(self._keys, columns, self._decoders, strict=True)
        }

    def describe(self, index: int, name: str, row: int) -> str:
        return f"row {row} (counting from 0) of {name}"

    def _find(self, indices: Indices) -> tuple[list[_Parts], _Places]:
        owners = self.starts.searchsorted(indices, "right") - 1
        numbers = sorted(set(owners.tolist()))
        try:
            chunks = [self.chunks[number] for number in numbers]
        except KeyError as missing:
            raise Unreadable(missing.args[0], errno.ENOENT) from None
        which, rows = np.array(numbers).searchsorted(owners), indices - self.starts[owners]
        for at in [at for at, chunk in enumerate(chunks) if chunk.faults]:
            own, chunk = rows[which == at], chunks[at]
            if bad := [row for row in own.tolist() if row in chunk.faults]:
                raise FormatError(chunk.faults[bad[0]])
            rows[which == at] = own - chunk.bad_rows.searchsorted(own)  # a chunk holds only its sound rows
        if self._mapped:  # reading what has been cut off a mapped file would end the process
            files = {chunk.mapped: number for number, chunk in zip(numbers, chunks, strict=True) if chunk.mapped}
            if (at := first_written([file.stamp for file in files])) >= 0:
                raise Unreadable(list(files.values())[at], 0)
        return list(zip(*(chunk.parts for chunk in chunks), strict=True)), _Places(which, rows)


def _part(column: Column) -> _Part:
    if isinstance(column, np.ndarray):
        raw = np.ascontiguousarray(column).reshape(-1).view(np.uint8).data
        return _Part(column, (column.dtype, column.shape[1:]), raw)
    if isinstance(column, Struct):
        return _Part(column, dict, {name: _part(field) for name, field in column.fields.items()})
    if isinstance(column, Objects) and isinstance(array := column.array, pa.LargeStringArray | pa.LargeBinaryArray):
        _, offsets, data = array.buffers()
        valid = array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else b""
        buffers = (memoryview(offsets or b"")[8 * array.offset :], memoryview(data or b""), memoryview(valid))
        return _Part(column, str if isinstance(array, pa.LargeStringArray) else bytes, buffers)
    return _Part(column, list if isinstance(column, Objects) and column.holds_lists else None, None)


def _form(parts: _Parts) -> Hashable:
    forms = {part.form for part in parts}
    return forms.pop() if len(forms) == 1 else None


def _members(parts: _Parts) -> dict[str, _Parts]:
    return {name: [part.buffers[name] for part in parts] for name in parts[0].buffers}


def _array(parts: _Parts, places: _Places, allocate: Callable[..., np.ndarray]) -> np.ndarray:
    first: Sample = parts[0].column
    result = allocate((len(places.rows), *first.shape[1:]), first.dtype)
    take_rows([part.buffers for part in parts], *places, result.reshape(-1).view(np.uint8))
    return result


def _values(parts: _Parts, places: _Places, decoder: Callable[[bytes], Sample] | None = None) -> list[Sample]:
    """What each sample has in one column."""
    form = _form(parts)
    if decoder:
        return list(map(decoder, _values(parts, places)))
    if isinstance(form, tuple):
        return list(_array(parts, places, np.empty))
    if form in (str, bytes):
        return take_strings([part.buffers for part in parts], *places, form is str)
    if form is dict:
        members = {name: _values(inner, places) for name, inner in _members(parts).items()}
        return [{name: values[at] for name, values in members.items()} for at in range(len(places.rows))]
    order = places.which.argsort(kind="stable")
    groups = np.split(places.rows[order], np.bincount(places.which).cumsum()[:-1])
    values = [value for part, rows in zip(parts, groups, strict=True) for value in take(part.column, rows)]
    return [values[at] for at in order.argsort().tolist()]


def _batch(path: tuple[Hashable, ...], parts: _Parts, places: _Places) -> Batch:
    form = _form(parts)
    if isinstance(form, tuple):
        return _array(parts, places, empty)
    if form is dict:
        return {name: _batch((*path, name), inner, places) for name, inner in _members(parts).items()}
    values = _values(parts, places)
    return values if form in (str, bytes) else list(map(list, values)) if form is list else collate_at(path, values)
