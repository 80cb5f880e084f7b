"""The measurements behind `bench`."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter

from batchline._cli.user_code import Pipeline
from batchline._context.running import keyed
from batchline._errors import EmptyError, Skip
from batchline._loader.loader import DataLoader
from batchline._loader.processing import Processing
from batchline._sources.dataset import BuiltinDataset
from batchline._types import Batch, Sample

STAGES = ("read", "transform", "collate", "hand_over")  # keys of the JSON; the report calls the last one transfer


@dataclass(frozen=True)
class Measurement:
    workers: int
    backend: str | None
    samples_per_second: float
    first_batch_seconds: float
    own: bool = False  # whether these are the settings of the user's loader


def _endless(loader: DataLoader) -> Iterator[Batch]:
    while True:
        before = loader.stats().batches
        yield from loader
        if loader.stats().batches == before:
            raise EmptyError("the source has no sample")


def _pace(loader: DataLoader, workers: int, seconds: float) -> tuple[float, float]:
    """Samples a second, and the wait for the first batch.

    Workers tend to finish together, so the clock starts and stops after whole rounds of one batch from each.
    """
    with loader:
        batches, rounds = _endless(loader), max(workers, 1)
        started = perf_counter()
        next(batches)
        first = perf_counter() - started
        for _ in range(2 * rounds - 1):
            next(batches)
        before, started = loader.stats().samples, perf_counter()
        for count in itertools.count(1):
            next(batches)
            if count % rounds == 0 and (elapsed := perf_counter() - started) >= seconds:
                break
        return (loader.stats().samples - before) / elapsed, first


def throughput(pipeline: Pipeline, workers: int, backend: str | None, seconds: float, own: bool) -> Measurement:
    config: dict[str, object] = {"batch_transform": pipeline.batch_transform}
    if workers:
        config |= {"num_workers": workers, "backend": backend, "persistent_workers": True}
        if theirs := pipeline.workers:
            config |= {"prefetch_factor": theirs.prefetch_factor, "numa": theirs.numa if own else None}
            config |= {"multiprocessing_context": theirs.context} if backend == "processes" else {}
    rate, first = _pace(pipeline.loader(**pipeline.batching, **config), workers, seconds)
    return Measurement(workers, backend, rate, first, own)


def is_fused(pipeline: Pipeline) -> bool:
    """Whether the source reads a finished batch, which leaves nothing to collate."""
    plain = pipeline.transform is None and pipeline.collate_fn is None and _is_batched(pipeline)
    return plain and (source := pipeline.source) is not None and source.read_batch is not None


def _is_batched(pipeline: Pipeline) -> bool:
    return pipeline.batching.get("batch_size", 1) is not None


def split(pipeline: Pipeline, seconds: float) -> dict[str, float]:
    """Seconds a sample in each stage, with one stage running at a time."""
    batched, fused = _is_batched(pipeline), is_fused(pipeline)
    processing = Processing(pipeline.transform, pipeline.collate_fn, batched, "raise", pipeline.batch_transform)
    raw = {} if fused else {"transform": None, "collate_fn": list if batched else None}
    spent = [0.0, 0.0, 0.0]
    with pipeline.loader(**pipeline.batching, **raw) as loader, keyed(0), _naming_the_sample(pipeline, loader):
        batches = _endless(loader)
        for step in itertools.count():
            if step == 1:  # the first batch opened files and imported modules
                spent, before = [0.0, 0.0, 0.0], loader.stats().samples
            elif step > 1 and sum(spent) >= seconds:
                break
            started = perf_counter()
            batch = next(batches)
            spent[0] += (read := perf_counter()) - started
            if not fused:
                samples = batch if batched else [batch]
                if processing.transform is not None:
                    samples = _transformed(
                        processing.transform, samples, Skip if pipeline.on_error == "raise" else Exception
                    )
                    spent[1] += perf_counter() - read
                started = perf_counter()
                batch = processing.collate(samples) if samples else batch
                spent[2] += perf_counter() - started
            if processing.batch_transform is not None and (fused or samples):
                started = perf_counter()
                processing.batch_transform(batch)
                spent[1] += perf_counter() - started
        stats = loader.stats()
    each = [part / (stats.samples - before) for part in spent]
    with pipeline.loader(**pipeline.batching, batch_transform=pipeline.batch_transform) as loader:
        batch, size = next(iter(loader)), loader.stats().samples
    return dict(zip(STAGES, [*each, _transfer(batch, seconds / 2) / size], strict=True))


@contextlib.contextmanager
def _naming_the_sample(pipeline: Pipeline, raw: DataLoader) -> Iterator[None]:
    """A stage that runs alone does not know where its sample is from, so a whole loader repeats the failure."""
    try:
        yield
    except Exception:
        with pipeline.loader(**pipeline.batching) as loader:
            for _ in itertools.islice(_endless(loader), raw.stats().batches):
                pass
        raise


def _transformed(
    transform: Callable[[Sample], Sample], samples: list[Sample], passed_over: type[Exception]
) -> list[Sample]:
    kept = []
    for sample in samples:
        try:  # noqa: SIM105  # suppress() would be a good part of the time measured
            kept.append(transform(sample))
        except passed_over:
            pass
    return kept


class _RepeatedBatch(BuiltinDataset):
    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def __len__(self) -> int:
        return 2**40

    def __getitem__(self, index: int) -> Batch:
        return self._batch


def _transfer(batch: Batch, seconds: float) -> float:
    """Seconds for a finished batch to come from a worker process."""
    loader = DataLoader(_RepeatedBatch(batch), None, num_workers=1, backend="processes", seed=0, distributed=False)
    return 1 / _pace(loader, 1, seconds)[0]
