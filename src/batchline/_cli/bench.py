"""`batchline bench`."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import click

from batchline._cli import timing
from batchline._cli.fields import picture_format
from batchline._cli.output import Report, counted, explain, progress, reports
from batchline._cli.source import SourceSpec
from batchline._cli.source_options import SourceCommand, takes_source
from batchline._cli.user_code import Pipeline, find_object
from batchline._collate.default import collate
from batchline._collate.tree import fields, rebuild
from batchline._errors import Error
from batchline._loader.processing import Processing
from batchline._sources.dataset import is_torch_stream
from batchline._transforms.crops import RandomResizedCrop
from batchline._transforms.protocol import BatchTransform, Transform, planning
from batchline._types import Batch, Sample
from batchline._workers.cores import share_of_cores

_AS_GOOD = 0.95


def _counts(context: click.Context, option: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    if not all(part.strip().isdecimal() and len(part) < 6 for part in text.split(",")):
        raise click.BadParameter(f"expected counts such as 0,2,8, not {text}")
    return sorted(set(map(int, text.split(","))))


@click.command(cls=SourceCommand, short_help="Time loading, and recommend the loader's settings.")
@click.option("-b", "--batch-size", type=click.IntRange(1), help="By default, your loader's, or else 64.")
@click.option("--shuffle/--no-shuffle", default=None, help="By default, as your loader does, or else shuffled.")
@click.option("--transform", metavar="MODULE:OBJECT", help="Your transform, to apply to each sample.")
@click.option("--collate", "collate_fn", metavar="MODULE:OBJECT", help="Your collate_fn, to make each batch.")
@click.option(
    "--crop",
    type=click.IntRange(0),
    help="Decode and crop images to this size. By default, 224. 0 leaves them encoded.",
)
@click.option(
    "-j",
    "--workers",
    metavar="N,N",
    callback=_counts,
    help="The worker counts to try. By default 0, 1, 2, 4 ... while more can help.",
)
@click.option("--backend", type=click.Choice(["threads", "processes"]), help="Try only this kind of worker.")
@click.option(
    "--seconds", type=click.FloatRange(0, 3600, min_open=True), default=2.0, help="How long to time each setting."
)
@takes_source
@reports
def bench(
    source: SourceSpec,
    report: Report,
    batch_size: int | None,
    shuffle: bool | None,
    transform: str | None,
    collate_fn: str | None,
    crop: int | None,
    workers: list[int] | None,
    backend: str | None,
    seconds: float,
) -> None:
    """Time loading SOURCE with several worker counts, show where the time goes, and recommend settings."""
    pipeline = _batched(source.open(), batch_size, shuffle)
    own_loader = any(step is not None for step in (pipeline.transform, pipeline.collate_fn, pipeline.batch_transform))
    if transform:
        pipeline = replace(pipeline, transform=_function(transform))
    if collate_fn:
        pipeline = replace(pipeline, collate_fn=_function(collate_fn))
    if crop is not None and (transform or own_loader):
        raise click.UsageError("--crop cannot go with a transform or collate function of yours")
    notes: list[str] = []
    if not (transform or own_loader or crop == 0):
        pipeline = _cropped(pipeline, crop, notes)

    user_code = Processing(pipeline.transform, pipeline.collate_fn, True, "raise", pipeline.batch_transform).user_code
    user_code = user_code or (indexed := pipeline.source) is None or indexed.runs_user_code
    usual_backend = "processes" if user_code else "threads"
    try:
        stages, verdict = timing.split(pipeline, seconds)
    except (ValueError, TypeError) as error:
        if pipeline.collate_fn is not None or "samples" not in vars(error):  # which marks a failure to collate
            raise
        notes.append(f"Batches are left as lists; --fields or --collate would help ({explain(error)}).")
        pipeline = replace(pipeline, collate_fn=list)
        stages, verdict = timing.split(pipeline, seconds)
    if workers is None:
        most = max(share_of_cores(), verdict.workers or 0)
        workers = sorted({0, share_of_cores(), most, *(2**power for power in range(most.bit_length()))})
    runs = _measure(pipeline, _settings(pipeline, workers, backend, usual_backend), seconds)

    best = choose(runs, usual_backend)
    use: dict[str, object] = {"num_workers": best.workers}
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
    for line in (*notes, verdict.advice, f"Use: {', '.join(f'{name}={value!r}' for name, value in use.items())}"):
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


def _settings(
    pipeline: Pipeline, counts: list[int], backend: str | None, usual_backend: str
) -> dict[tuple[int, str | None], bool]:
    """The worker counts and backends to time, and for each whether it is that of the user's loader."""
    backends = [backend] if backend else ["threads", "processes"]
    settings = {(count, kind if count else None): False for count in counts for kind in backends}
    if is_torch_stream(pipeline.dataset) and not backend:  # its copies tell themselves apart only in processes
        settings = {(count, kind): False for count, kind in settings if kind != "threads" or count == 1}
    if own := pipeline.workers:
        settings[own.count, (usual_backend if own.backend == "auto" else own.backend) if own.count else None] = True
    return settings


