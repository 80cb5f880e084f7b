"""Sleeps plant the causes where a real run is needed. The verdict's other cases are tested on given timings."""

import json
import pickle
import time

import numpy as np
import pytest

import batchline as bl
from batchline._loader.producer import INDEXED, ONE_READER
from batchline._loader.stats import Meter, SlowSample, Stats
from batchline._loader.verdict import judge, report
from batchline._workers.protocol import WorkerConfig


class Sleeps:
    def __init__(self, length, seconds):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds(index))
        return index


def slowly(value):
    time.sleep(0.02)
    return value


def after_a_pass(loader):
    for _ in loader:
        pass
    return loader.stats()


def drop_in(*arguments, **options):
    return pytest.importorskip("batchline.torch").DataLoader(*arguments, **options)


LOADERS = {"ours": bl.DataLoader, "drop_in": drop_in, "seeded": lambda *given, **more: drop_in(*given, seed=0, **more)}
each_loader = pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)


@each_loader
@pytest.mark.parametrize("workers", [0, 2])
def test_one_slow_sample_is_found(make, workers):
    stats = after_a_pass(make(Sleeps(64, lambda index: 0.6 * (index == 37)), 4, num_workers=workers))
    seconds, description = stats.slowest[0]
    assert description == "the sample at index 37" and 0.6 <= seconds <= stats.read_seconds
    assert (stats.batches, stats.samples, stats.workers, stats.backend) == (
        16,
        64,
        workers,
        "processes" if workers else None,
    )
    assert 0 < stats.startup_seconds < stats.wait_seconds <= stats.elapsed_seconds
    assert "Loading the sample at index 37 took" in str(stats)


@each_loader
def test_a_slow_collate_fn_is_named(make):
    stats = after_a_pass(make(range(20), 2, collate_fn=slowly))
    assert stats.collate_seconds >= 0.2 and "Collation takes most" in str(stats)


def test_slow_io_gets_more_workers_than_cores():
    text = str(after_a_pass(bl.DataLoader(Sleeps(10, lambda index: 0.03), 1)))
    assert "Reading takes most of the time. It waits" in text and "Try num_workers=" in text and "'adaptive'" in text


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 2, "backend": "threads"}], ids=str)
def test_a_slow_step_in_a_chain_is_named(options):
    stats = after_a_pass(
        bl.DataLoader((np.arange(12), np.arange(12)), 2, transform=([abs, slowly, int], abs), **options)
    )
    assert (
        stats.transform_seconds >= 0.24
        and "The transform takes most of the time, above all in its step slowly" in str(stats)
    )


@pytest.mark.parametrize("split", [False, True])
def test_a_slow_stage_of_a_stream_is_named(split):
    stream = bl.Stream(range(12)).split_by_worker() if split else bl.Stream(range(12))
    stats = after_a_pass(bl.DataLoader(stream.map(abs).map(slowly), 2, num_workers=1))
    assert stats.read_seconds >= 0.24 and "above all in the stage map(slowly)" in str(stats)
    assert ("Try num_workers=" if split else "Try concurrency=") in str(stats)


def test_the_numbers_suit_a_logger_and_a_snapshot_stays_as_it_is():
    loader = bl.DataLoader(np.ones((64, 3)), 4, num_workers=2, output="numpy")
    assert str(loader.stats()) == "No batch has been loaded yet."
    first = after_a_pass(loader)
    numbers = first.as_dict()
    assert json.loads(json.dumps(numbers)) == numbers and all(type(value) in (int, float) for value in numbers.values())
    assert numbers["read_seconds"] > 0 and numbers["device_seconds"] > 0 and first == loader.stats()
    assert after_a_pass(loader).batches == 32 and first.as_dict() == numbers


def test_repr_shows_the_workers_and_the_backend_that_were_chosen():
    assert repr(bl.DataLoader(np.ones(4), 2)) == "<DataLoader of Arrays, batch_size=2, workers=0>"
    assert "workers=2, backend='threads'" in repr(bl.DataLoader(np.ones(4), num_workers=2))
    assert "workers=1 (adaptive), backend='processes'" in repr(bl.DataLoader(Sleeps(1, abs), num_workers="adaptive"))
    assert "workers=1, backend='processes'" in repr(drop_in(range(4), num_workers=1))


