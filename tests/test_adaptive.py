"""The policy on simulated timings, and the loader under counts that change."""

import itertools
import os
import random
import time
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import same

import batchline as bl
from batchline._loader import adaptive
from batchline._workers.memory import spare_bytes
from batchline._workers.tuning import Tuning, Window, tuned


class Work(NamedTuple):
    """Seconds for each batch. `serial` is what workers cannot share, such as one disk."""

    computes: float
    waits: float
    consumer: float
    serial: float = 1e-9

    def rate(self, count, cores):
        return min(count / (self.computes + self.waits), cores / self.computes, 1 / self.consumer, 1 / self.serial)


def simulate(works, cores, room=1000, seed=0):
    noise, tuning, counts = random.Random(seed), Tuning(1), []
    for work in works:
        rate = work.rate(tuning.workers, cores)
        cost = max(
            work.computes * max(1, min(tuning.workers / cores, 1 / (1 + work.waits / work.computes))) + work.waits, 0
        )
        window = Window(rate * noise.uniform(0.98, 1.02), 1 - rate * work.consumer, cost, work.waits / cost)
        tuning = tuned(tuning, window, 1, cores, room)
        counts.append(tuning.workers)
    return counts


seconds = st.integers(-10, 0).map(lambda power: 1.9**power)
works = st.builds(Work, seconds, seconds | st.just(0), seconds, seconds | st.just(1e-9))
core_counts = st.sampled_from([1, 2, 8, 24])


@given(works, core_counts, st.integers(0, 9))
def test_it_settles_near_the_best_count(work, cores, seed):
    counts = simulate([work] * 40, cores, seed=seed)
    assert len(set(counts[12:])) == 1, counts
    assert work.rate(counts[-1], cores) >= 0.8 * work.rate(64, cores), counts


@given(seconds, seconds, core_counts)
def test_work_that_computes_keeps_to_the_cores(computes, consumer, cores):
    assert max(simulate([Work(computes, 0, consumer)] * 20, cores)) <= cores


@given(works, st.integers(1, 6))
def test_it_keeps_to_the_memory(work, room):
    assert max(simulate([work] * 20, 8, room)) <= room


def test_it_follows_work_that_changes():
    waits, computes, idle = Work(0.001, 0.1, 0.005), Work(0.05, 0, 0.005), Work(0.001, 0.1, 0.5)
    counts = simulate([waits] * 10 + [computes] * 10 + [waits] * 10 + [idle] * 10, 2)
    assert counts[9] >= 20 and counts[19] == 2 and counts[29] >= 20 and counts[39] == 1


def test_it_shrinks_when_memory_runs_short():
    assert tuned(Tuning(16), Window(100, 0.5, 0.16, 0.99), 1, 2, 5).workers == 5


@pytest.mark.parametrize("version", [1, 2])
def test_the_free_memory_is_the_tightest_cgroups(tmp_path, version):
    (tmp_path / "meminfo").write_text("MemTotal: 100 kB\nMemAvailable: 90 kB\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n" if version == 2 else "4:memory:/job/step\n")
    (job := tmp_path / ("job" if version == 2 else "memory/job")).joinpath("step").mkdir(parents=True)
    limit, use = (
        ("memory.max", "memory.current") if version == 2 else ("memory.limit_in_bytes", "memory.usage_in_bytes")
    )
    files = {f"step/{limit}": "max", f"step/{use}": 1, limit: 10_000, use: 7000}
    for name, text in {**files, "memory.stat": "inactive_file 500\ntotal_inactive_file 500"}.items():
        (job / name).write_text(f"{text}\n")
    assert spare_bytes(tmp_path, tmp_path / "cgroup", tmp_path / "meminfo") == 9000 - 7000 + 500
    assert spare_bytes(tmp_path, tmp_path / "absent", tmp_path / "meminfo") == 80 * 1024


def noisy(number):
    return number + bl.rng().random()


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (np.arange(150), {"shuffle": True}),
        (range(150), {"shuffle": True, "transform": lambda n: noisy(n) + random.random(), "persistent_workers": True}),
        (range(150), {"sampler": list(range(149, 0, -1)), "transform": noisy, "backend": "threads"}),
        (bl.Stream(range(150)).shuffle(9), {"transform": noisy}),
    ],
    ids=["arrays", "processes", "threads", "stream"],
)
def test_the_batches_stay_the_same_while_the_count_changes(monkeypatch, dataset, options):
    counts = itertools.cycle([3, 0, 2, 1])
    monkeypatch.setattr(adaptive, "_WINDOW_SECONDS", 0)
    monkeypatch.setattr(adaptive, "tuned", lambda now, window, least, *limits: Tuning(max(least, next(counts))))
    fixed = bl.DataLoader(dataset, 2, seed=0, **options)
    with bl.DataLoader(dataset, 2, seed=0, num_workers="adaptive", **options) as loader:
        found = [(batch, loader.stats().workers) for _ in range(2) for batch in loader]
    assert same([batch for batch, _ in found], [*fixed, *fixed])
    assert len({count for _, count in found[:75]}) > 1


def test_processes_that_run_are_kept_when_their_number_changes(monkeypatch):
    counts = itertools.chain([3, 2], itertools.repeat(4))
    monkeypatch.setattr(adaptive, "_WINDOW_SECONDS", 0)
    monkeypatch.setattr(adaptive, "tuned", lambda *arguments: Tuning(next(counts)))
    with bl.DataLoader(
        range(10**5), transform=lambda _: (bl.worker_info().id, os.getpid()), num_workers="adaptive"
    ) as loader:
        seen = set()
        for worker, pid in loader:
            seen.add((worker.item(), pid.item()))
            if len(seen) == 5:
                break
        assert sorted(worker for worker, _ in seen) == [0, 1, 2, 2, 3] and not loader.stats().restarts


def test_it_grows_past_the_cores_for_samples_that_wait_and_remembers_that(monkeypatch):
    monkeypatch.setattr(adaptive, "share_of_cores", lambda: 1)
    loader = bl.DataLoader(
        range(10**4), transform=lambda n: time.sleep(0.03) or n, num_workers="adaptive", backend="threads"
    )
    assert next(step for step, _ in enumerate(loader) if loader.stats().workers > 1) < 1000
    next(iter(loader))
    assert loader.stats().workers > 1


def test_what_cannot_adapt_is_refused():
    with pytest.raises(ValueError, match="would change the batches"):
        bl.DataLoader(bl.Stream(range(4)).split_by_worker(), num_workers="adaptive")
    with pytest.raises(ValueError, match="backend='ray'"):
        bl.DataLoader(range(4), num_workers="adaptive", backend="ray")
