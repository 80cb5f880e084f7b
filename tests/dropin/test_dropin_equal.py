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
