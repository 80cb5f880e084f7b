import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from orders import epoch, seeds

import batchline as bl

LIMITS = [{"batch_size": 32}, {"max_tokens": 16_384}, {"batch_size": 64, "max_tokens": 16_384}]


def log_normal(sigma=0.7, n=30_000):
    return np.minimum(np.random.default_rng(0).lognormal(5, sigma, n), 8000)


@given(
    st.lists(st.integers(0, 100) | st.floats(0, 100), min_size=1, max_size=150),
    st.tuples(st.none() | st.integers(1, 20), st.none() | st.floats(100, 1000)).filter(any),
    st.integers(1, 9),
    seeds,
)
def test_every_sample_comes_once_in_a_batch_within_the_limits(lengths, limits, run, seed):
    batch_size, max_tokens = limits
    batches = epoch(bl.BucketSampler(lengths, batch_size, max_tokens, run=run), seed)
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    for batch in batches:
        assert 1 <= len(batch) <= (batch_size or len(lengths))
        assert len(batch) * max(lengths[index] for index in batch) <= (max_tokens or np.inf)
    if max_tokens is None:
        assert len(batches) == -(-len(lengths) // batch_size)


@pytest.mark.parametrize("limits", LIMITS, ids=str)
@pytest.mark.parametrize("sigma", [0.3, 1.0])
@pytest.mark.parametrize("whole", [True, False])
def test_little_goes_to_padding_and_batches_vary_between_epochs(limits, sigma, whole):
    lengths = np.ceil(log_normal(sigma)) if whole else log_normal(sigma)
    sampler = bl.BucketSampler(lengths, **limits)
    first, second = epoch(sampler, 0), epoch(sampler, 1)
    assert lengths.sum() > 0.95 * sum(len(batch) * lengths[batch].max() for batch in first)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 0.05 * len(first)
    assert abs(np.corrcoef(range(len(first)), [lengths[batch].max() for batch in first])[0, 1]) < 0.2


def test_max_tokens_is_used_to_the_full():
    assert {len(batch) for batch in epoch(bl.BucketSampler([128] * 64, max_tokens=1024))} == {8}
    lengths = log_normal()
    assert len(bl.BucketSampler(lengths, max_tokens=16_384)) < 1.06 * lengths.sum() / 16_384


def test_runs_give_the_ranks_like_work_and_no_rank_always_the_longest():
    lengths = log_normal()
    sampler = bl.BucketSampler(lengths, 32, run=4)
    assert len(sampler) % 4
    steps = np.array([lengths[batch].mean() for batch in epoch(sampler)])[: len(sampler) // 4 * 4].reshape(-1, 4)
    assert np.median(steps.max(1) / steps.min(1)) < 1.04
    assert np.bincount(steps.argmax(1), minlength=4).min() > 0.15 * len(steps)


def test_the_last_batch_which_drop_last_may_drop_varies_in_length():
    sampler = bl.BucketSampler(np.arange(1, 102), 1, run=4)
    assert len({int(sampler.batches_at([100], seed)[0][0]) // 10 for seed in range(40)}) > 7


def test_a_loaded_states_run_wins():
    before = bl.BucketSampler(range(100), 4, run=8)
    after = bl.BucketSampler(range(100), 4, run=2)._adapt(2, before.fingerprint())
    assert after.fingerprint() == before.fingerprint()
    assert np.array_equal(epoch(after), epoch(before))


@pytest.mark.parametrize(
    ("lengths", "limits", "error", "message"),
    [
        ([3, 11], {"max_tokens": 10}, ValueError, r"at most max_tokens=10, but lengths\[1\] is 11"),
        ([3], {}, ValueError, "needs batch_size, max_tokens or both"),
        ([3, -1], {"batch_size": 2}, ValueError, r"lengths\[1\] is -1"),
        ([3, np.nan], {"batch_size": 2}, ValueError, r"lengths\[1\] is nan"),
        ([], {"batch_size": 2}, ValueError, "must not be empty"),
        ([3], {"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ([3], {"max_tokens": "4k"}, TypeError, "max_tokens must be a number"),
        ([3], {"max_tokens": np.nan}, ValueError, "max_tokens must be positive"),
        ([3], {"batch_size": 2, "run": 0}, ValueError, "run must be at least 1"),
    ],
)
def test_bad_arguments_are_named(lengths, limits, error, message):
    with pytest.raises(error, match=message):
        bl.BucketSampler(lengths, **limits)
