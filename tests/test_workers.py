"""Backends, the window, and what travels through shared memory."""

import dataclasses
import fractions
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import types

import numpy as np
import psutil
import pytest
import torch
from datasets_for_tests import Calls, Noisy, flat, on_linux
from support import run_script, same

import batchline as bl

pytestmark = pytest.mark.usefixtures("no_leftovers")
both = pytest.mark.parametrize("backend", ["threads", "processes"])
linux = pytest.mark.skipif(not on_linux, reason="needs Linux")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("arguments", "processes"),
    [({}, 0), ({"collate_fn": list}, 0), ({"transform": abs}, 2), ({"dataset": bl.Concat(np.arange(9), [1])}, 2)],
)
def test_auto_takes_processes_only_for_the_users_code(arguments, processes):
    before = len(multiprocessing.active_children())
    batches = iter(bl.DataLoader(**{"dataset": np.arange(9), **arguments}, num_workers=2))
    next(batches)
    assert len(multiprocessing.active_children()) - before == processes


@both
def test_results_come_in_order_and_the_window_is_bounded(backend):
    begun = multiprocessing.Value("i", 0)

    def load(index):
        with begun.get_lock():
            begun.value += 1
        time.sleep(0.02 * (index == 0))
        return index

    batches = iter(bl.DataLoader(Calls(99, load), num_workers=2, prefetch_factor=3, backend=backend))
    first = next(batches)
    wait_until(lambda: begun.value == 7)
    time.sleep(0.1)
    assert begun.value == 7 and flat([first, *batches]) == list(range(99))


def test_a_deep_window_does_not_block():
    assert flat(bl.DataLoader(range(3000), num_workers=1, prefetch_factor=2000)) == list(range(3000))


@both
def test_workers_are_initialised_and_know_who_they_are(backend):
    local = threading.local()
    loader = bl.DataLoader(
        Calls(8, lambda _: (*bl.worker_info(), local.id)),
        num_workers=2,
        backend=backend,
        rank=1,
        world_size=2,
        worker_init_fn=lambda worker: setattr(local, "id", worker),
    )
    assert {tuple(flat(batch)) for batch in loader} <= {(0, 2, 1, 2, 0), (1, 2, 1, 2, 1)}
    with pytest.raises(ZeroDivisionError, match="while starting worker"):
        list(bl.DataLoader([1], num_workers=1, backend=backend, worker_init_fn=lambda worker: 1 / 0))


def test_torch_sees_a_worker_and_libraries_keep_to_one_thread():
    from threadpoolctl import threadpool_info

    def load(_):
        info = torch.utils.data.get_worker_info()
        pools = {pool["num_threads"] for pool in threadpool_info()}
        product = np.ones((300, 300)) @ np.ones((300, 300))
        return info.id, info.num_workers, len(info.dataset), torch.get_num_threads(), pools, product[0, 0]

    before = torch.get_num_threads()
    assert list(bl.DataLoader(Calls(2, load), None, num_workers=2)) == [(w, 2, 2, 1, {1}, 300) for w in (0, 1)]
    assert torch.get_num_threads() == before


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_start_anew_each_epoch_unless_they_persist(persistent):
    dataset = Calls(4, lambda _: (os.getpid(), dataset.mark))
    with bl.DataLoader(dataset, None, num_workers=1, persistent_workers=persistent) as loader:
        epochs = []
        for dataset.mark in "ab":
            epochs.append(set(loader))
    assert (epochs[0] == epochs[1]) == persistent and epochs[1].pop()[1] == "ba"[persistent]
    worker = epochs[0].pop()[0]
    wait_until(lambda: not psutil.pid_exists(worker))


@both
def test_persistent_workers_load_across_the_epochs_end_once(backend):
    loads = multiprocessing.Array("i", 9)

    def load(index):
        with loads.get_lock():
            loads[bl.epoch()] += 1
        return bl.epoch()

    with bl.DataLoader(Calls(6, load), num_workers=2, backend=backend, persistent_workers=True) as loader:
        list(loader)
        wait_until(lambda: loads[1] == 4)
        assert flat(loader) == [1] * 6 and loads[1] == 6
        loader.set_epoch(7)
        assert flat(loader) == [7] * 6


@dataclasses.dataclass
class Plain:
    value: object


