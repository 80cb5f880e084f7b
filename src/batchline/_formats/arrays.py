"""Fields that hold arrays: `npy`, `npz` and `ten`. A size in a header is checked before any memory is taken for it."""

import functools
import io
import math
import struct
import zipfile
from collections.abc import Mapping
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import torch

MOST_EXPANDED = 2**30
NPY_MAGIC = b"\x93NUMPY"
_MOST_NPY_HEADER = 10_000  # NumPy's own limit
_TEN_MAGIC = b"~TenBin~"
_TEN_TYPES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")


class NpyLayout(NamedTuple):
    header: bytes
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool
    size: int

    def check_size(self, found: int) -> None:
        if found != self.size:
            cause = "it is cut short" if found < self.size else "its header is damaged, or more was written after it"
            raise ValueError(
                f"an array of shape {self.shape} and type {self.dtype} needs {self.size} bytes, found {found}: {cause}"
            )


def npy_layout(data: bytes) -> NpyLayout:
    if not data.startswith(NPY_MAGIC) or len(data) < 12:
        raise ValueError(f"expected a NumPy array, found {len(data)} bytes that start with {data[:12]!r}")
    if not 1 <= data[6] <= 3 or data[7]:
        raise ValueError(f"version {data[6]}.{data[7]} of the npy format is not known")
    start = 10 if data[6] == 1 else 12
    length = int.from_bytes(data[8:start], "little")
    if length > _MOST_NPY_HEADER:
        raise ValueError(f"the array's header has {length} bytes; the limit is {_MOST_NPY_HEADER}")
    if len(data) < start + length:
        raise ValueError(f"the array is cut short at byte {len(data)}, in its header")
    return _parse_npy_header(data[: start + length])


def read_npy_layout(file: BinaryIO) -> NpyLayout:
    file.seek(0)
    return npy_layout(file.read(12 + _MOST_NPY_HEADER))


@functools.lru_cache(4096)
def _parse_npy_header(header: bytes) -> NpyLayout:
    version = header[6], header[7]
    text = header[8:]
    if version == (3, 0):  # version 2 but for UTF-8 in the names of fields, and with no public reader
        escaped = text[4:].decode().encode("ascii", "backslashreplace")
        text = struct.pack("<I", len(escaped)) + escaped
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    try:
        shape, fortran, dtype = read(io.BytesIO(text))
    except Exception as error:  # the header is Python source, and its parser raises many kinds
        raise ValueError(f"the array's header is damaged: {error!s:.200}") from None
    if min(shape, default=0) < 0 or dtype.shape or (not dtype.itemsize and math.prod(shape) > MOST_EXPANDED):
        raise ValueError(f"an array cannot have shape {shape} and type {dtype}")
    return NpyLayout(header, shape, dtype, fortran, len(header) + math.prod(shape) * dtype.itemsize)


def decode_npy(data: bytes, allow_pickle: bool = False) -> np.ndarray:
    header, shape, dtype, fortran, size = layout = npy_layout(data)
    if dtype.hasobject:
        if not allow_pickle:
            raise ValueError("an array of objects is a pickle, which can run any code; it needs allow_pickle=True")
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=True)
    if len(data) != size:
        layout.check_size(len(data))
    return np.ndarray(shape, dtype, data, len(header), None, "F" if fortran else "C").copy("K")


def decode_npz(data: bytes, allow_pickle: bool = False) -> dict[str, np.ndarray | bytes]:
    arrays: dict[str, np.ndarray | bytes] = {}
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


def decode_ten(data: bytes) -> list[np.ndarray]:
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


def encode_ten(value: ArrayLike) -> bytes:
    chunks = []
    for item in value if isinstance(value, list | tuple) else [value]:
        array = np.asarray(item)
        code = array.dtype.str[1:]
        if code not in _TEN_TYPES or array.ndim >= 10:
            raise ValueError(f"it holds integers and floats of up to 9 axes, not {array.dtype} of shape {array.shape}")
        chunks += [struct.pack(f"<8s8s{array.ndim + 1}q", code.encode(), b"", array.ndim, *array.shape)]
        chunks += [array.astype("<" + code, copy=False).tobytes()]
    return b"".join(_TEN_MAGIC + struct.pack("<q", len(chunk)) + chunk + bytes(-len(chunk) % 64) for chunk in chunks)


def encode_npy(value: ArrayLike) -> bytes:
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asarray(value), allow_pickle=False)
    return file.getvalue()


def encode_npz(arrays: Mapping[str, ArrayLike]) -> bytes:
    if not isinstance(arrays, Mapping):
        raise TypeError(f"it takes a dict of arrays by name, not a {type(arrays).__name__}; store one array as .npy")
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), encode_npy(array), zipfile.ZIP_DEFLATED)  # with no date
    return file.getvalue()


def tensor_to_numpy(tensor: "torch.Tensor") -> np.ndarray:
    """From any device. Floats narrower than `float32` are widened, since NumPy lacks most of them."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
