"""Finding the type and place of the tokens in a file: `.npy`, llm.c, Megatron, or bare."""

import math
import os
import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from batchline._errors import FormatError

_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {(20240520, 1): "u2", (20240801, 7): "u4"}
_LLMC_EVALUATION = 20240522
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "i2", 4: "i4", 5: "i8", 6: "f8", 7: "f4", 8: "u2"}
# Anything reads as bare tokens, so the usual mistakes are told by name.
_NOT_TOKENS = {
    **dict.fromkeys((".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".npz"), "an archive; unpack it first"),
    **dict.fromkeys((".txt", ".json", ".jsonl", ".csv"), "text; tokenize it first"),
    **dict.fromkeys((".pt", ".pth", ".pkl", ".safetensors"), "a saved object; save its tokens with numpy.save"),
    **dict.fromkeys((".parquet", ".arrow"), "a table; read it with Table"),
    ".npy": "not in NumPy's format, which its name promises",
}


class TokenFile(NamedTuple):
    path: str
    size: int
    dtype: np.dtype[Any]
    offset: int
    tokens: int


class _Header(NamedTuple):
    origin: str
    dtype: np.dtype[Any]
    offset: int
    tokens: int


def inspect_tokens(path: str, dtype: np.dtype[Any] | None) -> TokenFile:
    """What a file holds, checked against its size and against the type that the user gave, if any."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        header = _read_header(path, file)
    if header is None:
        dtype = np.dtype("u2") if dtype is None else dtype
        if size % dtype.itemsize:
            raise FormatError(
                f"{path} has {size} bytes, which is not a whole number of {dtype} tokens: "
                "it is cut short, or needs another dtype"
            )
        return TokenFile(path, size, dtype, 0, size // dtype.itemsize)
    if header.dtype.kind not in "iu" or not header.dtype.isnative:
        raise FormatError(f"{path} holds {header.dtype} by {header.origin}, but tokens are little-endian integers")
    if dtype is not None and dtype != header.dtype:
        raise FormatError(f"{path} holds {header.dtype} by {header.origin}, but dtype is {dtype}; leave dtype out")
    expected = header.offset + header.tokens * header.dtype.itemsize
    if size != expected:
        raise FormatError(
            f"{path} should have {expected} bytes for the {header.tokens} {header.dtype} tokens that {header.origin} "
            f"counts, but it has {size}"
        )
    return TokenFile(path, size, header.dtype, header.offset, header.tokens)


def _read_header(path: str, file: BinaryIO) -> _Header | None:
    head = file.read(12)
    stem, suffix = os.path.splitext(path)
    if head.startswith(b"\x93NUMPY"):
        return _npy_header(path, file)
    if head.startswith(_MEGATRON_MAGIC):
        raise FormatError(f"{path} is a Megatron index; give the .bin file beside it")
    if suffix.lower() in _NOT_TOKENS:
        raise FormatError(f"{path} is not a token file: it is {_NOT_TOKENS[suffix.lower()]}")
    return _llmc_header(path, head) or _megatron_header(f"{stem}.idx")


def _npy_header(path: str, file: BinaryIO) -> _Header:
    file.seek(0)
    npy = np.lib.format
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read(file)
    except Exception as error:  # the header is Python source, and its parser raises many kinds
        raise FormatError(f"{path} has a damaged .npy header: {error}") from None
    if fortran_order and sum(size > 1 for size in shape) > 1:
        raise FormatError(f"{path} is stored column by column; save numpy.ascontiguousarray(tokens) instead")
    return _Header("its .npy header", dtype, file.tell(), math.prod(shape))


def _llmc_header(path: str, head: bytes) -> _Header | None:
    magic = int.from_bytes(head[:4], "little")
    if magic == _LLMC_EVALUATION:
        raise FormatError(f"{path} is an llm.c evaluation file, not a stream of tokens")
    if all(magic != known for known, _ in _LLMC_TYPES):
        return None
    if len(head) < 12:
        raise FormatError(f"{path} is cut short in its llm.c header")
    version, count = struct.unpack_from("<II", head, 4)
    if (magic, version) not in _LLMC_TYPES:
        raise FormatError(f"{path} has an llm.c header of the unknown version {version}")
    return _Header("its llm.c header", np.dtype(_LLMC_TYPES[magic, version]), _LLMC_HEADER_BYTES, count)


def _megatron_header(index: str) -> _Header | None:
    if not os.path.isfile(index):
        return None
    with open(index, "rb") as file:
        head = file.read(_MEGATRON_HEADER.size)
        if not _MEGATRON_MAGIC.startswith(head[: len(_MEGATRON_MAGIC)]):
            return None  # some other tool's index
        if len(head) < _MEGATRON_HEADER.size:
            raise FormatError(f"the Megatron index {index} is cut short in its header")
        _, version, code, sequences, documents = _MEGATRON_HEADER.unpack(head)
        if version != 1 or code not in _MEGATRON_TYPES:
            raise FormatError(f"the Megatron index {index} has an unknown version ({version}) or type ({code})")
        # There follow an int32 length for each sequence, an int64 byte offset for each, and an int64 per document.
        if os.fstat(file.fileno()).st_size < len(head) + 12 * sequences + 8 * documents:
            raise FormatError(f"the Megatron index {index} is cut short: it lacks some of its {sequences} sequences")
        dtype, tokens = np.dtype(_MEGATRON_TYPES[code]), 0
        if sequences:
            (length,) = struct.unpack("<i", os.pread(file.fileno(), 4, len(head) + 4 * sequences - 4))
            (offset,) = struct.unpack("<q", os.pread(file.fileno(), 8, len(head) + 12 * sequences - 8))
            tokens = offset // dtype.itemsize + length
    return _Header(f"its index {index}", dtype, 0, tokens)
