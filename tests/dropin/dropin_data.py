"""Datasets for the drop-in's tests."""

import collections
import random

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

Pair = collections.namedtuple("Pair", "left right")


def noise():
    """One draw from each global generator."""
    return [random.random(), float(np.random.rand()), torch.rand(()).item()]


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


SHAPES = {
    "tuple": lambda i: (torch.rand(3) + i, i),
    "arrays": lambda i: (np.random.rand(2, 3).astype("f4"), np.int16(i), np.arange(6).reshape(2, 3).T * i),
    "dict": lambda i: {"i": i, "noise": noise(), "name": f"n{i}", "flag": i % 2 == 0, "raw": b"x" * i},
    "nested": lambda i: Pair(collections.OrderedDict(z=np.complex64(i) * np.ones(2, "c8")), [random.random(), (i,)]),
    "large": lambda i: torch.rand(5000).bfloat16(),
    "worker": lambda i: (i, *((w.id, w.num_workers, w.seed, torch.initial_seed()) if (w := get_worker_info()) else ())),
}


class Indexed:
    def __init__(self, n, shape="dict"):
        self.n, self.shape = n, shape

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        return SHAPES[self.shape](index)


class Batched(Indexed):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class Streamed(IterableDataset):
    """Shuffles itself, and gives later workers shorter shares."""

    def __init__(self, n, shape="dict"):
        self.n, self.shape = n, shape

    def __iter__(self):
        worker = get_worker_info()
        share = list(range(self.n))[worker.id :: 1 + 2 * worker.id] if worker else list(range(self.n))
        random.shuffle(share)
        return map(SHAPES[self.shape], share)


class LazySampler:
    """Draws from the global generator as it goes, so it shows when the loader reads it."""

    def __init__(self, n):
        self.n = n

    def __len__(self):
        return self.n

    def __iter__(self):
        torch.rand(1)
        return (int(torch.randint(self.n, ())) for _ in range(self.n))


def indices(batches):
    return [batch["i"].tolist() for batch in batches]
