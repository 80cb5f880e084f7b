"""Rows from the chunks of a table that one process has open. A batch takes one native call for each column."""

import errno
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pyarrow as pa

from batchline._collate.default import collate_at
from batchline._errors import FormatError
from batchline._formats.column_file import read_columns
from batchline._formats.protocol import Chunk, ChunkPlace, ChunkReader, Collated, Fields, StoredChunk, Unreadable
from batchline._formats.table_columns import Column, Objects, Struct, take
from batchline._io.file import MappedFile
from batchline._native.columns import first_written, locate, map_file, take_rows, take_strings
from batchline._native.core import empty
from batchline._types import Batch, Indices, Sample

if TYPE_CHECKING:
    from batchline._sources.table_chunks import TableChunks

T = TypeVar("T")


class _OpenColumn:
    """One column of all open chunks. Sample i of a read is row `rows[i]` of the chunk `owners[i]`."""

    def __init__(self) -> None:
        self._forms: set[Hashable] = set()  # while all chunks have had one, their `_buffers` are read together
        self._parts: dict[int, Column] = {}
        self._buffers: dict[int, Sample] = {}
        self._members: dict[str, _OpenColumn] = {}

    def add(self, number: int, part: Column) -> None:
        self._parts[number] = part
        if isinstance(part, np.ndarray):
            self._forms.add((part.dtype, part.shape[1:]))
            self._buffers[number] = np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
        elif isinstance(part, Struct):
            self._forms.add(dict)
            for name, member in part.fields.items():
                self._members.setdefault(name, _OpenColumn()).add(number, member)
        elif isinstance(part, Objects) and isinstance(array := part.array, pa.LargeStringArray | pa.LargeBinaryArray):
            self._forms.add(str if isinstance(array, pa.LargeStringArray) else bytes)
            offsets, data = (memoryview(buffer or b"") for buffer in array.buffers()[1:])
            valid = array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else b""
            self._buffers[number] = (offsets[8 * array.offset :], data, memoryview(valid))
        else:
            self._forms.add(list if isinstance(part, Objects) and part.holds_lists else None)

    def remove(self, number: int) -> None:
        self._parts.pop(number, None)
        self._buffers.pop(number, None)
        for member in list(self._members.values()):
            member.remove(number)

    def values(self, owners: Indices, rows: Indices) -> list[Sample]:
        form = self._form()
        if isinstance(form, tuple):
            return list(self._array(form, owners, rows, np.empty))
        if form in (str, bytes):
            return take_strings(self._buffers, owners, rows, form is str)
        if form is dict:
            members = {name: member.values(owners, rows) for name, member in self._members.items()}
            return [{name: values[at] for name, values in members.items()} for at in range(len(rows))]
        order = owners.argsort(kind="stable")
        numbers, firsts = np.unique(owners[order], return_index=True)
        groups = zip(numbers.tolist(), np.split(rows[order], firsts[1:]), strict=True)
        values = [value for number, own in groups for value in take(self._parts[number], own)]
        return [values[at] for at in order.argsort().tolist()]

    def batch(self, path: tuple[Hashable, ...], owners: Indices, rows: Indices) -> Batch:
        form = self._form()
        if isinstance(form, tuple):
            return self._array(form, owners, rows, empty)
        if form is dict:
            return {name: member.batch((*path, name), owners, rows) for name, member in self._members.items()}
        values = self.values(owners, rows)
        return values if form in (str, bytes) else list(map(list, values)) if form is list else collate_at(path, values)

    def _form(self) -> Hashable:
        forms = tuple(self._forms)
        return forms[0] if len(forms) == 1 else None

    def _array(self, form: Sample, owners: Indices, rows: Indices, allocate: Callable[..., np.ndarray]) -> np.ndarray:
        result = allocate((len(rows), *form[1]), form[0])
        take_rows(self._buffers, owners, rows, result.reshape(-1).view(np.uint8))
        return result


