"""What a SOURCE on the command line is, and how it is opened."""

import contextlib
import functools
import inspect
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import click

from batchline._cli import media
from batchline._cli.kinds import KINDS, expanded, kind_of, visible
from batchline._cli.output import counted, explain, some
from batchline._cli.user_code import Pipeline, open_object
from batchline._errors import EmptyError, require
from batchline._formats.array_paths import is_stored_array
from batchline._formats.find_files import find_files
from batchline._formats.table_registry import FORMATS
from batchline._formats.token_file import TOKEN_SUFFIXES, inspect_tokens, token_type
from batchline._io.file import LocalFile
from batchline._io.locations import is_remote, redact
from batchline._io.urls import Options, expand_files
from batchline._sources.arrays import Arrays
from batchline._sources.batch_files import BatchFiles
from batchline._sources.dataset import BuiltinDataset
from batchline._sources.image_folder import IMAGE_SUFFIXES, ImageFolder
from batchline._sources.shards import Shards
from batchline._sources.table import Table
from batchline._sources.tokens import Tokens
from batchline._types import Sample

if TYPE_CHECKING:
    from batchline._formats.table_paths import TablePath

_Command: TypeAlias = Callable[..., int | None]

_TOKEN_WINDOW = 1024
_LARGE_TABLE = 2**28  # bytes in its files

HELP = """SOURCE is tar shards or a table (files, folder, glob, brace pattern, URL or list), a folder of images or of
batch_<number>.bin files, .npy files, arrays in HDF5 or Zarr (as x.h5/name), token files, sound or video files, or
module:object for a dataset or loader of yours."""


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
        """Of arrays, tokens and media."""
        if self.kind == "tokens":
            from batchline.text._from_files import _local_matches

            return expand_files(self.names, None, TOKEN_SUFFIXES, _local_matches)
        names = [each for name in self.names for each in expanded(name)]
        suffixes = media.SUFFIXES if self.kind == "media" else (".npy",)
        return [path for name in names for path in ([name] if is_stored_array(name) else find_files(name, suffixes))]

    @property
    def tables(self) -> "list[TablePath]":
        require("pyarrow", "table")
        from batchline._formats.table_fields import Fields
        from batchline._formats.table_paths import find_tables

        return find_tables(self.names, Fields(self.fields), self.storage_options, self.options.get("format"))

    def chunked_if_large(self) -> "SourceSpec":
        """For a command that reads rows only once, and so gains nothing from having them in memory."""
        if self.kind != "table" or any(map(is_remote, self.names)):
            return self
        files = self.tables
        large = sum(file.size or os.path.getsize(file.path) for file in files) > _LARGE_TABLE
        has_chunks = {file.format for file in files} in ({"parquet"}, {"arrow"})
        return replace(self, options=self.options | {"in_memory": False}) if large and has_chunks else self

    def open(self) -> Pipeline:
        name = self.names[0]
        access: dict[str, Sample] = {"storage_options": self.storage_options, "allow_pickle": self.allow_pickle}
        match self.kind:
            case "object":
                return open_object(name)
            case "shards":
                return Pipeline(Shards(self.names, self.fields, **access))
            case "batches":
                return Pipeline(BatchFiles(name))
            case "images":
                return Pipeline(_open_images(self.names))
            case "npy" | "arrays":
                return Pipeline(Arrays(*self.files))
            case "media":
                return Pipeline(_MediaFiles(self.files))
            case "tokens":
                return Pipeline(_open_tokens(self.files, **self.options))
        return Pipeline(Table(self.names, self.fields, **access, **self.options))

    def field_names(self, dataset: object) -> tuple[str, ...] | None:
        """Names for the parts of a sample that is a tuple or a bare value."""
        if self.kind in ("npy", "arrays"):
            stems = tuple(os.path.splitext(os.path.basename(redact(path).rstrip("/")))[0] for path in self.files)
            return stems if len(set(stems)) == len(stems) else None
        if self.kind == "images":
            return ("image", "class") if isinstance(dataset, ImageFolder) else ("image",)
        return {"shards": self.fields, "batches": ("inputs", "targets"), "tokens": ("tokens",)}.get(self.kind)


