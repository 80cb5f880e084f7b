"""Tar shards as a `Format`. A shard is one chunk; a plain local one is read as it lies, through an index of offsets."""

import os
import struct
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from batchline._formats.arrays import npy_layout
from batchline._formats.codecs import INTEGERS, Choice, Decoder, missing_field
from batchline._formats.compression import compression
from batchline._formats.protocol import Chunk, ChunkPlace, ChunkReader, Field, Fields, Format, Scan, Span, StoredChunk
from batchline._formats.tar.stream import damage_error, unpacked
from batchline._io.cache import EntryWriter
from batchline._io.file import File, LocalFile
from batchline._io.urls import COMPRESSED_SUFFIXES
from batchline._native.core import empty
from batchline._native.tar import Damage, Reader, Unreadable, build_index
from batchline._types import Indices, Sample

ORIGINS = ("__key__", "__url__")
_WORTH_COLUMNS = 8  # samples


class Tar(Format):
    name = suffix = "tar"
    settings = ""

    def __init__(self, fields: Sequence[Choice] | None = None, decoder: Decoder | None = None) -> None:
        self._fields, self._decoder = fields, decoder

    def may_read_in_place(self, url: str) -> bool:
        return not url.lower().endswith(COMPRESSED_SUFFIXES)

    def scan(self, file: File) -> Scan | None:
        if not isinstance(file, LocalFile) or compression(file.read(0, 512)):
            return None
        count, index = _index(file.fileno(), file.size(), file.name)
        file.check_unchanged()
        return Scan([Span(count)], index=index, in_place=True)

    def unpack(self, place: ChunkPlace, out: EntryWriter) -> tuple[int, bytes]:
        stored = place.file.stream()
        out.expect(place.file.version().size)
        kind, pieces = unpacked(stored, place.file.name)
        for piece in pieces:
            out.write(piece)
        return _index(out.fd, out.size, place.file.name, kind)

    def reader(self, starts: Indices) -> ChunkReader:
        return TarReader(starts, self._fields, self._decoder)


def _index(fd: int, size: int, name: str, compression: str | None = None) -> tuple[int, bytes]:
    try:
        index = build_index(fd, size)
    except Damage as damage:
        raise damage_error(damage, name, compression) from None
    return struct.unpack_from("=Q", index)[0], index


class TarReader(ChunkReader):
    def __init__(self, starts: Indices, fields: Sequence[Choice] | None, decoder: Decoder | None) -> None:
        self.native, self.starts, self._fields, self._decoder = Reader(starts), starts, fields, decoder

    def open(self, number: int, stored: StoredChunk) -> Chunk:
        path, index, status = os.fsencode(stored.path), stored.index, stored.status
        self.native.attach(
            number, stored.name, path, index.mappable(), index.start, status.st_size, status.st_mtime_ns, stored.cached
        )
        return TarChunk(self, number, index.size)

    def read_samples(self, indices: list[int]) -> list[Sample]:
        if len(indices) >= _WORTH_COLUMNS and (samples := self._samples_by_field(np.array(indices, np.int64))):
            return samples
        samples = self.native.samples(indices, self._fields)
        if self._decoder:
            samples = list(map(self._decoder, samples))
        return samples if self._fields is None else list(map(self._as_tuple, samples, indices))

    def _samples_by_field(self, indices: Indices) -> list[Sample] | None:
        """Decoding a field for all samples at once is several times faster. `None` if they are not alike."""
        if (found := read_columns(self.native, indices, self._fields, self._decoder, not self._fields)) is None:
            return None
        names = [choice[0] for choice in found[0]]
        rows = zip(*map(_values, names, found[1]), strict=True)
        return list(rows) if self._fields else [dict(zip(names, row, strict=True)) for row in rows]

    def read_fields(self, indices: Indices) -> Fields | None:
        if (found := read_columns(self.native, indices, self._fields, self._decoder)) is None:
            return None
        return tuple(found[1]) if self._fields else {name[0]: column for name, column in zip(*found, strict=True)}

    def describe(self, index: int, name: str, row: int) -> str:
        try:
            return f"shard {name}, key {self.native.names(index)[0]!r}"
        except Unreadable:
            return f"shard {name}"

    def _as_tuple(self, sample: dict[str, Sample], index: int) -> tuple[Sample, ...]:
        values = []
        for choice in self._fields or ():
            for name in choice:
                if name in sample:
                    values.append(sample[name])
                    break
            else:
                raise missing_field(sample, choice, self.native.names(index)[1])
        return tuple(values)


class TarChunk(Chunk):
    def __init__(self, reader: TarReader, number: int, nbytes: int) -> None:
        self._reader, self._number, self.nbytes = reader, number, nbytes

    def read(self, rows: Indices) -> list[Sample]:
        return self._reader.read_samples((rows + self._reader.starts[self._number]).tolist())

    def close(self) -> None:
        self._reader.native.detach(self._number)


def read_columns(
    reader: Reader, indices: Indices, fields: Sequence[Choice] | None, decoder: Decoder | None, ordered: bool = False
) -> tuple[Sequence[Choice], list[Field]] | None:
    """The fields, and for each a finished array or a list of decoded values. `None` if the samples are not alike.

    The first sample sets what the others must be like, and with `ordered` the order of their members too.
    """
    whole = fields is None
    if fields is None:
        fields = [(name,) for name in (*ORIGINS, *reader.names(int(indices[0]))[1])]
    stored = [choice for choice in fields if choice[0] not in ORIGINS]
    if any(name in ORIGINS for choice in stored for name in choice):
        return None
    if decoder and any(len({decoder.codec(name) for name in choice}) > 1 for choice in stored):
        return None
    specs = [(choice, *_target(reader, indices, choice, decoder)) for choice in stored]
    if not reader.fill(indices, specs, whole, ordered):
        return None
    try:
        filled = iter([_decoded(choice, column, decoder) for choice, column, _ in specs])
    except Exception:  # decoding sample by sample says which one it is
        return None
    return fields, [
        reader.origins(indices)[ORIGINS.index(choice[0])] if choice[0] in ORIGINS else next(filled) for choice in fields
    ]


def _target(
    reader: Reader, indices: Indices, choice: Choice, decoder: Decoder | None
) -> tuple[np.ndarray | list[Sample], bytes | None]:
    """What a field is read into, and the header that comes before each row of an array."""
    extension = choice[0].rpartition(".")[2] if decoder and not choice[0].startswith("__") else None
    if extension in INTEGERS:
        return empty(len(indices), np.int64), None
    if extension == "npy":
        first = reader.samples([int(indices[0])], [choice])[0]
        data = next((first[name] for name in choice if name in first), b"")
        try:
            header, shape, dtype, fortran, size = npy_layout(data)
        except Exception:  # decoding says what is wrong, and where
            return [], None
        if size == len(data) and dtype.kind in "biufc" and dtype.isnative and not fortran:
            return empty((len(indices), *shape), dtype), header
    return [], None


def _values(name: str, column: Field) -> Iterable[Sample]:
    """Each sample's own value. A view would keep the whole column alive."""
    if not isinstance(column, np.ndarray):
        return cast(list[Sample], column)
    if name.rpartition(".")[2] in INTEGERS:
        return column.tolist()
    return map(np.ndarray.copy if column.ndim > 1 else np.array, column)


def _decoded(choice: Choice, column: Field, decoder: Decoder | None) -> Field:
    codec = decoder.codec(choice[0]) if decoder and isinstance(column, list) else None
    return [codec(data) for data in column] if codec else column
