"""Finding the type and place of the tokens in a file: `.npy`, llm.c, Megatron, or bare."""

import math
import os
import re
import struct
from typing import BinaryIO, NamedTuple

import numpy as np

from batchline._errors import FormatError
from batchline._formats.arrays import NPY_MAGIC, read_npy_layout

_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {(20240520, 1): "u2", (20240801, 7): "u4"}
_LLMC_EVALUATION = 20240522
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "i2", 4: "i4", 5: "i8", 6: "f8", 7: "f4", 8: "u2"}
_ARCHIVE = "an archive; unpack it first"
_SAVED_OBJECT = "a saved object; save its tokens with numpy.save"
_TABLE = "a table; read it with Table"
# Anything reads as bare tokens, so the usual mistakes are told by name, or by a start too long to occur by chance.
_OTHER_SUFFIXES = {
    **dict.fromkeys((".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".npz"), _ARCHIVE),
    **dict.fromkeys((".txt", ".json", ".jsonl", ".csv"), "text; tokenize it first"),
    **dict.fromkeys((".pt", ".pth", ".pkl", ".safetensors"), _SAVED_OBJECT),
    **dict.fromkeys((".parquet", ".arrow"), _TABLE),
}
_OTHER_STARTS = {
    rb"\x1f\x8b\x08[\0\x08]....[\0\x02\x04][\0\x03\xff]|BZh[1-9]1AY&SY|\xfd7zXZ\0": _ARCHIVE,
    rb"\x28\xb5\x2f\xfd|.{257}ustar[\0 ]": _ARCHIVE,
    rb"PK\x03\x04.\0..[\0\x08]\0": "a zip archive, as torch.save writes; save its tokens with numpy.save",
    rb"\x80[\x04\5]\x95....\0{4}[\x8c\](}]|...\0{5}\{\"\w|\x89HDF\r\n\x1a\n|GGUF[\x01-\x09]\0\0\0": _SAVED_OBJECT,
    rb"PAR1\x15|ARROW1\0\0": _TABLE,
    rb"LITPKDS": "litgpt's packed format, which has a header of its own; save its tokens with numpy.save",
    rb"MMIDIDX\0\0|TNTIDX\0\0": "an index; give the .bin file beside it",
    rb".{6,12}\{'descr': ": "a .npy file whose first bytes are damaged",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with git lfs pull",
}


class TokenFile(NamedTuple):
    path: str
    size: int
    dtype: np.dtype
    offset: int
    tokens: int


class _Header(NamedTuple):
    origin: str
    dtype: np.dtype
    offset: int
    tokens: int


def inspect_tokens(path: str, dtype: np.dtype | None) -> TokenFile:
    """What a file holds, checked against its size and against the type that the user gave, if any."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        header = _read_header(path, file)
    if header is None:
        dtype = _default_type(path) if dtype is None else dtype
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


def _default_type(path: str) -> np.dtype:
    """nanoGPT's, unless something says that another tool wrote the file."""
    stem, suffix = os.path.splitext(path)
    advice = 'if it holds bare tokens, give their type, as in dtype="uint32"'
    if suffix.lower() == ".npy":
        raise FormatError(f"{path} has no .npy header, like the files of Dolma and OLMo; {advice}")
    for index in (f"{stem}.idx", f"{path}.idx", f"{path}.index"):
        if os.path.isfile(index):
            raise FormatError(f"{path} has the index {index}, which is damaged or is not Megatron's; {advice}")
    return np.dtype("u2")


def _read_header(path: str, file: BinaryIO) -> _Header | None:
    head = file.read(_LLMC_HEADER_BYTES)
    stem, suffix = os.path.splitext(path)
    if head and NPY_MAGIC.startswith(head[: len(NPY_MAGIC)]) and len(head) > 2:
        return _npy_header(path, file)
    if other := _OTHER_SUFFIXES.get(suffix.lower()) or _other_format(path, head):
        raise FormatError(f"{path} is not a token file: it is {other}")
    return _llmc_header(path, head) or _megatron_header(f"{stem}.idx")


def _other_format(path: str, head: bytes) -> str | None:
    folder, name = os.path.split(path)
    if re.fullmatch(r"chunk-\d+-\d+\.bin", name) and os.path.isfile(os.path.join(folder, "index.json")):
        return "a chunk of litdata, which has a header of its own; save its tokens with numpy.save"
    return next((kind for start, kind in _OTHER_STARTS.items() if re.match(start, head, re.DOTALL)), None)


def _npy_header(path: str, file: BinaryIO) -> _Header:
    try:
        header, shape, dtype, fortran, _ = read_npy_layout(file)
    except ValueError as error:
        raise FormatError(f"{path} is not a valid .npy file: {error}") from None
    if fortran and sum(size > 1 for size in shape) > 1:
        raise FormatError(f"{path} is stored column by column; save numpy.ascontiguousarray(tokens) instead")
    return _Header("its .npy header", dtype, len(header), math.prod(shape))


def _llmc_header(path: str, head: bytes) -> _Header | None:
    magic = int.from_bytes(head[:4], "little")
    if magic == _LLMC_EVALUATION:
        raise FormatError(f"{path} is an llm.c evaluation file, not a stream of tokens")
    if all(magic != known for known, _ in _LLMC_TYPES):
        # Its forks, its checkpoints and a damaged header all have a few numbers, and then zeros to the end.
        if head[256:] == bytes(_LLMC_HEADER_BYTES - 256) and _is_like_llmc(path, head):
            raise FormatError(f"{path} has a header like llm.c's, but with the unknown magic number {magic}")
        return None
    if len(head) < 12:
        raise FormatError(f"{path} is cut short in its llm.c header")
    version, count = struct.unpack_from("<II", head, 4)
    if (magic, version) not in _LLMC_TYPES:
        raise FormatError(f"{path} has an llm.c header of the unknown version {version}")
    return _Header("its llm.c header", np.dtype(_LLMC_TYPES[magic, version]), _LLMC_HEADER_BYTES, count)


def _is_like_llmc(path: str, head: bytes) -> bool:
    """Whether it opens with a date and a version, or counts the tokens that follow: padded tokens do neither."""
    after = os.path.getsize(path) - _LLMC_HEADER_BYTES
    return any(
        (20200101 <= magic <= 20991231 and version < 100) or (count and after in (2 * count, 4 * count) and not rest)
        for magic, version, count, rest in (struct.unpack_from("<4I", head), struct.unpack_from(">4I", head))
    )


def _megatron_header(index: str) -> _Header | None:
    if not os.path.isfile(index):
        return None
    with open(index, "rb") as file:
        head = file.read(_MEGATRON_HEADER.size)
        if not _MEGATRON_MAGIC.startswith(head[: len(_MEGATRON_MAGIC)]):
            return None
        if len(head) < _MEGATRON_HEADER.size:
            raise FormatError(f"the Megatron index {index} is cut short in its header")
        _, version, code, sequences, documents = _MEGATRON_HEADER.unpack(head)
        if version != 1 or code not in _MEGATRON_TYPES:
            raise FormatError(f"the Megatron index {index} has an unknown version ({version}) or type ({code})")
        # There follow an int32 length for each sequence, an int64 byte offset for each, and an int64 per document.
        size, expected = os.fstat(file.fileno()).st_size, len(head) + 12 * sequences + 8 * documents
        if size not in (expected, expected + sequences):  # a multimodal one ends with a byte for each sequence
            raise FormatError(
                f"the Megatron index {index} {'is cut short' if size < expected else 'has bytes left over'}, or is "
                f"another tool's, such as fairseq's: its header calls for {expected} bytes, but it has {size}"
            )
        dtype, tokens = np.dtype(_MEGATRON_TYPES[code]), 0
        if sequences:
            (length,) = struct.unpack("<i", os.pread(file.fileno(), 4, len(head) + 4 * sequences - 4))
            (offset,) = struct.unpack("<q", os.pread(file.fileno(), 8, len(head) + 12 * sequences - 8))
            tokens = offset // dtype.itemsize + length
    return _Header(f"its index {index}", dtype, 0, tokens)
