import numpy as np
import pytest
from orders import assert_in_proportion
from support import check_promises, same, through_json

import batchline as bl

DATA = np.arange(43)
LENGTHS = DATA * 7 % 9 + 1
SAMPLERS = {
    "weighted": lambda: bl.WeightedRandomSampler(DATA % 4),
    "weighted without replacement": lambda: bl.WeightedRandomSampler(DATA % 4, replacement=False),
    "stratified": lambda: bl.StratifiedSampler(DATA % 7 < 2),
    "balanced": lambda: bl.StratifiedSampler(DATA % 7 < 2, balance=True),
    "importance": lambda: bl.ImportanceSampler(DATA / 20),
    "mix": lambda: bl.MixSampler([40, 3], [2, 1]),
    "shard": lambda: bl.ShardSampler([10, 0, 1, 20, 12]),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_every_sampler_keeps_the_promises(name):
    first, second = check_promises(DATA, batch_size=5, sampler=SAMPLERS[name]())
    assert not same(first, second)


@pytest.mark.parametrize("limits", [{"batch_size": 4, "run": 3}, {"max_tokens": 20}], ids=str)
def test_padded_buckets_keep_the_promises(limits):
    texts = [np.arange(length) + 1j for length in LENGTHS]
    first, _ = check_promises(texts, batch_sampler=bl.BucketSampler(LENGTHS, **limits), collate_fn=bl.Pad(mask=True))
    assert all(type(batch) is bl.Padded for batch in first)
    assert sum(batch.mask.sum() for batch in first) == LENGTHS.sum()


def test_padded_records_keep_the_promises():
    samples = [(i, [{"id": 2**62 + i, "name": f"n{i}", "raw": b"\0"}] * (i % 3)) for i in range(20)]
    first, _ = check_promises(samples, batch_size=4, collate_fn=(None, bl.PadRecords()))
    assert first[0][1].values["id"].tolist() == [[0, 0], [2**62 + 1, 0], [2**62 + 2] * 2, [0, 0]]


def test_padded_batches_become_tensors():
    torch = pytest.importorskip("torch")
    values, mask = next(iter(bl.DataLoader([[1], [2, 3]], 2, collate_fn=bl.Pad(mask=True), output="torch")))
    assert (values.dtype, mask.dtype, values.tolist()) == (torch.int64, torch.bool, [[1, 0], [2, 3]])


def test_a_sample_that_is_too_long_is_named_by_its_index():
    loader = bl.DataLoader([[1], [1], [1], [1, 2, 3]], 2, collate_fn=bl.Pad(length=2))
    with pytest.raises(ValueError, match="more than length=2") as caught:
        list(loader)
    assert "index 3" in caught.value.__notes__[0]


def test_each_of_four_ranks_gets_the_shares():
    labels = np.repeat([0, 1], [15_000, 5000])
    for rank in range(4):
        loader = bl.DataLoader(labels, 100, sampler=bl.StratifiedSampler(labels), rank=rank, world_size=4)
        assert_in_proportion(np.concatenate(list(loader)), [3, 1])


@pytest.mark.parametrize(
    "arguments",
    [
        lambda world_size: {"batch_size": 2, "sampler": bl.ShardSampler([10, 0, 1, 20, 12])},
        lambda world_size: {"batch_sampler": bl.BucketSampler(LENGTHS, 2, run=world_size)},
    ],
    ids=["lanes", "run"],
)
def test_an_order_that_follows_the_world_size_resumes_on_another(arguments):
    def loaders(world_size):
        options = {"world_size": world_size, "even_steps": False, **arguments(world_size)}
        return [bl.DataLoader(DATA, rank=rank, **options) for rank in range(world_size)]

    seen = []
    for loader in loaders(5):
        seen += [batch for _, batch in zip(range(2), loader, strict=False)]
    state = through_json(loader.state_dict())
    for loader in loaders(2):
        loader.load_state_dict(state)
        seen += loader
    assert sorted(np.concatenate(seen)) == DATA.tolist()


def test_other_weights_do_not_take_the_state():
    state = bl.DataLoader(DATA, sampler=bl.WeightedRandomSampler(DATA % 4)).state_dict()
    with pytest.raises(bl.StateError, match="another order"):
        bl.DataLoader(DATA, sampler=bl.WeightedRandomSampler(DATA % 5)).load_state_dict(state)


def test_a_failed_sample_is_replaced_from_its_shard():
    def check(index):
        if index % 10 == 3:
            raise OSError("damaged")
        return index

    options = {"batch_size": 8, "sampler": bl.ShardSampler([10] * 4, 4), "seed": 0}
    clean = np.concatenate(list(bl.DataLoader(np.arange(40), **options)))
    mended = np.concatenate(list(bl.DataLoader(np.arange(40), transform=check, on_error="replace", **options)))
    assert np.array_equal(mended != clean, clean % 10 == 3)
    assert np.array_equal(mended // 10, clean // 10)


def train(state=None, **options):
    """Three epochs whose every step changes scores. Gives the batches, and each state with the steps before it."""
    sampler, batches, states = bl.ImportanceSampler(np.zeros(len(DATA)), 20), [], []
    with bl.DataLoader(DATA, 5, sampler=sampler, seed=0, **options) as loader:
        if state:
            loader.load_state_dict(state)
        for epoch in range(loader.epoch, 3):
            for batch in loader:
                sampler.update(batch, np.full(len(batch), -99.0 if epoch else 2.0))
                batches.append(batch)
                states.append((len(batches), through_json(loader.state_dict())))
                assert same(loader.batch(loader.step - 1, epoch), batch)
            states.append((len(batches), through_json(loader.state_dict())))
    return batches, states


def test_updated_scores_give_the_same_batches_with_workers_and_after_any_resume():
    batches, states = train()
    assert not set(np.concatenate(batches[4:8])) & set(np.concatenate(batches[8:]))
    for backend in ("threads", "processes"):
        assert same(train(num_workers=2, persistent_workers=True, backend=backend)[0], batches)
    for done, state in states:
        assert same(train(state)[0], batches[done:])


@pytest.mark.parametrize(
    "sampler",
    [
        bl.SequentialSampler(6),
        bl.RandomSampler(6, num_samples=10),
        bl.WeightedRandomSampler(np.ones(6)),
        bl.StratifiedSampler([0, 1] * 3),
        bl.ImportanceSampler(np.ones(6)),
        bl.ShardSampler([3, 3]),
        bl.MixSampler([3, 3], [1, 1]),
        bl.BucketSampler(np.arange(1, 7), 2),
    ],
    ids=lambda sampler: type(sampler).__name__,
)
def test_a_sampler_that_was_made_for_fewer_samples_gets_a_warning(sampler):
    argument = "batch_sampler" if isinstance(sampler, bl.BucketSampler) else "sampler"
    with pytest.warns(RuntimeWarning, match=r"made for 6 samples, but the dataset has 10.*Subset"):
        list(bl.DataLoader(np.arange(10), **{argument: sampler}))
