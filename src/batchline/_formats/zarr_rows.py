"""Rows of a local Zarr array in a usual layout, without zarr's pipeline, which takes longer than LZ4 or Zstandard."""

import itertools
from collections.abc import Sequence

import numcodecs
import numpy as np
from zarr.core.metadata import ArrayMetadata, ArrayV2Metadata

from batchline._formats.zarr_files import ZarrFiles
from batchline._types import Sample

_CODECS = {"blosc", "zstd", "gzip", "crc32c"}  # of Zarr 3, which numcodecs undoes with no settings
_LITTLE_ENDIAN = ({"name": "bytes"}, {"name": "bytes", "configuration": {"endian": "little"}})
_ABSENT = 2**64 - 1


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

    result = np.empty((stop - start, *row_shape), dtype)
    for file, tops in itertools.groupby(range(start - start % height, stop, height), lambda top: top // file_rows):
        key = f"{member}/{metadata.encode_chunk_key((file, *[0] * len(row_shape)))}".lstrip("/")
        index = None
        if shard and index_codecs is not None:
            size = 16 * (file_rows // height) + 4 * len(index_codecs)
            at_start = shard.to_dict()["configuration"]["index_location"] == "start"
            content = files.read(key, slice(0, size) if at_start else slice(-size, None))
            if content is None:
                return None
            index = _decoded(content, index_codecs).view("<u8").reshape(file_rows // height, 2)
        for top in tops:
            part = slice(None)
            if index is not None:
                offset, size = index[top % file_rows // height].tolist()
                part = slice(offset, offset + size)
            if part.start == _ABSENT or (content := files.read(key, part)) is None:
                return None
            chunk = _decoded(content, codecs).view(dtype).reshape(height, *row_shape)[max(start - top, 0) : stop - top]
            result[max(top - start, 0) :][: len(chunk)] = chunk
    return result


def _decoders(chain: Sequence[Sample]) -> list[numcodecs.abc.Codec] | None:
    first, *others = (codec.to_dict() for codec in chain)
    if first not in _LITTLE_ENDIAN or not all(other["name"] in _CODECS for other in others):
        return None
    return [numcodecs.get_codec({"id": other["name"]}) for other in others]


def _decoded(content: bytes, codecs: list[numcodecs.abc.Codec]) -> np.ndarray:
    for codec in reversed(codecs):
        content = codec.decode(content)
    return np.frombuffer(content, np.uint8)
