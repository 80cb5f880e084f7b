"""The measurements behind `bench`."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter

from batchline._cli.user_code import Pipeline
from batchline._errors import EmptyError
from batchline._loader.loader import DataLoader
from batchline._loader.verdict import Verdict, judge, stage_seconds
from batchline._sources.dataset import BuiltinDataset
from batchline._types import Batch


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


def split(pipeline: Pipeline, seconds: float) -> tuple[dict[str, float], Verdict]:
    """Seconds a sample in each stage, as a loader with no workers times them, and its verdict on that."""
    with pipeline.loader(**pipeline.batching, batch_transform=pipeline.batch_transform) as loader:
        batches = _endless(loader)
        batch, first = next(batches), loader.stats()  # the first batch opened files and imported modules
        deadline = perf_counter() + seconds
        next(batches)
        while perf_counter() < deadline:
            next(batches)
        last, verdict = loader.stats(), judge(loader._context.meter, loader._workers(), loader._producer.reading)
    before, after, samples = stage_seconds(first), stage_seconds(last), last.samples - first.samples
    stages = {stage: (after[stage] - before[stage]) / samples for stage in ("read", "transform", "collate")}
    # The last key is part of the JSON. The report calls it transfer.
    return stages | {"hand_over": _transfer(batch, seconds / 2) / first.samples}, verdict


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
