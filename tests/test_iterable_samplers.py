import itertools
import random

import numpy as np
import pytest
import torch
from datasets_for_tests import Calls, flat
from support import check_promises, through_json
from torch.utils import data as tud

import batchline as bl

DATA = np.arange(11)


class Shuffled:
    def __iter__(self):
        yield from random.sample(range(11), 11)


class Reversed:
    def __len__(self):
        return 11

    def indices_at(self, positions, seed):
        return 10 - positions


class Counting:
    """Carries its own state from one epoch to the next."""

    start = 0

    def __len__(self):
        return 11

    def __iter__(self):
        self.start += 1
        return iter(np.roll(DATA, self.start))

    def state_dict(self):
        return {"start": self.start}

    def load_state_dict(self, state):
        self.start = state["start"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"sampler": [3, 1, 4, 1, 5, 9, 2]},
        {"sampler": torch.arange(11)},
        {"sampler": Reversed()},
        {"sampler": tud.RandomSampler(DATA)},
        {"sampler": tud.RandomSampler(DATA, generator=torch.Generator().manual_seed(1))},
        {"sampler": tud.WeightedRandomSampler(DATA + 1.0, 9)},
        {"batch_sampler": tud.BatchSampler(tud.RandomSampler(DATA), 3, False), "batch_size": 1},
    ],
)
def test_any_sampler_keeps_the_promises(arguments):
    check_promises(Calls(11, lambda i: (i, bl.rng().random())), **{"batch_size": 2, "presplit": False, **arguments})


@pytest.mark.parametrize("kind", [Shuffled, Counting])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_with_no_length_or_a_state_of_its_own_resumes(kind, workers):
    loader = bl.DataLoader(DATA, 4, sampler=kind(), seed=0, num_workers=workers)
    next(iter(loader))
    run = [(flat([batch]), through_json(loader.state_dict())) for _ in range(3) for batch in loader]
    assert run[0][0] == flat([next(iter(bl.DataLoader(DATA, 4, sampler=kind(), seed=0)))]) != run[3][0]
    for done, (_, state) in enumerate(run, 1):
        resumed = bl.DataLoader(DATA, 4, sampler=kind())
        resumed.load_state_dict(state)
        assert [flat([b]) for _ in range(resumed.epoch, 3) for b in resumed] == [batch for batch, _ in run[done:]]


def test_an_endless_sampler_is_read_as_needed_and_replayed_far_in():
    class Endless:
        def __iter__(self):
            while True:
                yield random.randrange(11)

    loader = bl.DataLoader(DATA, 7, sampler=Endless(), seed=0)
    whole = flat(itertools.islice(loader, 700))
    loader.load_state_dict({**loader.state_dict(), "position": 3000})
    assert flat(itertools.islice(loader, 100)) == whole[3000:3700]
    with pytest.raises(TypeError, match="no length"):
        len(loader)


def test_keys_need_not_be_integers():
    assert flat(bl.DataLoader({"a": 1, "b": 2}, 2, sampler=["b", "a", "b"])) == [2, 1, 2]
    rows = tud.BatchSampler(range(5), 2, False)
    assert [len(batch) for batch in bl.DataLoader(DATA, None, sampler=rows)] == [2, 2, 1]


def test_on_several_ranks_an_iterable_sampler_needs_presplit():
    def rank_one(**arguments):
        return bl.DataLoader(DATA, 2, rank=1, world_size=2, **arguments)

    with pytest.raises(ValueError, match=r"presplit=True.*presplit=False"):
        list(rank_one(sampler=range(8)))
    assert flat(rank_one(sampler=range(8), presplit=False)) == [1, 3, 5, 7]
    assert flat(rank_one(sampler=range(8), presplit=True)) == list(range(8))
    with pytest.raises(bl.StateError, match="presplit"):
        bl.DataLoader(DATA, sampler=range(8)).load_state_dict(rank_one(sampler=range(8), presplit=True).state_dict())


def test_a_distributed_sampler_is_presplit_and_told_its_epoch():
    draws = []
    for rank in range(2):
        ours, theirs = (tud.DistributedSampler(DATA, 2, rank) for _ in range(2))
        loader = bl.DataLoader(Calls(11, lambda i: (i, bl.rng().random())), 6, sampler=ours, rank=rank, world_size=2)
        for epoch in range(2):
            theirs.set_epoch(epoch)
            [(indices, drawn)] = loader
            assert indices.tolist() == list(theirs)
            draws += drawn.tolist()
    assert len(set(draws)) == 24


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("index", [11, -1])
def test_an_index_out_of_range_is_named_at_its_turn(workers, index):
    batches = iter(bl.DataLoader(DATA, 2, sampler=[0, 1, 2, 3, 4, index, 5, 6], num_workers=workers))
    assert flat(itertools.islice(batches, 2)) == [0, 1, 2, 3]
    for _ in range(2):
        with pytest.raises(IndexError, match=f"list gave index {index} .* the dataset has 11 samples"):
            next(batches)


def test_a_sampler_that_answers_wrongly_is_named():
    class Short(Reversed):
        def indices_at(self, positions, seed):
            return positions[1:]

    class Floats(Reversed):
        def indices_at(self, positions, seed):
            return positions / 2

    with pytest.raises(ValueError, match="Short was asked for 2 positions"):
        list(bl.DataLoader(DATA, 2, sampler=Short()))
    with pytest.raises(TypeError, match="Floats must give a flat array of integers"):
        list(bl.DataLoader(DATA, 2, sampler=Floats()))


def test_a_used_up_iterator_does_not_look_like_an_empty_epoch():
    loader = bl.DataLoader(DATA, 2, sampler=iter([1, 2, 3]))
    assert flat(loader) == [1, 2, 3]
    with pytest.raises(bl.EmptyError, match="has been used"):
        list(loader)


def test_an_epoch_set_on_the_users_own_sampler_is_taken_over():
    sampler = tud.DistributedSampler(DATA, 1, 0)
    loader = bl.DataLoader(DATA, 4, sampler=sampler)
    for epoch in (5, 6, 2):
        sampler.set_epoch(epoch)
        assert list(sampler) == flat(loader) and loader.epoch == epoch + 1
    assert flat(loader) == list(sampler) and sampler.epoch == 3


def test_a_mask_is_not_read_as_indices():
    with pytest.raises(TypeError, match="flatnonzero"):
        list(bl.DataLoader(DATA, 2, sampler=DATA > 3))


def test_a_sampler_that_carries_its_state_on_rebuilds_only_the_epochs_that_it_can():
    class Advancing:
        start = 0

        def __iter__(self):
            self.start += 2
            return iter([self.start, self.start + 1])

        def state_dict(self):
            return {"start": self.start}

        def load_state_dict(self, state):
            self.start = state["start"]

    loader = bl.DataLoader(np.arange(99), 2, sampler=Advancing())
    assert [flat(loader), flat(loader)] == [[2, 3], [4, 5]]
    assert [loader.batch(0, 1).tolist(), loader.batch(0).tolist()] == [[4, 5], [6, 7]]
    with pytest.raises(bl.Error, match="to rebuild epoch 0"):
        loader.batch(0, 0)


def test_a_distributed_sampler_resumes_only_with_as_many_replicas():
    data = pytest.importorskip("torch.utils.data")
    two, three = (bl.DataLoader(range(12), sampler=data.DistributedSampler(range(12), n, 0)) for n in (2, 3))
    with pytest.raises(bl.StateError, match="presplit"):
        three.load_state_dict(two.state_dict())
