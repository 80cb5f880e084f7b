"""Rows of a local Zarr array in a usual layout, without zarr's pipeline, which takes longer than LZ4 or Zstandard."""

import itertools
import struct
from collections.abc import Sequence

import numcodecs
import numpy as np
from zarr.core.metadata import ArrayMetadata, ArrayV2Metadata

from batchline._formats.zarr_files import ZarrFiles
from batchline._types import Sample

_CODECS = {"blosc", "zstd", "gzip", "crc32c"}  # of Zarr 3, which numcodecs undoes with no settings
_LITTLE_ENDIAN = ({"name": "bytes"}, {"name": "bytes", "configuration": {"endian": "little"}})
_ABSENT = 2**64 - 1
_BLOSC_SIZES = struct.Struct("<4xI4xI")


def read_rows(files: ZarrFiles, member: str, metadata: ArrayMetadata, start: int, stop: int) -> np.ndarray | None:
    """`None` for any other layout, and where a chunk was never written. Damage raises an error of any kind."""
    dtype, shard, index_codecs = metadata.dtype.to_native_dtype(), None, None
    if isinstance(metadata, ArrayV2Metadata):
        plain = not metadata.filters and (metadata.order == "C" or metadata.ndim == 1)
        codecs = [metadata.compressor] * (metadata.compressor is not None) if plain else None
    else:
        dtype, chain = dtype.newbyteorder("<"), metadata.codecs
        if metadata.shards:
            shard = chain[0]
            chain, index_codecs = shard.codecs, _decoders(shard.index_codecs)
        codecs = None if shard and index_codecs is None else _decoders(chain)
    (height, *row_shape), (file_rows, *file_shape) = metadata.chunks, metadata.shards or metadata.chunks
    if codecs is None or dtype.kind not in "iufc" or not row_shape == file_shape == list(metadata.shape[1:]):
        return None

    first = start - start % height
    chunks = np.empty((-((first - stop) // height), height, *row_shape), dtype)
    places = iter(chunks)
    for file, tops in itertools.groupby(range(first, stop, height), lambda top: top // file_rows):
        key = f"{member}/{metadata.encode_chunk_key((file, *[0] * len(row_shape)))}".lstrip("/")
        stored: Sequence[bytes | memoryview | None]
        if shard and index_codecs is not None:
            size = 16 * (file_rows // height) + 4 * len(index_codecs)
            at_start = shard.to_dict()["configuration"]["index_location"] == "start"
            if (content := files.read(key, slice(0, size) if at_start else slice(-size, None))) is None:
                return None
            index = np.frombuffer(_decoded(content, index_codecs), "<u8").reshape(file_rows // height, 2)
            stored = _read_ranges(files, key, index[[top % file_rows // height for top in tops]].tolist())
        else:
            stored = [files.read(key, slice(None))]
        for packed in stored:
            if packed is None:
                return None
            _decode_into(next(places), packed, codecs)
    return chunks.reshape(-1, *row_shape)[start - first : stop - first]


def _read_ranges(files: ZarrFiles, key: str, ranges: list[list[int]]) -> Sequence[bytes | memoryview | None]:
    """Each is an offset and a size. Those that lie close together take one read."""
    low, high = min(offset for offset, _ in ranges), max(offset + size for offset, size in ranges)
    if high >= _ABSENT:
        return [None]
    if high - low > 2 * sum(size for _, size in ranges):
        return [files.read(key, slice(offset, offset + size)) for offset, size in ranges]
    if (content := files.read(key, slice(low, high))) is None:
        return [None]
    return [memoryview(content)[offset - low :][:size] for offset, size in ranges]


def _decode_into(chunk: np.ndarray, packed: bytes | memoryview, codecs: list[numcodecs.abc.Codec]) -> None:
    if codecs and isinstance(codecs[0], numcodecs.Blosc):
        packed = _decoded(packed, codecs[1:])
        # Its header has both sizes. Blosc trusts the one, and would leave the rest of a longer chunk unwritten.
        if _BLOSC_SIZES.unpack_from(packed) != (chunk.nbytes, len(packed)):
            raise ValueError("the sizes in Blosc's header are wrong")
        codecs[0].decode(packed, chunk)
    else:
        chunk[...] = np.frombuffer(_decoded(packed, codecs), chunk.dtype).reshape(chunk.shape)


def _decoders(chain: Sequence[Sample]) -> list[numcodecs.abc.Codec] | None:
    first, *others = (codec.to_dict() for codec in chain)
    if first not in _LITTLE_ENDIAN or not all(other["name"] in _CODECS for other in others):
        return None
    return [numcodecs.get_codec({"id": other["name"]}) for other in others]


def _decoded(content: bytes | memoryview, codecs: list[numcodecs.abc.Codec]) -> bytes | memoryview:
    for codec in reversed(codecs):
        content = codec.decode(content)
    return content
