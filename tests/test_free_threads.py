"""Python without the GIL. The rule for "auto" is tested on any Python; the races can only show on that one."""

import contextlib
import functools
import json
import math
import os
import pkgutil
import random
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.random import rand
from support import check_promises, run_script, same

import batchline as bl
from batchline import _native
from batchline._io.parallel import in_parallel
from batchline._loader import indexed
from batchline._native import core

without_gil = pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free-threaded Python")

ROWS = np.arange(96, dtype=np.float32).reshape(24, 4)
MEAN = np.array([1, 2, 3, 4], np.float32).reshape(4)
NAMES = {0: ["even"], 1: ["odd"]}
SCRATCH = np.zeros(6, np.float32)
MIDDLE = SCRATCH[1:-1]
LARGE = np.zeros(3 << 20)
GENERATOR = np.random.default_rng(0)
SCALE = 1


@pytest.fixture
def no_gil(monkeypatch):
    monkeypatch.setattr(indexed, "is_free_threaded", lambda: True)


def augment(row, shift=(-1, 2)):
    generator = bl.rng()
    if not math.isfinite(row.sum()):
        raise bl.Skip
    row = np.roll(row - MEAN, generator.integers(*shift)) / np.linalg.norm(row)
    return {"x": row + generator.random(4), "name": NAMES[int(row[0]) % 2][0], "sum": sum(x * np.pi for x in row)}


def through_scratch(row):
    SCRATCH[:4] = row
    for _ in range(200):
        np.add(SCRATCH, 1, out=SCRATCH)
    return SCRATCH[:4].copy()


def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)


def scaled_by(factor):
    return lambda row: row * factor


def through_views(row):
    MIDDLE[:] = row
    return SCRATCH.copy()


def imports(row):
    from random import random

    return row + random()


def draws(row):
    return row + random.random()


class Noise:
    def __call__(self, row):
        return row + random.random()

    def sum(self):
        return random.random()


def backend_of(dataset=ROWS, **functions):
    with bl.DataLoader(dataset, 4, num_workers=2, **functions) as loader:
        return loader.stats().backend


@pytest.mark.parametrize(
    "functions",
    [
        {"transform": augment},
        {"transform": through_scratch},
        {"transform": [scaled_by(MEAN), np.sqrt, functools.partial(np.clip, a_min=0, a_max=9)]},
        {"transform": lambda row: factorial(int(row[0]) % 7), "collate_fn": list},
        {"transform": lambda row: json.loads(json.dumps(row[: bl.epoch() + 1].tolist())), "collate_fn": bl.Pad()},
        {"collate_fn": lambda rows: np.stack(rows).T, "batch_transform": lambda batch: batch * bl.rng().random()},
    ],
)
def test_functions_that_share_nothing_run_on_threads_and_give_the_same_batches(functions, no_gil):
    assert backend_of(**functions) == "threads"
    check_promises(ROWS, batch_size=4, shuffle=True, **functions)


@pytest.mark.parametrize(
    "transform",
    [
        draws,
        imports,
        through_views,
        Noise(),
        Noise().__call__,
        [np.sqrt, functools.partial(draws)],
        scaled_by(Noise()),
        functools.wraps(np.sqrt)(lambda row: draws(row)),
        lambda row: [draws(x) for x in row],
        lambda row: np.random.random(),
        lambda row: (lambda: np.random.permutation(row))(),
        lambda row: rand(),
        lambda row: getattr(np, "random").random(),  # noqa: B009
        lambda row: [np][0].random.random(),
        lambda row, library=random: library.random(),
        (lambda library: lambda row: library.random())(np.random),
        lambda row: GENERATOR.random(),
        lambda row: eval("1"),
        lambda row: os.getpid(),
        lambda tensor: tensor.uniform_(),
        lambda tensor: tensor.multinomial(1),
        lambda row: LARGE[0],
    ],
)
def test_any_other_function_runs_in_processes(transform, no_gil):
    assert backend_of(transform=transform) == "processes"


@pytest.mark.parametrize(
    "dataset", [[Noise()], bl.Packed([Noise()]), bl.Arrays([Noise()]), np.array([Noise()]), bl.Stream(ROWS)]
)
def test_a_dataset_that_may_hold_the_users_objects_is_read_in_processes(dataset, no_gil):
    assert backend_of(dataset, transform=lambda sample: sample.sum()) == "processes"


