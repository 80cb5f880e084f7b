"""Which kind of data a SOURCE on the command line names."""

import glob
import itertools
import os
import re
from collections import Counter

from batchline._cli import media
from batchline._cli.user_code import is_object_name
from batchline._errors import Error
from batchline._formats import table_registry
from batchline._formats.array_paths import is_stored_array
from batchline._io.braces import expand_braces
from batchline._io.locations import is_pipe, is_remote, is_web, local_only, local_path, redact, signature
from batchline._io.reading import open_stream
from batchline._io.urls import TAR_NAME, Options, expand_files
from batchline._sources.image_folder import IMAGE_SUFFIXES

_SUFFIXES = {
    "images": IMAGE_SUFFIXES,
    "npy": (".npy",),
    "json": (".json",),  # a list of shards, a table, or a note beside other data
    "table": table_registry.SUFFIXES,
    "tokens": (".bin",),
    "media": media.SUFFIXES,
}
# In the order in which they win where a glob matches several: img2dataset leaves tables beside its shards.
KINDS = ("shards", "batches", "images", "npy", "arrays", "table", "tokens", "media", "object")
_LOCAL_KINDS = ("batches", "images", "npy", "media")
_SHARD_LIST = re.compile(rb'(?<!\\)"(shardlist|wids_version|source_url)"\s*:')


def kind_of(name: str, options: Options) -> str:
    if is_pipe(name):
        raise Error(f"a command is not a SOURCE; put Stream.shards({redact(name)!r}) in a module, and name that")
    if "::" in name and not is_remote(name) and not os.path.exists(name):
        return "shards"
    if "{" in name and (first := expanded(name)[0]) != name and not _kind_of_file(redact(name)):
        return kind_of(first, options)
    if is_stored_array(name):
        return "arrays"
    if is_remote(name):
        return _kind_of_url(name, options)
    if os.path.isfile(f"{(path := local_path(name))}.idx") and os.path.isfile(f"{path}.bin"):  # Megatron's prefix
        return "tokens"
    if os.path.isdir(path):
        return _kind_of_folder(path)
    if (kind := _kind_of_file(path)) == "batches":
        raise Error(f"batch files are read by the folder: name {os.path.dirname(path) or '.'}, not {name}")
    if kind not in (None, "json"):
        return kind
    if not kind and os.path.exists(path):
        raise Error(f"the name {name} does not say what is in it; pass --kind")
    if not kind and is_object_name(name):
        return "object"
    matches = [path] if os.path.exists(path) else sorted(glob.glob(expanded(path)[0], recursive=True))
    if kind := _kind_of_files(matches, options):
        return kind
    raise Error(f"found no data at {name}: it is not a file, a folder, a pattern that matches any, or module:object")


def expanded(name: str) -> list[str]:
    return [name] if os.path.exists(name) else list(expand_braces(name))


def visible(folder: str) -> list[str]:
    return [name for name in os.listdir(folder) if not name.startswith(".")]


def _kind_of_file(name: str) -> str | None:
    name = name.lower()
    if TAR_NAME.search(name):
        return "shards"
    if re.fullmatch(r"batch_[0-9]+\.bin", os.path.basename(name)):
        return "batches"
    return next((kind for kind, suffixes in _SUFFIXES.items() if name.endswith(suffixes)), None)


def _kind_of_files(names: list[str], options: Options) -> str | None:
    kinds = {_kind_of_file(redact(name)): name for name in reversed(names)}
    if (kind := next((kind for kind in KINDS if kind in kinds and kind != "batches"), None)) or "json" not in kinds:
        return kind
    with open_stream(kinds["json"], options) as reader:
        return "shards" if _SHARD_LIST.search(reader.read(2**16)) else "table"


def _kind_of_url(url: str, options: Options) -> str:
    """Where neither the name nor a listing tells, it is shards, whose errors say what is wrong with the URL."""
    name = redact(url)
    if (kind := _kind_of_file(name)) in _LOCAL_KINDS:
        local_only(url)
    if kind not in (None, "json"):
        return kind
    if is_web(url) and name.endswith("/"):
        return "table"  # which may have a list of its files there
    if not (kind or is_web(url) or "*" in name):
        url = f"{url.removesuffix(signature(url)).rstrip('/')}/{signature(url)}"
    try:
        names = expand_files(url, options, ("",), lambda path: [path])
        names = [each for each in names if _kind_of_file(redact(each)) not in _LOCAL_KINDS]
        return _kind_of_files(names, options) or "shards"
    except OSError:
        return "shards"


def _kind_of_folder(folder: str) -> str:
    names = visible(folder)
    counts = Counter(map(_kind_of_file, names))
    if counts["shards"] or counts["batches"]:
        return "shards" if counts["shards"] else "batches"
    # A plot beside some arrays does not make an image folder, nor do labels beside the images make a table.
    other = max(("npy", "table", "tokens", "media"), key=counts.__getitem__)
    images = (file for _, _, files in os.walk(folder) for file in files if _kind_of_file(file) == "images")
    if next(itertools.islice(images, counts[other], None), None):
        return "images"
    below = [name for name in names if os.path.isdir(os.path.join(folder, name))]
    if any("=" in name for name in below):
        return "table"
    if counts[other]:
        return other
    if any(os.path.islink(os.path.join(folder, name)) for name in below):
        return "images"  # whose classes are links, which the walk does not follow
    if counts["json"]:
        return "table"
    raise Error(f"the folder {folder} holds no images, and no other known data at its top level")
