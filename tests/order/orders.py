"""What the samplers' tests share."""

import numpy as np
from hypothesis import strategies as st

seeds = st.integers(0, 2**64 - 1)


def epoch(sampler, seed=0):
    positions = np.arange(len(sampler))
    return (
        sampler.batches_at(positions, seed) if hasattr(sampler, "batches_at") else (sampler.indices_at(positions, seed))
    )


def assert_in_proportion(drawn, weights):
    """A chi-squared test at about five standard deviations. What has no weight must not come at all."""
    weights = np.asarray(weights, float)
    counts = np.bincount(drawn, minlength=len(weights))
    assert not counts[weights == 0].any()
    expected = weights[weights > 0] / weights.sum() * len(drawn)
    freedom = len(expected) - 1
    statistic = ((counts[weights > 0] - expected) ** 2 / expected).sum()
    assert statistic < freedom * (1 - 2 / (9 * freedom) + 5 * (2 / (9 * freedom)) ** 0.5) ** 3, (counts, expected)


def assert_in_proportion_on_every_rank(drawn, weights, world_sizes=(1, 2, 3, 4, 8, 10)):
    for world_size in world_sizes:
        for rank in range(world_size):
            assert_in_proportion(drawn[rank::world_size], weights)


def furthest_from_shares(drawn, weights):
    """The most by which any stretch's count of any kind differs from that kind's share of the stretch."""
    shares = np.asarray(weights) / np.sum(weights)
    errors = (np.cumsum(np.r_[0, (drawn == kind) - share]) for kind, share in enumerate(shares))
    return max(np.ptp(error) for error in errors)
