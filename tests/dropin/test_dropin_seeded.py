"""The drop-in with `seed=`."""

import json
from itertools import islice

import numpy as np
import pytest
from support import same, through_json

torch = pytest.importorskip("torch")

from dropin_data import Indexed, Streamed, indices, noise, seed_all  # noqa: E402
from torch.utils import data  # noqa: E402

import batchline as bl  # noqa: E402
from batchline.torch import DataLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def test_order_and_randomness_are_those_of_the_main_loader_for_any_worker_count():
    main = bl.DataLoader(Indexed(11, "tuple"), 3, True, seed=5)
    expected = [[list(batch) for batch in main] for _ in range(2)]
    for options in ({}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}):
        with DataLoader(Indexed(11, "tuple"), 3, True, seed=5, **options) as loader:
            seed_all(0)
            assert same([list(loader), list(loader)], expected)
            after = noise()
            seed_all(0)
            assert after == noise()


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        ([{"a": np.ones(2), "b": ("x", 1.5)}] * 3, {"batch_size": 2}),
        ([(np.ones(2), "x")] * 3, {"batch_size": None}),
        ((np.ones(2), np.zeros(2), np.ones(2)), {"batch_size": 2}),
        ({"a": [1], "b": [2]}, {"sampler": ["b", "a"]}),
        (range(5), {"batch_sampler": [[4, 1], [0]]}),
        (range(5), {"batch_size": 2, "drop_last": True, "collate_fn": lambda s: (np.array(s), torch.tensor(s))}),
    ],
)
def test_collation_stays_pytorchs(dataset, options):
    loader = DataLoader(dataset, **options, seed=0)
    assert same(list(loader), list(data.DataLoader(dataset, **options)))
    assert len(iter(loader)) == len(loader)


@pytest.mark.parametrize(
    "make",
    [
        lambda workers: DataLoader(Indexed(7), 2, True, seed=workers + 1, num_workers=workers),
        lambda workers: DataLoader(Indexed(7), 2, sampler=data.RandomSampler(range(7)), seed=workers + 1),
        lambda workers: DataLoader(Streamed(7), 3, seed=workers + 1, num_workers=2, persistent_workers=True),
    ],
)
def test_a_resume_is_exact_at_every_step(make):
    loader = make(0)
    steps = [(batch, through_json(loader.state_dict())) for _ in range(2) for batch in loader]
    for done, (_, state) in enumerate(steps, 1):
        with make(1) as resumed:
            resumed.load_state_dict(state)
            rest = [batch for _ in range(resumed.epoch, 2) for batch in resumed]
        assert resumed.seed == 1 and same(rest, [batch for batch, _ in steps[done:]])


def test_a_distributed_sampler_keeps_its_order_and_names_the_epoch():
    sampler = data.DistributedSampler(range(12), 2, 1)
    loader = DataLoader(Indexed(12), 6, sampler=sampler, seed=0)
    for epoch in (0, 1, 7, 3):
        sampler.set_epoch(epoch)
        assert indices(loader) == [list(sampler)]
        assert (sampler.epoch, loader.epoch) == (epoch, epoch + 1)


class Signals(data.IterableDataset):
    """Endless, with a generator of its own, as TorchSig's datasets are."""

    def __init__(self):
        self.seed(0)
        self.worker = -1

    def seed(self, n):
        self.n, self.rng = n, np.random.default_rng(n)

    def __iter__(self):
        return self

    def __next__(self):
        return self.n, self.worker, self.rng.random()


def introduce(worker):
    data.get_worker_info().dataset.worker = worker


def signals(seed=4, **options):
    """Four samples of each of two epochs."""
    with DataLoader(Signals(), None, seed=seed, worker_init_fn=introduce, **options) as loader:
        return [sample for _ in range(2) for sample in islice(loader, 4)]


def test_an_endless_dataset_gets_another_seed_in_each_worker_rank_and_epoch(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    seen = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        seen += signals(num_workers=2)
    assert len({n for n, _, _ in seen}) == 8 and len({value for _, _, value in seen}) == 16
    assert [worker for _, worker, _ in seen] == [0, 1] * 8
    assert signals(num_workers=2, persistent_workers=True) == seen[8:] != signals(5, num_workers=2)


def test_an_endless_dataset_is_seeded_without_workers_too():
    assert signals() == signals() and len({n for n, _, _ in signals()}) == 2


def test_the_seed_can_be_assigned_and_is_checked():
    loader = DataLoader(Indexed(9), 9, True, seed=1)
    loader.seed = 2
    assert same(list(loader), list(DataLoader(Indexed(9), 9, True, seed=2)))
    assert len(json.dumps(loader.state_dict())) < 1000
    with pytest.raises(ValueError, match="pass seed="):
        DataLoader(range(3)).seed = 2
    with pytest.raises(ValueError, match="seed must be at least 0"):
        DataLoader(range(3), seed=-1)
    with pytest.raises(ValueError, match="seed and generator"):
        DataLoader(range(3), seed=1, generator=torch.Generator())
    with pytest.raises(ValueError, match="DataPipe"):
        DataLoader(data.datapipes.iter.IterableWrapper(range(3)), seed=1)


def test_a_subclass_keeps_a_seed_and_an_epoch_of_its_own():
    class Mine(DataLoader):
        def __init__(self):
            self.seed, self.epoch = "mine", -1
            super().__init__(Indexed(9), 9, True, generator=torch.Generator().manual_seed(0))

    assert Mine().epoch == -1
    assert indices(Mine()) == indices(data.DataLoader(Indexed(9), 9, True, generator=torch.Generator().manual_seed(0)))


def test_a_new_size_of_the_batch_sampler_counts_from_the_next_pass():
    loader = DataLoader(range(10), 2, seed=0)
    assert len(list(loader)) == 5
    loader.batch_sampler.batch_size = 5
    assert [len(batch) for batch in loader] == [5] * len(loader) == [5, 5]