def test_with_the_gil_all_functions_run_in_processes(monkeypatch):
    monkeypatch.setattr(indexed, "is_free_threaded", lambda: False)
    assert backend_of(transform=augment) == "processes"


@pytest.mark.parametrize("persistent", [False, True])
def test_threads_see_variables_as_processes_do_and_leave_the_global_generators_alone(persistent, no_gil, monkeypatch):
    def run(backend):
        options = {"num_workers": 2, "backend": backend, "persistent_workers": persistent}
        monkeypatch.setitem(globals(), "SCALE", 1)
        random.seed(0)
        seen = []
        with bl.DataLoader(ROWS, 1, transform=lambda row: row * SCALE, **options) as loader:
            for _ in range(2):
                for batch in loader:
                    seen.append((batch, random.random()))
                    globals()["SCALE"] += 1
            return seen, loader.stats().backend

    (on_threads, backend), (in_processes, _) = run("auto"), run("processes")
    assert backend == "threads" and same(on_threads, in_processes)


def test_an_error_on_a_thread_shows_its_line(no_gil):
    with pytest.raises(KeyError, match="index 1") as caught:
        list(bl.DataLoader(np.arange(2), transform=lambda n: NAMES[2 * n], num_workers=1))
    assert "NAMES[2 * n]" in str(caught.traceback[-1].statement)


@without_gil
def test_no_native_module_turns_the_gil_on():
    names = [f"batchline._native.{module.name}" for module in pkgutil.iter_modules(_native.__path__)]
    assert len(names) > 5
    assert run_script(f"import sys, {', '.join(names)}; print(sys._is_gil_enabled())").stdout == "False\n"


def race(*works):
    """Each at once on a thread of its own."""
    assert not sys._is_gil_enabled()
    together = threading.Barrier(len(works))
    with ThreadPoolExecutor(len(works)) as pool:
        return list(pool.map(lambda work: (together.wait(), work())[1], works))


@without_gil
def test_no_block_of_batch_memory_goes_to_two_threads():
    def fill(value):
        for turn in range(30_000):
            block = core.empty(16384 + 4096 * (turn % 3), np.uint8)
            block[0] = value
            if turn % 100 == 0:
                core.free_idle_memory()
            assert block[0] == value

    race(*(functools.partial(fill, value) for value in range(4)))


@without_gil
def test_samples_may_change_while_they_are_collated():
    record, tokens = {"x": 1.0}, [1000]

    def write():
        for n in range(200_000):
            record["x"], tokens[:] = float(n), [1000 + n] * (1 + n % 50)

    def read():
        for _ in range(20_000):
            assert bl.collate([record] * 4)["x"].min() >= 0
            with contextlib.suppress(ValueError):  # a list grew after it was measured
                assert bl.Pad(1000, length=50)([tokens] * 4).min() >= 1000

    race(write, read, read)


@without_gil
def test_each_piece_of_parallel_work_is_done_once():
    done = []
    in_parallel(done.append, range(500_000), 4)
    assert len(done) == 500_000


@without_gil
def test_shards_may_be_closed_while_other_threads_read_them(tmp_path, monkeypatch):
    monkeypatch.setattr("batchline._sources.chunked._MOST_OPEN", {False: 8, True: 8})
    with bl.ShardWriter(f"{tmp_path}/x-%03d.tar", max_count=4) as writer:
        for n in range(160):
            writer.write({"__key__": str(n), "cls": n})
    shards = bl.Shards(f"{tmp_path}/*.tar", ["cls"])

    def read(seed):
        for indices in np.random.default_rng(seed).integers(160, size=(500, 2)).tolist():
            assert [sample[0] for sample in shards.__getitems__(indices)] == indices

    race(*(functools.partial(read, seed) for seed in range(4)))


@without_gil
def test_workers_may_be_forked_while_threads_load():
    def load(backend):
        data = np.arange(64 << 10).reshape(64, -1)
        for _ in range(15):
            loader = bl.DataLoader(data, 4, transform=np.negative, num_workers=2, backend=backend, timeout=30)
            assert sum(batch.sum() for batch in loader) == -data.sum()

    race(*(functools.partial(load, backend) for backend in ("threads", "threads", "processes")))
