import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from orders import assert_in_proportion, epoch, seeds

import batchline as bl
from batchline._order.partition import RankPartition

counts = st.lists(st.integers(0, 9) | st.integers(60, 90), max_size=12)
lanes = st.integers(1, 20)


def shards_of(counts, indices):
    return np.repeat(np.arange(len(counts)), counts)[indices]


@given(counts, lanes, seeds)
def test_an_epoch_is_a_permutation_whose_lanes_read_one_shard_after_another(counts, lanes, seed):
    order = epoch(bl.ShardSampler(counts, lanes), seed)
    assert sorted(order) == list(range(sum(counts)))
    line = shards_of(counts, np.concatenate([order[lane::lanes] for lane in range(lanes)]))
    assert np.count_nonzero(np.diff(line, prepend=-1)) == np.count_nonzero(counts)


def test_shards_and_their_samples_are_shuffled_evenly():
    sampler = bl.ShardSampler([5] * 8, lanes=4)
    orders = np.array([epoch(sampler, seed) for seed in range(1500)])
    for position in (0, 1, 17, 39):
        assert_in_proportion(orders[:, position], np.ones(40))


def test_shards_of_one_size_are_shuffled_differently():
    order = epoch(bl.ShardSampler([100] * 4, lanes=4))
    assert len({tuple(order[lane::4] % 100) for lane in range(4)}) == 4


@pytest.mark.parametrize(("world_size", "lanes"), [(1, 16), (2, 16), (3, 18), (4, 16), (5, 20), (8, 32), (1024, 4096)])
def test_default_lanes_suit_the_ranks(world_size, lanes):
    sampler = bl.ShardSampler([3, 4])
    assert sampler._adapt(world_size, None).lanes == lanes
    assert sampler.lanes == 16
    assert bl.ShardSampler([3, 4], lanes=6)._adapt(world_size, None).lanes == 6


@pytest.mark.parametrize("asked", [None, 7])
def test_a_loaded_states_lanes_win(asked):
    before = bl.ShardSampler([30, 40, 50])._adapt(8, None)
    saved = json.loads(json.dumps(before.fingerprint()))
    after = bl.ShardSampler([30, 40, 50], asked)._adapt(3, saved)
    assert after.fingerprint() == saved
    assert np.array_equal(epoch(after), epoch(before))


@pytest.mark.parametrize("saved", [{"kind": "random", "n": 7}, {"kind": "shard", "lanes": 0}, {"kind": "shard"}])
def test_a_state_without_usable_lanes_is_left_for_the_loader_to_refuse(saved):
    assert bl.ShardSampler([3, 4])._adapt(8, saved).lanes == 32


@pytest.mark.parametrize("world_size", [1, 4, 8])
@pytest.mark.parametrize("spread", [0, 30])
def test_ranks_together_fetch_little_more_than_the_data(world_size, spread):
    counts = np.random.default_rng(0).integers(50 - spread, 51 + spread, 256)
    sampler = bl.ShardSampler(counts)._adapt(world_size, None)
    shards, total, fetched = shards_of(counts, epoch(sampler)), len(sampler), 0
    for rank in range(world_size):
        partition = RankPartition(16, rank, world_size)
        mine = [
            position
            for step in range(partition.steps(total))
            for position in partition.share(partition.start_of(step, total), total)
        ]
        fetched += counts[np.unique(shards[mine])].sum()
    assert fetched <= 1.2 * total


@given(counts.filter(lambda counts: sum(counts) > 1), lanes, seeds)
def test_replacements_are_other_samples_of_the_same_shard(counts, lanes, seed):
    sampler = bl.ShardSampler(counts, lanes)
    order, positions = epoch(sampler, seed), np.arange(len(sampler))
    replacements = sampler._replacements(positions, seed, 3)
    assert replacements.shape == (3, len(sampler))
    assert (replacements != order).all()
    assert np.array_equal(sampler._replacements(positions[1::2], seed, 2), replacements[:2, 1::2])
    for shard, column in zip(shards_of(counts, order), replacements.T, strict=True):
        if counts[shard] > 1:
            assert set(shards_of(counts, column)) == {shard}
            assert len(set(column)) == min(3, counts[shard] - 1)


def test_ten_billion_samples_need_no_table_of_samples():
    sampler = bl.ShardSampler(np.full(10**6, 10**4))._adapt(1024, None)
    indices = sampler.indices_at(9 * 10**9 + np.arange(256) * 1024, 1)
    assert len(set(indices)) == 256
    assert len(set(indices // 10**4)) == 4
    assert len(pickle.dumps(sampler)) < 17 * 10**6


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([3, -1],), ValueError, r"counts\[1\] is -1"),
        (([3.5],), TypeError, "counts must be integers"),
        ((7,), TypeError, "counts must be a list"),
        (([2**62] * 4,), ValueError, "add up to at most"),
        (([3], 0), ValueError, "lanes must be at least 1"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        bl.ShardSampler(*arguments)
