"""TFRecord files of `tf.train.Example`. A chunk is a file."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchline._errors import FormatError
from batchline._formats import table_format as base
from batchline._formats.compression import compression, decompress
from batchline._formats.table_format import ChunkPlace, File, Rows, Span, TableScan
from batchline._formats.table_schema import FAULT, REPEATED
from batchline._native.columns import parse_examples, record_length

_RUN_BYTES = 2**22
_MOST_FEATURES = 10_000
_FRAME = 16  # bytes around a record
_TYPES = {2: pa.large_binary(), 4: pa.float32(), 8: pa.int64()}  # by the parser's bit for each kind of list


class _Feature(NamedTuple):
    """In the rows of a run that have it. All but `values` hold `int64`."""

    kinds: int = 0
    declared: int = 0
    rows: bytes = b""
    counts: bytes = b""
    ends: bytes = bytes(8)
    values: bytes = b""


class _Run(NamedTuple):
    size: int
    rows: int  # that are sound
    features: dict[str, _Feature]
    faults: dict[int, str]  # by the record's number in the file


@dataclass
class _Survey:
    kinds: int = 0
    declared: int = 0
    rows: int = 0
    size: int = 0
    single: bool = True

    def field(self, name: str, rows: int) -> pa.Field:
        """Every feature is stored as a list. One that always has one value is that value."""
        if self.kinds and self.kinds not in _TYPES:
            return pa.field(name, pa.null(), metadata={FAULT: "mixes bytes, floats and integers"})
        kind = _TYPES.get(self.kinds or self.declared & -self.declared, pa.null())
        if self.single:
            return pa.field(name, kind, self.rows < rows, {REPEATED: ""})
        return pa.field(name, pa.list_(pa.field("item", kind, False)), False, {REPEATED: ""})


class TFRecord(base.TableFormat):
    name = "TFRecord"
    sparse = True

    def scan(self, file: File) -> TableScan:
        surveys: defaultdict[str, _Survey] = defaultdict(_Survey)
        rows = bad = size = 0
        first_fault = ""
        for run in _runs(file):
            rows, bad, size = rows + run.rows, bad + len(run.faults), size + run.size
            first_fault = first_fault or next(iter(run.faults.values()), "")
            for name, feature in run.features.items():
                survey, counts = surveys[name], np.frombuffer(feature.counts, np.int64)
                survey.kinds, survey.declared = survey.kinds | feature.kinds, survey.declared | feature.declared
                survey.rows, survey.size = survey.rows + len(counts), survey.size + len(feature.values)
                survey.single = survey.single and bool((counts == 1).all())
            if len(surveys) > _MOST_FEATURES:
                raise FormatError(f"{file.name} has more than the limit of {_MOST_FEATURES:,} different features")
        if bad and not rows:
            raise FormatError(first_fault)
        schema = pa.schema([surveys[name].field(name, rows) for name in sorted(surveys)])
        sizes = {name: survey.size + survey.rows for name, survey in surveys.items()}
        return TableScan(schema, [Span(rows + bad, size=size)], b"", sizes)

    def read(self, place: ChunkPlace, schema: pa.Schema) -> Rows:
        tables, faults = [], {}
        for run in _runs(place.file):
            columns = [_column(run.features.get(field.name, _Feature()), run.rows, field.type) for field in schema]
            tables.append(pa.table(columns, schema.names))
            faults.update(run.faults)
        return Rows(pa.concat_tables(tables, promote_options="permissive"), faults)


def _column(feature: _Feature, length: int, wanted: pa.DataType) -> pa.Array:
    """A row that lacks the feature has a null, or an empty list."""
    rows, counts = np.frombuffer(feature.rows, np.int64), np.zeros(length, np.int64)
    counts[rows] = np.frombuffer(feature.counts, np.int64)
    offsets, is_list = np.concatenate([[0], counts.cumsum()]), pa.types.is_large_list(wanted)
    if kind := _TYPES.get(feature.kinds):
        buffers = [feature.ends, feature.values] if kind == pa.large_binary() else [feature.values]
        values = pa.Array.from_buffers(kind, offsets[-1], [None, *map(pa.py_buffer, buffers)])
    else:
        values, offsets[:] = pa.nulls(0, wanted.value_type if is_list else wanted), 0
    if is_list or counts.max(initial=0) > 1:  # the caller refuses a list where one value is wanted
        return pa.LargeListArray.from_arrays(offsets, values)
    return values if len(values) == len(rows) == length else values.take(pa.array(offsets[:-1], mask=counts == 0))


def _runs(file: File) -> Iterator[_Run]:
    """The file's records, some megabytes at a time."""
    held, records, offset, needed = bytearray(), 0, 0, _RUN_BYTES
    for piece in itertools.chain(_pieces(file), [None]):
        held += piece or b""
        if piece is not None and len(held) < needed:
            continue
        size, rows, features, faults = parse_examples(bytes(held), _MOST_FEATURES)
        named = {name.decode(errors="backslashreplace"): _Feature(*parts) for name, parts in features.items()}
        placed = {records + at: f"{file.name}, record {records + at}: {text}" for at, text in faults.items()}
        yield _Run(size, rows, named, placed)
        del held[:size]
        records, offset, length = records + rows + len(faults), offset + size, record_length(bytes(held[:_FRAME]))
        where, needed = f"{file.name}, record {records} at offset {offset}", max(_RUN_BYTES, length + _FRAME)
        if length < 0 and len(held) >= _FRAME:
            raise FormatError(f"{where}: its length fails its checksum, so the file is damaged or is not TFRecord")
        if length > base.MOST_ROW_BYTES:
            raise FormatError(f"{where}: a row is past the limit of {base.MOST_ROW_BYTES >> 20} MiB")
        if piece is None and held:
            raise FormatError(f"{where}: the file is cut short")


def _pieces(file: File) -> Iterator[bytes | memoryview]:
    """The first record's length may look like any compression's mark, so its checksum is asked first."""
    pieces, start = file.stream(), b""
    while len(start) < 512 and (piece := next(pieces, None)) is not None:
        start += piece
    kind = None if record_length(start) >= 0 else "zlib" if start.startswith(b"x") else compression(start)
    pieces = itertools.chain([start], pieces)
    return base.bounded(decompress(pieces, kind, file.name) if kind else pieces, file)