class ImageFiles(BuiltinDataset):
    """Images with no classes. A sample is a file's bytes."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Sample:
        with open(self._paths[index], "rb", buffering=0) as file:
            return file.readall()

    def _describe(self, index: int) -> str:
        return self._paths[index]


class _MediaFiles(ImageFiles):
    """A sample has the file's bytes under its ending, as in a shard."""

    def __getitem__(self, index: int) -> Sample:
        return {self._paths[index].rpartition(".")[2].lower(): super().__getitem__(index)}


def _open_images(names: tuple[str, ...]) -> ImageFolder | ImageFiles:
    if len(names) == 1 and os.path.isdir(names[0]):
        loose = sum(name.lower().endswith(IMAGE_SUFFIXES) for name in visible(names[0]))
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
    return ImageFiles(find_files([each for name in names for each in expanded(name)], IMAGE_SUFFIXES))


def _open_tokens(paths: list[str], eos: int | None = None, dtype: str | None = None) -> BuiltinDataset:
    """Documents, or windows where nothing says how the tokens are cut."""
    from batchline.text import Documents

    if eos is None and not any(map(is_remote, paths)):
        files = [inspect_tokens(LocalFile(path, path), None if dtype is None else token_type(dtype)) for path in paths]
        if not all(file.megatron for file in files):
            return Tokens(paths, min([_TOKEN_WINDOW, *(file.tokens for file in files if file.tokens)]), dtype)
    return Documents(paths, eos=eos, dtype=dtype)


def _parse(names: tuple[str, ...], kind: str | None, given: dict[str, Sample]) -> SourceSpec:
    names = tuple(map(os.path.expanduser, names))
    told_by = {"format": "table", "eos": "tokens", "dtype": "tokens"}
    if (kind := kind or next((told_by[name] for name in given if name in told_by), None)) is None:
        kinds = {kind_of(name, given.get("storage_options")): name for name in names}
        if "arrays" in kinds:
            kinds.pop("npy", None)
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
    "allow_pickle": _SourceOption("--allow-pickle", "shards table", "", "Decode pickles, which can run code.", bool),
    "storage_options": _SourceOption(
        "--storage-option", "shards table", "KEY=VALUE", "As in skip_signature=true. May be repeated.", _storage_options
    ),
    "format": _SourceOption("--format", "table", "NAME", f"Of a table, if not by name: csv, {', '.join(FORMATS)}."),
    "in_memory": _SourceOption("--chunked", "table", "", "Do not read a table into memory.", lambda given: False),
    "nulls": _SourceOption("--nulls", "table", "VALUE", "What to put in a table's gaps.", _number_or_text),
    "encoding": _SourceOption("--encoding", "table", "NAME", "Of a CSV file, such as cp1252."),
    "delimiter": _SourceOption("--delimiter", "table", "MARK", "Of a CSV file."),
    "decimal": _SourceOption("--decimal", "table", "MARK", "Of a CSV file: a point or a comma."),
    "header": _SourceOption("--header", "table", "LINE", "Of a CSV file: a line's number, A,B or false.", _header),
    "quotechar": _SourceOption("--quotechar", "table", "MARK", "Of a CSV file; '' for none."),
    "eos": _SourceOption("--eos", "tokens", "NUMBER", "The token that ends each document.", click.IntRange(0)),
    "dtype": _SourceOption("--dtype", "tokens", "TYPE", "Of tokens that have no header, such as uint32."),
}


def source_option(name: str) -> Callable[[_Command], _Command]:
    return functools.partial(_OPTIONS[name].add, name)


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
        source_option(name)(run)
    click.option("--kind", type=click.Choice(KINDS), help="What SOURCE is, where its name does not say.")(run)
    return click.argument("names", metavar="SOURCE...", nargs=-1, required=True)(run)
