"""The drop-in against PyTorch's loader, bit for bit."""

from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import same

torch = pytest.importorskip("torch")

from dropin_data import SHAPES, Batched, Indexed, LazySampler, Streamed, noise, seed_all  # noqa: E402
from torch.utils import data  # noqa: E402

from batchline.torch import DataLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def tensors(n):
    values = torch.arange(n * 6).reshape(n, 2, 3)
    return data.TensorDataset(values.float(), values[:, 0, 0], values.bfloat16().transpose(1, 2), values % 2 == 0)


DATASETS = {
    "indexed": Indexed,
    "getitems": Batched,
    "stream": Streamed,
    "tensors": lambda n, shape: tensors(n),
    "subset": lambda n, shape: data.Subset(data.Subset(tensors(2 * n), range(2 * n - 1, 0, -2)), [-1, *range(n - 1)]),
}
ORDERS = {
    "sequential": lambda n, g: {},
    "shuffle": lambda n, g: {"shuffle": True},
    "replacement": lambda n, g: {"sampler": data.RandomSampler(range(n), True, 2 * n, generator=g)},
    "weighted": lambda n, g: {"sampler": data.WeightedRandomSampler(range(1, n + 1), n, generator=g)},
    "distributed": lambda n, g: {"sampler": data.DistributedSampler(range(n), 2, 1)},
    "lazy": lambda n, g: {"sampler": LazySampler(n)},
    "batches": lambda n, g: {"batch_sampler": data.BatchSampler(LazySampler(n), 3, False)},
    "lists": lambda n, g: {"batch_sampler": [[0], list(range(n)), [n - 1, 0]]},
}


def noisy_collate(samples):
    return samples, noise(), np.arange(3), torch.ones(2)


def reseed(worker):
    np.random.seed(data.get_worker_info().seed % 1000 + worker)


@st.composite
def cases(draw):
    """A function that makes equal arguments each time it is called."""
    kind, shape = draw(st.sampled_from(list(DATASETS))), draw(st.sampled_from(list(SHAPES)))
    n = draw(st.integers(1, 25))
    order = "sequential" if kind == "stream" else draw(st.sampled_from(list(ORDERS)))
    generator = draw(st.booleans())
    fixed = {"collate_fn": draw(st.sampled_from([None, None, noisy_collate]))}
    if order not in ("batches", "lists"):
        fixed["batch_size"] = draw(st.sampled_from([2, 1, 3, 7, None]))
        fixed["drop_last"] = fixed["batch_size"] is not None and draw(st.booleans())
    if workers := draw(st.sampled_from([2, 0, 0, 1, 3])):
        fixed["num_workers"] = workers
        fixed["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))
        fixed["persistent_workers"] = draw(st.booleans())
        fixed["worker_init_fn"] = draw(st.sampled_from([None, reseed]))

    def arguments():
        own = torch.Generator().manual_seed(5) if generator else None
        return {"dataset": DATASETS[kind](n, shape), "generator": own, **ORDERS[order](n, own), **fixed}

    return arguments


def transcript(kind, arguments, lengths=(None, None)):
    """The batches of some epochs, among what the consumer draws from the generators between them."""
    seed_all(1)
    loader = kind(**arguments)
    seen = []
    for epoch, length in enumerate(lengths):
        if isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        batches = iter(loader)
        seen.append(noise())
        seen += [(batch, noise()) for batch in islice(batches, length)]
        seen.append(torch.rand(1, generator=loader.generator))
    return seen


@settings(max_examples=80, deadline=None, derandomize=True)
@given(cases(), st.sampled_from([None, None, 0, 2]))
def test_two_epochs_equal_pytorch(arguments, first):
    # How far PyTorch's workers get in a stream that is broken off depends on timing.
    racy = isinstance(arguments()["dataset"], Streamed) and arguments().get("persistent_workers")
    lengths = (None if racy else first, None)
    assert same(transcript(DataLoader, arguments(), lengths), transcript(data.DataLoader, arguments(), lengths))


def both(make, **options):
    """The transcripts of our loader and of PyTorch's, which must be equal."""
    ours, theirs = (transcript(kind, make(), **options) for kind in (DataLoader, data.DataLoader))
    assert same(ours, theirs)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.integers(1, 12), st.integers(1, 13), st.booleans(), st.sampled_from(["own", "global", None]), st.integers(0, 6)
)
def test_gathered_rows_draw_what_pytorchs_samplers_draw(n, batch_size, drop_last, generator, first):
    def arguments():
        chosen = {"own": torch.Generator().manual_seed(2), "global": torch.default_generator}.get(generator)
        return {
            "dataset": tensors(n),
            "batch_size": batch_size,
            "drop_last": drop_last,
            "shuffle": True,
            "generator": chosen,
        }

    both(arguments, lengths=(first, None))


