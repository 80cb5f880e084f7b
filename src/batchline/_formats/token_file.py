"""Finding the type and place of the tokens in a file: `.npy`, llm.c, Megatron, or bare."""

import contextlib
import math
import os
import re
import struct
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.lib.format import MAGIC_PREFIX
from numpy.typing import DTypeLike

from batchline._errors import FormatError
from batchline._formats.megatron import MegatronIndex, read_index_header
from batchline._io.file import File, LocalFile

# Opens a file beside a token file, by its name, or gives `None` if it is not there.
OpenBeside: TypeAlias = Callable[[str], File | None]

TOKEN_SUFFIXES = (".bin", ".npy")
_HEAD_BYTES = 2**14  # holds any header
_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {(20240520, 1): "u2", (20240801, 7): "u4"}
_LLMC_EVALUATION = 20240522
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
    megatron: MegatronIndex | None = None


class _Header(NamedTuple):
    origin: str
    dtype: np.dtype
    offset: int
    tokens: int
    megatron: MegatronIndex | None = None


def token_type(dtype: DTypeLike) -> np.dtype:
    result = np.dtype(dtype)
    if result.kind not in "iu" or not result.isnative:
        raise ValueError(f"dtype must be a little-endian integer type, not {result}")
    return result


def check_one_type(files: list[TokenFile], advice: str) -> None:
    for file in files:
        if file.dtype != files[0].dtype:
            raise FormatError(
                f"{file.path} reads as {file.dtype}, but {files[0].path} as {files[0].dtype}; give dtype if one of "
                f"them has no header, or {advice}"
            )


def open_local(path: str) -> File | None:
    return LocalFile(path, path) if os.path.isfile(path) else None


def inspect_tokens(file: File, dtype: np.dtype | None, beside: OpenBeside = open_local) -> TokenFile:
    """What a file holds, checked against its size and against the type that the user gave, if any. It is closed."""
    with contextlib.closing(file):
        path, size = file.name, file.size()
        head = file.read(0, _HEAD_BYTES)
    if (header := _read_header(path, size, head, beside)) is None:
        dtype = _default_type(path, beside) if dtype is None else dtype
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
    return TokenFile(path, size, header.dtype, header.offset, header.tokens, header.megatron)


def _default_type(path: str, beside: OpenBeside) -> np.dtype:
    """nanoGPT's, unless something says that another tool wrote the file."""
    stem, suffix = os.path.splitext(path)
    advice = 'if it holds bare tokens, give their type, as in dtype="uint32"'
    if suffix.lower() == ".npy":
        raise FormatError(f"{path} has no .npy header, like the files of Dolma and OLMo; {advice}")
    for index in (f"{stem}.idx", f"{path}.idx", f"{path}.index"):
        if _exists(beside(index)):
            raise FormatError(f"{path} has the index {index}, which is damaged or is not Megatron's; {advice}")
    return np.dtype("u2")


def _read_header(path: str, size: int, head: bytes, beside: OpenBeside) -> _Header | None:
    stem, suffix = os.path.splitext(path)
    if head and MAGIC_PREFIX.startswith(head[: len(MAGIC_PREFIX)]) and len(head) > 2:
        return _npy_header(path, head)
    if other := _OTHER_SUFFIXES.get(suffix.lower()) or _other_format(path, head, beside):
        raise FormatError(f"{path} is not a token file: it is {other}")
    return _llmc_header(path, size, head[:_LLMC_HEADER_BYTES]) or _megatron_header(beside(f"{stem}.idx"))


def _other_format(path: str, head: bytes, beside: OpenBeside) -> str | None:
    folder, name = os.path.split(path)
    if re.fullmatch(r"chunk-\d+-\d+\.bin", name) and _exists(beside(os.path.join(folder, "index.json"))):
        return "a chunk of litdata, which has a header of its own; save its tokens with numpy.save"
    return next((kind for start, kind in _OTHER_STARTS.items() if re.match(start, head, re.DOTALL)), None)


def _npy_header(path: str, head: bytes) -> _Header:
    from batchline._formats.arrays import npy_layout  # which imports zipfile

    try:
        header, shape, dtype, fortran, _ = npy_layout(head)
    except ValueError as error:
        raise FormatError(f"{path} is not a valid .npy file: {error}") from None
    if fortran and sum(size > 1 for size in shape) > 1:
        raise FormatError(f"{path} is stored column by column; save numpy.ascontiguousarray(tokens) instead")
    return _Header("its .npy header", dtype, len(header), math.prod(shape))


def _llmc_header(path: str, size: int, head: bytes) -> _Header | None:
    magic = int.from_bytes(head[:4], "little")
    if magic == _LLMC_EVALUATION:
        raise FormatError(f"{path} is an llm.c evaluation file, not a stream of tokens")
    if all(magic != known for known, _ in _LLMC_TYPES):
        # Its forks, its checkpoints and a damaged header all have a few numbers, and then zeros to the end.
        if head[256:] == bytes(_LLMC_HEADER_BYTES - 256) and _is_like_llmc(size, head):
            raise FormatError(f"{path} has a header like llm.c's, but with the unknown magic number {magic}")
        return None
    if len(head) < 12:
        raise FormatError(f"{path} is cut short in its llm.c header")
    version, count = struct.unpack_from("<II", head, 4)
    if (magic, version) not in _LLMC_TYPES:
        raise FormatError(f"{path} has an llm.c header of the unknown version {version}")
    return _Header("its llm.c header", np.dtype(_LLMC_TYPES[magic, version]), _LLMC_HEADER_BYTES, count)


def _is_like_llmc(size: int, head: bytes) -> bool:
    """Whether it opens with a date and a version, or counts the tokens that follow: padded tokens do neither."""
    after = size - _LLMC_HEADER_BYTES
    return any(
        (20200101 <= magic <= 20991231 and version < 100) or (count and after in (2 * count, 4 * count) and not rest)
        for magic, version, count, rest in (struct.unpack_from("<4I", head), struct.unpack_from(">4I", head))
    )


def _megatron_header(file: File | None) -> _Header | None:
    if file is None:
        return None
    with contextlib.closing(file):
        index = read_index_header(file)
    return index and _Header(f"its index {file.name}", index.dtype, 0, index.tokens, index)


def _exists(file: File | None) -> bool:
    if file is not None:
        file.close()
    return file is not None
