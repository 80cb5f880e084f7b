"""Each shape that an indexed loader's state takes loads in every later release, and stands for the same batches."""

import json
from pathlib import Path

import numpy as np
import pytest

import batchline as bl

GOLDEN = Path(__file__).parent / "golden" / "loader_states.json"
DATA = np.arange(12)


class Backwards:
    def __len__(self):
        return 12

    def indices_at(self, positions, seed):
        return 11 - positions


class Wordy(Backwards):
    def fingerprint(self):
        return {"kind": "wordy", "table": list(range(200))}


class Foreign:  # the stored states have this name
    def __len__(self):
        return 12

    def __iter__(self):
        return iter(np.random.permutation(12).tolist())


LOADERS = {
    "in order": lambda: bl.DataLoader(DATA, 3),
    "on the second of two ranks": lambda: bl.DataLoader(DATA, 2, True, rank=1, world_size=2),
    "batch sampler": lambda: bl.DataLoader(DATA, batch_sampler=bl.BucketSampler(DATA % 5 + 1, 3)),
    "shard sampler": lambda: bl.DataLoader(DATA, 3, sampler=bl.ShardSampler([5, 3, 4], 2)),
    "sampler with a state": lambda: bl.DataLoader(DATA, 3, sampler=bl.ImportanceSampler(DATA / 4)),
    "no fingerprint": lambda: bl.DataLoader(DATA, 3, sampler=Backwards()),
    "long fingerprint": lambda: bl.DataLoader(DATA, 3, sampler=Wordy()),
    "foreign sampler": lambda: bl.DataLoader(DATA, 3, sampler=Foreign()),
    "foreign batch sampler": lambda: bl.DataLoader(DATA, batch_sampler=[[3, 1], [4], [5, 9, 2]]),
    "presplit": lambda: bl.DataLoader(DATA, 3, sampler=Foreign(), presplit=True, rank=1, world_size=2),
    "random split": lambda: bl.DataLoader(bl.random_split(np.arange(30), [0.6, 0.4], seed=5)[1], 3, True),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_stored_state_resumes_as_in_the_first_release(name):
    golden, loader = json.loads(GOLDEN.read_text())[name], LOADERS[name]()
    loader.load_state_dict(golden["state"])
    assert loader.state_dict() == golden["state"]
    assert [batch.tolist() for batch in loader] == golden["rest"]
