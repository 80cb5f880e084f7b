"""Fields that hold arrays: `npy`, `npz` and `ten`. A size in a header is checked before any memory is taken for it."""

import functools
import io
import math
import struct
import zipfile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MOST_EXPANDED = 2**30
_MOST_NPY_HEADER = 10_000  # NumPy's own limit
_TEN_MAGIC = b"~TenBin~"
_TEN_TYPES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")


class NpyLayout(NamedTuple):
    header: bytes
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool
    size: int


def npy_layout(data: bytes) -> NpyLayout:
    if not data.startswith(b"\x93NUMPY") or len(data) < 12:
        raise ValueError(f"expected a NumPy array, found {len(data)} bytes that start with {data[:12]!r}")
    start = 10 if data[6] == 1 else 12
    length = int.from_bytes(data[8:start], "little")
    if length > _MOST_NPY_HEADER:
        raise ValueError(f"the array's header has {length} bytes; the limit is {_MOST_NPY_HEADER}")
    return _parse_npy_header(data[: start + length])


@functools.lru_cache(4096)
def _parse_npy_header(header: bytes) -> NpyLayout:
    version = header[6], header[7]
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"version {version[0]}.{version[1]} of the npy format is not known")
    text = header[8:]
    if version == (3, 0):  # version 2 but for UTF-8 in the names of fields, and with no public reader
        escaped = text[4:].decode().encode("ascii", "backslashreplace")
        text = struct.pack("<I", len(escaped)) + escaped
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read(io.BytesIO(text))
    if min(shape, default=0) < 0 or dtype.shape or (not dtype.itemsize and math.prod(shape) > MOST_EXPANDED):
        raise ValueError(f"an array cannot have shape {shape} and type {dtype}")
    return NpyLayout(header, shape, dtype, fortran, len(header) + math.prod(shape) * dtype.itemsize)


def decode_npy(data: bytes, allow_pickle: bool = False) -> NDArray[Any]:
    header, shape, dtype, fortran, size = npy_layout(data)
    if dtype.hasobject:
        if not allow_pickle:
            raise ValueError("an array of objects is a pickle, which can run any code; it needs allow_pickle=True")
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=True)
    if len(data) < size:
        raise ValueError(f"an array of shape {shape} and type {dtype} needs {size} bytes, found {len(data)}")
    return np.ndarray(shape, dtype, data, len(header), None, "F" if fortran else "C").copy("K")


def decode_npz(data: bytes, allow_pickle: bool = False) -> dict[str, Any]:
    arrays = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        if (size := sum(member.file_size for member in members)) > max(MOST_EXPANDED, len(data)):
            raise ValueError(f"it expands to {size} bytes; the limit is {MOST_EXPANDED >> 30} GiB")
        for member in members:
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{member.filename!r} is compressed in a way that NumPy does not write")
            with archive.open(member) as file:
                content = file.read(member.file_size)
            name = member.filename.removesuffix(".npy")
            arrays[name] = content if name == member.filename else decode_npy(content, allow_pickle)
    return arrays


def decode_ten(data: bytes) -> list[NDArray[Any]]:
    arrays = []
    order = ">" if data[8:12] == bytes(4) else "<"  # a header's length is small, and never 0
    offset = 0
    while offset < len(data):
        header, after = _ten_chunk(data, offset, order)
        code = bytes(header[:8]).rstrip(b"\0").decode("latin-1")
        rank = struct.unpack_from(f"{order}q", header, 16)[0] if len(header) >= 24 else -1
        if code not in _TEN_TYPES or not 0 <= rank < 10 or len(header) < 24 + 8 * rank:
            raise ValueError(f"the tensor header at byte {offset} has type {code!r}, rank {rank}, {len(header)} bytes")
        shape = struct.unpack_from(f"{order}{rank}q", header, 24)
        values, after = _ten_chunk(data, after, order)
        if min(shape, default=0) < 0 or math.prod(shape) * int(code[1]) != len(values):
            raise ValueError(f"the {code} tensor at byte {offset} has shape {shape}, but {len(values)} bytes")
        arrays.append(np.frombuffer(values, order + code).astype(code).reshape(shape))
        offset = after
    return arrays


def _ten_chunk(data: bytes, offset: int, order: str) -> tuple[memoryview, int]:
    """A chunk's payload, and where the next chunk starts."""
    start = offset + 16
    if data[offset : offset + 8] != _TEN_MAGIC or len(data) < start:
        raise ValueError(f"expected a tensor chunk at byte {offset}, found {data[offset:start]!r}")
    (length,) = struct.unpack_from(f"{order}q", data, offset + 8)
    if not 0 <= length <= len(data) - start:
        raise ValueError(f"the tensor chunk at byte {offset} claims {length} bytes, but {len(data) - start} are left")
    return memoryview(data)[start : start + length], start + -(-length // 64) * 64


def encode_ten(value: Any) -> bytes:
    chunks = []
    for item in value if isinstance(value, list | tuple) else [value]:
        array = np.asarray(item)
        code = array.dtype.str[1:]
        if code not in _TEN_TYPES or array.ndim >= 10:
            raise ValueError(f"it holds integers and floats of up to 9 axes, not {array.dtype} of shape {array.shape}")
        chunks += [struct.pack(f"<8s8s{array.ndim + 1}q", code.encode(), b"", array.ndim, *array.shape)]
        chunks += [array.astype("<" + code, copy=False).tobytes()]
    return b"".join(_TEN_MAGIC + struct.pack("<q", len(chunk)) + chunk + bytes(-len(chunk) % 64) for chunk in chunks)


def encode_npy(value: Any) -> bytes:
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asarray(value), allow_pickle=False)
    return file.getvalue()


def encode_npz(arrays: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), encode_npy(array), zipfile.ZIP_DEFLATED)  # with no date
    return file.getvalue()