PROCESSES, PERSISTENT = WorkerConfig(2, "processes"), WorkerConfig(2, "processes", persistent=True)
VERDICTS = {
    "not the bottleneck": (
        {"wait_seconds": 0.2, "read_seconds": 9},
        3,
        PROCESSES,
        INDEXED,
        "none",
        "not the bottleneck",
    ),
    "idle workers": ({"wait_seconds": 0.9, "read_seconds": 0.4}, 1, PROCESSES, INDEXED, "none", "not the bottleneck"),
    "one slow start": (
        {"wait_seconds": 4.1, "startup_seconds": 4},
        1,
        PROCESSES,
        INDEXED,
        "none",
        "Most of the wait was for the first batch",
    ),
    "first downloads": (
        {"startup_seconds": 7, "read_seconds": 8, "slowest": (SlowSample(6, "the batch of indices [0, 1]"),)},
        1,
        PROCESSES,
        INDEXED,
        "none",
        "first batch",
    ),
    "short epochs": (
        {"startup_seconds": 6, "read_seconds": 1},
        50,
        PROCESSES,
        INDEXED,
        "startup",
        "persistent_workers",
    ),
    "computes": ({"transform_seconds": 18}, 1, PROCESSES, INDEXED, "transform", "num_workers=4"),
    "no core left": ({"collate_seconds": 36}, 1, WorkerConfig(4, "processes"), INDEXED, "collate", "no free core"),
    "transfer": ({"read_seconds": 1, "startup_seconds": 6}, 50, PERSISTENT, INDEXED, "transfer", "num_workers=0"),
    "device": ({"read_seconds": 2, "device_seconds": 9}, 1, PROCESSES, INDEXED, "device", "uint8"),
    "stream": ({"read_seconds": 9}, 1, PROCESSES, ONE_READER, "read", "split_by_worker()"),
}


@pytest.mark.parametrize(("timings", "passes", "config", "reading", "cause", "cure"), VERDICTS.values(), ids=VERDICTS)
def test_the_verdict_on_given_timings(timings, passes, config, reading, cause, cure):
    totals = Stats(**{"batches": 1000, "elapsed_seconds": 10, "wait_seconds": 8, **timings})
    meter = Meter()
    meter.totals, meter.passes = totals, passes
    verdict = judge(meter, config, reading, cores=4)
    assert verdict.cause == cause and cure in f"{verdict.advice} num_workers={verdict.workers}"


def meter_of(**timings):
    meter = Meter()
    meter.totals, meter.passes = Stats(batches=1000, elapsed_seconds=10, wait_seconds=8, **timings), 1
    return meter


@pytest.mark.parametrize(("step", "advised"), [(None, True), ("its step Compose", True), ("its step blur", False)])
def test_a_list_of_steps_is_advised_only_if_the_slow_one_is_unknown(step, advised):
    meter = meter_of(transform_seconds=18)
    meter.steps.update({step: 17} if step else {})
    assert ("as a list" in judge(meter, PROCESSES, INDEXED, cores=2).advice) == advised


def test_an_adaptive_loader_says_why_it_advises_a_number():
    meter = meter_of(read_seconds=18)
    meter.probed = meter.blocked = 1
    text = str(report(meter, WorkerConfig(2, "processes", adaptive=True), INDEXED, may_adapt=True))
    assert "in which 'adaptive' added workers. To start with enough, try num_workers=" in text


def test_a_slow_lambda_is_named_by_its_line():
    stats = after_a_pass(bl.DataLoader(range(12), 2, transform=[abs, lambda value: slowly(value) + 1]))
    assert "in its step lambda at test_stats.py:" in str(stats)


def test_stats_keep_their_verdict_when_the_loader_goes_on_and_when_pickled():
    loader = bl.DataLoader(range(40), 4)
    before = loader.stats()
    list(loader)
    after = loader.stats()
    list(loader)
    assert str(before) == "No batch has been loaded yet." and str(after).startswith("10 batches (40 samples)")
    assert str(pickle.loads(pickle.dumps(after))) == str(after)
