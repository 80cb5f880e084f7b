"""`batchline bench`."""

import inspect
from dataclasses import asdict, replace
from typing import Any

import click

from batchline._cli import timing
from batchline._cli.fields import picture_format
from batchline._cli.output import Report, counted, explain, progress, reports
from batchline._cli.source import HELP, Source, takes_source
from batchline._cli.user_code import Pipeline, find_object
from batchline._collate.tree import fields, rebuild
from batchline._errors import Error
from batchline._loader.job import Processing
from batchline._sources.dataset import as_source, is_indexed
from batchline._transforms.crops import RandomResizedCrop
from batchline._workers.cores import share_of_cores

_AS_GOOD = 0.95
_ADVICE = {
    "read": "Reading, with all that __getitem__ does, takes most of the time. If that is too slow: read fewer fields, "
    "pack small files into shards, or give a dataset of yours __getitems__ or __getbatch__.",
    "transform": "The transform takes most of the time, so speed follows the cores that workers get. "
    "Smaller stored images, or doing part of it on the whole batch or on the device, would help.",
    "collate": "Collation takes most of the time. Fewer and larger arrays in a sample, narrow types such as uint8, "
    "or a __getbatch__ that returns the finished batch would help.",
    "hand_over": "Handing a batch over from a process costs more than any step in making it. "
    "Threads, no workers or larger batches avoid that; arrays travel faster than Python objects.",
}


def _counts(context: click.Context, option: click.Parameter, text: str | None) -> list[int]:
    if text is None:
        cores = share_of_cores()
        return sorted({0, cores, *(2**power for power in range(cores.bit_length()))})
    if not all(part.strip().isdecimal() and len(part) < 6 for part in text.split(",")):
        raise click.BadParameter(f"expected counts such as 0,2,8, not {text}")
    return sorted(set(map(int, text.split(","))))


@click.command(epilog=HELP, short_help="Find what makes loading slow, and the settings to use.")
@click.option("-b", "--batch-size", type=click.IntRange(1), help="By default your loader's, or 64.")
@click.option("--shuffle/--no-shuffle", default=None, help="By default as your loader does, or shuffled.")
@click.option("--transform", metavar="MODULE:OBJECT", help="A transform of yours.")
@click.option("--collate", "collate_fn", metavar="MODULE:OBJECT", help="A collate_fn of yours.")
@click.option("--crop", type=click.IntRange(0), help="Crop encoded images to this size: by default 224. 0 for none.")
@click.option("-j", "--workers", metavar="N,N", callback=_counts, help="By default 0, 1, 2, 4 ... up to the cores.")
@click.option("--backend", type=click.Choice(["threads", "processes"]), help="By default both.")
@click.option("--seconds", type=click.FloatRange(0, 3600, min_open=True), default=2.0, help="For each measurement.")
@takes_source
@reports
def bench(
    source: Source,
    report: Report,
    batch_size: int | None,
    shuffle: bool | None,
    transform: str | None,
    collate_fn: str | None,
    crop: int | None,
    workers: list[int],
    backend: str | None,
    seconds: float,
) -> None:
    """Time SOURCE by worker count and backend, split the time over the stages, and say which settings to use."""
    pipeline = _batched(source.open(), batch_size, shuffle)
    own_loader = source.kind == "object" and (pipeline.transform is not None or pipeline.collate_fn is not None)
    given = {"transform": transform, "collate_fn": collate_fn}
    pipeline = replace(pipeline, **{name: _function(text) for name, text in given.items() if text})
    if crop is not None and (transform or own_loader):
        raise click.UsageError("--crop cannot go with a transform or collate function of yours")
    notes: list[str] = []
    if not (transform or own_loader or crop == 0):
        pipeline = _cropped(pipeline, crop, notes)

    backends = [backend] if backend else ["threads", "processes"]
    settings = [(count, kind) for count in workers for kind in (backends if count else [None])]
    try:
        stages, runs = _measure(pipeline, settings, seconds)
    except (ValueError, TypeError) as error:
        if pipeline.collate_fn is not None or not hasattr(error, "samples"):  # which marks a failure to collate
            raise
        notes.append(f"Batches are left as lists; --fields or --collate would help ({explain(error)}).")
        pipeline = replace(pipeline, collate_fn=list)
        stages, runs = _measure(pipeline, settings, seconds)

    processing = Processing(pipeline.transform, pipeline.collate_fn, True, "raise")
    user_code = (
        processing.user_code or not is_indexed(pipeline.dataset, False) or as_source(pipeline.dataset).runs_user_code
    )
    best = choose(runs, "processes" if user_code else "threads")
    use: dict[str, Any] = {"num_workers": best.workers}
    if best.workers:
        use |= {"backend": best.backend, "persistent_workers": True}
    if user_code and best.backend == "threads":
        notes.append("Under threads your code must be thread-safe, and only bl.rng() is reproducible.")
    if timing.is_fused(pipeline):
        notes.append("The source reads whole batches, so reading includes collation.")
    paid = [stage for stage in stages if stage != "hand_over" or best.backend == "processes"]
    slowest = max(paid, key=stages.__getitem__)
    size, length = pipeline.batching.get("batch_size"), pipeline.length

    about = ["a stream" if length is None else counted(length, "sample"), counted(share_of_cores(), "core")]
    report.line(f"{source} ({source.kind}): {', '.join(about)}" + (f", batches of {size}" if size else ""))
    _tables(report, runs, best, stages)
    report.line()
    for line in (*notes, _ADVICE[slowest], f"Use: {', '.join(f'{name}={value!r}' for name, value in use.items())}"):
        report.line(line)
    report.result(
        kind=source.kind,
        samples=length,
        batch_size=size,
        cores=share_of_cores(),
        runs=list(map(asdict, runs)),
        seconds_per_sample=stages,
        slowest=slowest,
        use=use,
        notes=notes,
    )


