import numpy as np
import pytest
from support import check_promises, same

import batchline as bl

X = np.arange(20.0).reshape(10, 2)


def jitter(batch):
    return batch + bl.rng().random() + np.random.random()


def test_it_keeps_the_promises_and_draws_anew_for_each_batch():
    epochs = check_promises(X, batch_size=3, batch_transform=jitter)
    shifts = [batch[0, 0] - X[3 * step, 0] for epoch in epochs for step, batch in enumerate(epoch)]
    assert len(set(shifts)) == len(shifts) == 8


def test_it_changes_no_samples_draws_and_shares_none_with_collation():
    def collate(samples):
        return np.stack(samples), bl.rng().random()

    options = {"transform": jitter, "collate_fn": collate, "seed": 1}
    found = list(bl.DataLoader(X, 3, batch_transform=lambda batch: (*batch, bl.rng().random()), **options))
    assert same([batch[:2] for batch in found], list(bl.DataLoader(X, 3, **options)))
    assert all(batch[1] != batch[2] for batch in found)


def test_a_whole_batch_is_still_read_in_one_call():
    class Whole:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            raise AssertionError("read one by one")

        def __getbatch__(self, indices):
            return X[indices], indices

    x, indices = next(iter(bl.DataLoader(Whole(), 4, batch_transform=([np.negative, np.exp], None))))
    assert same(x, np.exp(-X[:4])) and indices.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("workers", [0, 2])
def test_it_serves_streams(workers):
    loader = bl.DataLoader(bl.Stream(range(5)), 2, batch_transform=np.flip, num_workers=workers)
    assert [batch.tolist() for batch in loader] == [[1, 0], [3, 2], [4]]


def test_its_error_names_the_batch_and_is_never_skipped():
    with pytest.raises(ZeroDivisionError) as caught:
        list(bl.DataLoader(X, 2, batch_transform=lambda batch: 1 // 0, on_error="skip"))
    assert caught.value.__notes__ == ["in batch_transform, on the batch of indices [0, 1]"]
    with pytest.raises(TypeError, match="batch_transform must be a function"):
        bl.DataLoader(X, batch_transform=3)
