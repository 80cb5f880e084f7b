import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from orders import assert_in_proportion, assert_in_proportion_on_every_rank, epoch, seeds

import batchline as bl
from batchline._native.core import mix_each
from batchline._order.parts import key_for

weights = st.lists(st.just(0.0) | st.floats(0, 1e308) | st.floats(0, 1), min_size=1, max_size=80).filter(any)


def test_draws_follow_the_weights_on_every_rank():
    weights = [0, 5, 1, 0, 0.5, 10, 2, 0]
    assert_in_proportion_on_every_rank(epoch(bl.WeightedRandomSampler(weights, 100_000)), weights)


def test_successive_draws_are_independent():
    drawn = epoch(bl.WeightedRandomSampler([1, 2, 3], 60_000))
    assert_in_proportion(drawn[::2] * 3 + drawn[1::2], np.outer([1, 2, 3], [1, 2, 3]).ravel())


@given(weights, seeds)
def test_a_draw_is_the_first_running_sum_past_a_uniform_point(weights, seed):
    drawn = epoch(bl.WeightedRandomSampler(weights, 300), seed)
    sums = np.cumsum(np.array(weights) / max(weights))
    points = (mix_each(key_for(seed, b"draws"), np.arange(300)) >> np.uint64(11)) * 2.0**-53 * sums[-1]
    assert np.array_equal(drawn, np.searchsorted(sums, points, "right"))
    assert np.array(weights)[drawn].all()


def test_weights_work_past_two_to_the_24():
    weights = np.zeros(2**24 + 4, np.float32)
    weights[: 2**24 : 2] = 1
    weights[-4:] = [2**22, 0, 2**23, 2**22]
    drawn = epoch(bl.WeightedRandomSampler(weights, 50_000))
    assert weights[drawn].all()
    assert_in_proportion(np.where(drawn < 2**24, drawn >> 23, drawn - 2**24 + 2), [1, 1, 1, 0, 2, 1])


@given(weights, seeds)
def test_without_replacement_each_positive_weight_comes_once(weights, seed):
    drawn = epoch(bl.WeightedRandomSampler(weights, replacement=False), seed)
    assert sorted(drawn) == np.flatnonzero(weights).tolist()


@pytest.mark.parametrize("scale", [1, 1e-320, 1e307])
def test_without_replacement_each_draw_is_in_proportion_among_the_rest(scale):
    weights = [1, 2, 0, 5]
    sampler = bl.WeightedRandomSampler(np.array(weights) * scale, 2, replacement=False)
    pairs = np.array([epoch(sampler, seed) for seed in range(3000)])
    chances = [
        0 if a == b else weights[a] * weights[b] / (8 - weights[a]) for a, b in itertools.product(range(4), repeat=2)
    ]
    assert_in_proportion(pairs @ [4, 1], chances)


def test_without_replacement_close_times_are_told_apart():
    n = 300_000  # enough for the sorted entries to tie
    weights = np.random.default_rng(0).uniform(0.5, 2, n)
    uniform = ((mix_each(key_for(3, b"race"), np.arange(n)) >> np.uint64(12)) + 0.5) * 2.0**-52
    times = (-np.log(uniform) / weights)[epoch(bl.WeightedRandomSampler(weights, replacement=False), 3)]
    assert (times[1:] / times[:-1]).min() > 1 - 1e-14


def test_weights_may_be_tensors_and_are_copied():
    torch = pytest.importorskip("torch")
    weights = np.array([1.0, 0, 2, 4])
    sampler = bl.WeightedRandomSampler(weights, 50)
    tensor = torch.tensor(weights, dtype=torch.bfloat16, requires_grad=True)
    weights[:] = 1
    assert np.array_equal(epoch(sampler), epoch(bl.WeightedRandomSampler(tensor, 50)))
    assert sampler.weights.tolist() == [1, 0, 2, 4]
    with pytest.raises(ValueError, match="read-only"):
        sampler.weights[0] = 3


def test_the_fingerprint_overlooks_scale_and_last_bits():
    def fingerprint(weights):
        return bl.WeightedRandomSampler(weights).fingerprint()

    assert fingerprint([1, 2, 0]) == fingerprint([math.nextafter(3, 0), 6, -0.0]) != fingerprint([1.001, 2, 0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1, math.nan],), ValueError, r"weights\[1\] is nan"),
        (([1, None],), ValueError, r"weights\[1\] is nan"),
        (([1, 2, -1],), ValueError, r"weights\[2\] is -1"),
        (([math.inf],), ValueError, r"weights\[0\] is inf"),
        (([0, 0],), ValueError, "all 2 weights are zero"),
        (([],), ValueError, "must not be empty"),
        (([[1, 2]],), ValueError, r"one axis, not the shape \(1, 2\)"),
        (([[1, 2], [3]],), ValueError, "differ in shape"),
        ((["1"],), TypeError, "real numbers"),
        (([1j],), TypeError, "real numbers"),
        (({0: 1.0},), TypeError, "not a dict"),
        (([1], 0), ValueError, "num_samples must be at least 1"),
        (([1, 0, 1], 3, False), ValueError, "only 2 weights are positive"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        bl.WeightedRandomSampler(*arguments)


def test_masked_weights_are_refused():
    with pytest.raises(ValueError, match="weights has masked entries"):
        bl.WeightedRandomSampler(np.ma.array([1, 1], mask=[False, True]))
