"""The drop-in's state, where it follows PyTorch's generators."""

import io
import json
import multiprocessing
import random
from pathlib import Path

import numpy as np
import pytest
from support import same, through_json

torch = pytest.importorskip("torch")

from dropin_data import Indexed, Streamed, indices, noise, seed_all  # noqa: E402
from torch.utils import data  # noqa: E402

import batchline as bl  # noqa: E402
from batchline._context.seeding import get_globals, mark_globals  # noqa: E402
from batchline.torch import DataLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
GOLDEN = Path(__file__).parents[1] / "golden" / "dropin_states.json"


class Shuffler:
    """Shuffles with the generators of `random` and NumPy."""

    def __len__(self):
        return 7

    def __iter__(self):
        return iter(random.sample(np.random.permutation(7).tolist(), 7))


class Counter:
    """Each pass starts one further on."""

    def __init__(self):
        self.start = 0

    def __len__(self):
        return 7

    def __iter__(self):
        self.start += 1
        yield from ((self.start + n) % 7 for n in range(7))

    def state_dict(self):
        return {"start": self.start}

    def load_state_dict(self, state):
        self.start = state["start"]


def generator():
    return torch.Generator().manual_seed(4)


ORDERS = {
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": generator()},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(1, 8), 8, generator=generator())},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(7), 1, 0)},
    "globals": lambda: {"sampler": Shuffler()},
    "stateful": lambda: {"sampler": Counter()},
}
WORKERS = {"inline": {}, "workers": {"num_workers": 2}, "persistent": {"num_workers": 2, "persistent_workers": True}}


def train(loader, epochs=2):
    """Each batch with the consumer's own draws, and the checkpoints: (batches so far, state, global generators)."""
    seen, checkpoints = [], []
    for epoch in range(loader.epoch, epochs):
        if isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            seen.append((batch, noise()))
            checkpoints.append((len(seen), through_json(loader.state_dict()), mark_globals()))
        checkpoints.append((len(seen), through_json(loader.state_dict()), mark_globals()))
    return seen, checkpoints


def resumed(make, state, restore_generators):
    seed_all(99)
    loader = make()
    loader.load_state_dict(state)
    restore_generators()
    return train(loader)[0]


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("order", ORDERS)
def test_a_resumed_run_has_the_indices_of_an_unbroken_one(order, workers):
    def make():
        return DataLoader(Indexed(7), 4 if workers != "inline" else 2, **ORDERS[order](), **WORKERS[workers])

    def kept(seen):
        return seen if workers == "inline" else [(batch["i"], drawn) for batch, drawn in seen]

    seed_all(0)
    whole, checkpoints = train(make())
    for done, state, generators in checkpoints[:-1]:
        rest = resumed(make, state, generators)
        assert same(kept(rest), kept(whole[done:])), done
        numbers = [n for batch, _ in whole[:done] + rest for n in batch["noise"][0].tolist()]
        assert len(set(numbers)) == len(numbers)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_gathered_dataset_resumes(workers):
    def make():
        return DataLoader(data.TensorDataset(torch.arange(8)), 2, True, generator=generator(), num_workers=workers)

    whole, checkpoints = train(make())
    for done, state, generators in checkpoints:
        assert same(resumed(make, state, generators), whole[done:])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_resumes_exactly(workers):
    def make():
        return DataLoader(Streamed(7), 2, num_workers=workers)

    seed_all(0)
    whole, checkpoints = train(make())
    for done, state, generators in checkpoints:
        assert same(resumed(make, state, generators), whole[done:]), done


def test_a_persistent_stream_warns_that_it_may_not_resume_exactly():
    loader = DataLoader(Streamed(6), 2, num_workers=1, persistent_workers=True)
    state = train(loader)[1][-3][1]
    loader.load_state_dict(state)
    with pytest.warns(RuntimeWarning, match="may repeat or miss"):
        assert len(list(loader)) == 1


def midway(loader, steps=2):
    """A state after some batches, and the indices of the rest."""
    batches = iter(loader)
    noise()  # as a sanity check would, between iter() and next()
    for _ in range(steps):
        next(batches)
    return loader.state_dict(), indices(batches)


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0), (1, 3)])
def test_the_rest_of_the_epoch_needs_only_the_state_and_any_worker_count(before, after):
    state, rest = midway(DataLoader(Indexed(20), 3, True, num_workers=before))
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    loader = DataLoader(Indexed(20), 3, True, num_workers=after)
    loader.load_state_dict(torch.load(file, weights_only=True))
    assert loader.state_dict()["extra"]["pass"] == state["extra"]["pass"]
    iter(loader)  # one that is never asked for a batch spends nothing
    assert indices(loader) == rest
    assert len(indices(loader)) == 7