def choose(runs: list[timing.Measurement], usual_backend: str) -> timing.Measurement:
    """The fewest workers that are about as fast as the best, and no slower than the user's own settings."""
    enough = max(run.samples_per_second * (1 if run.own else _AS_GOOD) for run in runs)
    good = [run for run in runs if run.samples_per_second >= enough]
    return min(good, key=lambda run: (run.workers, run.backend != usual_backend))


def _tables(report: Report, runs: list[timing.Measurement], best: timing.Measurement, stages: dict[str, float]) -> None:
    speeds = [("workers", "backend", "samples/s", "first batch", "")]
    for run in runs:
        rate, wait = f"{run.samples_per_second:,.{int(run.samples_per_second < 100)}f}", run.first_batch_seconds
        remark = " ".join(["<- use"] * (run is best) + ["(yours)"] * run.own)
        speeds.append((str(run.workers), run.backend or "", rate, f"{wait * 1e3:,.0f} ms", remark))
    report.table(speeds, "><>><")
    times = [("stage", "us/sample", "share", "")]
    for stage, spent in stages.items():
        share, remark = spent / sum(stages.values()), "with processes only" * (stage == "hand_over")
        times.append(("transfer" if stage == "hand_over" else stage, f"{spent * 1e6:,.2f}", f"{share:.0%}", remark))
    report.table(times, "<>><")


def _function(name: str) -> Transform:
    found = find_object(name)
    is_class = isinstance(found, type) and found is not list
    return found() if is_class else found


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
    if not any(_has_picture(sample) for _, sample in pipeline.first_samples(16)):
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
    pipeline: Pipeline, settings: dict[tuple[int, str | None], bool], seconds: float
) -> list[timing.Measurement]:
    runs = []
    with progress("Measuring", len(settings), "runs") as bar:
        for (count, backend), own in settings.items():
            runs.append(timing.throughput(pipeline, count, backend, seconds, own))
            bar.update()
    return runs


def _has_picture(sample: Sample) -> bool:
    return any(map(picture_format, found[1] if (found := fields(sample)) else [sample]))


class _CropPictures(BatchTransform[Sample]):
    """Crops whichever fields of a sample are encoded images."""

    _user_code = False

    def __init__(self, crop: RandomResizedCrop) -> None:
        self._crop, self._planner = crop, planning(crop)

    def __call__(self, sample: Sample) -> Sample:
        return self._apply(self._crop, sample)

    def _plan(self, sample: Sample) -> Sample:
        return self._apply(self._planner, sample)

    def _run(self, plans: Sequence[Sample]) -> Batch:
        return collate(plans)

    @staticmethod
    def _apply(crop: Transform, sample: Sample) -> Sample:
        if (found := fields(sample)) is None:
            return crop(sample) if picture_format(sample) else sample
        return rebuild(sample, found[0], [crop(value) if picture_format(value) else value for value in found[1]])