def choose(runs: list[timing.Run], usual_backend: str) -> timing.Run:
    """Of the runs that are about as fast as the best, that with the fewest workers and the least surprise."""
    enough = _AS_GOOD * max(run.samples_per_second for run in runs)
    good = [run for run in runs if run.samples_per_second >= enough]
    return min(good, key=lambda run: (run.workers, run.backend != usual_backend))


def _tables(report: Report, runs: list[timing.Run], best: timing.Run, stages: dict[str, float]) -> None:
    speeds = [("workers", "backend", "samples/s", "first batch", "")]
    for run in runs:
        rate, wait = f"{run.samples_per_second:,.{int(run.samples_per_second < 100)}f}", run.first_batch_seconds
        speeds.append((str(run.workers), run.backend or "", rate, f"{wait * 1e3:,.0f} ms", "<- use" * (run is best)))
    report.table(speeds, "><>><")
    times = [("stage", "us a sample", "share", "")]
    for stage, spent in stages.items():
        share, remark = spent / sum(stages.values()), "with processes only" * (stage == "hand_over")
        times.append((stage.replace("_", "-"), f"{spent * 1e6:,.2f}", f"{share:.0%}", remark))
    report.table(times, "<>><")


def _function(name: str) -> Any:
    found = find_object(name)
    return found() if inspect.isclass(found) and found is not list else found


def _batched(pipeline: Pipeline, batch_size: int | None, shuffle: bool | None) -> Pipeline:
    batching = dict(pipeline.batching) or {"batch_size": 64, "shuffle": pipeline.length is not None}
    if "batch_sampler" in batching and (batch_size or shuffle is not None):
        raise click.UsageError("this loader's batch_sampler decides the batches, not --batch-size or --shuffle")
    if batch_size:
        batching["batch_size"] = batch_size
    if shuffle is not None:
        batching |= {"shuffle": shuffle, "sampler": None}
    return replace(pipeline, batching=batching)


def _cropped(pipeline: Pipeline, crop: int | None, notes: list[str]) -> Pipeline:
    """Training would decode encoded images, so they get the usual crop."""
    if not any(_picture_keys(sample) or picture_format(sample) for sample in pipeline.first_samples(16)):
        if crop:
            raise Error("--crop is for encoded images, and the samples hold none")
        return pipeline
    try:
        transform = _CropPictures(RandomResizedCrop(crop or 224, flip=True))
    except ImportError as error:
        if crop:
            raise
        notes.append(f"Images stay encoded. To decode them, {explain(error)}.")
        return pipeline
    notes.append(f"Images go through RandomResizedCrop({crop or 224}, flip=True).")
    return replace(pipeline, transform=transform)


def _measure(
    pipeline: Pipeline, settings: list[tuple[int, str | None]], seconds: float
) -> tuple[dict[str, float], list[timing.Run]]:
    with progress("Measuring", len(settings) + 1, "runs") as bar:
        stages, runs = timing.split(pipeline, seconds), []
        for count, backend in settings:
            bar.update()
            runs.append(timing.throughput(pipeline, count, backend, seconds))
    return stages, runs


def _picture_keys(sample: Any) -> list[Any]:
    return [key for key, value in zip(*fields(sample) or ((), ()), strict=True) if picture_format(value)]


class _CropPictures:
    """Crops whichever fields of a sample are encoded images."""

    _user_code = False

    def __init__(self, crop: RandomResizedCrop) -> None:
        self._crop = crop

    def __call__(self, sample: Any) -> Any:
        return self._apply(self._crop, sample)

    def _defer(self, sample: Any) -> Any:
        return self._apply(self._crop._defer, sample)

    @staticmethod
    def _apply(crop: Any, sample: Any) -> Any:
        if (found := fields(sample)) is None:
            return crop(sample) if picture_format(sample) else sample
        return rebuild(sample, found[0], [crop(value) if picture_format(value) else value for value in found[1]])
