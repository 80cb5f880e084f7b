"""`batchline verify`."""

import bisect
import contextlib
import itertools
import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace

import click

from batchline._cli.checks import (
    Check,
    FileCheck,
    Findings,
    Problem,
    RangeCheck,
    Rules,
    ShardCheck,
    check_stream,
    even_ranges,
    range_checks,
)
from batchline._cli.output import Report, counted, explain, progress, reports, some
from batchline._cli.source import SourceSpec
from batchline._cli.source_options import SourceCommand, takes_source
from batchline._cli.user_code import Pipeline
from batchline._errors import EmptyError, FormatError, WorkerError
from batchline._formats.batch_file import read_layout
from batchline._io.locations import is_remote, redact
from batchline._io.urls import resolve
from batchline._sources.arrays import Arrays
from batchline._sources.batch_files import find_batch_files
from batchline._workers.cores import share_of_cores


@click.command(cls=SourceCommand, short_help="Find damaged files and samples.")
@click.option("-j", "--workers", type=click.IntRange(0), help="Processes to read with. By default, one for each core.")
@click.option("--images/--no-images", default=True, help="Decode the images, which needs the vision extra.")
@click.option("--media/--no-media", default=True, help="Decode sound and video, if their extras are installed.")
@click.option("--finite", is_flag=True, help="Also report NaN and infinity.")
@takes_source
@reports
def verify(source: SourceSpec, report: Report, workers: int | None, images: bool, media: bool, finite: bool) -> int:
    """Read and decode all of SOURCE, and list every bad file and sample. The exit status is 1 if there is any."""
    total = Findings()
    for found in _findings(source, Rules(images, finite, media), share_of_cores() if workers is None else workers):
        total.add(found)
        for problem in found.problems:
            report.line(_line(problem))
    if not total.samples and not total.problems:
        raise EmptyError(f"there is no sample in {source}")
    bad_files = len({problem.file for problem in total.problems if problem.sample is None})
    bad_samples = len({(problem.file, problem.sample) for problem in total.problems if problem.sample is not None})
    if total.unopened_pickles:
        warnings.warn(
            f"{counted(total.unopened_pickles, 'pickle')} went undecoded; see --allow-pickle",
            stacklevel=1,
        )
    for reason in sorted(total.missing):
        warnings.warn(reason, stacklevel=1)
    if uneven := [f"{name} ({count:,})" for name, count in total.fields.most_common() if count < total.samples]:
        report.line(f"fields that only some samples have: {some(uneven, 10)}; --fields lists the samples that lack one")
    if unchecked := [f"{name} ({count:,})" for name, count in total.unchecked.most_common()]:
        report.line(f"fields that were not decoded, so their content is not checked: {some(unchecked, 20)}")
    verdict = f"{counted(bad_files, 'bad file')}, {counted(bad_samples, 'bad sample')}"
    report.line(f"{counted(total.samples, 'sample')} read: {verdict if total.problems else 'no problem found'}")
    report.result(
        ok=not total.problems,
        kind=source.kind,
        samples=total.samples,
        bad_files=bad_files,
        bad_samples=bad_samples,
        problems=list(map(asdict, total.problems)),
        fields=dict(total.fields),
        unchecked=dict(total.unchecked),
        unopened_pickles=total.unopened_pickles,
    )
    return int(bool(total.problems))


def _line(problem: Problem) -> str:
    if problem.sample is None and (problem.file or "") in problem.error:
        return problem.error
    place = [
        problem.file,
        None if problem.sample is None else f"sample {problem.sample!r}",
        None if problem.field is None else f"field {problem.field}",
    ]
    return f"{', '.join(filter(None, place))}: {problem.error}"


def _bad_file(path: str | None, error: BaseException | str) -> Findings:
    return Findings(0, [Problem(path, None, None, error if isinstance(error, str) else explain(error))])


def _findings(source: SourceSpec, rules: Rules, workers: int) -> Iterator[Findings]:
    """Files are opened one by one, since opening the source as a whole stops at the first that is bad."""
    by_kind: dict[str, Callable[[SourceSpec, Rules, int], Iterator[Findings]]]
    by_kind = {
        "shards": _shards,
        "batches": _batch_files,
        "npy": _arrays,
        "arrays": _arrays,
        "table": _tables,
        "tokens": _files,
    }
    with contextlib.nullcontext() if source.kind == "object" else _empty_cache():
        yield from by_kind.get(source.kind, _samples)(source, rules, workers)


@contextlib.contextmanager
def _empty_cache() -> Iterator[None]:
    """An intact cached copy would hide damage in the source."""
    before = os.environ.get("BATCHLINE_CACHE")
    with tempfile.TemporaryDirectory(prefix="batchline-") as folder:
        os.environ["BATCHLINE_CACHE"] = folder
        try:
            yield
        finally:
            del os.environ["BATCHLINE_CACHE"]
            os.environ.update({} if before is None else {"BATCHLINE_CACHE": before})


