"""Which files hold a table's rows, in which format, and which columns lie in the names of their folders."""

import fnmatch
import glob
import itertools
import json
import os
import re
import stat
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from batchline._errors import EmptyError, FormatError, choice
from batchline._formats.arrow_messages import FILE_START, STREAM_START
from batchline._formats.find_files import Paths, find_files, is_hidden
from batchline._formats.table_fields import Fields
from batchline._formats.table_format import ListedFile, TableFormat, TableScan
from batchline._formats.table_list import FileList, folder_list, read_list
from batchline._formats.table_registry import CSV_SUFFIXES, FORMATS, PACKINGS, SUFFIXES, format_by_name
from batchline._io.braces import expand_braces
from batchline._io.locations import is_remote, is_web, redact, signature
from batchline._io.remote import pinning
from batchline._io.storage_options import Options
from batchline._io.urls import expand_files
from batchline._native.columns import record_length

# A folder means its files of the first of these kinds that it has. JSON files are often notes on the others.
_PREFERRED = (
    FORMATS["parquet"].suffixes + FORMATS["arrow"].suffixes + CSV_SUFFIXES,
    tuple(suffix for suffix in SUFFIXES if suffix.removeprefix(".json") not in PACKINGS),
    SUFFIXES,
)
_LIST_NAME = re.compile(r"(?:[-_/]index|/state)\.json$")
_OTHER_TABLES = re.compile(r"(?i)\.(jsonl|ndjson|orc|avro|xlsx?|ods|h5|hdf5|tfrecords?|mds|psv|tab|csv\.zip)(\.\w+)?$")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


Partition = dict[str, str | None]


class TablePath(NamedTuple):
    path: str
    partition: dict[str, pa.Scalar]  # as from year=2024/
    format: str | TableFormat
    scan: TableScan | None = None  # from a list, as is the size
    size: int = 0

    @property
    def name(self) -> str:
        return redact(self.path)


class _Found(NamedTuple):
    file: ListedFile
    partition: Partition
    format: str | None = None


def find_tables(
    source: Paths, fields: Fields, options: Options = None, format: str | TableFormat | None = None
) -> list[TablePath]:
    if not isinstance(format, TableFormat):
        choice("format", format, None, "csv", *FORMATS)
    given = [source] if isinstance(source, str | bytes | os.PathLike) else list(source)
    if not given:
        raise EmptyError("the list of files is empty")
    finder = _Finder(fields, options, format, len(given) == 1)
    found = [each for pattern in given for each in finder.files(pattern)]
    if format and (other := next((each for each in found if each.format not in (None, format)), None)):
        raise ValueError(f"format is {format!r}, but {redact(other.file.name)} is listed as {other.format!r}")
    names = dict.fromkeys(name for each in found for name in each.partition)
    kinds = {name: _partition_type({each.partition.get(name) for each in found}, name, fields) for name in names}
    return [
        TablePath(
            file.name,
            {name: pa.scalar(value, pa.string()).cast(kinds[name]) for name, value in keys.items()},
            format or listed_format or _format_of(file.name),
            file.scan,
            file.size,
        )
        for file, keys, listed_format in found
    ]


def _format_of(path: str) -> str:
    by_name, head = format_by_name(redact(path)), b""
    if is_remote(path):
        if by_name is None:
            raise ValueError(f"the name of {redact(path)} does not tell its format; give format=, or end a folder in /")
    elif stat.S_ISREG(os.stat(path).st_mode):  # and not a pipe, which can be read only once
        with open(path, "rb") as file:
            head = file.read(12)
    if head.startswith(b"PAR1\x15") or by_name == "parquet":
        return "parquet"
    if record_length(head) >= 0:  # which a checksum vouches for
        return "tfrecord"
    is_arrow = head.startswith((FILE_START, STREAM_START)) and by_name in (None, "csv", "jsonl")
    return "arrow" if is_arrow else by_name or "csv"


