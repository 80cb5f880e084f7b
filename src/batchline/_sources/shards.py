"""WebDataset shards as an indexed dataset."""

import operator
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from batchline._collate.default import collate, collate_at
from batchline._collate.tensors import one_kind
from batchline._errors import EmptyError, integer
from batchline._formats.codecs import Decoder, missing_field, parse_fields
from batchline._io.folders import cache_root
from batchline._io.locations import is_pipe, redact
from batchline._io.urls import Options, Urls, resolve
from batchline._native.tar import Unreadable
from batchline._sources.dataset import BuiltinDataset, DatasetSource
from batchline._sources.protocol import Source
from batchline._sources.shard_ahead import ShardLayout
from batchline._sources.shard_batch import read_columns
from batchline._sources.shard_files import ShardFiles
from batchline._types import Indices


class Shards(BuiltinDataset):
    """The samples of WebDataset tar files, local or remote, in any order.

    `urls` is a path, list, glob, folder, brace pattern, `a::b` or JSON shard list. A sample is a dict, or the tuple of
    `fields`, where "jpg;png" is the first that is present. `decode=True` decodes all but images, an image spec such as
    "rgb8" those too, and `False` nothing; pickles need `allow_pickle`.

    With `counts`, the number of samples in each shard or one number for all, no shard is touched until it is read.
    Indices are kept in `cache_dir`, and so are up to `cache_size` bytes of remote and compressed shards.
    `storage_options` go to obstore.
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
        if isinstance(cache_size, float) and cache_size.is_integer():
            cache_size = int(cache_size)
        cache_size = None if cache_size is None else integer("cache_size, in bytes,", cache_size, 1)
        self._fields = None if fields is None else parse_fields(fields)
        self._decoder = None if decode is False else Decoder(None if decode is True else decode, allow_pickle)
        self._user_code = bool(decode and allow_pickle)

        listed = resolve(urls, storage_options)
        if command := next(filter(is_pipe, listed.urls), None):
            raise ValueError(f"a command gives no random access; read it with Stream.shards: {redact(command)}")
        self._files = ShardFiles(listed.urls, cache_root(cache_dir), cache_size, storage_options)
        self._files.count(listed.counts if counts is None else _checked_counts(counts, len(listed.urls)))
        self._length = int(self._files.starts[-1])
        if not self._length:
            raise EmptyError(
                f"there is no sample in {self._shown()}; a sample is regular files, not symbolic links, "
                "with names such as key.jpg and key.cls"
            )

    @property
    def counts(self) -> Indices:
        """The number of samples in each shard."""
        counts = self._files.counts.view()
        counts.flags.writeable = False
        return counts

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<Shards: {self._length} samples in {self._shown()}>"

    def _shown(self) -> str:
        others = len(self._files.urls) - 1
        return self._files.name(0) + (f" and {others} more" if others else "")

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        wanted = list(map(self._checked, indices))
        files, decoder = self._files, self._decoder
        samples = files.read(files.reader.samples, wanted, wanted, self._fields)
        if decoder:
            samples = list(map(decoder, samples))
        return samples if self._fields is None else list(map(self._as_tuple, samples, wanted))

    def __getbatch__(self, indices: ArrayLike) -> Any:
        wanted = np.asarray(indices)
        found = None
        if wanted.ndim == 1 and wanted.size and wanted.dtype.kind == "i":
            wanted = np.ascontiguousarray(wanted, np.int64)
            if wanted.view(np.uint64).max() < self._length:
                files = self._files
                found = files.read(read_columns, wanted, files.reader, wanted, self._fields, self._decoder)
        if found is None:
            return collate(self.__getitems__(wanted.tolist()))
        fields, columns = found
        keys: Any = [choice[0] for choice in fields] if self._fields is None else range(len(fields))
        columns = [
            collate_at((key,), column) if isinstance(column, list) else column
            for key, column in zip(keys, columns, strict=True)
        ]
        return one_kind(dict(zip(keys, columns, strict=True)) if self._fields is None else tuple(columns))

    def _as_source(self) -> Source:
        return DatasetSource(self, self._describe, lambda: ShardLayout(self._files), self._user_code)

    def _checked(self, index: int) -> int:
        index = operator.index(index)
        if not -self._length <= index < self._length:
            raise IndexError(f"index {index} is out of range for a length of {self._length}")
        return index % self._length

    def _as_tuple(self, sample: dict[str, Any], index: int) -> tuple[Any, ...]:
        values = []
        for choice in self._fields or ():
            for name in choice:
                if name in sample:
                    values.append(sample[name])
                    break
            else:
                raise missing_field(sample, choice, self._files.read(self._files.reader.names, [index], index)[1])
        return tuple(values)

    def _describe(self, index: int) -> str:
        index = self._checked(index)
        shard = f"shard {self._files.name(int(self._files.numbers(index)))}"
        try:
            return f"{shard}, key {self._files.reader.names(index)[0]!r}"
        except Unreadable:
            return shard


def _checked_counts(counts: ArrayLike, shards: int) -> Indices:
    given = np.asarray(counts)
    if given.dtype.kind not in "iu":
        raise TypeError(f"counts must be integers, not {given.dtype}")
    if given.shape not in ((), (shards,)):
        raise ValueError(f"counts must be one number, or one for each of the {shards} shards, not shape {given.shape}")
    if given.min() < 0 or given.max() >= 2**32:
        raise ValueError(f"counts must lie in 0 … 2**32 - 1, not in {given.min()} … {given.max()}")
    return np.broadcast_to(given, shards).astype(np.int64)
