import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import check_promises, same

import batchline as bl


def real(batches):
    return [int(value) for values, mask in batches for value in values[mask]]


@given(
    st.integers(1, 30), st.integers(1, 5), st.integers(1, 5), st.integers(1, 5), st.integers(0, 3),
    st.sampled_from([np.arange, range, lambda n: bl.Stream(range(n))]),
)  # fmt: skip
def test_every_step_is_full_and_each_sample_counts_once_also_after_a_resume(total, size, before, after, steps, make):
    def loaders(world_size):
        options = {"pad_last": True, "world_size": world_size, "seed": 0, "shuffle": make in (np.arange, range)}
        return [bl.DataLoader(make(total), size, rank=rank, **options) for rank in range(world_size)]

    first = loaders(before)
    steps = min(steps, len(first[0]))
    assert {len(loader) for loader in first} == {-(-total // (size * before))}
    passes = list(map(iter, first))
    batches = [next(one) for one in passes for _ in range(steps)]
    counts = set()
    for loader in loaders(after):
        loader.load_state_dict(first[0].state_dict())
        batches += (rest := list(loader))
        counts.add(len(rest))
    assert len(counts) == 1
    assert all(type(batch) is bl.Padded and batch.values.shape == batch.mask.shape == (size,) for batch in batches)
    assert sorted(real(batches)) == list(range(total))


def test_it_keeps_the_promises():
    epochs = check_promises(np.arange(7), batch_size=3, shuffle=True, pad_last=True)
    assert [batch.mask.tolist() for batch in epochs[0]] == [[True] * 3, [True] * 3, [True, False, False]]


@dataclasses.dataclass
class Example:
    name: str
    tokens: np.ndarray


@pytest.mark.parametrize("workers", [0, 1])
def test_any_structure_is_filled_up_and_a_rank_with_no_sample_counts_none(workers):
    samples = [{"example": Example("ab", np.arange(3)), "ragged": [1, 2]}]
    options = {"pad_last": True, "collate_fn": {"ragged": bl.Pad(length=4)}, "num_workers": workers, "world_size": 2}
    for rank, count in enumerate([1, 0]):
        loader = bl.DataLoader(samples, 2, rank=rank, **options)
        for batch in loader:
            assert len(loader.indices()) == len(loader.indices(0)) == batch.mask.sum() == count
        assert same(batch, loader.batch(0, 0)) and loader.stats().samples == count
        assert batch.values["example"].name == ["ab", "ab"] and batch.values["ragged"].shape == (2, 4)


def test_skipped_samples_are_masked_too():
    loader = bl.DataLoader(range(6), 3, transform=lambda n: n // (n != 1), on_error="skip", pad_last=True)
    assert [batch.values.tolist() for batch in loader] == [[0, 2, 0], [3, 4, 5]]
    assert real(loader) == [0, 2, 3, 4, 5]


def test_the_mask_is_of_the_batchs_kind():
    torch = pytest.importorskip("torch")
    for loader in (
        bl.DataLoader(torch.ones(1), 2, pad_last=True),
        bl.DataLoader([1], 2, pad_last=True, output="torch"),
    ):
        assert same(next(iter(loader)).mask, torch.tensor([True, False]))


@pytest.mark.parametrize(
    ("dataset", "options", "named"),
    [
        (range(4), {"batch_size": None}, "batch_size=None"),
        (range(4), {"batch_sampler": [[0]]}, "batch_sampler"),
        (range(4), {"drop_last": True}, "drop_last"),
        (range(4), {"even_steps": False}, "even_steps"),
        (range(4), {"presplit": True}, "presplit"),
        (bl.Stream(range(4)).split_by_node(), {}, "split_by_node"),
        (bl.Stream(range(4)).split_by_worker(), {"num_workers": 2}, "split_by_worker"),
    ],
)
def test_what_cannot_work_is_refused_in_the_constructor(dataset, options, named):
    with pytest.raises(ValueError, match=f"pad_last=True.*{named}"):
        bl.DataLoader(dataset, pad_last=True, **options)
