"""A saved state holds a seed and a position, so the order that a seed gives can never change."""

import hashlib
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from orders import epoch

import batchline as bl

GOLDEN = Path(__file__).parents[1] / "golden" / "sampler_orders.json"
SEED = 2**63 + 12345


def numbers(n, below):
    return np.array([(i * i * 7919 + i * 31) % 100_003 % below for i in range(n)])


def updated():
    sampler = bl.ImportanceSampler(numbers(6, 9) / 7, 500)
    sampler.set_epoch(2)
    sampler.update([1, 4], [-np.inf, 2.5])
    return sampler


SAMPLERS = {
    "weighted": lambda **more: bl.WeightedRandomSampler(numbers(5000, 50) / 7, **more),
    "weighted without replacement": lambda **more: bl.WeightedRandomSampler(
        numbers(5000, 50) / 7, replacement=False, **more
    ),
    "importance": lambda **more: bl.ImportanceSampler(numbers(5000, 999) / 101 - 5, temperature=0.7, **more),
    "importance updated": updated,
    "mix": lambda **more: bl.MixSampler([3000, 10, 0, 500], [0.6, 0.15, 0, 0.25], **more),
    "stratified": lambda: bl.StratifiedSampler(numbers(5000, 11) ** 2 // 9),
    "stratified with balance": lambda: bl.StratifiedSampler(numbers(5000, 11) ** 2 // 9, balance=True),
    "shard": lambda: bl.ShardSampler(numbers(60, 200)),
    "shard with 7 lanes": lambda: bl.ShardSampler(numbers(60, 200), 7),
    "bucket by size": lambda: bl.BucketSampler(numbers(5000, 700), 8),
    "bucket by tokens in runs": lambda: bl.BucketSampler(numbers(5000, 7000) / 13, 64, 2000, run=4),
}
each_sampler = pytest.mark.parametrize("name", SAMPLERS)


def at(sampler, positions, seed):
    if hasattr(sampler, "batches_at"):
        return [batch.tolist() for batch in sampler.batches_at(positions, seed)]
    return sampler.indices_at(positions, seed).tolist()


def describe(name):
    sampler = SAMPLERS[name]()
    order = at(sampler, np.arange(len(sampler)), SEED)
    found = {"fingerprint": sampler.fingerprint(), "length": len(sampler)}
    found["start"] = order[: 1 if hasattr(sampler, "batches_at") else 8]
    found["sha256"] = hashlib.sha256(json.dumps(order).encode()).hexdigest()
    if isinstance(sampler, bl.ShardSampler):
        found["spares"] = sampler._replacements(np.arange(3), SEED, 2).tolist()
    if hasattr(sampler, "state_dict") and len(sampler.scores) < 10:
        found["state"] = sampler.state_dict()
    return found


@each_sampler
def test_the_order_is_that_of_the_first_release(name):
    assert describe(name) == json.loads(GOLDEN.read_text())[name]


def test_the_orders_are_the_same_without_wide_instructions():
    code = "import json, test_stored_orders as t; print(json.dumps({name: t.describe(name) for name in t.SAMPLERS}))"
    wide = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    environment = {**os.environ, "NPY_DISABLE_CPU_FEATURES": " ".join(wide)}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])])
    found = subprocess.run([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(found) == json.loads(GOLDEN.read_text())


def test_an_importance_state_of_the_first_release_loads():
    sampler = bl.ImportanceSampler(np.zeros(6), 500)
    sampler.load_state_dict(json.loads(GOLDEN.read_text())["importance updated"]["state"])
    assert np.array_equal(epoch(sampler), epoch(updated()))
    assert np.array_equal(sampler.scores, updated().scores)


@each_sampler
def test_an_index_depends_only_on_position_and_seed(name):
    sampler = SAMPLERS[name]()
    whole = {seed: at(sampler, np.arange(len(sampler)), seed) for seed in range(3)}
    assert whole[0] != whole[1]
    copy = pickle.loads(pickle.dumps(sampler))
    for seed, count in [(0, 1), (1, 0), (2, 40), (0, 2000), (1, 3)]:
        positions = np.random.default_rng(seed).integers(0, len(sampler), 2 * count)[::2]
        assert at(sampler, positions, seed) == at(copy, positions, seed) == [whole[seed][p] for p in positions]


@each_sampler
def test_positions_outside_the_epoch_are_refused(name):
    sampler = SAMPLERS[name]()
    for position in (-1, len(sampler)):
        with pytest.raises(ValueError, match=rf"positions\[1\] is {position}"):
            at(sampler, np.array([0, position]), 0)


@pytest.mark.parametrize("name", ["weighted", "weighted without replacement", "importance", "mix"])
def test_a_run_can_be_made_longer(name):
    short, long = SAMPLERS[name](num_samples=100), SAMPLERS[name](num_samples=4000)
    assert short.fingerprint() == long.fingerprint()
    assert np.array_equal(epoch(short), epoch(long)[:100])
