"""How a value becomes the bytes of a field, by the field's name."""

import gzip
import io
import json
import operator
import pickle
from collections.abc import Callable
from typing import BinaryIO

from batchline._errors import require
from batchline._formats import images
from batchline._formats.arrays import encode_npy, encode_npz, encode_ten
from batchline._formats.codecs import INTEGERS, PICKLES
from batchline._formats.compression import GZIP_MAGIC
from batchline._formats.structured import decode_json
from batchline._types import Sample


def _plain(value: Sample) -> Sample:
    """NumPy's and torch's numbers and arrays, as Python's."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be stored in it")
    return value.tolist()


def _integer(value: Sample) -> bytes:
    return b"%d" % (int(value) if isinstance(value, str) else operator.index(value))


def _torch(value: Sample) -> bytes:
    file = io.BytesIO()
    require("torch", "torch").save(value, file)
    return file.getvalue()


def _json(value: Sample) -> bytes:
    if not isinstance(value, str):
        return json.dumps(value, default=_plain).encode()
    decode_json(value.encode())  # as in webdataset, text is taken to be JSON already; it must then be readable
    return value.encode()


_ENCODERS: dict[str, Callable[[Sample], bytes]] = {
    **dict.fromkeys(INTEGERS, _integer),
    **dict.fromkeys(("json", "jsn"), _json),
    **dict.fromkeys(("mp", "msg"), lambda value: require("msgpack", "formats").packb(value, default=_plain)),
    **dict.fromkeys(("ten", "tb"), encode_ten),
    **dict.fromkeys(PICKLES, lambda value: pickle.dumps(value, 4)),
    "npy": encode_npy,
    "npz": encode_npz,
    "cbor": lambda value: require("cbor2", "formats").dumps(value),
    "pth": _torch,
}


def encode_field(field: str, value: Sample) -> bytes:
    """Bytes are taken as encoded already. A field that ends in .gz is compressed, unless it is given as gzip data."""
    name = field.lower()
    extension = name.removesuffix(".gz").rpartition(".")[2]
    if isinstance(value, bytes | bytearray | memoryview):
        if (data := bytes(value)).startswith(GZIP_MAGIC):
            return data
    elif extension in _ENCODERS:
        data = _ENCODERS[extension](value)
    elif extension in images.EXTENSIONS:
        data = images.encode_image(value, extension)
    elif isinstance(value, str):
        data = value.encode()
    else:
        raise TypeError(f"it takes bytes or text, not a {type(value).__name__}; try .npy, .json or .cls")
    return _gzipped(data) if f".{name}".endswith(".gz") else data


def gzip_writer(file: BinaryIO) -> gzip.GzipFile:
    """With no name and no date. The header that `gzip.compress` writes varies with Python."""
    return gzip.GzipFile("", "wb", 6, file, mtime=0)


def _gzipped(data: bytes) -> bytes:
    file = io.BytesIO()
    with gzip_writer(file) as compressor:
        compressor.write(data)
    return file.getvalue()
