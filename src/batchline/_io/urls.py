"""Which files a user's paths, URLs and patterns stand for."""

import contextlib
import functools
import glob
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from batchline._errors import EmptyError
from batchline._io.braces import expand_braces
from batchline._io.locations import (
    URL_AS_PATH,
    check_url,
    environment_prefix,
    is_hub,
    is_pipe,
    is_remote,
    is_web,
    local_path,
    natural_order,
    redact,
    signature,
)
from batchline._io.remote import list_objects, pinning
from batchline._io.shard_list import read_shard_list
from batchline._io.storage_options import Options as Options
from batchline._io.storage_options import store_options

Urls: TypeAlias = "str | os.PathLike[str] | Iterable[str | os.PathLike[str]]"

COMPRESSED_SUFFIXES = (".tgz", ".tbz", ".tbz2", ".txz", ".tzst", ".gz", ".bz2", ".xz", ".zst", ".zstd")
TAR_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zstd?))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)
_SEPARATOR = re.compile(r"::(?![0-9a-fA-F:.]*\])")  # but not within an IPv6 address


@dataclass
class Listed:
    """Shards in order, with the number of samples in those that came from a shard list."""

    urls: list[str] = field(default_factory=list)
    counts: dict[int, int] = field(default_factory=dict)


class _FileKind(NamedTuple):
    """What a folder or glob means for one source. Both orders are stored formats."""

    noun: str
    is_data: Callable[[str], object]
    hidden: re.Pattern[str]
    in_order: Callable[[list[str]], list[str]]
    local: Callable[[str], list[str]]


def expand(urls: Urls, storage_options: Options = None) -> list[str]:
    """The shards that a path, list, glob, folder, brace pattern, `a::b` or JSON shard list stands for.

    A `pipe:` command among them is one that the caller wrote: none comes from a list, a glob or a folder.
    """
    return resolve(urls, storage_options).urls


def resolve(urls: Urls, storage_options: Options = None) -> Listed:
    """Like `expand`, but keeps the counts."""
    kind = _FileKind("shard", TAR_NAME.search, re.compile(r"(^|/)\.[^/]*$"), sorted, _local_shards)
    listed, patterns, matcher = Listed(), list(_patterns(urls)), _Matcher(kind, storage_options)
    for pattern in patterns:
        found = matcher.files(pattern)
        if TAR_NAME.search(pattern):
            listed.urls += found
            continue
        for url in found:
            if not is_pipe(url) and redact(url).lower().endswith(".json"):
                for shard, count in read_shard_list(url, storage_options):
                    listed.counts[len(listed.urls)] = count
                    listed.urls.append(matcher.pin(shard))
            else:
                listed.urls.append(url)
    if not listed.urls:
        raise EmptyError("urls names no shard")
    _check_options_are_used(storage_options, patterns + listed.urls)
    return listed


def expand_files(
    source: Urls, storage_options: Options, suffixes: tuple[str, ...], local: Callable[[str], list[str]]
) -> list[str]:
    """Like `expand`, for files that end in `suffixes` and sort by number. `local` expands one local path or glob."""
    kind = _FileKind(
        "file",
        lambda name: name.lower().endswith(suffixes),
        re.compile(r"(^|/)[._][^/=]*(/|$)"),  # writers keep their bookkeeping and unfinished files under such names
        lambda names: sorted(names, key=natural_order),
        lambda name: local(local_path(name)),
    )
    matcher = _Matcher(kind, storage_options)
    found = [url for pattern in _patterns(source) for url in matcher.files(pattern)]
    if not found:
        raise EmptyError("the list of files is empty")
    _check_options_are_used(storage_options, found)
    return found


