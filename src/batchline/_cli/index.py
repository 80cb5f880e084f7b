"""`batchline index`."""

import contextlib
import json
import os
import sys
import warnings

import click

from batchline._cli.checks import raw_samples
from batchline._cli.kinds import kind_of
from batchline._cli.output import Report, check_destination, counted, explain, reports, tell
from batchline._cli.source import SourceSpec
from batchline._cli.source_options import source_option
from batchline._errors import EmptyError, Error
from batchline._formats.tar.format import Tar
from batchline._io.atomic import new_file
from batchline._io.file import LocalFile
from batchline._io.locations import is_remote, local_path, redact
from batchline._io.parallel import in_parallel
from batchline._io.shard_list import shard_list_document
from batchline._io.urls import Options, expand
from batchline._types import Sample


@click.command(short_help="Count shards or table files once, to open them faster.")
@click.argument("names", metavar="SOURCE...", nargs=-1, required=True)
@click.option(
    "-o",
    "--out",
    metavar="FILE.json",
    help="Where to write the list. By default, beside the files: train-index.json for train-000.tar.",
)
@click.option("--force", is_flag=True, help="Replace an existing list that differs.")
@source_option("format")
@source_option("storage_options")
@reports
def index(
    report: Report, names: tuple[str, ...], out: str | None, force: bool, format: str | None, storage_options: Options
) -> None:
    """Count the samples in each file of SOURCE, and write the counts as a JSON list.

    Give that list to Shards or Table in place of the files. The dataset then opens without reading them.

    SOURCE is tar shards or a table: files, a folder, a glob, a brace pattern or URLs.
    """
    if is_table := bool(format) or _is_table(names[0], storage_options):
        urls = [
            file.path for file in SourceSpec("table", names, None, False, storage_options, {"format": format}).tables
        ]
    else:
        urls = [url if is_remote(url) else os.path.abspath(local_path(url)) for url in expand(names, storage_options)]
    name, noun = _common_name(urls), "file" if is_table else "shard"
    if out is None:
        if any(map(is_remote, urls)):
            raise click.UsageError(f"the list of remote {noun}s needs --out")
        folder = os.path.commonpath([os.path.dirname(url) for url in urls])
        out = os.path.join(folder, f"{name}-index.json" if name else "index.json")
    check_destination("--out", out, (".json",), urls)

    folder = os.path.dirname(os.path.abspath(out))
    spec: dict[str, Sample]
    if is_table:
        from batchline._sources.table_open import table_list

        spec = {**table_list(names, storage_options, folder, format)}
        entries = [{"url": file["url"], "nsamples": file["rows"]} for file in spec["files"]]
    else:
        entries = [_entry(*pair, folder) for pair in zip(urls, _count_all(urls, storage_options), strict=True)]
        spec = shard_list_document(name, entries)
    if not (total := sum(entry["nsamples"] for entry in entries)):
        raise EmptyError(f"there is no sample in these {noun}s")
    if any(url != redact(url) for url in urls):
        warnings.warn("the list leaves out the URLs' passwords and query strings, which may be secret", stacklevel=1)
    text = json.dumps(spec, indent=None if is_table else 1).encode() + b"\n"
    if os.path.exists(out) and not force:
        with open(out, "rb") as old:
            if old.read(len(text) + 1) != text:
                raise Error(f"{out} exists, and differs from the new list; --force replaces it")
    with new_file(out) as file:
        file.write(text)
    report.line(f"wrote {out}: {counted(total, 'sample')} in {counted(len(urls), noun)}")
    report.result(out=out, samples=total, shards=entries)


def _is_table(name: str, options: Options) -> bool:
    try:
        return kind_of(os.path.expanduser(name), options) == "table"
    except Error:  # a shard may have any name
        return False


def _common_name(urls: list[str]) -> str:
    """What comes before the shards' numbers."""
    stems = [os.path.basename(redact(url)).partition(".")[0] for url in urls]
    return os.path.commonprefix(stems).rstrip("0123456789").rstrip("-_.")  # noqa: RUF071  # names, not paths


def _entry(url: str, count: int, folder: str) -> dict[str, Sample]:
    if is_remote(url):
        return {"url": redact(url), "nsamples": count}
    path = os.path.relpath(url, folder)
    return {"url": f"./{path}" if ":" in path else path, "nsamples": count, "filesize": os.path.getsize(url)}


def _count(url: str, options: Options) -> int:
    if not is_remote(url):
        with contextlib.closing(LocalFile(url, url)) as file:
            if scan := Tar().scan(file):
                return scan.spans[0].rows
    count = 0
    for sample in raw_samples(url, options):
        count = 0 if sample is None else count + 1
    return count


def _count_all(urls: list[str], options: Options) -> list[int]:
    def count_or_fault(number: int) -> int | str:
        try:
            return _count(urls[number], options)
        except (ValueError, OSError) as error:
            return explain(error)

    found = in_parallel(count_or_fault, range(len(urls)), 8, "Counting" if sys.stderr.isatty() else None)
    if faults := [each for each in found if isinstance(each, str)]:
        for fault in faults:
            tell(f"error: {fault}")
        raise Error(f"no list was written, as {len(faults):,} of {counted(len(urls), 'shard')} cannot be read")
    return list(map(int, found))
