import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import batchline as bl
from batchline._context.running import keyed


class Signals:
    """Like TorchSig's dataset: endless, with a generator of its own that `seed` resets."""

    def seed(self, n):
        self.last_seed, self.generator = n, np.random.default_rng(n)

    def __iter__(self):
        return self

    def __next__(self):
        iq = self.generator.normal(size=(8, 2)).astype(np.float32).view(np.complex64)[:, 0]
        count = self.generator.integers(3)
        return iq, [{"name": f"qam{self.generator.integers(99)}", "snr": self.generator.random()} for _ in range(count)]


def draws():
    return bl.rng().random(), random.random(), np.random.random()


def in_epoch(epoch, dataset):
    with keyed(epoch + 100, epoch):
        return list(dataset)


def test_an_item_depends_only_on_seed_index_and_epoch():
    items = in_epoch(0, bl.Generated(draws, 4))
    assert [bl.Generated(draws, 9)[i] for i in (3, 0, 3, -8)] == [items[3], items[0], items[3], items[1]]
    others = in_epoch(1, bl.Generated(draws, 4)) + in_epoch(0, bl.Generated(draws, 4, seed=1))
    assert len(set(np.ravel(items + others))) == 12 * 3


def test_without_vary_every_epoch_is_the_same():
    fixed = bl.Generated(draws, 4, vary=False)
    assert in_epoch(0, fixed) == in_epoch(5, fixed)


def test_items_are_the_same_in_every_release():
    signals = Signals()
    with keyed(0, 2):
        bl.Generated(signals, 9, seed=1)[3]
        assert (signals.last_seed, bl.Generated(random.random, 9, seed=1)[3]) == (3629513823, 0.2127542250158897)


def test_torchs_generator_is_seeded_and_all_are_left_as_found():
    torch = pytest.importorskip("torch")
    dataset = bl.Generated(lambda: (*draws(), torch.rand(()).item()), 2)
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first = dataset[0]
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert first == dataset[0]
    assert first[3] != dataset[1][3]


def test_an_endless_dataset_is_seeded_for_each_item_even_among_threads():
    dataset = pickle.loads(pickle.dumps(bl.Generated(Signals(), 200)))
    expected = [dataset[i][0].tolist() for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert [iq.tolist() for iq, _ in pool.map(dataset.__getitem__, range(200))] == expected
    assert len({iq[0] for iq in expected}) == 200


def test_a_dataset_that_only_has_iter_starts_afresh_after_each_seed():
    class Noise:
        def seed(self, n):
            self.n = n

        def __iter__(self):
            yield from [self.n] if self.n else []

    assert len(set(bl.Generated(Noise(), 5))) == 5
    Noise.seed = lambda self, n: setattr(self, "n", 0)
    with pytest.raises(bl.EmptyError, match="Noise gave no item"):
        bl.Generated(Noise(), 5)[0]


@pytest.mark.parametrize("make", [iter([1]), [1], 5, lambda: (yield)])
def test_what_cannot_be_seeded_is_refused(make):
    with pytest.raises(TypeError, match="make must"):
        bl.Generated(make, 3)


def test_vary_is_checked():
    with pytest.raises(ValueError, match="vary must be"):
        bl.Generated(float, 3, vary="no")