DTYPES = "bool uint8 int16 uint32 int64 float16 bfloat16 float64 complex64 float8_e4m3fn"


def test_a_worker_keeps_what_a_tensor_is_beyond_its_numbers():
    def load(_):
        tagged = torch.ones(3)
        tagged.tag = "mine"
        return tagged, torch.ones(3, requires_grad=True), torch.tensor([2j]).conj().imag, torch.tensor(True)

    [(tagged, leaf, negative, single)] = bl.DataLoader(Calls(1, load), None, num_workers=1)
    assert tagged.tag == "mine" and leaf.requires_grad and negative.tolist() == [-2] and single.shape == ()


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_batch_larger_than_the_caches_is_copied_whole(kind):
    rows = np.random.default_rng(0).integers(256, size=(9, 1_000_003), dtype=np.uint8)
    [batch] = bl.DataLoader(Calls(9, lambda index: kind(rows[index])), 9, num_workers=1)
    assert np.array_equal(batch, rows)


def test_everything_travels_and_arrives_writable():
    class Local:
        pass

    def load(index):
        read_only = np.broadcast_to(np.arange(5000.0) + index, (2, 5000))
        return {
            "tensors": [torch.ones(n, 3).to(getattr(torch, name)).T for name in DTYPES.split() for n in (0, 1, 9000)],
            "arrays": [
                read_only,
                read_only[0, :3],
                np.arange(9000).astype("M8[s]"),
                np.array([None, "a"]),
                np.array(1),
            ],
            "bytes": bytes([index]) * (3 << 20),
            "objects": [Plain(fractions.Fraction(index, 3)), {1, 2}, Local],
        }

    found = list(bl.DataLoader(Calls(3, load), None, num_workers=2))
    assert same(found, list(bl.DataLoader(Calls(3, load), None)))
    assert all(array.flags.writeable for array in next(iter(bl.DataLoader([load(0)["arrays"]], None, num_workers=1))))
    [(function, instance, sparse)] = bl.DataLoader(
        [(lambda: 5, Local(), torch.eye(2).to_sparse())], None, num_workers=1
    )
    assert function() == 5 and type(instance) is Local and sparse.is_sparse


@pytest.mark.parametrize("side", [3, 64])
def test_a_dense_layout_is_kept(side):
    torch = pytest.importorskip("torch")

    def collate(samples):
        images = torch.arange(2 * 3 * side * side).view(2, 3, side, side).contiguous(memory_format=torch.channels_last)
        return [images, images.to(torch.bfloat16), images.permute(3, 0, 2, 1)]

    inline, sent = (next(iter(bl.DataLoader(range(2), 2, collate_fn=collate, num_workers=n))) for n in (0, 1))
    assert same(sent, inline)
    assert [field.stride() for field in sent] == [field.stride() for field in inline]


