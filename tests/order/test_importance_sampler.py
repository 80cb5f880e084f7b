import json
import math

import numpy as np
import pytest
from orders import assert_in_proportion, assert_in_proportion_on_every_rank, epoch

import batchline as bl
from batchline._native import sampling


def drawn_in(sampler, number):
    sampler.set_epoch(number)
    return set(epoch(sampler))


@pytest.mark.parametrize("temperature", [0.5, 1, 4])
def test_draws_follow_the_softmax_on_every_rank(temperature):
    scores = np.array([0, 1, -1, -math.inf, 1.5])
    drawn = epoch(bl.ImportanceSampler(scores, 100_000, temperature))
    assert_in_proportion_on_every_rank(drawn, np.exp(scores / temperature))


@pytest.mark.parametrize(
    ("scores", "temperature", "weights"),
    [
        ([1e4, 1e4 + math.log(3), 0], 1, [1, 3, 0]),
        ([-1e4, -1e4, -2e4], 1, [1, 1, 0]),
        ([1.7e308, -1.7e308, 1.7e308], 1, [1, 0, 1]),
        ([1, 2, 2], 1e-320, [0, 1, 1]),
    ],
)
def test_the_softmax_does_not_overflow(scores, temperature, weights):
    assert_in_proportion(epoch(bl.ImportanceSampler(scores, 5000, temperature)), weights)


def test_the_portable_exponential_is_accurate():
    values = -np.r_[0, np.geomspace(1e-20, 699, 5000)]
    expected = np.exp(values)
    sampling.exponentiate(values)
    np.testing.assert_allclose(values, expected, rtol=1e-15)


def test_an_update_counts_from_the_next_epoch():
    sampler = bl.ImportanceSampler([0, -99, -99, -99], 100)
    sampler.update([1], [0])
    assert drawn_in(sampler, 0) == {0, 1}  # nothing had begun, so the next epoch was the first
    sampler.update([0], [-99])
    assert drawn_in(sampler, 0) == {0, 1}
    assert drawn_in(sampler, 1) == {1}  # a look ahead, after which the epoch goes on
    assert drawn_in(sampler, 0) == {0, 1}
    sampler.update([2], [0])
    assert drawn_in(sampler, 0) == {0, 1}
    assert drawn_in(sampler, 1) == {1, 2}
    sampler.update([3, 1], [0, -99])
    assert drawn_in(sampler, 1) == {1, 2}
    assert drawn_in(sampler, 2) == drawn_in(sampler, 5) == {2, 3}


def test_of_an_index_that_comes_twice_the_later_score_counts():
    sampler = bl.ImportanceSampler(np.zeros(3))
    sampler.update([2, 0, 2], [1, 2, 3])
    assert sampler.scores.tolist() == [2, 0, 3]


def test_the_state_keeps_the_scores_in_force_and_those_to_come():
    sampler = bl.ImportanceSampler([0, 0, -math.inf], 100)
    sampler.set_epoch(3)
    sampler.update([0, 2], [-math.inf, 0.1])
    resumed = bl.ImportanceSampler(np.ones(3), 100)
    resumed.load_state_dict(json.loads(json.dumps(sampler.state_dict(), allow_nan=False)))
    assert resumed.scores.tolist() == [-math.inf, 0, 0.1]
    assert drawn_in(resumed, 3) == {0, 1}
    assert drawn_in(resumed, 4) == {1, 2}
    assert "earlier_scores" not in resumed.state_dict()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: bl.ImportanceSampler([1, 2, 3]).state_dict(), "it has 3 scores, and the sampler has 2"),
        (lambda state: {}, "not the state of an ImportanceSampler"),
        (lambda state: {**state, "scores": state["scores"][:-3]}, "does not fit"),
        (lambda state: None, "does not fit"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    sampler = bl.ImportanceSampler([1, 2])
    state = sampler.state_dict()
    with pytest.raises(bl.StateError, match=message):
        sampler.load_state_dict(change(state))
    assert sampler.state_dict() == state


@pytest.mark.parametrize(
    ("indices", "scores", "error", "message"),
    [
        ([0, 2], [1, 1], ValueError, r"indices\[1\] is 2"),
        ([-1], [1], ValueError, r"indices\[0\] is -1"),
        ([0, 1], [1, math.nan], ValueError, r"scores\[1\] is nan"),
        ([0], [math.inf], ValueError, r"scores\[0\] is inf"),
        ([0, 1], [1], ValueError, "2 indices but 1 scores"),
        ([0, 1], 0.5, TypeError, "scores must be a list or an array"),
        ([0, 1], [-math.inf] * 2, ValueError, "at least one score must be finite"),
    ],
)
def test_a_bad_update_changes_nothing(indices, scores, error, message):
    sampler = bl.ImportanceSampler([1, 2])
    sampler.set_epoch(0)
    sampler.update([0], [3])
    state = sampler.state_dict()
    with pytest.raises(error, match=message):
        sampler.update(indices, scores)
    assert sampler.state_dict() == state
    assert sampler.scores.tolist() == [3, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "at least one score"),
        (([-math.inf],), "at least one score"),
        (([1, math.nan],), r"scores\[1\] is nan"),
        (([1], None, 0), "temperature must be positive"),
        (([1], None, math.nan), "temperature must be positive"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        bl.ImportanceSampler(*arguments)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_peek_does_not_put_an_update_off(workers):
    sampler = bl.ImportanceSampler(np.zeros(100))
    loader = bl.DataLoader(np.arange(100), 50, sampler=sampler, seed=0, num_workers=workers)
    next(iter(loader))
    sampler.update(np.arange(90), np.full(90, -np.inf))
    assert np.concatenate(list(loader)).min() == 90


def test_a_batch_of_replaced_scores_is_refused_and_not_made_up():
    sampler = bl.ImportanceSampler(np.zeros(100))
    loader, firsts, states = bl.DataLoader(np.arange(100), 50, sampler=sampler, seed=0), [], []
    for number in range(3):
        states.append(loader.state_dict())
        first, _ = loader
        firsts.append(first.tolist())
        sampler.update(np.arange(100), np.random.default_rng(number).normal(0, 3, 100))
    assert loader.batch(0, 2).tolist() == firsts[2]
    assert [loader.batch(state=state).tolist() for state in states] == firsts
    for _ in range(2):
        with pytest.raises(bl.Error, match="to rebuild epoch 1"):
            loader.batch(0, 1)
        loader.load_state_dict(loader.state_dict())
