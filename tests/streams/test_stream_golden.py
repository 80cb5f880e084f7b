"""States that an earlier release saved, with the batches that must follow them."""

import json
from pathlib import Path

import pytest
from streaming import Counting, Resetting

import batchline as bl
from batchline import Stream

GOLDEN = Path(__file__).parents[1] / "golden" / "stream_states.json"


def read_once():
    stream = Stream.mix([Stream(range(9)).shuffle(4), Stream(Counting(5)).map(lambda x: 100 + x)], [2, 1])
    return bl.DataLoader(stream.with_epoch(24).shuffle(30, seed=5), 3, seed=11)


def in_workers():
    stream = Stream(range(40)).shuffle(40).split_by_node().split_by_worker().shuffle(4)
    return bl.DataLoader(stream, 3, seed=11, num_workers=2, rank=1, world_size=2)


def own_state():
    return bl.DataLoader(Resetting(13), 2, seed=11, transform=lambda sample: sample[0], rank=2, world_size=3)


@pytest.mark.parametrize("make", [read_once, in_workers, own_state])
def test_a_stored_state_resumes_and_is_what_is_saved_today(make):
    golden = json.loads(GOLDEN.read_text())[make.__name__]
    loader = make()
    loader.load_state_dict(golden["state"])
    assert [batch.tolist() for batch in loader] == golden["rest"]
    loader.set_epoch(golden["state"]["epoch"])
    assert [loader.state_dict() for _ in loader][1] == golden["state"]