def test_shared_memory_is_reused_grows_and_never_changes_under_a_view():
    dataset = Calls(120, lambda i: np.full(20_000 * (1 + i // 10), i))
    kept, addresses = {}, set()
    for step, batch in enumerate(bl.DataLoader(dataset, 2, num_workers=2)):
        assert (batch == [[2 * step], [2 * step + 1]]).all()
        addresses.add(batch.ctypes.data)
        if step % 10 == 0:
            kept[step] = torch.from_numpy(batch[1, 5:9])
    assert all((view == 2 * step + 1).all() for step, view in kept.items()) and len(addresses) < 45


def test_a_batch_that_the_workers_code_keeps_is_not_overwritten():
    earlier = []

    def collate(samples):
        earlier.append(bl.collate(samples))
        del earlier[:-9]
        return earlier[-1], [int(batch[0, 0]) for batch in earlier]

    loader = bl.DataLoader(Calls(40, lambda i: np.full(9000, i)), num_workers=1, collate_fn=collate)
    for step, (batch, history) in enumerate(loader):
        assert history == list(range(max(0, step - 8), step + 1))
        batch[...] = -1


def test_keeping_the_labels_does_not_keep_the_images():
    loader = bl.DataLoader(Calls(60, lambda i: (np.zeros(200_000), np.full(4000, i))), num_workers=1)
    kept = [(images.ctypes.data, labels) for images, labels in loader]
    assert len({address for address, _ in kept}) < 10 and [labels[0, 0] for _, labels in kept] == list(range(60))


@pytest.mark.parametrize("limit", ["RLIMIT_NOFILE, (256, 256)", "RLIMIT_FSIZE, (2**30, 2**30)"])
def test_thousands_of_batches_can_be_kept_under_tight_limits(limit):
    run_script(f"""
        import resource, numpy as np, batchline as bl
        resource.setrlimit(resource.{limit})
        kept = list(bl.DataLoader(range(2000), num_workers=2, transform=lambda i: np.full(5000, i)))
        assert all((batch == i).all() for i, batch in enumerate(kept)) and len(kept) == 2000
    """)


@linux
def test_large_batches_need_no_space_in_dev_shm():
    small = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=16m x /dev/shm && "$@"', "-"]
    if subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace here")
    code = """if True:
        import torch, batchline as bl
        for collate in (None, torch.utils.data.default_collate):
            loader = bl.DataLoader([torch.ones(3, 224, 224)] * 256, 64, num_workers=2, collate_fn=collate)
            assert [batch[-1, -1, -1, -1] for batch in loader] == [1] * 4
    """
    assert subprocess.run([*small, sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_classes_of_the_main_module_come_back_as_themselves_and_shared_values_stay_shared(method):
    run_script(f"""
        import collections, multiprocessing, batchline as bl
        Pair = collections.namedtuple("Pair", "a b")
        class Mine(Exception): pass
        count = multiprocessing.get_context("{method}").Value("i", 0)
        def load(index):
            count.value += 1
            if index:
                raise Mine()
            return Pair(1, 2)
        batches = iter(bl.DataLoader([0, 1], transform=load, num_workers=1, multiprocessing_context="{method}"))
        assert type(next(batches)) is Pair
        try:
            next(batches)
        except Mine:
            assert count.value == 2
        else:
            raise AssertionError
    """)


def test_a_dataset_that_cannot_be_pickled_is_explained():
    with pytest.raises(TypeError, match="not forked need a dataset"):
        list(bl.DataLoader([threading.Lock()], num_workers=1, multiprocessing_context="spawn"))


@both
def test_closing_ends_live_iterators_loudly_and_the_loader_stays_usable(backend):
    loader = bl.DataLoader(range(9), num_workers=2, backend=backend, persistent_workers=True)
    batches = iter(loader)
    next(batches), next(batches)
    loader.close(), loader.close()
    wait_until(lambda: not multiprocessing.active_children())
    with pytest.raises(bl.Error, match="closed"):
        next(batches)
    with loader:
        assert len(list(loader)) == 9


def test_each_worker_of_each_epoch_and_seed_gets_a_seed_of_its_own():
    dataset = Calls(2, lambda _: torch.utils.data.get_worker_info().seed)
    loaders = [bl.DataLoader(dataset, None, seed=seed, num_workers=2) for seed in (0, 1)]
    assert len({seed for loader in loaders for _ in range(2) for seed in loader}) == 8


@linux
def test_dropped_batches_give_their_memory_back():
    def resident():
        return psutil.Process().memory_info().shared

    before = resident()
    with bl.DataLoader(Calls(60, lambda i: np.full(500_000, i)), num_workers=2) as loader:
        kept = [batch for batch in loader if batch.sum() >= 0]
    assert resident() > before + 200e6
    del kept[1:]
    assert resident() < before + 40e6 and not kept[0].any()


def test_a_batch_of_another_epoch_is_refused_while_threads_share_the_dataset():
    loader = bl.DataLoader(Noisy(), num_workers=1, backend="threads", transform=lambda sample: sample["index"])
    loader.dataset.seed(0)
    for _ in zip(range(1), loader, strict=False):
        with pytest.raises(bl.Error, match="while worker threads read it"):
            loader.batch(0, 7)


def test_a_read_only_mapping_travels():
    dataset = Calls(2, lambda index: types.MappingProxyType({"a": index}))
    assert same(*(list(bl.DataLoader(dataset, 2, num_workers=workers)) for workers in (0, 1)))


@pytest.mark.parametrize("backend", ["threads", "processes"])
def test_a_timeout_may_be_longer_than_any_lock_can_wait(backend):
    assert flat(bl.DataLoader(range(2), num_workers=1, backend=backend, timeout=1e12)) == [0, 1]
