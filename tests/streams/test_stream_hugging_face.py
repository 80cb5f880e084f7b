"""A Hugging Face `IterableDataset` resumes exactly, although its own state does not always allow that."""

import json

import pytest

import batchline as bl

datasets = pytest.importorskip("datasets")
pytest.importorskip("torch")


def plain():
    return datasets.Dataset.from_dict({"x": list(range(48))}).to_iterable_dataset(num_shards=4)


def shuffled():
    return datasets.concatenate_datasets([plain().shuffle(seed=0, buffer_size=8).map(dict), plain()])


def values(batches):
    return [batch["x"].tolist() for batch in batches]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [plain, shuffled])
def test_it_resumes_exactly_and_the_epoch_can_then_be_run_whole(make, workers):
    with bl.DataLoader(make(), 4, seed=0, num_workers=workers) as loader:
        batches = iter(loader)
        head = values(next(batches) for _ in range(3))
        state = json.loads(json.dumps(loader.state_dict()))
        rest = values(batches)
    assert ("extra" in state) == (make is plain)
    with bl.DataLoader(make(), 4, num_workers=workers, persistent_workers=workers > 0) as resumed:
        resumed.load_state_dict(state)
        assert values(resumed) == rest
        resumed.set_epoch(0)
        assert values(resumed) == head + rest
