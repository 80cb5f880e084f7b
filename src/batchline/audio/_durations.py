"""The length of every sample's sound, without decoding it."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from batchline._collate.tree import Key, fields
from batchline._errors import EmptyError
from batchline._formats.media.file import SOUND_SUFFIXES, container_kind, is_cell
from batchline._io.folders import cache_root, hashed
from batchline._io.index_file import local_version
from batchline._sources.adapt import as_dataset
from batchline._sources.dataset import as_source, is_indexed
from batchline._sources.identity import stored_identity
from batchline._sources.look_ahead import LookAhead
from batchline._sources.protocol import Source, describe_index
from batchline._types import Sample
from batchline._workers.block_pass import BlockPass
from batchline._workers.prepared import prepare
from batchline.audio._decode import require_libraries

T = TypeVar("T")

_BLOCK = 64  # samples


def durations(source: object) -> NDArray[np.float64]:
    """The length of each sample's sound in seconds, as for a `BucketSampler`. Nothing is decoded.

    The result is cached for paths, shards and tables that are read by chunk, until one of their files changes.

    Args:
        source: A list of paths, or an indexed dataset whose samples are sound files or have one as a field. The
            first such field counts.
    """
    require_libraries()
    if isinstance(source, str | bytes | os.PathLike) or not is_indexed(dataset := as_dataset(source)):
        raise TypeError(f"durations needs an indexed dataset or a list of paths, not {type(source).__name__}")
    if not len(dataset):
        raise EmptyError("the dataset has no samples")
    sounds = _Sounds(as_source(dataset))
    if _path_of(sounds.first) is None:
        identity = stored_identity(dataset)
    else:  # the dataset only names the files, and cannot know when they change
        versions = list(sounds.block_pass("Checking the cache", sounds.versions).results())
        identity = None if None in versions else repr(versions)
    folder = identity and os.path.join(cache_root(None), "durations", hashed(f"1 {identity}"))
    types = {"seconds": np.dtype(np.float64)}
    return np.array(prepare(folder, types, sounds.block_pass("Reading durations", sounds.seconds))["seconds"])


class _Sounds:
    """The sound in each sample, a block at a time."""

    def __init__(self, source: Source) -> None:
        self._source, self._blocks = source, -(-len(source) // _BLOCK)
        with self._naming(0):
            sample = source.read(0)
            self._field = _sound_field(sample)
            self.first = self._sound_in(sample)

    def block_pass(self, title: str, work: Callable[[int], T]) -> BlockPass[T]:
        backend = "processes" if self._source.runs_user_code else "threads"
        return BlockPass(title, self._blocks, work, backend, look_ahead=self._look_ahead)

    def seconds(self, block: int) -> dict[str, np.ndarray]:
        from batchline._formats.media.sound import describe_sound

        return {"seconds": np.array(list(self._map(lambda sound: describe_sound(sound).seconds, block)))}

    def versions(self, block: int) -> str | None:
        """`None` unless all are paths."""

        def version(sound: Sample) -> tuple[str, str] | None:
            path = _path_of(sound)
            return None if path is None else (os.path.abspath(path), local_version(os.stat(path)).tag)

        found = list(self._map(version, block))
        return None if None in found else hashlib.blake2b(ascii(found).encode(), digest_size=16).hexdigest()

    def _map(self, function: Callable[[Sample], T], block: int) -> Iterator[T]:
        for index in self._indices(block):
            with self._naming(index):
                result = function(self._sound_in(self._source.read(index)))
            yield result

    def _sound_in(self, sample: Sample) -> Sample:
        if self._field is None or (found := fields(sample)) is None:
            return sample
        # Shards name a field after its format, which may differ from sample to sample.
        return found[1][found[0].index(self._field if self._field in found[0] else _sound_field(sample))]

    def _indices(self, block: int) -> range:
        return range(block * _BLOCK, min((block + 1) * _BLOCK, len(self._source)))

    def _look_ahead(self, first: int) -> LookAhead | None:
        if (layout := self._source.layout()) is None or not layout.cached:
            return None
        return LookAhead(layout, (np.array(self._indices(block)) for block in range(first, self._blocks)))

    @contextlib.contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"while reading the duration of the sample at {describe_index(self._source, index)}")
            raise


def _sound_field(sample: Sample) -> Key | None:
    """`None` if the sample itself is the sound."""
    if is_cell(sample) or (found := fields(sample)) is None:
        return None
    for key, value in zip(*found, strict=True):
        if is_cell(value):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, bytes):
            if container_kind(value[:12]) or f".{key}".lower().endswith(SOUND_SUFFIXES):
                return key
        elif (path := _path_of(value)) and path.lower().endswith(SOUND_SUFFIXES) and os.path.exists(path):
            return key
    kinds = {key: type(value).__name__ for key, value in zip(*found, strict=True)}
    raise ValueError(
        f"no field holds the bytes of a sound file, or the path of one that exists: the sample has {kinds}. "
        "A Hugging Face column must be left encoded, with Audio(decode=False)"
    )


def _path_of(sound: Sample) -> str | None:
    if is_cell(sound):
        sound = sound.get("path") if sound.get("bytes") is None else None
    return os.fsdecode(sound) if isinstance(sound, str | os.PathLike) else None