class _Finder:
    def __init__(self, fields: Fields, options: Options, format: str | TableFormat | None, alone: bool) -> None:
        self._fields, self._options, self._format, self._alone = fields, options, format, alone
        self._pin = pinning(options)
        self._formats = [name for name in FORMATS if format in (None, name)]
        self._preferred: Sequence[tuple[str, ...]] = _PREFERRED
        if isinstance(format, TableFormat):
            self._preferred = [("",)]
        elif format:
            self._preferred = [CSV_SUFFIXES if format == "csv" else FORMATS[format].suffixes]

    def files(self, pattern: "str | bytes | os.PathLike[str]") -> Iterator[_Found]:
        if not isinstance(pattern, str | bytes | os.PathLike):
            raise TypeError(f"expected the path of a file, not {type(pattern).__name__}")
        text = os.fsdecode(pattern)
        if is_remote(text):
            for name in expand_braces(text) if not glob.has_magic(redact(text)) else [text]:
                yield from self._remote(name)
            return
        found: dict[str, _Found] = {}

        def local(path: str) -> list[str]:
            listed = folder_list(path, None, self._formats) if os.path.isdir(path) else None
            own = self._listed(listed) if listed else [_Found(ListedFile(p), keys) for p, keys in self._local(path)]
            if not own:
                raise EmptyError(f"{path} matches only files that a writer keeps beside its data")
            found.update((each.file.name, each) for each in own)
            return [each.file.name for each in own]

        names = expand_files(pattern if isinstance(pattern, os.PathLike) else text, None, (), local)
        yield from self._with_lists([found[name] for name in names])

    def _remote(self, url: str) -> Iterator[_Found]:
        """A name with no suffix is taken for a folder, unless `format` says that it is a file."""
        name = redact(url := self._pin(url))
        is_plain = not glob.has_magic(name)
        if is_plain and not is_web(url) and not self._format and "." not in name.partition("://")[2].rpartition("/")[2]:
            url = f"{url.removesuffix(signature(url)).rstrip('/')}/{signature(url)}"
        is_folder = redact(url).endswith("/")
        if is_plain and is_folder and (listed := folder_list(url, self._options, self._formats)):
            yield from self._listed(listed)
            return
        if is_folder and is_web(url):
            raise ValueError(f"a web server's folder cannot be listed; name the files in {name}, as with braces")
        urls = expand_files(url, self._options, self._preferred[-1], lambda path: [path])
        if is_folder:
            suffixes = self._suffixes(map(redact, urls))
            urls = [each for each in urls if redact(each).lower().endswith(suffixes)]
        yield from self._with_lists([_Found(ListedFile(each), self._named_partition(redact(each))) for each in urls])

    def _with_lists(self, found: list[_Found]) -> Iterator[_Found]:
        """Lists stand for the files in them. Among other files, as in `data/*`, they are left out."""
        if len(found) == 1 and self._alone and redact(found[0].file.name).lower().endswith(".json"):
            lists = found
        else:
            lists = [each for each in found if _LIST_NAME.search(redact(each.file.name))]
        read = {each.file.name: read_list(each.file.name, self._options) for each in lists}
        if data := [each for each in found if not read.get(each.file.name)]:
            yield from data
        else:
            yield from itertools.chain.from_iterable(self._listed(listed) for listed in read.values() if listed)

    def _listed(self, listed: FileList) -> list[_Found]:
        files = [file._replace(name=self._pin(file.name)) for file in listed.files]
        return [_Found(*each, listed.format) for each in zip(files, listed.partitions, strict=True)]

    def _suffixes(self, names: Iterable[str]) -> tuple[str, ...]:
        names = [name.lower() for name in names]
        return next((each for each in self._preferred if any(n.endswith(each) for n in names)), self._preferred[0])

    def _named_partition(self, path: str) -> Partition:
        return {name: value for name, value in _partition(path).items() if name in (self._fields.wanted or ())}

    def _local(self, given: str) -> Iterator[tuple[str, Partition]]:
        is_folder = os.path.isdir(given)
        if is_folder and _saved_files(given) == []:  # which raises if the list is damaged
            return
        if is_folder and os.path.isdir(os.path.join(given, "_delta_log")):
            warnings.warn(
                f"{given} is a Delta table, whose deleted and replaced rows are read too. For its present rows, "
                "give the files that deltalake.DeltaTable(path).file_uris() lists",
                stacklevel=2,
            )
        names = sorted(name for name in os.listdir(given) if not is_hidden(name)) if is_folder else []
        if is_folder and any("=" in name and os.path.isdir(os.path.join(given, name)) for name in os.listdir(given)):
            paths = [os.path.abspath(given)]
        else:
            paths = find_files([given], suffixes := self._suffixes(names))
            _warn_of_others([os.path.join(given, name) for name in names], suffixes)
        if not os.path.exists(given):
            paths = _without_leftovers(paths, given)
        for path in paths:
            if os.path.isdir(path):  # Spark's "file" is a folder of parts
                yield from ((part, _partition(os.path.relpath(part, path))) for part in self._parts(path))
            else:
                yield path, self._named_partition(path)

    def _parts(self, root: str) -> list[str]:
        """In plain sorted order, as Arrow's datasets have it, since a seed's batches depend on the order."""
        paths = []
        for folder, below, names in os.walk(root, followlinks=True):
            below[:] = [name for name in below if not is_hidden(name) or (name[0] == "_" and "=" in name)]
            paths += [os.path.join(folder, name) for name in names if not is_hidden(name)]
        _warn_of_others(paths, suffixes := self._suffixes(paths))
        # Hive gives its parts no suffix, and others may give them any.
        if not (parts := [path for path in paths if path.lower().endswith(suffixes) or _may_be_parquet(path)]):
            raise EmptyError(f"the folder {root} holds no file of a table")
        return sorted(parts)


def _warn_of_others(paths: Sequence[str], taken: tuple[str, ...]) -> None:
    if others := [path for path in paths if _OTHER_TABLES.search(path) and not path.lower().endswith(taken)]:
        warnings.warn(
            f"{len(others)} of the folder's files, such as {others[0]}, are in another format and are "
            "left out. Convert them, or give a glob or list of the files to read",
            stacklevel=2,
        )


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


def _partition(path: str) -> Partition:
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
