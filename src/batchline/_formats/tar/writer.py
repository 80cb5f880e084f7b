"""Writing samples as WebDataset shards."""

import bz2
import contextlib
import io
import json
import lzma
import os
import re
import tarfile
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import BinaryIO, Self

from batchline._errors import integer, require
from batchline._formats.encoders import encode_field, gzip_writer
from batchline._io.atomic import TempFile, new_file, remove_abandoned
from batchline._io.locations import URL_AS_PATH, redact
from batchline._io.shard_list import shard_list_document
from batchline._types import Sample

SHARD_PATTERN = re.compile(r"((?:[^%]|%%)*)%0?\d{0,2}d((?:[^%/]|%%)*)")
_BLOCK, _RECORD = 512, 10240
_COMPRESSORS: dict[tuple[str, ...], Callable[[BinaryIO], io.BufferedIOBase]] = {
    (".gz", ".tgz"): gzip_writer,
    (".bz2", ".tbz", ".tbz2"): lambda file: bz2.BZ2File(file, "wb"),
    (".xz", ".txz"): lambda file: lzma.LZMAFile(file, "wb"),  # noqa: SIM115
    (".zst", ".zstd", ".tzst"): lambda file: (
        require("zstandard", "formats").ZstdCompressor(write_checksum=True).stream_writer(file, closefd=False)
    ),
}


class ShardWriter:
    """Writes samples to numbered WebDataset shards, and a JSON list of the shards beside them.

    Use it in a `with` block, or call `close()`. A shard gets its name once it is complete, and the list is written
    last. If a `with` block raises, there is no list. Equal samples give equal files.

    Args:
        pattern: A local path with a place for the shard's number. `"x-%06d.tar"` gets the list `x-index.json`. An
            ending such as `.tar.gz` or `.tar.zst` compresses the shards.
        max_count: The most samples in a shard.
        max_bytes: The most bytes in a shard, before compression. A larger sample gets a shard of its own.
    """

    def __init__(
        self, pattern: "str | os.PathLike[str]", *, max_count: int = 100_000, max_bytes: int | float = 10**9
    ) -> None:
        if URL_AS_PATH.match(pattern := os.fsdecode(pattern)):
            pattern = pattern.replace(":/", "://", 1)
        if not (parts := SHARD_PATTERN.fullmatch(pattern)) or "://" in pattern or pattern.startswith("pipe:"):
            raise ValueError(
                f'pattern must be a local path whose file name has one number, as "x-%06d.tar": {redact(pattern)}'
            )
        self._max_count = integer("max_count", max_count, 1)
        whole = isinstance(max_bytes, float) and max_bytes.is_integer()
        self._max_bytes = integer("max_bytes", int(max_bytes) if whole else max_bytes, 1)
        folder, prefix = os.path.split(os.path.expanduser(parts[1] % ()))
        self._folder, self._pattern = os.path.abspath(folder), os.path.basename(pattern)
        self._name = prefix.rstrip("-_.")
        self._list_path = os.path.join(self._folder, f"{self._name}-index.json" if self._name else "index.json")
        os.makedirs(self._folder, exist_ok=True)
        remove_abandoned(self._folder, re.escape(prefix) + r"\d+" + re.escape(parts[2] % ()))
        self._shards: list[dict[str, object]] = []
        self._shard: _TempShard | None = None
        self._keys: set[str] = set()
        self._size = self._written = 0
        self._closed = False
        self._finalizer: weakref.finalize[[], ShardWriter] | None = None

    def write(self, sample: Mapping[str, Sample]) -> None:
        """Add a sample: a dict of fields, each of which is encoded by its extension unless it is bytes already.

        Without a `"__key__"`, the sample's number is its key. A sample that is refused writes nothing.
        """
        if self._closed:
            raise ValueError("this ShardWriter is closed")
        if not isinstance(sample, Mapping):
            raise TypeError(f'a sample must be a dict such as {{"jpg": …, "cls": 3}}, not a {type(sample).__name__}')
        key = _checked_key(sample.get("__key__", f"{self._written:09d}"))
        members = _members(key, sample)
        full = len(self._keys) >= self._max_count or _archive_size(self._size + len(members)) > self._max_bytes
        if key in self._keys and not full:
            raise ValueError(f"the key {key!r} is in this shard already")
        try:
            if full:
                self._finish_shard()
            if self._shard is None:
                self._shard = _TempShard(os.path.join(self._folder, self._pattern % len(self._shards)))
                self._warn_if_left(self._shard)
            self._shard.write(members)
        except BaseException:
            self._abandon()
            raise
        self._keys.add(key)
        self._size += len(members)
        self._written += 1

    def close(self) -> None:
        """Complete the last shard, and write the list."""
        if self._closed:
            return
        try:
            self._finish_shard()
            spec = shard_list_document(self._name, self._shards)
            with new_file(self._list_path) as file:
                file.write(json.dumps(spec, indent=1).encode() + b"\n")
        finally:
            self._abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        try:
            if kind is None:
                self.close()
            elif not self._closed:
                self._finish_shard()  # whole samples, which may have been costly to make
        finally:
            self._abandon()

    def _finish_shard(self) -> None:
        if self._shard is None:
            return
        self._shard.write(bytes(_archive_size(self._size) - self._size))
        if not self._shards:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._list_path)  # of an earlier run, whose shards are about to be replaced
        self._shard.publish()
        path = self._shard.path
        self._shards.append(
            {"url": os.path.basename(path), "nsamples": len(self._keys), "filesize": os.path.getsize(path)}
        )
        self._shard, self._keys, self._size = None, set(), 0

    def _warn_if_left(self, shard: "_TempShard | None") -> None:
        if self._finalizer:
            self._finalizer.detach()
        self._finalizer = weakref.finalize(self, shard.warn_if_left) if shard else None

    def _abandon(self) -> None:
        self._warn_if_left(None)
        shard, self._shard, self._closed = self._shard, None, True
        if shard:
            shard.discard()


