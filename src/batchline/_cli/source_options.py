"""SOURCE and the options for reading it, which several commands share."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import click

from batchline._cli.kinds import KINDS, kind_of
from batchline._cli.output import explain
from batchline._cli.source import SourceSpec
from batchline._formats.table_registry import FORMATS
from batchline._io.locations import redact
from batchline._io.urls import Options
from batchline._types import Sample

_Command: TypeAlias = Callable[..., int | None]

_SOURCES = {
    "WebDataset shards": "'data/*.tar', s3://bucket/train-index.json",
    "a table": "data.csv, 'parts/*.parquet', web.jsonl.zst",
    "images, sound or video": "photos/, 'clips/*.mp4'",
    "arrays": "x.npy y.npy, cells.h5/name, store.zarr/name",
    "token files": "web.bin",
    "batch files": "a folder of batch_<number>.bin",
    "your dataset or loader": "module:object, train.py:make_loader",
}


class _ReadingOption(click.Option):
    """Marks an option as one about SOURCE."""


class SourceCommand(click.Command):
    """Its help has the command's own options first, since most sources need none of the others."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        options = [(each, row) for each in flags if (row := each.get_help_record(ctx))]
        sections = {
            "Options": [row for each, row in options if not isinstance(each, _ReadingOption)],
            "Kinds of SOURCE": list(_SOURCES.items()),
            "Options for reading SOURCE": [row for each, row in options if isinstance(each, _ReadingOption)],
        }
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)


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
        return click.option(self.flag, name, cls=_ReadingOption, help=self.help, callback=convert, **form)(command)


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
        "--storage-option",
        "shards table",
        "KEY=VALUE",
        "A setting for a bucket or server, such as skip_signature=true. May be repeated.",
        _storage_options,
    ),
    "format": _SourceOption(
        "--format", "table", "NAME", f"A table's format, if its extension does not say: csv, {', '.join(FORMATS)}."
    ),
    "in_memory": _SourceOption(
        "--chunked", "table", "", "Read Parquet or Arrow in chunks, not into memory.", lambda given: False
    ),
    "nulls": _SourceOption("--nulls", "table", "VALUE", "Fill a table's missing values with this.", _number_or_text),
    "encoding": _SourceOption("--encoding", "table", "NAME", "CSV: the text encoding, such as cp1252."),
    "delimiter": _SourceOption("--delimiter", "table", "CHAR", "CSV: the character between values."),
    "decimal": _SourceOption("--decimal", "table", "CHAR", "CSV: the decimal mark, a point or a comma."),
    "header": _SourceOption(
        "--header",
        "table",
        "LINE",
        "CSV: the header's line number. If it has none, the names as A,B or false.",
        _header,
    ),
    "quotechar": _SourceOption("--quotechar", "table", "CHAR", "CSV: the quote character, or '' for none."),
    "eos": _SourceOption(
        "--eos", "tokens", "NUMBER", "Token files: the token that ends a document.", click.IntRange(0)
    ),
    "dtype": _SourceOption("--dtype", "tokens", "TYPE", "Token files with no header: the type, such as uint32."),
}


def source_option(name: str) -> Callable[[_Command], _Command]:
    return functools.partial(_OPTIONS[name].add, name)


def takes_source(command: _Command, without: str = "") -> _Command:
    """Gives a command SOURCE and its options, as one `source`. An option of the command's own has the first claim."""
    added = [name for name in _OPTIONS if name not in (without, *inspect.signature(command).parameters)]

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
    about = f"What SOURCE is, if its name does not say: {', '.join(KINDS)}."
    click.option("--kind", cls=_ReadingOption, type=click.Choice(KINDS), metavar="KIND", help=about)(run)
    return click.argument("names", metavar="SOURCE...", nargs=-1, required=True)(run)
