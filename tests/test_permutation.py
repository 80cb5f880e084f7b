import itertools
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import batchline as bl
from batchline._native.core import mix, mix_each, permute


def order(n, seed, **arguments):
    sampler = bl.RandomSampler(n, **arguments)
    return sampler.indices_at(np.arange(len(sampler)), seed)


@pytest.mark.parametrize("n", [*range(70), 127, 128, 129, 2047, 2048, 2049, 100_003])
def test_every_index_comes_once(n):
    assert np.array_equal(np.sort(order(n, n)), np.arange(n))


@given(st.integers(1, 2**62), st.integers(0, 2**64 - 1), st.data())
def test_an_index_depends_on_its_position_alone(n, seed, data):
    positions = np.array(data.draw(st.lists(st.integers(0, n - 1), min_size=1, max_size=40, unique=True)))
    together = permute(positions, n, seed)
    assert together.tolist() == [permute([p], n, seed)[0] for p in positions]
    assert len(set(together)) == len(positions) and together.min() >= 0 and together.max() < n


@pytest.mark.parametrize("n", [3, 4, 5])
def test_all_orders_of_a_few_are_equally_likely(n):
    counts = Counter(tuple(order(n, seed)) for seed in range(200 * math.factorial(n)))
    assert set(counts) == set(itertools.permutations(range(n)))
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("n", [64, 65, 100, 2049])
def test_pairs_of_neighbours_are_even_where_the_network_is_narrow(n):
    pairs = np.array([permute([0, 1], n, seed) for seed in range(40_000)])
    assert stats.chisquare(np.bincount(pairs[:, 0], minlength=n)).pvalue > 1e-3
    assert stats.chisquare(np.bincount((pairs[:, 1] - pairs[:, 0]) % n, minlength=n)[1:]).pvalue > 1e-3


@pytest.mark.parametrize("n", [2**20, 10**9, 2**62])
@pytest.mark.parametrize("stride", [1, 2, 3, 8, 64, 1024])
def test_a_large_order_shows_no_pattern_at_a_ranks_stride(n, stride):
    found = permute(np.arange(0, min(n, 100_000 * stride), stride), n, 1)
    for digits in (found // (n // 8 + 1), found % 8):
        pairs = 8 * digits[:-1:2] + digits[1::2]
        assert stats.chisquare(np.bincount(pairs, minlength=64)).pvalue > 1e-4


def test_a_longer_epoch_continues_the_shorter_one_with_fresh_permutations():
    long = order(10, 3, num_samples=35)
    assert np.array_equal(long[:10], order(10, 3)) and np.array_equal(long[:4], order(10, 3, num_samples=4))
    cycles = long[:30].reshape(3, 10)
    assert (np.sort(cycles) == np.arange(10)).all() and len(set(map(tuple, cycles))) == 3


def test_draws_with_replacement_are_even_also_for_huge_n():
    assert stats.chisquare(np.bincount(order(7, 0, replacement=True, num_samples=70_000))).pvalue > 1e-3
    n = 3 * 2**60  # a bare remainder would favour the lowest third
    assert stats.chisquare(np.bincount(order(n, 0, replacement=True, num_samples=90_000) >> 60)).pvalue > 1e-3


def test_keys_are_mixed_and_not_added():
    assert len({mix(a, b) for a in range(60) for b in range(60)}) == 3600
    assert mix_each(5, [1, 2]).tolist() == [mix(5, 1), mix(5, 2)]


@pytest.mark.parametrize("position", [-1, 10, 2**62])
def test_a_position_outside_the_epoch_is_refused(position):
    with pytest.raises(IndexError, match=f"position {position} is out of range"):
        permute([0, position], 10, 0)
