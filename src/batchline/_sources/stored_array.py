"""Arrays in HDF5 files and Zarr stores, read chunk by chunk, and how several of them are shuffled together."""

import contextlib
from collections.abc import Sequence
from typing import cast

import numpy as np

from batchline._context.user_code import is_a
from batchline._errors import FormatError, require
from batchline._formats.array_format import SMALL_CHUNK, ArrayFormat
from batchline._formats.array_paths import absolute, split_hdf5, split_query
from batchline._formats.array_reader import ArrayReader
from batchline._formats.mapped_array import MappedArray, map_values
from batchline._formats.protocol import Span
from batchline._io.locations import check_url, is_remote
from batchline._io.remote import pinning
from batchline._io.storage_options import Options, portable
from batchline._sources.batch_column import BatchColumn
from batchline._sources.chunk_store import ChunkStore
from batchline._sources.chunked import ChunkedSource
from batchline._sources.layout import ChunkId, ChunkLayout, Groups
from batchline._types import Indices, Sample

_BUCKETS = {"S3Store": ("s3", "bucket"), "GCSStore": ("gs", "bucket"), "AzureStore": ("az", "container_name")}


class StoredArray(ChunkedSource, BatchColumn):
    """Each chunk has at least `least` rows, as far as whole stored chunks allow."""

    def __init__(self, store: ChunkStore, format: ArrayFormat, least: int = 1) -> None:
        self.format, length, height = format, format.shape[0], format.chunk_rows(least)
        self.name, self.nbytes = format.label, length * format.row_bytes
        starts = np.arange(0, max(length, 1), height)
        rows = np.minimum(height, length - starts)
        spans = np.zeros((len(starts), len(Span._fields)), np.int64)
        spans[:, :4] = np.stack([rows, starts, starts + rows, rows * format.row_bytes], axis=1)
        super().__init__(store, np.zeros_like(starts), spans)

    def _take(self, rows: Indices) -> np.ndarray | list[Sample]:
        return self._with_chunks(cast(ArrayReader, self._reader).take, rows)

    def _open_chunk(self, number: int, pins: contextlib.ExitStack) -> None:
        where = f"rows {self._starts[number]} to {self._starts[number + 1] - 1} of {self.name}"
        try:
            super()._open_chunk(number, pins)
        except FormatError as error:
            raise FormatError(f"cannot read {where}: {error}") from None
        except OSError as error:
            error.add_note(f"while reading {where}")
            raise


def open_array(path: str, options: Options = None) -> StoredArray | MappedArray | np.ndarray:
    check_url(path)
    url = pinning(options)(absolute(path))
    if not (found := split_hdf5(url)):
        require("zarr", "zarr")
        from batchline._formats.zarr_array import ZarrArray

        base, query = split_query(url)
        format: ArrayFormat = (zarr := ZarrArray(base.rstrip("/") + query, options))
        store = ChunkStore([zarr.metadata_url], format, options=options)
    else:
        require("h5py", "hdf5")
        require("isal", "hdf5")
        from batchline._formats.hdf5 import Hdf5Array

        store = ChunkStore([found[0]], format := (hdf5 := Hdf5Array(*found)), options=options)
        with contextlib.closing(store.open(0)) as file:
            hdf5.inspect(file)
        if hdf5.offset is not None and not is_remote(url):
            with open(found[0], "rb") as opened:
                return map_values(opened, hdf5.offset, hdf5.shape, hdf5.members[""].dtype, name=hdf5.label)
    store.scan_all([0], "Finding chunks")
    return StoredArray(store, format)


def open_node(node: Sample) -> StoredArray | MappedArray | np.ndarray:
    """An array or a sparse group that zarr or h5py has open."""
    if is_a(node, "h5py", "Group"):
        return open_array(node.file.filename + node.name)
    store = node.store
    if is_a(store, "zarr.storage", "LocalStore"):
        return open_array(f"{store.root}/{node.path}")
    if is_a(store, "zarr.storage", "MemoryStore") and is_a(node, "zarr", "Array"):
        return np.asarray(node[...])
    if is_a(store, "zarr.storage", "FsspecStore") and not store.fs.storage_options.keys() - {"asynchronous"}:
        return open_array(f"{store.path if '://' in store.path else store.fs.unstrip_protocol(store.path)}/{node.path}")
    if is_a(store, "zarr.storage", "ObjectStore"):
        inner, kind = store.store, type(store.store).__name__
        if kind == "LocalStore":
            return open_array(f"{inner.prefix or ''}/{node.path}")
        if kind == "HTTPStore":
            return open_array(f"{inner.url.rstrip('/')}/{node.path}", {"client_options": inner.client_options})
        if kind in _BUCKETS:
            (scheme, bucket), config = _BUCKETS[kind], dict(inner.config)
            url = "/".join(filter(None, (f"{scheme}://{config.pop(bucket)}", inner.prefix, node.path)))
            extras = {name: getattr(inner, name) for name in ("client_options", "retry_config", "credential_provider")}
            return open_array(url, portable(config | {name: value for name, value in extras.items() if value}))
    raise TypeError(
        f"Arrays cannot reopen this Zarr {type(store).__name__} in a worker. Give the path or URL of a folder, or open "
        "it on zarr.storage.ObjectStore if it needs its own keys"
    )


def lead_of(arrays: Sequence[StoredArray]) -> StoredArray:
    """The array whose chunks a shuffle follows: among the large ones, that with the longest chunks."""
    most = max(array.nbytes for array in arrays)
    return max((array for array in arrays if 8 * array.nbytes >= most), key=lambda array: array.counts[0])


def fitted(array: StoredArray, lead: StoredArray) -> StoredArray:
    """With few chunks for each of the lead's, which are all open together. Only the lead's decide the mixing."""
    least = max(int(lead.counts[0]), SMALL_CHUNK // array.format.row_bytes * (8 * array.nbytes < lead.nbytes))
    return array if array is lead else StoredArray(array.store, array.format, least)


class AlignedLayout(ChunkLayout):
    """Arrays with the same rows."""

    chunked = cached = True

    def __init__(self, arrays: Sequence[StoredArray]) -> None:
        self._arrays, self._lead = arrays, lead_of(arrays)
        self.chunk_bytes = max(sum(array.nbytes for array in arrays) // len(self._lead.counts), 1)

    def __len__(self) -> int:
        return len(self._lead)

    def groups(self) -> Groups:
        return self._lead.groups()

    def cached_chunks(self, indices: Indices) -> list[ChunkId]:
        return [chunk for array in self._arrays for chunk in array.cached_chunks(indices)]
