"""WebDataset shards as an indexed dataset."""

import os
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from batchline._errors import EmptyError
from batchline._formats.codecs import Decoder, parse_fields
from batchline._formats.tar.format import Tar
from batchline._io.locations import is_pipe, redact
from batchline._io.parallel import in_parallel
from batchline._io.shard_list import read_stats
from batchline._io.urls import Options, Urls, resolve
from batchline._sources.chunk_store import REQUESTS_AT_ONCE, ChunkStore
from batchline._sources.chunked import ChunkedSource, whole_files
from batchline._sources.dataset import BuiltinDataset
from batchline._sources.protocol import Source
from batchline._types import Batch, Indices, Sample


class Shards(BuiltinDataset):
    """A dataset of the samples in WebDataset tar files, local or remote, which can be read in any order.

    Args:
        urls: A path, URL, folder, glob, brace pattern, `a::b` or JSON shard list, or a list of them.
        fields: Make a sample the tuple of these fields, and not a dict. `"jpg;png"` is the first that is present.
        decode: `True` decodes each field by its extension, but leaves images as bytes. An image spec such as `"rgb8"`,
            `"torchrgb"` or `"pil"` decodes images too. `False` decodes nothing.
        counts: The number of samples in each shard, or one number for all. No shard is then touched until it is read.
        cache_dir: The folder for indices, and for copies of remote and compressed shards. By default it is
            `$BATCHLINE_CACHE`, or else `~/.cache/batchline`.
        cache_size: The most bytes that those copies may take: by default half of the free disk.
        storage_options: Credentials and other settings for remote shards, under the names that obstore uses.
        allow_pickle: Decode pickled fields. A pickle can run any code, so allow it only for data that you trust.
    """

    def __init__(
        self,
        urls: Urls,
        fields: str | Iterable[str] | None = None,
        decode: bool | str = True,
        *,
        counts: ArrayLike | None = None,
        cache_dir: "str | os.PathLike[str] | None" = None,
        cache_size: int | float | None = None,
        storage_options: Options = None,
        allow_pickle: bool = False,
    ) -> None:
        if not isinstance(decode, bool | str):
            raise TypeError(f'decode must be True, False or an image spec such as "rgb8", not {decode!r}')
        choices = None if fields is None else parse_fields(fields)
        decoder = None if decode is False else Decoder(None if decode is True else decode, allow_pickle)
        listed = resolve(urls, storage_options)
        if command := next(filter(is_pipe, listed.urls), None):
            raise ValueError(f"a command gives no random access; read it with Stream.shards: {redact(command)}")
        store = ChunkStore(listed.urls, Tar(choices, decoder), cache_dir, cache_size, storage_options)
        if counts is None:
            counts = _find_counts(store, listed.counts, storage_options)
        chunks = whole_files(_checked_counts(counts, len(listed.urls)))
        self._source = ChunkedSource(store, *chunks, runs_user_code=bool(decode and allow_pickle))
        if not len(self._source):
            raise EmptyError(
                f"there is no sample in {self._shown()}; a sample is regular files, not symbolic links, "
                "with names such as key.jpg and key.cls"
            )

    @property
    def counts(self) -> Indices:
        """The number of samples in each shard."""
        return self._source.counts.view()

    def __len__(self) -> int:
        return len(self._source)

    def __repr__(self) -> str:
        return f"<Shards: {len(self._source)} samples in {self._shown()}>"

    def _shown(self) -> str:
        others = len(self._source.store.urls) - 1
        return self._source.store.name(0) + (f" and {others} more" if others else "")

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Sample]:
        return self._source.read_samples(indices)

    def __getbatch__(self, indices: ArrayLike) -> Batch:
        return self._source.read_batch(indices)

    def _as_source(self) -> Source:
        return self._source


def _find_counts(store: ChunkStore, listed: dict[int, int], options: Options) -> Indices:
    """From a shard list, else from img2dataset's stats, else from the shards themselves."""

    def stats(number: int) -> int:
        found = read_stats(store.address(number), options)
        return -1 if found is None else found

    counts = np.full(len(store.urls), -1, np.int64)
    counts[list(listed)] = list(listed.values())
    if (unknown := np.flatnonzero(counts < 0).tolist()) and (first := stats(unknown[0])) >= 0:
        counts[unknown] = [first, *in_parallel(stats, unknown[1:], REQUESTS_AT_ONCE, "Reading the shards' stats")]
    unknown = np.flatnonzero(counts < 0).tolist()
    counts[unknown] = [scan.spans[0].rows for scan in store.scan_all(unknown, "Indexing shards")]
    return counts


def _checked_counts(counts: ArrayLike, shards: int) -> Indices:
    given = np.asarray(counts)
    if given.dtype.kind not in "iu":
        raise TypeError(f"counts must be integers, not {given.dtype}")
    if given.shape not in ((), (shards,)):
        raise ValueError(f"counts must be one number, or one for each of the {shards} shards, not shape {given.shape}")
    if given.min() < 0 or given.max() >= 2**32:
        raise ValueError(f"counts must lie in 0 … 2**32 - 1, not in {given.min()} … {given.max()}")
    return np.broadcast_to(given, shards).astype(np.int64)
