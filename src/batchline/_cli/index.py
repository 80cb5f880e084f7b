"""`batchline index`."""

import json
import os
import sys
import warnings

import click

from batchline._cli.checks import raw_samples
from batchline._cli.output import Report, check_destination, counted, explain, reports, tell
from batchline._cli.source import storage_option
from batchline._errors import EmptyError, Error
from batchline._formats.compression import compression
from batchline._formats.tar.index import count_in, make_index, stamp_of
from batchline._io.atomic import new_file
from batchline._io.locations import is_remote, local_path, redact
from batchline._io.parallel import in_parallel
from batchline._io.urls import Options, expand


@click.command(short_help="Write the shard list of some shards.")
@click.argument("names", metavar="SHARDS...", nargs=-1, required=True)
@click.option("-o", "--out", metavar="FILE.json", help="By default NAME-index.json, beside the shards.")
@click.option("--force", is_flag=True, help="Replace a different file of that name.")
@storage_option
@reports
def index(report: Report, names: tuple[str, ...], out: str | None, force: bool, storage_options: Options) -> None:
    """Count the samples in SHARDS and write their list, with which they open without being touched.

    SHARDS is files, a folder, a glob, a brace pattern or URLs.
    """
    urls = [url if is_remote(url) else os.path.abspath(local_path(url)) for url in expand(names, storage_options)]
    name = _common_name(urls)
    if out is None:
        if any(map(is_remote, urls)):
            raise click.UsageError("the list of remote shards needs --out")
        folder = os.path.commonpath([os.path.dirname(url) for url in urls])
        out = os.path.join(folder, f"{name}-index.json" if name else "index.json")
    check_destination("--out", out, (".json",))

    counts = _count_all(urls, storage_options)
    if not sum(counts):
        raise EmptyError("there is no sample in these shards")
    folder = os.path.dirname(os.path.abspath(out))
    shards = [_entry(url, count, folder) for url, count in zip(urls, counts, strict=True)]
    if any(url != redact(url) for url in urls):
        warnings.warn("the list leaves out the URLs' passwords and query strings, which may be secret", stacklevel=1)
    spec = {"__kind__": "wids-shard-index-v1", "wids_version": 1, "name": name, "shardlist": shards}
    text = json.dumps(spec, indent=1).encode() + b"\n"
    if os.path.exists(out) and not force:
        with open(out, "rb") as old:
            if old.read(len(text) + 1) != text:
                raise Error(f"{out} exists, and differs from the new list; --force replaces it")
    with new_file(out) as file:
        file.write(text)
    report.line(f"wrote {out}: {counted(sum(counts), 'sample')} in {counted(len(urls), 'shard')}")
    report.result(out=out, samples=sum(counts), shards=shards)


def _common_name(urls: list[str]) -> str:
    """What comes before the shards' numbers."""
    stems = [os.path.basename(redact(url)).partition(".")[0] for url in urls]
    return os.path.commonprefix(stems).rstrip("0123456789").rstrip("-_.")  # noqa: RUF071  # names, not paths


def _entry(url: str, count: int, folder: str) -> dict[str, object]:
    if is_remote(url):
        return {"url": redact(url), "nsamples": count}
    path = os.path.relpath(url, folder)
    return {"url": f"./{path}" if ":" in path else path, "nsamples": count, "filesize": os.path.getsize(url)}


def _count(url: str, options: Options) -> int:
    if not is_remote(url):
        with open(url, "rb", buffering=0) as file:
            if not compression(file.read(512)):
                return count_in(make_index(file.fileno(), stamp_of(url), url))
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
