"""MixSampler in stages, and over a Concat."""

import hashlib
import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from orders import epoch, furthest_from_shares, seeds
from support import check_promises, through_json

import batchline as bl

GOLDEN = Path(__file__).parents[1] / "golden" / "text" / "mixtures.json"
SIZES, STAGES = [30, 7, 50], {0: [5, 1, 0], 20: [1, 1, 1], 44: [0, 1, 3]}
weights = st.lists(st.integers(0, 9), min_size=3, max_size=3).filter(any)


def loader(stages, **options):
    return bl.DataLoader(np.arange(87), 4, sampler=bl.MixSampler(SIZES, stages, 80), **{"seed": 0, **options})


def state_after(stages, steps):
    batches = iter(own := loader(stages))
    for _ in range(steps):
        next(batches)
    return through_json(own.state_dict())


def assert_used_up_before_repeating(order, sizes):
    for start, size in zip(np.cumsum(sizes) - sizes, sizes, strict=True):
        own = order[(order >= start) & (order < start + size)].tolist()
        assert all(len(set(own[at : at + size])) == len(own[at : at + size]) for at in range(0, len(own), size))


@given(weights, st.dictionaries(st.integers(1, 499), weights, max_size=4), seeds)
def test_each_stage_has_its_shares_and_a_part_is_used_up_before_it_repeats(first, later, seed):
    stages = {**later, 0: first}
    sampler = bl.MixSampler(SIZES, stages, 500)
    order = epoch(sampler, seed)
    for start, stop in pairwise([*sorted(stages), 500]):
        parts = np.cumsum(SIZES).searchsorted(order[start:stop], "right")
        assert furthest_from_shares(parts, stages[start]) < 4 and all(stages[start][part] for part in parts)
    assert_used_up_before_repeating(order, SIZES)
    assert np.array_equal(sampler.indices_at(np.arange(499, 0, -7), seed), order[499:0:-7])
    begun = min(later, default=500)
    assert np.array_equal(order[:begun], epoch(bl.MixSampler(SIZES, first, 500), seed)[:begun])


@pytest.mark.parametrize(
    ("before", "steps"),
    [(STAGES[0], 5), ({0: STAGES[0], 20: STAGES[20]}, 11), ({**STAGES, 44: [1, 0, 0], 60: [1, 2, 3]}, 8)],
)
def test_a_run_that_is_given_a_later_stage_equals_one_that_had_it_from_the_start(before, steps):
    assert state_after(before, steps) == state_after(STAGES, steps)
    resumed = loader(STAGES, seed=None)
    resumed.load_state_dict(state_after(before, steps))
    assert np.array_equal(list(resumed), list(loader(STAGES))[steps:])


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ({**STAGES, 0: [1, 1, 0]}, "stage at position 0 has other weights"),
        ({**STAGES, 20: [1, 2, 1]}, "stage at position 20 has other weights"),
        ({**STAGES, 23: [1, 2, 1]}, "stage at position 23 is new, but the state is at position 24 of epoch 0"),
        (STAGES[0], "stage at position 20 is missing"),
    ],
)
def test_changing_a_stage_that_has_begun_is_refused(stages, cause):
    with pytest.raises(bl.StateError, match=cause):
        loader(stages).load_state_dict(state_after(STAGES, 6))


def test_after_an_epoch_every_stage_has_begun_and_is_named_however_many_there_are():
    ramp = {start: [80 - start, 1, start] for start in range(70)}
    list(finished := loader(ramp))
    with pytest.raises(bl.StateError, match=r"stage at position 69 has other weights, .* 0 of epoch 1"):
        loader({**ramp, 69: [1, 1, 1]}).load_state_dict(finished.state_dict())


def test_stages_keep_the_loaders_promises():
    check_promises(np.arange(87), batch_size=8, sampler=bl.MixSampler(SIZES, STAGES, 60))


def odd_only(sample):
    if sample % 2 == 0:
        raise ValueError("even")
    return sample


def test_a_failed_sample_is_replaced_from_its_own_part(caplog):
    plain, replaced = (
        np.concatenate(list(loader(STAGES, **more))) for more in ({}, {"transform": odd_only, "on_error": "replace"})
    )
    assert (replaced % 2).all()
    assert np.array_equal(*(np.cumsum(SIZES).searchsorted(order, "right") for order in (plain, replaced)))


@pytest.fixture(scope="module")
def chunked(tmp_path_factory):
    """0 … 399 in 80 compressed shards, and 400 … 449 in memory."""
    folder = tmp_path_factory.mktemp("shards")
    with bl.ShardWriter(f"{folder}/%02d.tar.gz", max_count=5) as writer:
        for number in range(400):
            writer.write({"cls": number})
    return bl.Concat(bl.Shards(folder, ["cls"]), [(number,) for number in range(400, 450)])


def test_the_parts_of_a_concat_are_shuffled_as_shuffle_would(chunked):
    order = epoch(bl.MixSampler(chunked, {0: [1, 1], 100: [4, 1]}, 1200))
    assert_used_up_before_repeating(order, [400, 50])
    shards = order[order < 400] // 5
    assert len(set(shards[:80])) == 16 and not np.array_equal(shards[:400], shards[400:800])
    plain = [bl.MixSampler(sizes, [1, 2]) for sizes in (bl.Concat(np.arange(9), range(5)), [9, 5])]
    assert np.array_equal(*map(epoch, plain)) and plain[0].fingerprint() == plain[1].fingerprint()


def test_a_failed_sample_of_a_chunked_part_is_replaced_from_its_chunk(chunked):
    options = {"batch_size": 50, "sampler": bl.MixSampler(chunked, [1, 0], 50), "seed": 0}
    ((plain,),) = bl.DataLoader(chunked, **options)
    ((replaced,),) = bl.DataLoader(chunked, transform=(odd_only,), on_error="replace", **options)
    assert (replaced % 2).all() and np.array_equal(replaced // 5, plain // 5)


def stored(chunked):
    found = {}
    for name, dataset, stages in [
        ("plain", bl.Concat(*map(np.arange, SIZES)), STAGES),
        ("chunked", chunked, {0: [1, 1], 9: [4, 1]}),
    ]:
        own = bl.DataLoader(dataset, 30, sampler=bl.MixSampler(dataset, stages, 1200), seed=3)
        next(batches := iter(own))
        found[name] = {"state": own.state_dict(), "order": hashlib.sha256(repr(list(own.sampler)).encode()).hexdigest()}
        del batches
    return found


def test_the_orders_and_states_are_those_that_were_released(chunked):
    assert stored(chunked) == json.loads(GOLDEN.read_text())


@pytest.mark.parametrize(
    ("stages", "kind", "cause"),
    [
        ({0: [1, 1], 5: [1, -1]}, ValueError, r"weights\[5\]\[1\] is -1"),
        ({0: [1, 1], 5: [0, 0]}, ValueError, r"all 2 weights\[5\] are zero"),
        ({0: [1, 1], 5: [1]}, ValueError, r"2 sizes but 1 weights\[5\]"),
        ({5: [1, 1]}, ValueError, "a stage that starts at position 0"),
        ({0: [1, 1], 10: [1, 2]}, ValueError, "stage at position 10 would never begin, .* num_samples"),
        ({"web": 0.5, "code": 0.5}, TypeError, "a stage's starting position, must be an integer, not 'web'"),
    ],
)
def test_bad_stages_are_named(stages, kind, cause):
    with pytest.raises(kind, match=cause):
        bl.MixSampler([4, 6], stages)
