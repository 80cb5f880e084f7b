"""What a SOURCE on the command line is, and how it is opened."""

import contextlib
import functools
import glob
import inspect
import itertools
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import click

from batchline._cli.output import counted, explain, some
from batchline._cli.user_code import Pipeline, is_object_name, open_object
from batchline._errors import EmptyError, Error
from batchline._formats.find_files import find_files
from batchline._io.braces import expand_braces
from batchline._io.locations import is_pipe, is_remote, local_only, local_path, redact
from batchline._io.urls import TAR_NAME, Options
from batchline._sources.arrays import Arrays
from batchline._sources.batch_files import BatchFiles
from batchline._sources.dataset import BuiltinDataset
from batchline._sources.image_folder import IMAGE_SUFFIXES, ImageFolder
from batchline._sources.shards import Shards
from batchline._sources.table import Table
from batchline._types import Sample

_Command: TypeAlias = Callable[..., int | None]

TABLE_SUFFIXES = (
    *(".parquet", ".pq", ".arrow", ".feather", ".ipc", ".arrows"),
    *(kind + packing for kind in (".csv", ".tsv") for packing in ("", ".gz", ".bz2", ".xz", ".zst")),
)
# In the order in which they win where a glob matches several: img2dataset leaves tables beside its shards.
KINDS = ("shards", "batches", "images", "npy", "table", "object")

HELP = """SOURCE is tar shards (files, folder, glob, brace pattern, URL or shard list), a folder of images or of
batch_<number>.bin files, .npy files, Parquet, Arrow or CSV files, or module:object for a dataset or loader of yours."""


@dataclass(frozen=True)
class SourceSpec:
    kind: str
    names: tuple[str, ...]
    fields: tuple[str, ...] | None = None
    allow_pickle: bool = False
    storage_options: Options = None
    options: dict[str, Sample] = field(default_factory=dict)  # the other arguments of its class

    def __str__(self) -> str:
        return some([redact(name) for name in self.names], 2)

    @property
    def files(self) -> list[str]:
        """Of `.npy` files and tables."""
        names = [each for name in self.names for each in _expanded(name)]
        return find_files(names, (".npy",) if self.kind == "npy" else TABLE_SUFFIXES)

    @property
    def partitioned(self) -> bool:
        return len(self.names) == 1 and os.path.isdir(self.names[0]) and _has_partitions(self.names[0])

    def open(self) -> Pipeline:
        name = self.names[0]
        match self.kind:
            case "object":
                return open_object(name)
            case "shards":
                options = self.storage_options
                return Pipeline(
                    Shards(self.names, self.fields, storage_options=options, allow_pickle=self.allow_pickle)
                )
            case "batches":
                return Pipeline(BatchFiles(name))
            case "images":
                return Pipeline(_open_images(self.names))
            case "npy":
                return Pipeline(Arrays(*self.files))
        return Pipeline(Table(name if self.partitioned else self.files, self.fields, **self.options))

    def field_names(self, dataset: object) -> tuple[str, ...] | None:
        """Names for the parts of a sample that is a tuple or a bare value."""
        if self.kind == "npy":
            stems = tuple(os.path.basename(path).rpartition(".")[0] for path in self.files)
            return stems if len(set(stems)) == len(stems) else None
        if self.kind == "images":
            return ("image", "class") if isinstance(dataset, ImageFolder) else ("image",)
        return {"shards": self.fields, "batches": ("inputs", "targets")}.get(self.kind)