def _check_options_are_used(options: Options, urls: list[str]) -> None:
    if not (unused := list(store_options(options))) or any(map(environment_prefix, urls)):
        return
    if any(map(is_hub, urls)):
        if unused := [name for name in unused if name not in ("token", "endpoint")]:
            raise ValueError(f"hf:// takes token, endpoint, client_options and retry_config as options, not {unused}")
    elif any(map(is_web, urls)):
        raise ValueError(
            f"web URLs take only client_options and retry_config in storage_options, not {unused}; "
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
            if mangled := URL_AS_PATH.match(text):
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


def _local_shards(name: str) -> list[str]:
    if is_pipe(name):
        return [name]
    if os.path.isdir(path := local_path(name)):
        found = [os.path.join(path, file) for file in os.listdir(path) if TAR_NAME.search(file) and file[0] != "."]
        if not found:
            raise FileNotFoundError(f"no tar file lies directly in the folder {name}; for subfolders, use **/*.tar")
    elif glob.has_magic(path) and not os.path.exists(path):
        found = [match for match in glob.glob(path, recursive=True) if not os.path.isdir(match)]
        if not (found := _prefer(TAR_NAME.search, found)):
            raise FileNotFoundError(f"no file matches {name}")
    else:
        return [name]
    return sorted(map(_as_path, found))


def _prefer(is_data: Callable[[str], object], names: list[str]) -> list[str]:
    """`data/*` means the data, and not the lists and notes beside it."""
    return [name for name in names if is_data(name)] or names


class _Matcher:
    """Expands the patterns of one call, and lists no folder twice."""

    def __init__(self, kind: _FileKind, options: Options) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not {type(options).__name__}")
        self._kind, self.pin = kind, pinning(options)
        self._list = functools.cache(lambda folder, deep: list_objects(folder, options, deep))

    def files(self, pattern: str) -> list[str]:
        """Of the globs that braces make, as in `*.{tar,tgz}`, some may match nothing."""
        names = [pattern] if "{" not in pattern or _exists(pattern) else expand_braces(pattern)
        names = list(map(self.pin, names)) if is_hub(pattern) else names
        if self._kind.local is _local_shards and TAR_NAME.search(pattern) and not glob.has_magic(pattern):
            return names  # a long range of shards needs no look at each
        found: list[str] = []
        unmatched: dict[str, FileNotFoundError] = {}
        for name in names:
            try:
                found += [name] if is_web(name) else self._objects(name) if is_remote(name) else self._kind.local(name)
            except FileNotFoundError as error:
                if not glob.has_magic(name):
                    raise
                unmatched[name] = error
        if unmatched and not found:
            raise next(iter(unmatched.values()))
        # Braces before the wildcard name parts of the data, so one that is missing may be a typing error.
        if unmatched and "{" in re.split(r"[*?[]", pattern)[0]:
            logging.getLogger("batchline").warning("nothing matches %s", ", ".join(map(redact, list(unmatched)[:5])))
        return found

    def _objects(self, name: str) -> list[str]:
        """A folder or glob in a bucket. There `?` is no wildcard, as it may open a query."""
        signed = signature(name)
        name = name.removesuffix(signed)
        if name.count("/") == 2:
            name += "/"
        if not name.endswith("/") and "*" not in redact(name):
            if is_hub(name) and not self._kind.is_data(name) and not name.endswith(".json"):
                with contextlib.suppress(FileNotFoundError):  # the Hub has real folders
                    return self._objects(f"{name}/")
            return [name + signed]

        folder = name.partition("*")[0].rpartition("/")[0] + "/"
        wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*"}
        parts = re.split(r"(\*\*/?|\*)", name[len(folder) :] or "*")
        rule = re.compile("".join(wildcards.get(part) or re.escape(part) for part in parts), re.DOTALL)
        deep = "/" in name[len(folder) :] or "**" in name
        kind = self._kind
        found = [key for key in self._list(folder + signed, deep) if rule.fullmatch(key)]
        found = [key for key in found if key and not key.endswith("/") and not kind.hidden.search(key)]
        found = list(filter(kind.is_data, found)) if name.endswith("/") else _prefer(kind.is_data, found)
        if not found:
            hint = "; for subfolders, end it in **" if name.endswith("/") else ""
            raise FileNotFoundError(f"no {kind.noun} matches {redact(name)}{hint}")
        return [folder + key + signed for key in kind.in_order(found)]
