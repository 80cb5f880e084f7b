"""What the bytes of an MDS column mean. Arrow holds what it has a type for, and the rest is decoded row by row."""

import itertools
import math
import pickle
import struct
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa

from batchline._errors import FormatError, require
from batchline._formats.list_cell import ListCell
from batchline._formats.structured import decode_json
from batchline._formats.table_schema import FAULT
from batchline._types import Sample

_ENCODING = b"batchline.mds"  # in the metadata of a field that is decoded row by row
_NUMBERS = {
    bits + code: f"{kind}{bits}"
    for code, kind in enumerate(("uint", "int", "float"))
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}
_TYPES = {name: pa.from_numpy_dtype(np.dtype(name)) for name in _NUMBERS.values()}
_TYPES |= {"int": pa.int64(), "str": pa.large_string(), **dict.fromkeys(("bytes", "jpeg", "png"), pa.large_binary())}


def field(name: str, encoding: str) -> pa.Field:
    match encoding.split(":"):
        case [plain] if plain in _TYPES:
            return pa.field(name, _TYPES[plain])
        case ["ndarray", dtype, shape] if dtype in _NUMBERS.values():
            return pa.field(name, pa.fixed_shape_tensor(_TYPES[dtype], list(map(int, shape.split(",")))))
    if encoding in _DECODERS:
        return pa.field(name, pa.large_binary(), metadata={_ENCODING: encoding})
    return pa.field(name, pa.large_binary(), metadata={FAULT: f"has the unknown encoding {encoding!r}"})


def width(kind: pa.DataType) -> int:
    """The bytes of one value, or 0 if they vary."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return math.prod(kind.shape) * kind.value_type.byte_width
    return 0 if kind in (pa.large_binary(), pa.large_string()) else kind.byte_width


def decoder(column: pa.Field, allow_pickle: bool) -> Callable[[bytes], Sample] | None:
    encoding = (column.metadata or {}).get(_ENCODING, b"").decode()
    if encoding == "pkl" and not allow_pickle:
        raise FormatError(
            f"column {column.name!r} holds pickles, which can run any code; pass allow_pickle=True if you trust this "
            "data, or leave it out with columns="
        )
    return partial(_decode, column.name, encoding) if encoding else None


def _decode(name: str, encoding: str, data: bytes) -> Sample:
    try:
        return _DECODERS[encoding](data)
    except (ImportError, MemoryError):  # no fault of the row's, so not to be skipped as one
        raise
    except Exception as error:
        raise FormatError(f"cannot decode column {name!r} as {encoding}: {error!r}") from error


def _array(dtype: str | None, data: bytes) -> np.ndarray:
    """A byte for the type unless it is known, one for the number and width of the lengths, those, and the values."""
    at = dtype is None
    shape = np.frombuffer(data, f"<u{2 ** (data[at] & 3)}", data[at] >> 2, at + 1)
    return np.frombuffer(data, dtype or _NUMBERS[data[0]], -1, at + 1 + shape.nbytes).reshape(shape.tolist()).copy()


def _pixels(data: bytes) -> np.ndarray:
    *size, length = struct.unpack_from("<3I", data)
    if math.prod(size) > 8 * len(data):
        raise ValueError(f"{len(data)} bytes cannot hold an image of {size}")
    return np.array(
        require("PIL.Image", "vision").frombytes(data[12 : 12 + length].decode(), size, data[12 + length :])
    )


def _list(item: Callable[[bytes], Sample], at: int, data: bytes) -> ListCell:
    """From offset `at`: a count, the sizes, and the items."""
    sizes = np.frombuffer(data, "<u4", struct.unpack_from("<I", data, at)[0], at + 4)
    ends = list(itertools.accumulate(sizes.tolist(), initial=at + 4 + sizes.nbytes))
    if ends[-1] != len(data):
        raise ValueError(f"its items take {ends[-1]} bytes, and it has {len(data)}")
    return ListCell(item(data[start:stop]) for start, stop in itertools.pairwise(ends))


def _json(data: bytes) -> Sample:
    return ListCell(value) if isinstance(value := decode_json(data), list) else value


_DECODERS: dict[str, Callable[[bytes], Sample]] = {
    "ndarray": partial(_array, None),
    **{f"ndarray:{dtype}": partial(_array, dtype) for dtype in _NUMBERS.values()},
    "str_int": int,
    "str_float": float,
    "str_decimal": float,  # the nearest, as from Parquet
    "json": _json,
    "pkl": pickle.loads,
    "pil": _pixels,
    "list[pil]": partial(_list, _pixels, 4),
    **dict.fromkeys(("list[jpeg]", "list[png]"), partial(_list, bytes, 4)),
    **dict.fromkeys(("jpeg_array", "jpegarray"), partial(_list, bytes, 0)),
}
