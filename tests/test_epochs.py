"""Passes, peeks, set_epoch and the state."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from datasets_for_tests import Noisy, flat
from support import run_script, same

import batchline as bl

GOLDEN = json.loads((Path(__file__).parent / "golden" / "loader_v1.json").read_text())


def make(**arguments):
    return bl.DataLoader(np.arange(20), 4, **{"shuffle": True, "seed": 1, **arguments})


def epoch(number, seed=1):
    loader = make(seed=seed)
    loader.set_epoch(number)
    return flat(loader)


def stopped(steps, number=0):
    loader = make()
    loader.set_epoch(number)
    batches = iter(loader)
    for _ in range(steps):
        next(batches)
    return loader


def test_each_pass_is_the_next_epoch_also_after_a_break():
    loader = stopped(2)
    assert (loader.epoch, loader.step) == (0, 2)
    assert flat(loader) == epoch(1) != epoch(0)
    assert (loader.epoch, loader.step) == (2, 0)


def test_a_pass_begins_at_its_first_next():
    loader = make()
    early = iter(loader)
    iter(loader)
    loader.set_epoch(3)
    assert flat(early) == epoch(3)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_only_a_first_pass_of_one_batch_is_a_peek(workers):
    with make(**workers) as loader:
        assert flat([next(iter(loader))]) == epoch(0)[:4]
        assert loader.state_dict()["position"] == 4
        assert flat(loader) == epoch(0)
        next(iter(loader))
        assert flat(loader) == epoch(2)
        loader.load_state_dict(stopped(2, 5).state_dict())
        next(iter(loader))
        loader.set_epoch(5)
        assert flat(loader) == epoch(5)[8:]
        loader.set_epoch(0)
        assert [flat([next(iter(loader))]) for _ in range(3)] == [epoch(0)[:4], epoch(0)[:4], epoch(1)[:4]]


@pytest.mark.parametrize("target", [lambda loader: loader, lambda loader: loader.sampler])
def test_set_epoch_keeps_a_loaded_position_in_that_epoch_until_it_is_used(target):
    loader, state = make(), stopped(3, 2).state_dict()
    loader.load_state_dict(state)
    target(loader).set_epoch(2)
    assert flat(loader) == epoch(2)[12:]
    target(loader).set_epoch(2)
    assert flat(loader) == epoch(2)
    loader.load_state_dict(state)
    target(loader).set_epoch(4)
    assert flat(loader) == epoch(4)
    assert isinstance(loader.sampler, bl.RandomSampler) and len(loader.sampler) == loader.num_samples == 20
    assert list(loader.sampler) == epoch(5)


def test_a_new_seed_counts_from_the_next_pass():
    loader = make()
    batches = iter(loader)
    begun = [next(batches)]
    loader.seed = 9
    assert loader.state_dict()["seed"] == 1 and flat([*begun, *batches]) == epoch(0)
    assert flat(loader) == epoch(1, seed=9)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "backend": "processes", "persistent_workers": True}])
def test_the_state_follows_the_newest_of_two_iterators(workers):
    with make(**workers) as loader:
        older, newer = iter(loader), iter(loader)
        a, b = [next(older)], [next(newer), next(newer)]
        assert flat([*a, *older]) == epoch(0)
        assert (loader.epoch, loader.step) == (1, 2)
        assert flat([*b, *newer]) == epoch(1)


def test_after_the_last_batch_a_resume_gives_one_empty_pass():
    state = stopped(5).state_dict()
    assert (state["epoch"], state["position"]) == (0, 20) and len(json.dumps(state)) < 1000
    loader = make(seed=None)
    loader.load_state_dict(state)
    assert same(loader.batch(state=state), loader.batch(0, 1))
    assert (flat(loader), flat(loader), loader.seed) == ([], epoch(1), 1)


def test_any_batch_can_be_rebuilt_without_moving_the_loader():
    dataset = Noisy()
    loader = bl.DataLoader(dataset, 3, True, seed=0)
    with pytest.raises(IndexError, match="has given no batch yet"):
        loader.indices()
    for number in range(2):
        state = loader.state_dict()
        for step, batch in enumerate(loader):
            assert same(loader.batch(step), batch) and same(loader.batch(state=state), batch)
            assert same(loader.batch(), batch) and same(loader.indices(), batch["index"])
            assert loader.batch(0, 7)["epochs"].tolist() == [[7, 7]] * 3 and dataset.told_epoch == number
            assert same(loader.indices(step, number), batch["index"])
            state = loader.state_dict()
    with pytest.raises(IndexError, match="no step 4: an epoch has 4"):
        loader.batch(4)


def test_a_huge_epoch_resumes_without_reading_what_came_before():
    loader = bl.DataLoader(range(2**62), 2, True)
    loader.load_state_dict({**loader.state_dict(), "position": 2**62 - 3})
    assert [len(batch) for batch in loader] == [2, 1]


def test_a_run_can_be_made_longer():
    short, long = (make(shuffle=False, sampler=bl.RandomSampler(20, True, n)) for n in (8, 40))
    whole, batches = flat(long), iter(short)
    next(batches)
    long.load_state_dict(short.state_dict())
    assert flat(long) == whole[4:]


def test_a_dataset_that_grows_is_seen_in_the_next_epoch():
    loader = bl.DataLoader(data := [1, 2], 2, True)
    list(loader)
    data.append(3)
    assert sorted(flat(loader)) == [1, 2, 3]


@pytest.mark.parametrize("arguments", [{}, {"shuffle": True}, {"num_workers": 2}, {"rank": 1, "world_size": 2}])
def test_an_empty_dataset_gives_no_batches(arguments):
    for data in ([], np.empty((0, 3))):
        loader = bl.DataLoader(data, 4, **arguments)
        assert (len(loader), list(loader), loader.epoch) == (0, [], 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: "state.json", "is the dict that state_dict"),
        (lambda s: {"_index_sampler_state": 1}, "not a batchline loader's state"),
        (lambda s: {**s, "version": 2, "seed": []}, "version 2.*upgrade"),
        (lambda s: {k: v for k, v in s.items() if k != "epoch"}, "damaged: it has no 'epoch'"),
        (lambda s: {**s, "position": -1}, "damaged: its position must be at least 0"),
        (lambda s: {**s, "seed": 1.5}, "damaged: its seed must be an integer"),
        (lambda s: {**s, "order": None}, "damaged: its order"),
        (lambda s: {**s, "position": 21}, "position 21, but an epoch has 20"),
        (lambda s: {**s, "extra": {}}, "no state of its own"),
        (lambda s: bl.DataLoader(np.arange(21), shuffle=True).state_dict(), r'(?s)"length": 21.*"length": 20'),
        (lambda s: make(shuffle=False).state_dict(), "(?s)sequential.*random"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change, message):
    loader = stopped(2)
    state = loader.state_dict()
    with pytest.raises(bl.StateError, match=message):
        loader.load_state_dict(change(state))
    assert loader.state_dict() == state


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_loader_that_has_run_can_be_copied(clone):
    with make(num_workers=1, backend="processes", persistent_workers=True) as loader:
        list(loader)
        with clone(loader) as other:
            assert flat(other) == flat(loader) == epoch(1)


def test_stats_count_what_was_received():
    stats = stopped(3).stats()
    assert (stats.batches, stats.samples, stats.errors, stats.restarts) == (3, 12, 0, 0) and stats.wait_seconds > 0


@pytest.mark.parametrize("case", GOLDEN["orders"], ids=lambda case: str(case["sampler"]))
def test_a_stored_state_stands_for_the_same_order_for_good(case):
    loader = bl.DataLoader(range(case["sampler"][0]), 6, sampler=bl.RandomSampler(*case["sampler"]))
    loader.load_state_dict(case["state"])
    assert loader.state_dict() == case["state"] and next(iter(loader)).tolist() == case["next"]


def test_a_stored_state_stands_for_the_same_random_numbers_for_good():
    loader = bl.DataLoader(Noisy(with_torch=True), 2, True)
    loader.load_state_dict(GOLDEN["noisy"]["state"])
    assert np.allclose(next(iter(loader))["draws"], GOLDEN["noisy"]["draws"], rtol=1e-12)


def test_a_plain_loader_imports_no_feature_that_it_does_not_use():
    """Each module adds about 1 % to the time that importing the loader takes."""
    run_script("""
        import sys, numpy as np
        before = set(sys.modules)
        import batchline as bl
        list(bl.DataLoader(np.arange(9), 2))
        added = set(sys.modules) - before
        ours = {name.removeprefix("batchline.") for name in added if name.startswith("batchline.")}
        packages = {"_collate", "_context", "_formats", "_loader", "_native", "_order", "_sources", "_transforms"}
        assert {name.partition(".")[0] for name in ours} == {*packages, "_workers", "_errors", "_types"}, ours
        assert not ours & {"_collate.pad", "_native.process", "_sources.chunked", "_workers.pickling"}, ours
        assert len(ours) <= 62, sorted(ours)
        assert not added & {"numpy.typing", "logging", "pathlib", "tempfile", "subprocess", "queue"}, added
    """)


def test_importing_and_loading_arrays_needs_nothing_heavy():
    run_script("""
        import sys, numpy as np, batchline as bl
        list(bl.DataLoader(np.arange(9), 2, True))
        assert not {"torch", "jax", "pyarrow", "PIL", "ray", "asyncio"} & set(sys.modules)
        assert "multiprocessing" not in sys.modules or sys.version_info >= (3, 14)  # see _workers/start_method.py
        sys.modules["torch"] = None
        try:
            bl.DataLoader([1], output="torch")
        except ImportError as error:
            assert "batchline[torch]" in str(error)
        else:
            raise AssertionError
    """)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1, not 0"),
        ({"batch_size": 2.0}, "batch_size must be an integer"),
        ({"shuffle": "yes"}, "shuffle must be True or False"),
        ({"shuffle": True, "sampler": [0]}, "cannot go with shuffle"),
        ({"batch_size": 2, "batch_sampler": [[0]]}, "cannot go with batch_size"),
        ({"sampler": 5}, "indices_at"),
        ({"batch_sampler": bl.RandomSampler(3)}, "as sampler="),
        ({"seed": -1}, "seed must be at least 0"),
        ({"transform": [len, 3]}, "transform must be a function"),
        ({"collate_fn": [len]}, "collate_fn must be a function"),
        ({"on_error": "ignore"}, "on_error must be one of"),
        ({"max_errors": 1.5}, "fraction from 0 to 1"),
        ({"num_workers": -1}, "num_workers must be at least 0"),
        ({"num_workers": "all"}, "count, 'auto' or 'adaptive'"),
        ({"backend": "fibers"}, "backend must be one of"),
        ({"prefetch_factor": 0}, "prefetch_factor"),
        ({"timeout": -1}, "timeout"),
        ({"worker_init_fn": 1}, "worker_init_fn"),
        ({"multiprocessing_context": "spoon"}, "multiprocessing_context"),
        ({"multiprocessing_context": "fork", "backend": "threads"}, "cannot go with backend"),
        ({"numa": "yes"}, "numa must be"),
        ({"numa": bl.Numa([0]), "num_workers": 2}, "lists 1 nodes"),
        ({"rank": 0}, "go together"),
        ({"rank": 2, "world_size": 2}, "rank must be at most 1"),
        ({"distributed": "yes"}, "distributed must be"),
        ({"output": "tf"}, "output must be one of"),
        ({"output": "numpy", "device": "cpu"}, "device cannot go with"),
        ({"dataset": 5}, "int"),
        ({"dataset": "data/"}, "text or a path"),
    ],
)
def test_a_bad_argument_fails_in_the_constructor(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bl.DataLoader(**{"dataset": [1, 2, 3], **arguments})