class _TempShard(TempFile):
    """A shard in the making, compressed as its name says."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path, self._owner = path, os.getpid()
        self._sink: BinaryIO | io.BufferedIOBase = self.file
        compress = next((make for ends, make in _COMPRESSORS.items() if path.lower().endswith(ends)), None)
        try:
            self._sink = compress(self.file) if compress else self.file
        except BaseException:
            self.discard()
            raise

    def write(self, data: bytes) -> None:
        self._sink.write(data)

    def publish(self, durable: bool = True) -> None:
        if self._sink is not self.file:
            self._sink.close()
        super().publish(durable)

    def warn_if_left(self) -> None:
        if self._owner == os.getpid():
            self.discard()
            advice = "call close(), or use a `with` block"
            text = f"a ShardWriter was never closed, so {self.path} and the shard list were not written; {advice}"
            warnings.warn(text, RuntimeWarning, stacklevel=1)

    def discard(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._sink.close()
        super().discard()


def _archive_size(members: int) -> int:
    return -(-(members + 2 * _BLOCK) // _RECORD) * _RECORD


def _checked_key(key: object) -> str:
    text = key if isinstance(key, str) else str(integer("__key__, if it is no text,", key))
    top, name = text.removeprefix("./").partition("/")[0], text.rpartition("/")[2]
    if not name or "." in name:
        raise ValueError(f"the key {text!r} must end in a name with no dot, as the field starts at the first one")
    if "\0" in text or text[0] == "/" or ".." in text.split("/") or re.fullmatch("__.*__", top):
        raise ValueError(f"the key {text!r} must be a relative path with no '..' or NUL, and not start with __x__")
    return text


def _members(key: str, sample: Mapping[str, Sample]) -> bytes:
    """The sample as it stands in a tar file."""
    if not all(isinstance(field, str) for field in sample):
        raise TypeError(f"the fields of sample {key!r} must be names such as 'jpg', not {list(sample)}")
    fields = sorted(field for field in sample if not (field.startswith("__") and field.endswith("__")))
    if not fields or len({field.lower() for field in fields}) < len(fields):
        raise ValueError(f"sample {key!r} needs one or more fields that differ in more than case, not {fields}")
    pieces = []
    for field in fields:
        reserved = field.startswith("__") or (key.startswith("__") and field.endswith("__"))
        if not field or reserved or "/" in field or "\0" in field:
            raise ValueError(f"{field!r} cannot be a field of sample {key!r}")
        try:
            data = encode_field(field, sample[field])
        except Exception as error:
            error.add_note(f"while encoding the field {field!r} of sample {key!r}")
            raise
        header = tarfile.TarInfo(f"{key}.{field}")  # with no date and no owner
        header.size = len(data)
        pieces += [header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape"), data, bytes(-len(data) % _BLOCK)]
    return b"".join(pieces)