class ImageFiles(BuiltinDataset):
    """Images with no classes. A sample is a file's bytes."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> bytes:
        with open(self._paths[index], "rb", buffering=0) as file:
            return file.readall()

    def _describe(self, index: int) -> str:
        return self._paths[index]


def _open_images(names: tuple[str, ...]) -> ImageFolder | ImageFiles:
    if len(names) == 1 and os.path.isdir(names[0]):
        loose = sum(name.lower().endswith(IMAGE_SUFFIXES) for name in _visible(names[0]))
        try:
            folder = ImageFolder(names[0])
        except EmptyError:
            if not loose:
                raise
        else:
            # A preview beside the class folders is no part of the data; nor are thumbnails beside the photos.
            fewer, where = (loose, "directly in") if len(folder) > loose else (len(folder), "in the subfolders of")
            if fewer:
                warnings.warn(f"left out {counted(fewer, 'image')} {where} {names[0]}", stacklevel=1)
            if len(folder) > loose:
                return folder
    return ImageFiles(find_files([each for name in names for each in _expanded(name)], IMAGE_SUFFIXES))


def _expanded(name: str) -> list[str]:
    return [name] if os.path.exists(name) else list(expand_braces(name))


def _visible(folder: str) -> list[str]:
    return [name for name in os.listdir(folder) if not name.startswith(".")]


def _has_partitions(folder: str) -> bool:
    return any("=" in name and os.path.isdir(os.path.join(folder, name)) for name in _visible(folder))


def _kind_of_file(name: str) -> str | None:
    name = name.lower()
    if TAR_NAME.search(name):
        return "shards"
    if re.fullmatch(r"batch_[0-9]+\.bin", os.path.basename(name)):
        return "batches"
    endings = {"images": IMAGE_SUFFIXES, "npy": (".npy",), "table": TABLE_SUFFIXES}
    return next((kind for kind, suffixes in endings.items() if name.endswith(suffixes)), None)


def _kind_of_folder(folder: str) -> str:
    names = _visible(folder)
    counts = Counter(map(_kind_of_file, names))
    if counts["shards"] or counts["batches"]:
        return "shards" if counts["shards"] else "batches"
    # A plot beside some arrays does not make an image folder, nor do labels beside the images make a table.
    other = "npy" if counts["npy"] >= counts["table"] else "table"
    images = (file for _, _, files in os.walk(folder) for file in files if _kind_of_file(file) == "images")
    if next(itertools.islice(images, counts[other], None), None):
        return "images"
    if _has_partitions(folder):
        return "table"
    if counts[other]:
        return other
    if any(os.path.islink(path := os.path.join(folder, name)) and os.path.isdir(path) for name in names):
        return "images"  # whose classes are links, which the walk does not follow
    raise Error(f"the folder {folder} holds no images, nor directly any shards, batch files, .npy files or tables")


def _kind_of(name: str) -> str:
    if is_pipe(name):
        raise Error(f"a command is not a SOURCE; put Stream.shards({redact(name)!r}) in a module, and name that")
    if is_remote(name) and _kind_of_file(redact(name)) in ("npy", "images", "batches"):
        local_only(name)
    if is_remote(name) or name.startswith("file://") or ("::" in name and not os.path.exists(name)):
        return "shards"
    path = local_path(name)
    if os.path.isdir(path):
        return _kind_of_folder(path)
    if (kind := _kind_of_file(path)) == "batches":
        raise Error(f"batch files are read by the folder: name {os.path.dirname(path) or '.'}, not {name}")
    if kind or path.lower().endswith(".json"):
        return kind or "shards"
    if os.path.exists(path):
        raise Error(f"the name {name} does not say what is in it; say so with --kind")
    if is_object_name(name):
        return "object"
    if "{" in name and (first := _expanded(name)[0]) != name:
        return _kind_of(first)
    kinds = {_kind_of_file(match) for match in glob.glob(path, recursive=True)}
    if kind := next((kind for kind in KINDS if kind in kinds and kind != "batches"), None):
        return kind
    raise Error(f"found no data at {name}: it is no file or folder, fits none as a pattern, and is not module:object")


def _parse(names: tuple[str, ...], kind: str | None, given: dict[str, Sample]) -> SourceSpec:
    names = tuple(map(os.path.expanduser, names))
    if kind is None:
        kinds = {_kind_of(name): name for name in names}
        if len(kinds) > 1:
            found = " and ".join(f"{redact(name)} is {kind}" for kind, name in kinds.items())
            raise click.UsageError(f"the sources must be of one kind, but {found}")
        (kind,) = kinds
    if kind in ("batches", "object") and len(names) > 1:
        raise click.UsageError(f"only one source of the kind {kind} can be read at a time, not {len(names)}")
    for option in map(_OPTIONS.__getitem__, given):
        if kind not in option.kinds.split():
            meant = option.kinds.replace("table", "tables").replace(" ", " and ")
            raise click.UsageError(f"{option.flag} is for {meant}, and this source is {kind}")
    fields, allow_pickle = given.pop("fields", None), given.pop("allow_pickle", False)
    return SourceSpec(kind, names, fields, allow_pickle, given.pop("storage_options", None), given)


class _SourceOption(NamedTuple):
    """An argument of the classes behind some `kinds` of source. Its value is `None` unless it is given."""

    flag: str
    kinds: str
    metavar: str  # empty for a switch
    help: str
    parse: Callable[[Sample], object] = str

    def add(self, name: str, command: _Command) -> _Command:
        def convert(context: click.Context, option: click.Parameter, value: object) -> object:
            return None if value in (None, (), False) else self.parse(value)

        form: dict[str, Sample] = (
            {"metavar": self.metavar, "multiple": "=" in self.metavar} if self.metavar else {"is_flag": True}
        )
        return click.option(self.flag, name, help=self.help, callback=convert, **form)(command)


def _listed(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(","))


def _header(text: str) -> int | tuple[str, ...]:
    return False if text.lower() == "false" else int(text) if text.isdecimal() else _listed(text)


def _number_or_text(text: str) -> float | str:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def _storage_options(pairs: tuple[str, ...]) -> Options:
    groups: dict[str, dict[str, object]] = {}
    for name, equals, value in (pair.partition("=") for pair in pairs):
        if not (name and equals):
            raise click.BadParameter("expected KEY=VALUE")
        group, _, key = name.rpartition(".")
        groups.setdefault(group, {})[key] = {"true": True, "false": False}.get(value, value)
    return groups.pop("", {}) | groups


_OPTIONS = {
    "fields": _SourceOption("--fields", "shards table", "A,B", "Read only these fields or columns.", _listed),
    "allow_pickle": _SourceOption("--allow-pickle", "shards", "", "Decode pickles, which can run code.", bool),
    "storage_options": _SourceOption(
        "--storage-option", "shards", "KEY=VALUE", "As in skip_signature=true. May be repeated.", _storage_options
    ),
    "nulls": _SourceOption("--nulls", "table", "VALUE", "What to put in a table's gaps.", _number_or_text),
    "encoding": _SourceOption("--encoding", "table", "NAME", "Of a CSV file, such as cp1252."),
    "delimiter": _SourceOption("--delimiter", "table", "MARK", "Of a CSV file."),
    "decimal": _SourceOption("--decimal", "table", "MARK", "Of a CSV file: a point or a comma."),
    "header": _SourceOption("--header", "table", "LINE", "Of a CSV file: a line's number, A,B or false.", _header),
    "quotechar": _SourceOption("--quotechar", "table", "MARK", "Of a CSV file; '' for none."),
}
storage_option = functools.partial(_OPTIONS["storage_options"].add, "storage_options")


def takes_source(command: _Command) -> _Command:
    """Gives a command SOURCE and its options, as one `source`. An option of the command's own has the first claim."""
    added = [name for name in _OPTIONS if name not in inspect.signature(command).parameters]

    @functools.wraps(command)
    def run(names: tuple[str, ...], kind: str | None, **options: object) -> int | None:
        source = _parse(names, kind, {name: value for name in added if (value := options.pop(name)) is not None})
        try:
            return command(source=source, **options)
        except (click.ClickException, ImportError, OSError):
            raise
        except Exception as error:
            if not any(os.path.basename(redact(name).rstrip("/")) in explain(error) for name in source.names):
                error.add_note(f"the source is {source}")
            raise

    for name in reversed(added):
        _OPTIONS[name].add(name, run)
    click.option("--kind", type=click.Choice(KINDS), help="What SOURCE is, where its name does not say.")(run)
    return click.argument("names", metavar="SOURCE...", nargs=-1, required=True)(run)
