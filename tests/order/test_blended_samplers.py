"""StratifiedSampler and MixSampler, which share out positions in the same way."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from orders import assert_in_proportion, assert_in_proportion_on_every_rank, epoch, furthest_from_shares, seeds

import batchline as bl

class_sizes = st.lists(st.integers(1, 5) | st.integers(1, 200), min_size=1, max_size=12)
# Simple ratios are where a fixed pattern would fall in step with the ranks.
RATIOS = [[1, 1], [3, 1], [9, 1], [1, 1, 1, 1], [5, 2, 1], [1] * 10]


def labels_of(sizes):
    return np.repeat(np.arange(len(sizes)), sizes)


def assert_used_up_before_repeats(drawn, members):
    for start in range(0, len(drawn), len(members)):
        lap = drawn[start : start + len(members)]
        assert len(set(lap)) == len(lap)
        assert set(lap) <= set(members)


@given(class_sizes, seeds)
def test_stratified_is_a_permutation_in_which_every_stretch_has_the_shares(sizes, seed):
    labels = labels_of(sizes)
    order = epoch(bl.StratifiedSampler(labels), seed)
    assert sorted(order) == list(range(len(labels)))
    assert furthest_from_shares(labels[order], sizes) < 5


@pytest.mark.parametrize("ratio", RATIOS, ids=str)
def test_every_rank_gets_the_shares(ratio):
    sizes = np.array(ratio) * (60_000 // sum(ratio))
    labels = labels_of(sizes)
    assert_in_proportion_on_every_rank(labels[epoch(bl.StratifiedSampler(labels))], ratio)
    assert_in_proportion_on_every_rank(labels[epoch(bl.StratifiedSampler(labels, True))], np.ones(len(ratio)))
    assert_in_proportion_on_every_rank(epoch(bl.MixSampler([7] * len(ratio), ratio, 60_000)) // 7, ratio)


@pytest.mark.parametrize("sizes", [[5, 6], [3, 4], [2, 3, 4]], ids=str)
def test_every_sample_is_equally_likely_at_every_position(sizes):
    sampler = bl.StratifiedSampler(labels_of(sizes))
    for drawn in np.array([epoch(sampler, seed) for seed in range(2000)]).T:
        assert_in_proportion(drawn, np.ones(sum(sizes)))


def test_any_two_classes_meet_in_some_epoch():
    sampler = bl.StratifiedSampler(np.arange(80) % 8)
    pairs = {frozenset(pair) for seed in range(10) for pair in epoch(sampler, seed).reshape(-1, 2) % 8}
    assert len(pairs) == math.comb(8, 2)


@given(class_sizes, seeds)
def test_balance_gives_equal_shares_and_uses_a_class_up_first(sizes, seed):
    labels = labels_of(sizes)
    order = epoch(bl.StratifiedSampler(labels, balance=True), seed)
    assert len(order) == len(labels)
    assert np.ptp(np.bincount(labels[order], minlength=len(sizes))) <= 1
    assert furthest_from_shares(labels[order], np.ones(len(sizes))) < 5
    for label in range(len(sizes)):
        assert_used_up_before_repeats(order[labels[order] == label], np.flatnonzero(labels == label))


def test_the_type_and_names_of_labels_do_not_matter():
    torch, pandas = pytest.importorskip("torch"), pytest.importorskip("pandas")
    numbers = np.random.default_rng(0).integers(0, 3, 50)
    names = np.array(["zebra", "ant", "émeu"])[numbers]
    spellings = [
        *(names, names.tolist(), names.astype(object), pandas.Series(names), pandas.Categorical(names)),
        *(numbers.astype(np.uint8), -numbers, numbers * 2**60, numbers / 2, iter(numbers)),
        *(torch.tensor(numbers), list(torch.tensor(numbers))),
        [(1, "1", None)[number] for number in numbers],
        [(number, "a") for number in numbers],
    ]
    expected = bl.StratifiedSampler(numbers)
    for labels in spellings:
        sampler = bl.StratifiedSampler(labels)
        assert sampler.fingerprint() == expected.fingerprint()
        assert np.array_equal(epoch(sampler), epoch(expected))


def test_a_missing_label_in_a_pandas_column_is_refused():
    pandas = pytest.importorskip("pandas")
    with pytest.raises(ValueError, match=r"labels\[1\] is <NA>"):
        bl.StratifiedSampler(pandas.Series(["a", None], dtype="string"))


def test_weights_may_be_a_dicts_values():
    assert set(epoch(bl.MixSampler([2, 2], {"web": 0, "books": 1}.values()))) == {2, 3}


def test_there_may_be_as_many_classes_as_samples():
    assert np.array_equal(np.sort(epoch(bl.StratifiedSampler(np.arange(70_000)))), np.arange(70_000))


@given(st.lists(st.tuples(st.integers(1, 100), st.floats(0, 1e300) | st.integers(0, 4)), min_size=1, max_size=6), seeds)
def test_mix_keeps_the_shares_and_uses_a_part_up_first(parts, seed):
    sizes, weights = zip(*parts, (3, 1), strict=True)
    order, labels = epoch(bl.MixSampler(sizes, weights, 500), seed), labels_of(sizes)
    assert furthest_from_shares(labels[order], np.array(weights, float)) < 5
    for part, weight in enumerate(weights):
        drawn = order[labels[order] == part]
        assert weight or not len(drawn)
        assert_used_up_before_repeats(drawn, np.flatnonzero(labels == part))


def test_mix_repeats_a_part_in_a_new_order():
    assert len({tuple(lap) for lap in epoch(bl.MixSampler([20], [1], 100)).reshape(5, 20)}) == 5


def test_mix_by_size_is_a_permutation():
    sizes = [700, 0, 13, 287]
    assert sorted(epoch(bl.MixSampler(sizes, sizes))) == list(range(1000))


def test_mix_keeps_the_shares_far_into_a_long_epoch():
    sampler = bl.MixSampler([10**12] * 3, [0.7, 0.2, 0.1], 2**62)
    drawn = sampler.indices_at(2**62 - 1 - np.arange(5000), 0)
    assert furthest_from_shares(drawn // 10**12, [7, 2, 1]) < 5
    assert len(set(drawn)) == 5000


@pytest.mark.parametrize(
    ("sampler", "arguments", "error", "message"),
    [
        ("StratifiedSampler", ([],), ValueError, "must not be empty"),
        ("StratifiedSampler", (np.empty(0),), ValueError, "must not be empty"),
        ("StratifiedSampler", (["a", math.nan],), ValueError, r"labels\[1\] is nan"),
        ("StratifiedSampler", (np.array([1, math.nan]),), ValueError, r"labels\[1\] is nan"),
        ("StratifiedSampler", (np.eye(3),), ValueError, "one axis"),
        ("StratifiedSampler", ([[0, 1], [1, 0]],), TypeError, "one-hot"),
        ("StratifiedSampler", ("label",), TypeError, "not a str"),
        ("StratifiedSampler", ([1], "yes"), ValueError, "balance must be one of"),
        ("MixSampler", ([1, 2], [1]), ValueError, "2 sizes but 1 weights"),
        ("MixSampler", ([range(10**12), range(5)], [1, 1]), ValueError, r"not datasets: pass Concat\(\*datasets\)"),
        ("MixSampler", ([1, 0], [1, 2]), ValueError, r"zero for an empty part, but weights\[1\] is 2"),
        ("MixSampler", ([1, 2], [0, 0]), ValueError, "weights are zero"),
        ("MixSampler", ([1, 2], [1, -1]), ValueError, r"weights\[1\] is -1"),
        ("MixSampler", ([1, 2], [1, 1], 2.5), TypeError, "num_samples must be an integer"),
    ],
)
def test_bad_arguments_are_named(sampler, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(bl, sampler)(*arguments)