def test_batches_received_out_of_order_are_not_repeated():
    event = multiprocessing.Event()

    class Slow(Indexed):
        def __getitem__(self, index):
            assert index or event.wait(60)
            return super().__getitem__(index)

    loader = DataLoader(Slow(9), num_workers=2, in_order=False)
    batches = iter(loader)
    seen = indices([next(batches), next(batches)])
    state = loader.state_dict()
    event.set()
    loader.load_state_dict(through_json(state))
    assert [0] not in seen and sorted(seen + indices(loader)) == [[n] for n in range(9)]


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("order", ["shuffle", "weighted", "distributed"])
@pytest.mark.parametrize("workers", [0, 1])
def test_lightnings_calls_after_an_epochs_last_batch_give_a_whole_epoch(order, seed, workers):
    def make():
        return DataLoader(Indexed(7), 2, **ORDERS[order](), seed=seed, num_workers=workers)

    def tell(loader, epoch):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)

    loader = make()
    batches = iter(loader)
    tell(loader, 0)
    for _ in range(len(loader)):
        next(batches)  # Lightning never asks for the end
    state, restore_generators = loader.state_dict(), mark_globals()
    tell(loader, 1)
    expected = indices(loader)

    loader = make()
    loader.load_state_dict(state)
    restore_generators()
    batches = iter(loader)
    tell(loader, 1)
    assert indices(batches) == expected and len(expected) == 4


def test_a_peek_is_no_epoch_and_another_epoch_drops_a_loaded_position():
    loader = DataLoader(Indexed(6), 2)
    next(iter(loader))
    state, _ = midway(loader)
    assert (state["epoch"], state["position"], loader.epoch) == (0, 2, 1)
    loader.load_state_dict(state)
    loader.epoch = 5
    assert len(list(loader)) == 3 and loader.epoch == 6


def test_a_sampler_that_cannot_be_replayed_is_reported():
    class Private(Shuffler):
        def __init__(self, seed):
            self.rng = np.random.default_rng(seed)

        def __iter__(self):
            return iter(self.rng.permutation(7).tolist())

    state, _ = midway(DataLoader(Indexed(7), 2, sampler=Private(0)))
    loader = DataLoader(Indexed(7), 2, sampler=Private(1))
    loader.load_state_dict(state)
    with pytest.warns(RuntimeWarning, match="does not repeat the order"):
        list(loader)


@pytest.mark.parametrize("seed", [None, 3])
def test_between_epochs_a_state_fits_any_data_and_batch_size(seed):
    loader = DataLoader(Indexed(6), 2, True, seed=seed)
    for state in [state for _, state, _ in train(loader, 1)[1][-2:]]:
        other = DataLoader(Indexed(9), 3, seed=seed)
        other.load_state_dict(state)
        assert other.epoch == 1 and len(list(other)) == 3


def test_within_an_epoch_a_state_that_does_not_fit_is_refused():
    state, _ = midway(DataLoader(Indexed(8), 2, True))
    for other in (DataLoader(Indexed(9), 2, True), DataLoader(Indexed(8), 3, True), DataLoader(Indexed(8), 2)):
        with pytest.raises(bl.StateError, match="other data or another order"):
            other.load_state_dict(state)
    with pytest.raises(bl.StateError, match="without a seed"):
        DataLoader(Indexed(8), 2, True, seed=0).load_state_dict(state)
    with pytest.raises(bl.StateError, match="with a seed"):
        DataLoader(Indexed(8), 2, True).load_state_dict(DataLoader(Indexed(8), 2, True, seed=0).state_dict())
    with pytest.raises(bl.StateError, match="num_workers"):
        DataLoader(Streamed(8), num_workers=1).load_state_dict(midway(DataLoader(Streamed(8)))[0])


def damaged(value):
    """The value with each of its dicts' entries, in turn, left out or replaced by nonsense."""
    for key, item in value.items():
        yield {**value, key: "nonsense"}
        yield {name: other for name, other in value.items() if name != key}
        if isinstance(item, dict) and key != "numpy":  # whose own entries are partly optional
            yield from ({**value, key: worse} for worse in damaged(item))


def test_a_damaged_state_is_refused_and_changes_nothing():
    state, _ = midway(DataLoader(Indexed(8), 2, **ORDERS["generator"]()))
    loader = DataLoader(Indexed(8), 2, **ORDERS["generator"]())
    before = loader.state_dict(), get_globals()
    for bad in damaged(state):
        with pytest.raises(bl.StateError):
            loader.load_state_dict(bad)
        assert same((loader.state_dict(), get_globals()), before)


GOLDEN_LOADERS = {
    "shuffled": lambda: DataLoader(Indexed(12), 2, True),
    "stream": lambda: DataLoader(Streamed(12), 2, num_workers=2),
    "seeded": lambda: DataLoader(Indexed(12), 2, True, seed=1),
}


@pytest.mark.parametrize("name", GOLDEN_LOADERS)
def test_a_stored_state_still_loads(name):
    state, rest = json.loads(GOLDEN.read_text())[name]
    loader = GOLDEN_LOADERS[name]()
    loader.load_state_dict(state)
    assert indices(loader) == rest
