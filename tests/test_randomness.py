import random

import numpy as np
import pytest
import torch
from datasets_for_tests import Calls, Noisy
from support import check_promises, same

import batchline as bl
from batchline._context import seeding


def test_every_source_of_randomness_keeps_the_promises_and_no_stream_is_shared():
    epochs = check_promises(Noisy(with_torch=True), batch_size=3, shuffle=True)
    draws = torch.as_tensor(np.concatenate([batch["draws"] for batches in epochs for batch in batches]))
    assert len(draws.unique()) == draws.numel()
    assert all((batch["epochs"] == number).all() for number in (0, 1) for batch in epochs[number])


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_every_start_method_gives_the_inline_bytes_with_lambdas_too(method):
    def make(**workers):
        noise = lambda sample: {**sample, "more": np.random.rand(3000), "text": str(random.random())}  # noqa: E731
        return bl.DataLoader(Noisy(with_torch=True), 3, True, seed=0, transform=noise, **workers)

    inline = make()
    with make(num_workers=2, multiprocessing_context=method, persistent_workers=True) as loader:
        assert same([list(loader), list(loader)], [list(inline), list(inline)])


def test_rng_follows_the_position_through_any_batch_size_world_size_and_threads():
    def draws(size, ranks, **workers):
        dataset = Calls(12, lambda i: (i, bl.rng().random()))
        more = lambda sample: (*sample, bl.rng().random())  # noqa: E731
        loaders = [
            bl.DataLoader(dataset, size, True, seed=0, transform=more, rank=r, world_size=ranks, **workers)
            for r in range(ranks)
        ]
        return sorted(row for loader in loaders for batch in loader for row in zip(*batch, strict=True))

    assert draws(1, 1) == draws(5, 1) == draws(2, 3) == draws(4, 2, num_workers=3, backend="threads")
    assert all(first != second for _, first, second in draws(1, 1))


def test_batch_methods_are_used_and_keyed_by_the_batch():
    class Batched(Calls):
        def __getitems__(self, indices):
            assert type(indices) is list
            return [("items", value) for value in bl.rng().random(len(indices))]

        def __getbatch__(self, indices):
            return "batch", bl.rng().random(len(indices))

    assert check_promises(Batched(7, None), batch_size=3)[0][0][0] == "batch"
    collate = lambda samples: (*bl.collate(samples), bl.rng().random())  # noqa: E731
    kinds, values, drawn = check_promises(Batched(7, None), batch_size=3, collate_fn=collate)[0][0]
    assert kinds == ["items"] * 3 and drawn not in values


def test_views_pass_seed_and_set_epoch_to_their_parts():
    epochs = check_promises(bl.Concat(Noisy(4), bl.Subset(Noisy(), [1, 2, 3])), batch_size=7)
    assert (epochs[1][0]["epochs"] == 1).all() and len(np.unique(epochs[0][0]["draws"])) == 35


@pytest.mark.parametrize("normals", [0, 1])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_consumers_generators_are_never_disturbed(workers, normals):
    def draws(batches):
        random.seed(0), np.random.seed(0), torch.manual_seed(0), np.random.randn(normals)
        return [(random.gauss(0, 1), np.random.randn(), np.random.rand(), torch.randn(1).item()) for _ in batches]

    dataset = Noisy(with_torch=True)
    sampler = torch.utils.data.RandomSampler(dataset)
    assert draws(bl.DataLoader(dataset, 3, sampler=sampler, num_workers=workers)) == draws(range(4))


def test_numpy_is_seeded_alike_where_its_memory_cannot_be_reached(monkeypatch):
    expected = list(bl.DataLoader(Noisy(), 3, seed=0))
    monkeypatch.setattr(seeding, "_twisters", lambda bits: None)
    assert same(list(bl.DataLoader(Noisy(), 3, seed=0)), expected)


@pytest.mark.parametrize("reachable", [True, False])
@pytest.mark.parametrize("drawn", [0, 1, 2, 623, 624, 625])
def test_a_mark_brings_the_generators_back_as_often_as_it_is_used(drawn, reachable, monkeypatch):
    def draw(count):
        return [(random.gauss(0, 1), np.random.randn(), torch.randn(1).item()) for _ in range(count)]

    def begin():
        random.seed(1), np.random.seed(1), torch.manual_seed(1), draw(drawn)

    assert seeding._twisters(np.random.get_bit_generator()) is not None
    if not reachable:
        monkeypatch.setattr(seeding, "_twisters", lambda bits: None)
    begin()
    expected = draw(401)
    begin()
    restore = seeding.mark_globals()
    for _ in range(3):
        assert draw(401) == expected
        restore()


def test_threads_seed_no_globals():
    random.seed(0)
    found = next(iter(bl.DataLoader(Calls(1, lambda _: random.random()), num_workers=1, backend="threads")))
    assert found[0] == random.Random(0).random()


def test_outside_a_loader_nothing_is_set():
    list(bl.DataLoader(Noisy(), 3))
    assert bl.rng().random() != bl.rng().random() and bl.epoch() == 0 and bl.worker_info() is None


def test_torchs_views_keep_the_promises_of_what_they_wrap():
    views = torch.utils.data.Subset(torch.utils.data.ConcatDataset([Noisy()]), range(6))
    ones, threes = (np.concatenate([b["draws"][:, 0] for b in bl.DataLoader(views, n, seed=0)]) for n in (1, 3))
    assert same(ones, threes) and views.dataset.datasets[0].told_epoch == 0


def test_a_samples_generator_can_spawn_others():
    [draws] = bl.DataLoader(Calls(1, lambda _: [g.random() for _ in range(2) for g in bl.rng().spawn(2)]), None)
    assert len(set(draws)) == 4


@pytest.mark.parametrize("view", ["tuple", "dict", "stack", "named stack", "subclass of Subset"])
def test_a_dataset_in_a_view_is_seeded_told_its_epoch_and_keyed_by_the_sample(view):
    data = pytest.importorskip("torch.utils.data")
    make, key = {
        "tuple": (lambda inner: (inner, np.arange(11)), 0),
        "dict": (lambda inner: {"a": inner}, "a"),
        "stack": (data.StackDataset, 0),
        "named stack": (lambda inner: data.StackDataset(a=inner), "a"),
        "subclass of Subset": (lambda inner: type("Mine", (data.Subset,), {})(inner, range(11)), None),
    }[view]
    for size in (2, 3):
        loaders = [bl.DataLoader(dataset, size, True, seed=0) for dataset in (Noisy(), make(Noisy()))]
        for _ in range(2):
            expected, found = map(list, loaders)
            assert same([batch if key is None else batch[key] for batch in found], expected)
