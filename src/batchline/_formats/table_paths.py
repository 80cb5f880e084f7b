"""Which local files hold a table's rows, and which columns lie in the names of their folders."""

import fnmatch
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from batchline._errors import EmptyError, FormatError
from batchline._formats.find_files import Paths, find_files, is_hidden, local_paths
from batchline._formats.table_fields import Fields

PARQUET = (".parquet", ".pq")
ARROW = (".arrow", ".feather", ".ipc", ".arrows")
CSV = tuple(kind + packing for kind in (".csv", ".tsv") for packing in ("", ".gz", ".bz2", ".xz", ".zst"))
SUFFIXES = PARQUET + ARROW + CSV

_OTHER_TABLES = re.compile(r"(?i)\.(jsonl|ndjson|orc|avro|xlsx?|ods|h5|hdf5|tfrecords?|mds|psv|tab|csv\.zip)(\.\w+)?$")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class TablePath(NamedTuple):
    path: str
    partition: dict[str, pa.Scalar]  # as from year=2024/


def find_tables(source: Paths, fields: Fields) -> list[TablePath]:
    found = [each for given in local_paths(source) for each in _expand(given, fields)]
    if not found:
        raise EmptyError(f"{source} matches only files that a writer keeps beside its data")
    names = dict.fromkeys(name for _, keys in found for name in keys)
    kinds = {name: _partition_type({keys.get(name) for _, keys in found}, name, fields) for name in names}
    return [
        TablePath(path, {name: pa.scalar(value, pa.string()).cast(kinds[name]) for name, value in keys.items()})
        for path, keys in found
    ]


def _expand(given: str, fields: Fields) -> Iterator[tuple[str, dict[str, str | None]]]:
    is_folder = os.path.isdir(given)
    if is_folder and (saved := _saved_files(given)) is not None:
        yield from ((path, {}) for path in saved)
        return
    if is_folder and os.path.isdir(os.path.join(given, "_delta_log")):
        warnings.warn(
            f"{given} is a Delta table, whose deleted and replaced rows are read too. For its present rows, give the "
            "files that deltalake.DeltaTable(path).file_uris() lists",
            stacklevel=2,
        )
    names = sorted(name for name in os.listdir(given) if not is_hidden(name)) if is_folder else []
    if is_folder and any("=" in name and os.path.isdir(os.path.join(given, name)) for name in os.listdir(given)):
        paths = [os.path.abspath(given)]
    else:
        paths = find_files([given], SUFFIXES)
        _warn_of_others([os.path.join(given, name) for name in names])
    if not os.path.exists(given):
        paths = _without_leftovers(paths, given)
    for path in paths:
        if os.path.isdir(path):  # Spark's "file" is a folder of parts
            yield from ((part, _partition(os.path.relpath(part, path))) for part in _parts(path))
        else:
            yield path, {name: value for name, value in _partition(path).items() if name in (fields.wanted or ())}


def _warn_of_others(paths: Sequence[str]) -> None:
    if others := [path for path in paths if _OTHER_TABLES.search(path)]:
        warnings.warn(
            f"{len(others)} of the folder's files, such as {others[0]}, are not Parquet, Arrow or CSV by name and are "
            "left out. Convert them, or give a glob or list of the files to read",
            stacklevel=2,
        )


def _parts(root: str) -> list[str]:
    """In plain sorted order, as Arrow's datasets have it, since a seed's batches depend on the order."""
    paths = []
    for folder, below, names in os.walk(root, followlinks=True):
        below[:] = [name for name in below if not is_hidden(name) or (name[0] == "_" and "=" in name)]
        paths += [os.path.join(folder, name) for name in names if not is_hidden(name)]
    _warn_of_others(paths)
    # Hive gives its parts no suffix, and others may give them any.
    if not (parts := [path for path in paths if path.lower().endswith(SUFFIXES) or _may_be_parquet(path)]):
        raise EmptyError(f"the folder {root} holds no Parquet, Arrow or CSV file")
    return sorted(parts)


def _may_be_parquet(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"


def _saved_files(folder: str) -> list[str] | None:
    """The data files of a Hugging Face `save_to_disk` folder, where `map` leaves other Arrow files too."""
    if not all(os.path.isfile(os.path.join(folder, name)) for name in ("state.json", "dataset_info.json")):
        return None
    with open(state := os.path.join(folder, "state.json"), "rb") as file:
        try:
            return [os.path.abspath(os.path.join(folder, each["filename"])) for each in json.load(file)["_data_files"]]
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise FormatError(f"{state} is damaged: it does not list the data files ({error!r})") from None


def _without_leftovers(paths: list[str], pattern: str) -> list[str]:
    """A glob's matches, less a writer's bookkeeping and unfinished work, unless the pattern asks for those."""
    literal = len(os.path.dirname(os.path.abspath(re.split(r"[*?[]", pattern)[0] + "x")))
    asked = [part for part in pattern.split(os.sep) if part and is_hidden(part)]
    saved = {folder: _saved_files(folder) for folder in set(map(os.path.dirname, paths))}
    kept = []
    for path in paths:
        parts = [part for part in path[literal:].split(os.sep) if part and is_hidden(part) and "=" not in part]
        hidden = [part for part in parts if not any(fnmatch.fnmatch(part, each) for each in asked)]
        listed = saved[os.path.dirname(path)]
        if hidden == [os.path.basename(path)] and path.lower().endswith(SUFFIXES):
            warnings.warn(f"{path} is left out as a writer's unfinished work; list it to read it", stacklevel=2)
        elif not hidden and (listed is None or path in listed or os.path.basename(pattern).startswith("cache-")):
            kept.append(path)
    return kept


def _partition(path: str) -> dict[str, str | None]:
    pairs = (part.split("=", 1) for part in path.split(os.sep)[:-1] if "=" in part)
    return {unquote(name): None if value == _NULL_PARTITION else unquote(value) for name, value in pairs}


def _partition_type(values: set[str | None], name: str, fields: Fields) -> pa.DataType:
    """Integers only where that keeps the spelling, or where numbers are asked for."""
    texts = [value for value in values if value is not None]
    whole = r"-?[0-9]{1,18}" if name in fields.numbers else r"0|-?[1-9][0-9]{0,9}"
    if name in fields.texts or not all(re.fullmatch(whole, text) for text in texts):
        return pa.string()
    if all(-(2**31) <= int(text) < 2**31 for text in texts):
        return pa.int32()
    return pa.int64() if name in fields.numbers else pa.string()