def _shards(source: SourceSpec, rules: Rules, workers: int) -> Iterator[Findings]:
    listed = resolve(source.names, source.storage_options)
    checks = []
    for number, url in enumerate(listed.urls):
        # With fewer shards than workers, several read each, as decoding is most of the work.
        parts = 1 if is_remote(url) else min(max(1, workers // len(listed.urls)), 16)
        checks += [ShardCheck(source, rules, url, listed.counts.get(number), part, parts) for part in range(parts)]
    return _run(checks, workers, "shards")


def _batch_files(source: SourceSpec, rules: Rules, workers: int) -> Iterator[Findings]:
    with warnings.catch_warnings(record=True) as gaps:
        warnings.simplefilter("always")
        paths = find_batch_files(os.path.abspath(source.names[0]))
    yield from (_bad_file(None, str(gap.message)) for gap in gaps)
    layouts = {}
    for path in paths:
        try:
            layouts[path] = read_layout(path)
        except (FormatError, OSError) as error:
            yield _bad_file(path, error)
    shapes = {path: tuple(tensor.shape[1:] for tensor in layout) for path, layout in layouts.items()}
    for usual, _ in Counter(shapes.values()).most_common(1):
        for path in (path for path in shapes if shapes[path] != usual):
            yield _bad_file(path, f"its rows have the shapes {shapes[path]}, but most files' have {usual}")
    yield from _run([FileCheck(source, rules, path, layout) for path, layout in layouts.items()], workers, "files")


def _arrays(source: SourceSpec, rules: Rules, workers: int) -> Iterator[Findings]:
    arrays = {}
    for path in source.files:
        try:
            arrays[path] = Arrays(path)
        except (ValueError, TypeError, OSError) as error:
            yield _bad_file(redact(path), error)
    if len(set(map(len, arrays.values()))) > 1:
        rows = ", ".join(f"{redact(path)} has {len(array):,}" for path, array in arrays.items())
        yield _bad_file(None, f"the files are the fields of one dataset and need equally many rows, but {rows}")
    checks: list[Check] = []
    for path, array in arrays.items():
        checks += range_checks(array, rules, 2**16, ["row"], redact(path))
    yield from (Findings(0, found.problems) for found in _run(checks, workers, "rows"))
    yield Findings(max(map(len, arrays.values()), default=0))


def _tables(source: SourceSpec, rules: Rules, workers: int) -> Iterator[Findings]:
    files = source.tables
    if any(file.scan for file in files):  # a list has what is needed to read them, and the counts to compare with
        checks = range_checks(source.open().dataset, rules, 1, None, None)
        ends = list(itertools.accumulate(sum(span.rows for span in file.scan.spans) for file in files if file.scan))
        if len(ends) == len(files):
            checks = [replace(check, file=files[bisect.bisect(ends, check.indices[0])].name) for check in checks]
        return _run(checks, workers, "rows")
    return _files(source, rules, workers, [file.path for file in files])


def _files(source: SourceSpec, rules: Rules, workers: int, files: list[str] | None = None) -> Iterator[Findings]:
    """Each alone, and then whether they fit together."""
    files, sound = files or source.files, True
    for found in _run([FileCheck(source, rules, file) for file in files], workers, "files"):
        sound = sound and all(problem.sample is not None for problem in found.problems)
        yield found
    if sound and len(files) > 1:
        try:
            source.chunked_if_large().open()
        except ValueError as error:
            yield _bad_file(None, error)


def _samples(source: SourceSpec, rules: Rules, workers: int) -> Iterator[Findings]:
    pipeline = source.open()
    if (length := pipeline.length) is None:
        return _stream(pipeline, rules)
    dataset, names = pipeline.dataset, source.field_names(pipeline.dataset)
    ranges = even_ranges(length, max(1, min(256, length // (16 * max(workers, 1)))))
    checks = [RangeCheck(dataset, rules, r, names, None, pipeline.transform, source.kind == "images") for r in ranges]
    return _run(checks, workers, "samples")


def _stream(pipeline: Pipeline, rules: Rules) -> Iterator[Findings]:
    loader = pipeline.loader(batch_size=1, collate_fn=list, on_error="raise")
    with loader, progress("Verifying", None, "samples") as bar:
        for found in check_stream((batch[0] for batch in loader), rules):
            bar.update()
            yield found


class _Results:
    """The checks as a dataset, so that a loader runs them."""

    def __init__(self, checks: Sequence[Check]) -> None:
        self._checks = checks

    def __len__(self) -> int:
        return len(self._checks)

    def __getitem__(self, index: int) -> Findings | ImportError:
        try:
            return self._checks[index].run()
        except ImportError as error:
            return error  # as a value, since the loader would add the index of a check as that of a sample


def _run(checks: Sequence[Check], workers: int, unit: str) -> Iterator[Findings]:
    with progress("Verifying", sum(check.size for check in checks), unit) as bar, warnings.catch_warnings():
        # What the loader says of a dead worker counts checks as samples, and so would name the wrong one.
        warnings.filterwarnings("ignore", ".*A new worker takes over", RuntimeWarning)
        while checks:
            done, count = 0, min(workers, len(checks))
            results = Pipeline(_Results(checks))
            try:
                with results.loader(
                    batch_size=None, num_workers=count, backend="processes", prefetch_factor=8
                ) as loader:
                    for found in loader:
                        if isinstance(found, ImportError):
                            raise found
                        bar.update(checks[done].size)
                        done += 1
                        yield found
                return
            except WorkerError as error:
                cause = explain(error).partition(" while loading")[0]
                outcome = checks[done].after_crash(f"reading it ends the process ({cause})")
            checks = checks[done + 1 :]
            if isinstance(outcome, Problem):
                yield Findings(int(outcome.sample is not None), [outcome])
            else:
                checks = [*outcome, *checks]
