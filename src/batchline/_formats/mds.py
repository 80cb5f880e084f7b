"""Mosaic's MDS. A chunk is a shard: a count, the offsets of the samples, their columns in JSON, and the samples."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from batchline._errors import FormatError
from batchline._formats import mds_encodings as encodings
from batchline._formats import table_format as base
from batchline._formats.table_format import ChunkPlace, File, ListedFile, Rows, Span, TableScan
from batchline._types import Indices, Sample


class Mds(base.TableFormat):
    name = "MDS"

    def scan(self, file: File) -> TableScan:
        """Only for a shard that is named without its index."""
        offsets, settings, _ = _read_shard(file, whole=False)
        with _parsing(file.name):
            return _scan(settings, len(offsets) - 1, int(offsets[-1]))

    def list_files(self, document: Mapping[str, Sample], name: str) -> list[ListedFile] | None:
        files = []
        for shard in document.get("shards", ()):
            if shard.get("format") != "mds":
                return None
            raw, stored = shard["raw_data"], shard["zip_data"] or shard["raw_data"]
            paths = [os.path.join(os.path.dirname(name), each["basename"]) for each in (stored, raw)]
            if not os.path.exists(paths[0]) and os.path.exists(paths[1]):  # as Mosaic's reader leaves its local copy
                stored = raw
            scan = _scan(shard, int(shard["samples"]), int(raw["bytes"]))
            files.append(ListedFile(stored["basename"], scan, int(stored["bytes"])))
        return files or None

    def read(self, place: ChunkPlace, schema: pa.Schema) -> Rows:
        offsets, settings, data = _read_shard(place.file, whole=True)
        with _parsing(place.file.name):
            own = _scan(settings, 0, 0).schema
        widths = [encodings.width(column.type) for column in own]
        bounds, sound = _find_values(np.frombuffer(data, np.uint8), offsets, widths)
        faults = dict.fromkeys(np.flatnonzero(~sound).tolist(), "its values do not add up to its size")
        columns = {}
        for at, column in enumerate(own):
            if column.name in schema.names:
                if (column.metadata or {}) != (schema.field(column.name).metadata or {}):
                    raise FormatError(f"column {column.name!r} of {place.file.name} is not encoded as in other shards")
                columns[column.name] = _take(data, bounds[sound, at : at + 2], column.type)
        table, rows = pa.table(columns), np.flatnonzero(sound)
        for name in [column.name for column in own if column.name in columns and column.type == pa.large_string()]:
            faults.update({int(rows[at]): f"column {name!r} is not UTF-8" for at in _bad_text(columns[name])})
        if len(table) + len(faults) > len(sound):
            table = table.filter(~np.isin(rows, list(faults)))
        return Rows(table, {row: f"{place.file.name}, row {row}: {text}" for row, text in faults.items()})

    def decoder(self, column: pa.Field) -> Callable[[bytes], Sample] | None:
        return encodings.decoder(column, self.allow_pickle)


def _scan(settings: Mapping[str, Sample], rows: int, size: int) -> TableScan:
    if settings["version"] != 2 or not (0 <= rows < 2**30 and 0 <= size < 2**32):
        raise ValueError(f"expected version 2 and under 4 GiB, found {settings['version']!r} and {size} bytes")
    columns = list(map(encodings.field, settings["column_names"], settings["column_encodings"]))
    if [encodings.width(column.type) or None for column in columns] != settings["column_sizes"] or not columns:
        raise ValueError("the columns' sizes do not suit their encodings")
    return TableScan(pa.schema(columns), [Span(rows, size=size)])


@contextlib.contextmanager
def _parsing(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise FormatError(f"{name} is damaged, or is not MDS: its header cannot be read ({error!r})") from None


def _read_shard(file: File, whole: bool) -> tuple[Indices, Mapping[str, Sample], bytearray]:
    """The offsets, the settings, and as much of the shard as was needed."""
    data, pieces = bytearray(), base.bounded(_pieces(file), file)

    def need(size: int) -> None:
        while len(data) < size and (piece := next(pieces, None)) is not None:
            data.extend(piece)
        if len(data) < size:
            raise FormatError(f"{file.name} is cut short, or is not MDS: it has {len(data)} bytes of at least {size}")

    need(4)
    need(end := 8 + 4 * int.from_bytes(data[:4], "little"))
    offsets = np.frombuffer(data[4:end], "<u4").astype(np.int64)
    if (disorder := np.diff(offsets, prepend=end) < 0).any():
        raise FormatError(f"{file.name} is damaged, or is not MDS: row {disorder.argmax()} has a wrong offset")
    need(int(offsets[-1 if whole else 0]))
    if whole and (len(data) > offsets[-1] or any(map(len, pieces))):  # which also checks the compression's end
        raise FormatError(f"{file.name} is damaged: it goes on after its last row")
    with _parsing(file.name):
        return offsets, json.loads(data[end : offsets[0]]), data


def _pieces(file: File) -> Iterator[bytes | memoryview]:
    """The name tells the compression: Brotli and Snappy have no mark, and a count may look like one."""
    if file.name.endswith(".br"):
        stream = pa.input_stream(pa.py_buffer(b"".join(file.stream())), "brotli")
        return iter(lambda: stream.read(2**20), b"")
    if file.name.endswith(".snappy"):
        packed = b"".join(file.stream())
        digits = next((at + 1 for at, byte in enumerate(packed[:5]) if byte < 128), 0)  # of the size, in base 128
        size = sum((byte & 127) << 7 * at for at, byte in enumerate(packed[:digits]))
        return iter([pa.decompress(packed, min(size, 22 * len(packed)), "snappy", asbytes=True)])  # its best ratio
    return file.stream() if file.name.endswith(".mds") else base.unpacked(file)[1]


def _find_values(data: np.ndarray, offsets: Indices, widths: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Where each row's values start and end, and which rows are sound. A row opens with the sizes that vary."""
    varying = [at for at, width in enumerate(widths) if not width]
    sound = np.diff(offsets) >= 4 * len(varying) + sum(widths)
    starts = offsets[:-1][sound, None]
    sizes = np.tile(np.array([4 * len(varying), *widths], np.int64), (len(starts), 1))
    sizes[:, 1:][:, varying] = data[starts + np.arange(4 * len(varying))].view("<u4")
    bounds = np.zeros((len(sound), len(widths) + 1), np.int64)
    bounds[sound] = starts + sizes.cumsum(axis=1)
    return bounds, bounds[:, -1] == offsets[1:]


def _take(data: bytearray, bounds: np.ndarray, kind: pa.DataType) -> pa.Array:
    """Copies one column together. The shard is seen as strings, of which every second one is wanted."""
    buffers = [None, pa.py_buffer(np.append(bounds, len(data))), pa.py_buffer(data)]
    values = pa.Array.from_buffers(pa.large_binary(), bounds.size, buffers).take(np.arange(0, bounds.size, 2))
    if not encodings.width(kind):
        return values.view(kind)
    if not isinstance(kind, pa.FixedShapeTensorType):
        return pa.Array.from_buffers(kind, len(values), [None, values.buffers()[2]])
    size = kind.storage_type.list_size
    flat = pa.Array.from_buffers(kind.value_type, len(values) * size, [None, values.buffers()[2]])
    return kind.wrap_array(pa.FixedSizeListArray.from_arrays(flat, size))


def _bad_text(column: pa.Array) -> list[int]:
    with contextlib.suppress(pa.ArrowInvalid):
        column.validate(full=True)
        return []
    texts = column.view(pa.large_binary()).to_pylist()
    return [at for at, text in enumerate(texts) if text.decode(errors="ignore").encode() != text]
