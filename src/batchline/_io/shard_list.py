"""JSON files that say how many samples shards hold: lists in the `wids` layout, and img2dataset's stats."""

import json
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import BinaryIO, TypeGuard

from batchline._errors import FormatError
from batchline._io.exchange import RequestRefused
from batchline._io.locations import is_pipe, is_remote, is_web, local_path, redact, scheme, signature, split_bucket
from batchline._io.reading import open_stream
from batchline._io.storage_options import Options

_MOST_BYTES = 2**29
_IMG2DATASET_NAME = re.compile(r"(?:^|/)\d+\.tar$")


def read_shard_list(url: str, options: Options) -> list[tuple[str, int]]:
    """Each shard's URL and number of samples."""
    shards = _shards(_load(url, options), url, options, nested=False)
    if not shards:
        raise FormatError(f"the shard list {redact(url)} names no shard")
    return shards


def shard_list_document(name: str, shards: Sequence[Mapping[str, object]]) -> dict[str, object]:
    return {"__kind__": "wids-shard-index-v1", "wids_version": 1, "name": name, "shardlist": shards}


def stats_url(shard: str) -> str | None:
    """Where img2dataset would have left this shard's stats."""
    path, mark, query = shard.partition("?") if is_remote(shard) else (shard, "", "")
    return f"{path.removesuffix('.tar')}_stats.json{mark}{query}" if _IMG2DATASET_NAME.search(path) else None


def read_stats(shard: str, options: Options) -> int | None:
    """The number of samples that img2dataset reports for a shard, if it does."""
    if (url := stats_url(shard)) is None:
        return None
    try:
        stats = _load(url, options)
    except (FileNotFoundError, PermissionError, RequestRefused, FormatError):  # the name was only a guess
        return None
    return count if _is_count(count := stats.get("successes")) else None


def read_whole_list(reader: BinaryIO, url: str, start: bytes = b"") -> bytearray:
    """`start` is what has been read of it already."""
    text = bytearray(start)
    while piece := reader.read(2**20):
        text += piece
        if len(text) > _MOST_BYTES:
            raise FormatError(f"{redact(url)} is over the limit of {_MOST_BYTES >> 20} MiB for a list of files")
    return text


def _load(url: str, options: Options) -> dict[str, object]:
    with open_stream(url, options) as reader:
        text = read_whole_list(reader, url)
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"expected a JSON shard list in {redact(url)}: {error}") from None
    if not isinstance(found, dict):
        raise FormatError(f'expected an object with a "shardlist" in {redact(url)}, found a {type(found).__name__}')
    return found


def _shards(spec: dict[str, object], url: str, options: Options, nested: bool) -> list[tuple[str, int]]:
    def refuse(what: str) -> FormatError:
        return FormatError(f"the shard list {redact(url)} {what}")

    if spec.get("wids_version", 1) != 1:
        raise refuse(f"has wids_version {spec['wids_version']!r}; only 1 is known")
    entries, parts, base = spec.get("shardlist", []), spec.get("datasets", []), spec.get("base") or ""
    if not {"shardlist", "datasets"} & spec.keys() or not isinstance(entries, list) or not isinstance(parts, list):
        raise refuse('needs a list under "shardlist", or under "datasets"')
    if not isinstance(base, str):
        raise refuse('has a "base" that is no text')
    folder = join_url(url, base.rstrip("/") + "/-", url) if base else url
    shards = []
    for place, entry in enumerate(entries):
        if not isinstance(entry, dict) or not isinstance(entry.get("url"), str) or not _is_count(entry.get("nsamples")):
            raise refuse(f'needs a "url" and a whole number "nsamples" in entry {place}')
        shards.append((join_url(folder, entry["url"], url), entry["nsamples"]))
    if parts and nested:
        raise refuse('has "datasets" within "datasets"; only one level is read')
    for place, part in enumerate(parts):
        if not isinstance(part, dict) or not isinstance(source := part.get("source_url", ""), str):
            raise refuse(f'needs a "shardlist" or a "source_url" in part {place} of "datasets"')
        if source:
            source = join_url(url, source, url)
            part = _load(source, options) | {key: part[key] for key in ["base"] if key in part}
        shards += _shards(part, source or folder, options, nested=True)
    return shards


def _is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 2**32


def join_url(beside: str, name: str, shard_list: str) -> str:
    """The URL of `name`, as seen from the folder of `beside`."""
    if is_pipe(name):
        raise FormatError(f"the shard list {redact(shard_list)} holds a pipe: command; a list may name only files")
    if scheme(name):
        if not is_remote(name) and is_remote(shard_list):
            raise FormatError(f"the remote shard list {redact(shard_list)} names a local file, {name}")
        return name
    if is_remote(beside):
        root, key = split_bucket(re.split("[?#]", beside)[0] if is_web(beside) else beside)
        name, mark, query = name.partition("?")
        # Only the name is normalised, as `//` in the folder's key is part of it.
        folder = [] if name.startswith("/") else key.split("/")[:-1]
        for step in posixpath.normpath(name).strip("/").split("/"):
            folder = folder[:-1] if step == ".." else [*folder, step]
        return f"{root}/{'/'.join(folder)}{mark + query or signature(beside)}"
    path = os.path.normpath(os.path.join(os.path.dirname(local_path(beside)), name))
    return f"./{path}" if is_pipe(path) else path
