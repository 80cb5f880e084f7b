"""`batchline pack`."""

import contextlib
import fnmatch
import glob
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import click

from batchline._cli.output import LocalPath, Report, counted, local_argument, progress, reports, some
from batchline._cli.user_code import Pipeline
from batchline._errors import EmptyError, Error, FormatError
from batchline._formats.codecs import gunzip
from batchline._formats.tar.writer import SHARD_PATTERN, ShardWriter
from batchline._io.atomic import new_file
from batchline._io.locks import own, try_lock
from batchline._sources.image_folder import IMAGE_SUFFIXES

_LITTER = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini")
_LOCK = ".lock"


@dataclass(slots=True)
class _FileGroup:
    key: str
    files: dict[str, str]  # by field
    label: int | None


def _size(context: click.Context, option: click.Parameter, text: str) -> int:
    parts = re.fullmatch(r"(\d{1,18}(?:\.\d+)?(?:e\d\d?)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if parts and (size := int(float(parts[1]) * (1024 if parts[3] else 1000) ** " kmgt".index(parts[2] or " "))):
        return size
    raise click.BadParameter(f"expected a size such as 500MB or 1GiB, not {text}")


@click.command(short_help="Turn a folder into shuffled WebDataset shards.")
@click.argument("folder", type=LocalPath(exists=True, file_okay=False))
@click.argument("pattern")
@click.option(
    "--classes/--no-classes",
    default=None,
    help="Treat subfolders as classes. By default, if they hold most of the files.",
)
@click.option(
    "--include", multiple=True, metavar="GLOB", help="Take only matching files, such as '*.jpg'. May be repeated."
)
@click.option("--max-count", type=click.IntRange(1), default=100_000, help="The most samples in a shard.")
@click.option("--max-bytes", default="1GB", metavar="SIZE", callback=_size, help="The largest size of a shard.")
@click.option("--shuffle/--no-shuffle", default=True, help="Shuffle the samples, or sort them by name.")
@click.option("--seed", type=click.IntRange(0), default=0, help="The seed for the shuffle.")
@click.option("--force", is_flag=True, help="Replace existing shards.")
@reports
def pack(
    report: Report,
    folder: str,
    pattern: str,
    classes: bool | None,
    include: tuple[str, ...],
    max_count: int,
    max_bytes: int,
    shuffle: bool,
    seed: int,
    force: bool,
) -> None:
    """Write the files in FOLDER as tar shards, and a list of the shards.

    PATTERN names the shards, and has a place for their number: out/train-%06d.tar

    Files that differ only in their extension, such as a.jpg and a.txt, become one sample.
    """
    pattern = local_argument(pattern)
    _check_pattern(pattern, folder, force)
    paths = [path for path in _walk(folder, "", ()) if not include or _fits(path, include)]
    if classes is None:
        classes = 2 * sum("/" in path for path in paths) > len(paths)
    names = sorted(e.name for e in _entries(folder) if e.is_dir()) if classes else None
    left_out = [path for path in paths if not _split(path)[1] or (classes and "/" not in path)]
    samples = _group(sorted(set(paths) - set(left_out)), names)
    if left_out:
        reason = "no extension to name a field" + (", or no class folder" if classes else "")
        warnings.warn(f"left out {counted(len(left_out), 'file')} with {reason}: {some(left_out)}", stacklevel=1)
    if not samples:
        raise EmptyError(
            f"there is no file to pack in {folder}" + (f" that matches {some(include)}" if include else "")
        )

    reading = Pipeline(samples, lambda sample: _read(folder, sample))
    with (
        _all_or_nothing(pattern) as (temporary, written),
        ShardWriter(temporary, max_count=max_count, max_bytes=max_bytes) as writer,
        reading.loader(batch_size=None, shuffle=shuffle, seed=seed, num_workers=4, backend="threads") as loader,
        progress("Packing", len(samples), "samples") as bar,
    ):
        for sample in loader:
            writer.write(sample)
            bar.update()
    listing, shards = written[-1], len(written) - 1
    names_path = listing.removesuffix("index.json") + "classes.json" if names else None
    report.line(f"wrote {listing}: {counted(len(samples), 'sample')} in {counted(shards, 'shard')}")
    if names and names_path:
        with new_file(names_path) as file:
            file.write(json.dumps(names, indent=1).encode() + b"\n")
        report.line(f"wrote {names_path}: the names of {counted(len(names), 'class')}")
    if os.path.exists(pattern % shards):
        warnings.warn(f"{pattern % shards} is left from an earlier run, so open the list and not a glob", stacklevel=1)
    report.result(out=listing, samples=len(samples), shards=shards, classes=names_path, left_out=left_out)


@contextlib.contextmanager
def _all_or_nothing(pattern: str) -> Iterator[tuple[str, list[str]]]:
    """A pattern to write to instead, and then the files' paths, the list last.

    Each shard of a failed run would be whole, so beside those of an earlier run nothing would show the mixture.
    """
    folder = os.path.abspath(os.path.dirname(pattern % 0))
    os.makedirs(folder, exist_ok=True)
    written: list[str] = []
    for left in glob.glob(os.path.join(glob.escape(folder), ".packing-*", _LOCK)):
        if lock := try_lock(left):  # its run was killed
            with lock:
                shutil.rmtree(os.path.dirname(left), ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=".packing-", dir=folder) as staging, own(os.path.join(staging, _LOCK)):
        yield os.path.join(staging.replace("%", "%%"), os.path.basename(pattern)), written
        names = sorted(set(os.listdir(staging)) - {_LOCK}, key=lambda name: name.endswith("index.json"))
        written += [os.path.join(folder, name) for name in names]
        with contextlib.suppress(FileNotFoundError):
            os.unlink(written[-1])
        for name, path in zip(names, written, strict=True):
            os.replace(os.path.join(staging, name), path)


def _check_pattern(pattern: str, folder: str, force: bool) -> None:
    if not SHARD_PATTERN.fullmatch(pattern):
        raise click.UsageError(
            f"PATTERN must be a path with a place for one number, such as out/train-%06d.tar, not {pattern}"
        )
    inside = os.path.realpath(folder)
    if os.path.commonpath([inside, os.path.realpath(pattern % 0)]) == inside:
        raise click.UsageError(f"the shards must be written outside {folder}, or they would become part of its data")
    if os.path.exists(pattern % 0) and not force:
        raise Error(f"{pattern % 0} exists; --force replaces it")


def _fits(path: str, globs: Sequence[str]) -> bool:
    forms = path.lower(), os.path.basename(path).lower()
    return any(fnmatch.fnmatchcase(form, each.lower()) for each in globs for form in forms)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        found = [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _LITTER]
    return sorted(found, key=lambda entry: entry.name)


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    """The files below a folder. Unlike `os.walk`, it hides no error and no cycle."""
    if (real := os.path.realpath(folder)) in above:
        raise FormatError(f"{folder} leads back to a folder that contains it; remove the link")
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        elif entry.is_file():
            yield prefix + entry.name
        else:
            raise FormatError(f"{entry.path} is a broken link, or is not a regular file")


def _split(path: str) -> tuple[str, str]:
    """A path's stem and ending. `.gz` is part of the ending before it."""
    stem, ending = os.path.splitext(path)
    if ending.lower() == ".gz":
        stem, inner = os.path.splitext(stem)
        ending = inner + ending
    ending = ending[1:].lower()
    return stem, "jpg" if ending == "jpeg" else ending


def _group(paths: list[str], classes: list[str] | None) -> list[_FileGroup]:
    numbers = {name: number for number, name in enumerate(classes or ())}
    stems = {_split(path)[0] for path in paths}
    samples: dict[str, _FileGroup] = {}
    by_stem: dict[str, _FileGroup] = {}
    for path in paths:
        stem, field = _split(path)
        # a.seg.png belongs to a.jpg, but cat.1.jpg and cat.2.jpg are samples of their own.
        shorter, middle = os.path.splitext(stem)
        if middle[1:2].isalpha() and shorter in stems and not (classes and _is_image(field)):
            stem, field = shorter, f"{middle[1:].lower()}.{field}"
        if classes and field == "cls":
            raise Error(f"{path} would clash with the class number that pack writes; pass --no-classes")
        sample = by_stem.get(stem)
        if (
            sample is None
            or field in sample.files
            or (classes and _is_image(field) and any(map(_is_image, sample.files)))
        ):
            above, slash, name = stem.rpartition("/")
            key = above + slash + name.replace(".", "_")  # a dot would begin the field
            while key in samples:
                key += "_"
            sample = samples[key] = _FileGroup(key, {}, numbers[path.partition("/")[0]] if classes else None)
            by_stem.setdefault(stem, sample)
        sample.files[field] = path
    return list(samples.values())


def _is_image(field: str) -> bool:
    return f".{field}" in IMAGE_SUFFIXES


def _read(folder: str, sample: _FileGroup) -> dict[str, object]:
    fields: dict[str, object] = {"__key__": sample.key} | ({} if sample.label is None else {"cls": sample.label})
    for field, path in sample.files.items():
        with open(os.path.join(folder, path), "rb", buffering=0) as file:
            data = file.readall()
        try:
            fields[field] = gunzip(data) if f".{field}".endswith(".gz") else data  # the writer compresses it again
        except ValueError as error:
            raise FormatError(f"{file.name} is not whole gzip data: {error}") from None
    return fields
