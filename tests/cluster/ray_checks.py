"""`backend="ray"` on a cluster of two nodes. test_ray.py runs this file, in the environment that it needs."""

import asyncio
import dataclasses
import gc
import os
import random
import signal
import threading
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import ray
from loopback import ADDRESS, hush_ray
from ray.cluster_utils import Cluster
from support import run_script, same, through_json

import batchline as bl
from batchline._context.running import heartbeat
from batchline._workers import actors, manager
from batchline._workers.manager import WorkerLease, WorkerManager
from batchline._workers.protocol import AnyWorker, WorkerConfig

hush_ray()

# Ray's own code leaves files open.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster()
    cluster.add_node(num_cpus=1, node_ip_address=ADDRESS, include_dashboard=False, no_monitor=True)
    cluster.add_node(num_cpus=2, node_ip_address=ADDRESS)
    cluster.connect()
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture(autouse=True)
def actors_end_with_their_loader(request):
    yield
    if "cluster" in request.fixturenames and ray.is_initialized():
        gc.collect()
        wait_for(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def on_ray(dataset, batch_size=4, **arguments):
    return bl.DataLoader(dataset, batch_size, **{"backend": "ray", "num_workers": 1, "seed": 3, **arguments})


def numbers(function, count=16):
    """A dataset that goes by value, so that actors need not import this module."""

    class Numbers:
        def __len__(self):
            return count

        def __getitem__(self, index):
            return function(index)

    return Numbers()


def test_batches_are_those_of_inline_loading_and_writable(cluster):
    @dataclasses.dataclass
    class Sample:
        image: np.ndarray
        times: np.ndarray
        noise: float
        name: str

    def load(index):
        times = np.arange(index, index + 2000).astype("datetime64[s]")
        return Sample(bl.rng().random((64, 48)).T, times, np.random.rand() + random.random(), f"{bl.epoch()}/{index}")

    dataset = numbers(load, 30)
    inline = bl.DataLoader(dataset, 4, True, seed=3)
    expected = [list(inline), list(inline)]
    before = random.getstate()
    with on_ray(dataset, shuffle=True, num_workers=3, persistent_workers=True) as loader:
        found = [list(loader), list(loader)]
        assert same(found, expected)
        for batch in found[0]:
            batch.image[:] = batch.noise[:] = 0
        assert same(found[1], expected[1])

        inline.set_epoch(0)
        list(zip(range(3), inline, strict=False))
        loader.load_state_dict(through_json(inline.state_dict()))
        assert same(list(loader), expected[0][3:])

        async def next_epoch():
            return [batch async for batch in loader]

        assert same(asyncio.run(next_epoch()), expected[1])
    assert random.getstate() == before


def test_tensors_and_torchs_generator(cluster):
    import torch

    rows = torch.arange(16.0).share_memory_()
    dataset = numbers(lambda index: (torch.rand(5000).to(torch.bfloat16), rows[index]))
    assert same(list(on_ray(dataset)), list(bl.DataLoader(dataset, 4, seed=3)))


def test_the_dataset_goes_once_to_each_actor_on_both_nodes(cluster, tmp_path):
    class Tracked:
        def __len__(self):
            return 24

        def __getitem__(self, index):
            import ray

            return bl.worker_info().id, ray.get_runtime_context().get_node_id()

        def __getstate__(self):
            return True

        def __setstate__(self, state):
            with open(tmp_path / "copies", "a") as file:
                print(os.getpid(), file=file)

    seen = set()
    with on_ray(Tracked(), 1, num_workers=3, persistent_workers=True) as loader:
        wait_for(lambda: seen.update((int(ids[0]), nodes[0]) for ids, nodes in loader) or len(seen) == 3)
        list(loader)
    assert {worker for worker, _ in seen} == {0, 1, 2}
    assert len({node for _, node in seen}) == 2
    copies = (tmp_path / "copies").read_text().split()
    assert len(copies) == len(set(copies)) == 3


def test_pinned_tasks_run_in_order_on_their_worker(cluster):
    class Task(NamedTuple):
        worker: int

    class Counting:
        gathering = None

        def start(self, info, own_process):
            self.worker, self.count = info.id, 0

        def __call__(self, task):
            self.count += 1
            return self.worker, self.count

    lease = WorkerLease(WorkerManager(), WorkerConfig(2, "ray", prefetch_factor=8))
    results = [result for _, result in lease.run(Counting(), (Task(turn % 2) for turn in range(400)))]
    lease.end(sound=True)
    assert results == [(turn % 2, turn // 2 + 1) for turn in range(400)]


def test_streams_that_are_read_here_or_in_the_actors(cluster):
    options = {"transform": lambda item: item + bl.rng().random(), "seed": 3}
    stream = bl.Stream(range(30)).shuffle(8)
    assert same(list(on_ray(stream, **options)), list(bl.DataLoader(stream, 4, **options)))
    split = bl.Stream(range(30)).split_by_worker()
    found = [batch.tolist() for batch in on_ray(split, num_workers=2)]
    assert found[:2] == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert sorted(item for batch in found for item in batch) == list(range(30))


def test_errors_keep_their_type_traceback_and_turn(cluster):
    class Unreadable(Exception):
        pass

    def load(index):
        if index == 5:
            raise Unreadable("no such picture")
        if index == 9:
            raise StopIteration
        return threading.Lock() if index == 13 else index

    batches = iter(on_ray(numbers(load, 20), collate_fn=list))
    assert next(batches) == [0, 1, 2, 3]
    with pytest.raises(Unreadable, match=r"no such picture\nwhile loading the sample at index 5") as caught:
        next(batches)
    assert 'raise Unreadable("no such picture")' in "".join(traceback.format_exception(caught.value))
    with pytest.raises(bl.WorkerError, match="StopIteration"):
        next(batches)
    with pytest.raises(TypeError, match=r"while pickling the batch of indices \[12, 13, 14, 15\]"):
        next(batches)
    assert list(batches) == [[16, 17, 18, 19]]


def test_a_dataset_that_cannot_travel_says_why(cluster, tmp_path, monkeypatch):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="can be pickled"):
        list(on_ray(numbers(lambda index: lock.locked())))
    (tmp_path / "only_here.py").write_text("def load(index):\n    return index\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="runtime_env"):
        list(on_ray(numbers(__import__("only_here").load)))


def test_killed_actors_change_nothing(cluster, tmp_path):
    def load(index):
        if index in (6, 9) and not (mark := tmp_path / str(index)).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return bl.rng().random(3)

    loader = on_ray(numbers(load))
    with pytest.warns(RuntimeWarning, match="exited unexpectedly .* A new worker takes over"):
        found = list(loader)
    assert same(found, list(bl.DataLoader(numbers(load), 4, seed=3)))
    assert loader.stats().restarts == 2


@pytest.mark.filterwarnings("ignore:.*A new worker takes over")
def test_a_batch_that_kills_two_actors_is_an_error(cluster):
    batches = iter(on_ray(numbers(lambda index: os._exit(1) if index == 6 else index)))
    assert next(batches).tolist() == [0, 1, 2, 3]
    with pytest.raises(bl.WorkerError, match=r"indices \[4, 5, 6, 7\]. The same batch has now killed two"):
        next(batches)
    assert [batch[0] for batch in batches] == [8, 12]


@pytest.mark.filterwarnings("ignore:.*A new worker takes over")
def test_an_actor_that_dies_twice_while_starting_is_an_error(cluster):
    with pytest.raises(bl.WorkerError, match="while starting, for the second time"):
        list(on_ray(np.arange(8), worker_init_fn=lambda worker: os._exit(1)))


def test_a_timeout_names_the_sample(cluster):
    dataset = numbers(lambda index: time.sleep(600) if index == 6 else index)
    with on_ray(dataset, timeout=600) as loader:
        batches = iter(loader)
        next(batches)
        [queue] = [handle.queue for handle in manager._handles if handle.queue is not None]
        queue._config = dataclasses.replace(queue._config, timeout=1.0)  # the start may take any time
        with pytest.raises(bl.LoaderTimeout, match="worker 0 is in the sample at index 6"):
            next(batches)


def test_a_heartbeat_starts_the_timeout_afresh(cluster):
    class Replaying:
        def start(self, info, own_process):
            pass

        def __call__(self, task):
            for _ in range(task.value):
                time.sleep(0.05)
                heartbeat()
            return task.value

    lease = WorkerLease(WorkerManager(), WorkerConfig(1, "ray", timeout=600))
    results = lease.run(Replaying(), [AnyWorker(0), AnyWorker(40)])
    next(results)
    lease._handle.queue._config = dataclasses.replace(lease.config, timeout=1.0)  # the start may take any time
    assert next(results)[1] == 40
    lease.end(sound=True)


def test_closing_ends_a_wait_in_another_thread(cluster, tmp_path):
    loader = on_ray(numbers(lambda index: (tmp_path / "begun").touch() or time.sleep(600)))
    threading.Thread(target=lambda: (wait_for((tmp_path / "begun").exists), loader.close())).start()
    with pytest.raises(bl.Error, match="closed"):
        list(loader)


def test_actors_without_a_cpu_hold_nothing_up_and_a_stall_is_told(cluster, monkeypatch):
    with on_ray(np.arange(40), num_workers=5, persistent_workers=True) as crowd:
        assert np.concatenate(list(crowd)).tolist() == list(range(40))
        wait_for(lambda: not ray.available_resources().get("CPU"))
        monkeypatch.setattr(actors, "_PATIENCE_SECONDS", 0.2)
        with (
            pytest.warns(RuntimeWarning, match="1 of its 1 Ray workers to start.* 0 of the cluster's 3 are free"),
            pytest.raises(bl.LoaderTimeout, match="may still be starting"),
        ):
            list(on_ray(np.arange(8), timeout=1))


def test_auto_takes_this_ranks_share_of_the_cluster(cluster):
    loader = on_ray(numbers(lambda index: bl.worker_info().num_workers), num_workers="auto")
    assert next(iter(loader)).tolist() == [2] * 4


def test_a_lost_node_changes_nothing(cluster):
    def load(index):
        return bl.rng().random(20_000), bl.worker_info() is None or bl.worker_info().id

    dataset = numbers(load, 120)
    with on_ray(dataset, num_workers=3, persistent_workers=True) as loader:
        wait_for(lambda: len({int(workers[0]) for _, workers in loader}) == 3)
        loader.set_epoch(0)
        batches = iter(loader)
        found = [next(batches)]
        cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        with pytest.warns(RuntimeWarning, match="A new worker takes over"):
            found += batches
    assert same([rows for rows, _ in found], [rows for rows, _ in bl.DataLoader(dataset, 4, seed=3)])


def test_a_shutdown_is_an_error_and_the_next_pass_joins_the_running_cluster(cluster):
    with on_ray(np.arange(8), persistent_workers=True) as loader:
        list(loader)
        ray.shutdown()
        with pytest.raises(bl.WorkerError, match="Ray was shut down"):
            list(loader)
        assert len(list(loader)) == 2
    assert ray.get_runtime_context().gcs_address == cluster.address


def test_with_no_cluster_a_local_one_is_started_and_ends_with_the_program():
    code = """
        import asyncio, os, random, signal, psutil, ray, batchline as bl, loopback
        loopback.hush_ray()
        loader = bl.DataLoader(list(range(6)), 3, backend="ray", num_workers=1, transform=lambda x: 2 * x)

        def save_checkpoint(*arguments):
            pass

        signal.signal(signal.SIGTERM, save_checkpoint)
        before = random.getstate()
        assert [batch.tolist() for batch in loader] == [[0, 2, 4], [6, 8, 10]]
        assert signal.getsignal(signal.SIGTERM) is save_checkpoint
        assert random.getstate() == before
        ray.shutdown()

        async def epoch():
            return [batch.tolist() async for batch in loader]

        assert asyncio.run(epoch()) == asyncio.run(epoch()) == [[0, 2, 4], [6, 8, 10]]
        unfinished = iter(loader)
        next(unfinished)
        print(*(child.pid for child in psutil.Process().children(recursive=True)))
    """
    import psutil

    def running(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    elsewhere = Path(os.environ["RAY_TMPDIR"], "b")
    children = run_script(code, env={**os.environ, "RAY_TMPDIR": str(elsewhere)}).stdout.splitlines()[-1].split()
    assert children
    wait_for(lambda: not any(map(running, children)))