def test_a_tensor_dataset_is_gathered_without_its_getitem(monkeypatch):
    large = data.TensorDataset(torch.rand(40, 40_000), torch.arange(40))
    cases = [(tensors(9), 0), (data.random_split(tensors(9), [5, 4])[0], 2), (large, 2)]
    expected = [list(data.DataLoader(dataset, 8)) for dataset, _ in cases]
    monkeypatch.setattr(data.TensorDataset, "__getitem__", lambda self, index: 1 / 0)
    for seed in (None, 1):
        assert same([list(DataLoader(d, 8, num_workers=workers, seed=seed)) for d, workers in cases], expected)


class Doubled(data.TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * value for value in super().__getitem__(index))


@pytest.mark.parametrize(
    "dataset",
    [
        Doubled(torch.arange(6)),
        data.Subset(Doubled(torch.arange(6)), [4, 1, 2]),
        data.Subset(tensors(6), torch.tensor([4, -1, 2])),
        data.TensorDataset(torch.rand(6, 2, requires_grad=True)),
        data.TensorDataset(torch.rand(6, 2, dtype=torch.complex64).conj()),
        data.TensorDataset(torch.rand(6, 4, 4, 3).permute(0, 3, 1, 2)),
        data.TensorDataset(torch.ones(1, 2).expand(6, 2), torch.empty(6, 0)),
        [torch.ones(100_000), torch.ones(100_000).double(), torch.ones(100_000).long()],
        [np.ones(3, "f4"), np.ones(3, "f8")],
        [np.array(1.5), np.array(2.5)],
        [torch.rand(100_000) for _ in range(4)],
    ],
)
def test_shortcuts_keep_pytorchs_values_types_and_layout(dataset):
    def facts(batch):
        parts = batch if isinstance(batch, list) else [batch]
        return [(t.tolist(), t.dtype, t.shape, t.numel() and t.stride(), t.requires_grad) for t in parts]

    assert list(map(facts, DataLoader(dataset, 3))) == list(map(facts, data.DataLoader(dataset, 3)))


def test_a_collate_function_registered_for_tensors_is_used(monkeypatch):
    monkeypatch.setitem(data._utils.collate.default_collate_fn_map, torch.Tensor, lambda batch, **_: len(batch))
    assert list(DataLoader(tensors(3), 2)) == [[2] * 4, [1] * 4]
    assert list(DataLoader([np.ones(2)] * 3, 2, num_workers=1)) == [2, 1]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_data_pipes_are_sharded_and_shuffled_alike(options):
    from torch.utils.data.datapipes.iter import IterableWrapper

    both(lambda: {"dataset": IterableWrapper(range(11)).shuffle().sharding_filter(), "batch_size": 2, **options})


def test_spawned_workers_equal_pytorchs_forked_ones():
    arguments = {"dataset": Indexed(6), "batch_size": 2, "shuffle": True, "num_workers": 1}
    ours = transcript(DataLoader, {**arguments, "multiprocessing_context": "spawn"}, [None])
    assert same(ours, transcript(data.DataLoader, arguments, [None]))