class TableChunk(Chunk):
    def __init__(self, reader: "TableReader", number: int, nbytes: int) -> None:
        self._reader, self._number, self.nbytes = reader, number, nbytes

    def read(self, rows: Indices) -> list[Sample]:
        return self._reader.read_samples(rows + self._reader.starts[self._number])

    def close(self) -> None:
        self._reader.close(self._number)


class TableReader(ChunkReader):
    """A chunk is marked as open only once all else about it is in place. A read that loses one meanwhile says so."""

    def __init__(self, table: "TableChunks", starts: Indices) -> None:
        self._table, self.starts = table, starts
        self._columns = {key: _OpenColumn() for key in table.keys}
        self._is_open = np.zeros(len(starts) - 1, bool)
        self._faults: dict[int, tuple[Indices, Mapping[int, str]]] = {}  # by chunk: its bad rows, and their messages
        self._files: weakref.WeakValueDictionary[str, MappedFile] = weakref.WeakValueDictionary()
        self._mapped: dict[int, MappedFile] = {}

    def open(self, number: int, stored: StoredChunk) -> Chunk:
        parts: Sequence[Column]
        faults: Mapping[int, str]
        if stored.cached:
            with open(stored.path, "rb", buffering=0) as file:
                parts, faults = read_columns(stored.index.body(), map_file(file.fileno(), stored.status.st_size))
        else:
            mapped = self._files.get(stored.path) or MappedFile(stored.path, stored.name, stored.index.source)
            self._mapped[number] = self._files[stored.path] = mapped
            place = ChunkPlace(mapped, stored.span, stored.first, stored.index.body, mapped)
            parts, faults = self._table.decode(place)
        if faults:
            self._faults[number] = np.array(sorted(faults)), faults
        for column, part in zip(self._columns.values(), parts, strict=True):
            column.add(number, part)
        self._is_open[number] = True
        return TableChunk(self, number, stored.status.st_size if stored.cached else 0)

    def close(self, number: int) -> None:
        self._is_open[number] = False
        for column in self._columns.values():
            column.remove(number)
        self._mapped.pop(number, None)

    def read_samples(self, indices: list[int] | Indices) -> list[Sample]:
        if not len(indices):
            return []
        columns = self._read(np.asarray(indices, np.int64), lambda key, column, *places: column.values(*places))
        for key, decoder in self._table.decoders.items():
            columns[key] = list(map(decoder, columns[key]))
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def read_fields(self, indices: Indices) -> Fields:
        columns = self._read(indices, lambda key, column, *places: column.batch((key,), *places))
        decoders = self._table.decoders
        return {key: list(map(decoders[key], c)) if key in decoders else Collated(c) for key, c in columns.items()}

    def describe(self, index: int, name: str, row: int) -> str:
        return f"row {row} (counting from 0) of {name}"

    def _read(
        self, indices: Indices, read: Callable[[Hashable, _OpenColumn, Indices, Indices], T]
    ) -> dict[Hashable, T]:
        places = np.empty((2, len(indices)), np.int64)
        if (absent := locate(self.starts, self._is_open, indices, places)) >= 0:
            raise Unreadable(absent, errno.ENOENT)
        owners, rows = places[0], places[1]
        for number in self._faults.keys() & owners.tolist() if self._faults else ():
            (bad_rows, messages), own = self._faults[number], rows[owners == number]
            if bad := [row for row in own.tolist() if row in messages]:
                raise FormatError(messages[bad[0]])
            rows[owners == number] = own - bad_rows.searchsorted(own)  # a chunk holds only its sound rows
        try:
            if self._mapped:  # reading what has been cut off a mapped file would end the process
                files = {self._mapped[number]: number for number in set(owners.tolist()) & self._mapped.keys()}
                if (at := first_written([file.stamp for file in files])) >= 0:
                    raise Unreadable(list(files.values())[at], 0)
            return {key: read(key, column, owners, rows) for key, column in self._columns.items()}
        except KeyError as closed:
            raise Unreadable(closed.args[0], errno.ENOENT) from None
