"""Which shards a user's `urls` stands for."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from batchline._errors import EmptyError
from batchline._io.braces import expand_braces
from batchline._io.locations import check_url, is_pipe, is_remote, is_web, local_path, redact, signature
from batchline._io.objects import WEB_OPTIONS
from batchline._io.remote import list_objects
from batchline._io.shard_list import read_shard_list

Urls: TypeAlias = "str | os.PathLike[str] | Iterable[str | os.PathLike[str]]"
Options: TypeAlias = Mapping[str, Any] | None

COMPRESSED_SUFFIXES = (".tgz", ".tbz", ".tbz2", ".txz", ".tzst", ".gz", ".bz2", ".xz", ".zst", ".zstd")
TAR_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zstd?))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)
_URL_AS_PATH = re.compile(r"(https?|s3|gs|az):/[^/]")
_SEPARATOR = re.compile(r"::(?![0-9a-fA-F:.]*\])")  # but not within an IPv6 address


@dataclass
class Listed:
    """Shards in order, with the number of samples in those that came from a shard list."""

    urls: list[str] = field(default_factory=list)
    counts: dict[int, int] = field(default_factory=dict)


def expand(urls: Urls, storage_options: Options = None) -> list[str]:
    """The shards that a path, list, glob, folder, brace pattern, `a::b` or JSON shard list stands for.

    A `pipe:` command among them is one that the caller wrote: none comes from a list, a glob or a folder.
    """
    return resolve(urls, storage_options).urls


def resolve(urls: Urls, storage_options: Options = None) -> Listed:
    """Like `expand`, but keeps the counts."""
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    listed, patterns = Listed(), list(_patterns(urls))
    for pattern in patterns:
        names = [pattern] if "{" not in pattern or _exists(pattern) else expand_braces(pattern)
        if TAR_NAME.search(pattern) and not glob.has_magic(pattern):
            listed.urls += names
            continue
        for name in names:
            for url in [name] if is_pipe(name) else _matches(name, storage_options):
                if not is_pipe(url) and redact(url).lower().endswith(".json"):
                    for shard, count in read_shard_list(url, storage_options):
                        listed.counts[len(listed.urls)] = count
                        listed.urls.append(shard)
                else:
                    listed.urls.append(url)
    if not listed.urls:
        raise EmptyError("urls names no shard")
    _check_options_are_used(storage_options or {}, patterns + listed.urls)
    return listed


def _check_options_are_used(options: Mapping[str, Any], urls: list[str]) -> None:
    unused = [name for name in options if name not in WEB_OPTIONS]
    if unused and all(map(is_web, filter(is_remote, urls))) and any(map(is_web, urls)):
        raise ValueError(
            f"web URLs take only {' and '.join(WEB_OPTIONS)} in storage_options, not {unused}; "
            'headers go in {"client_options": {"default_headers": {…}}}'
        )


def _patterns(urls: Urls) -> Iterator[str]:
    if not isinstance(urls, str | os.PathLike | Iterable) or isinstance(urls, bytes | Mapping):
        raise TypeError(f"urls must be a path, a URL or a list of them, not {type(urls).__name__}")
    if isinstance(urls, set | frozenset):
        urls = sorted(urls, key=str)  # every rank must see one order
    for item in [urls] if isinstance(urls, str | os.PathLike) else urls:
        if not isinstance(item, str | os.PathLike):
            raise TypeError(f"each of urls must be a path or a URL, not {type(item).__name__}")
        text = os.fsdecode(item)
        if not isinstance(item, str):
            if mangled := _URL_AS_PATH.match(text):
                raise ValueError(f"give a {mangled[1]}:// URL as text: a Path has dropped one of its slashes")
            text = _as_path(text)
        for pattern in _SEPARATOR.split(text) if "::" in text and not _exists(text) else [text]:
            if not pattern:
                raise ValueError("urls holds an empty name")
            check_url(pattern)
            yield os.path.expanduser(pattern)


def _as_path(path: str) -> str:
    """A file's name that cannot be taken for a command."""
    return f"./{path}" if is_pipe(path) else path


def _exists(name: str) -> bool:
    return "://" not in name and os.path.exists(name)


def _matches(name: str, options: Options) -> list[str]:
    if is_remote(name):
        return [name] if is_web(name) else _objects(name, options)
    path = local_path(name)
    if os.path.isdir(path):
        found = [os.path.join(path, file) for file in os.listdir(path) if TAR_NAME.search(file) and file[0] != "."]
        if not found:
            raise FileNotFoundError(f"no tar file lies directly in the folder {name}; for subfolders, use **/*.tar")
    elif glob.has_magic(path) and not os.path.exists(path):
        found = _prefer_tars([match for match in glob.glob(path, recursive=True) if not os.path.isdir(match)])
        if not found:
            raise FileNotFoundError(f"no file matches {name}")
    else:
        return [name]
    return sorted(map(_as_path, found))


def _prefer_tars(names: list[str]) -> list[str]:
    """`data/*` means the shards, and not the lists and tables beside them."""
    return [name for name in names if TAR_NAME.search(name)] or names


def _objects(name: str, options: Options) -> list[str]:
    """A folder or glob in an object store. There `?` is no wildcard, as it may open a query."""
    signed = signature(name)
    name = name.removesuffix(signed)
    if name.count("/") == 2:
        name += "/"
    if not name.endswith("/") and "*" not in redact(name):
        return [name + signed]

    folder = name.partition("*")[0].rpartition("/")[0] + "/"
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*"}
    parts = re.split(r"(\*\*/?|\*)", name[len(folder) :] or "*")
    rule = re.compile("".join(wildcards.get(part) or re.escape(part) for part in parts))
    deep = "/" in name[len(folder) :] or "**" in name
    found = [key for key in list_objects(folder + signed, options, deep) if rule.fullmatch(key)]
    found = [key for key in found if not key.rpartition("/")[2].startswith(".")]
    found = [key for key in found if TAR_NAME.search(key)] if name.endswith("/") else _prefer_tars(found)
    if not found:
        raise FileNotFoundError(f"no shard matches {redact(name)}")
    return sorted(folder + key + signed for key in found)
