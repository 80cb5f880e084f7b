"""Small datasets that several test files use, and that spawned workers can import."""

import random
import sys

import numpy as np

import batchline as bl


class Calls:
    """Sample i is `function(i)`."""

    def __init__(self, length, function):
        self.length, self.function = length, function

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class Noisy:
    """Draws from every source of randomness, and reports what the loader has told it."""

    def __init__(self, length=11, with_torch=False):
        self.length, self.with_torch, self.told_epoch = length, with_torch, None

    def __len__(self):
        return self.length

    def seed(self, n):
        assert 0 <= n < 2**32
        self.own = np.random.default_rng(n)

    def set_epoch(self, epoch):
        self.told_epoch = epoch

    def __getitem__(self, index):
        draws = [bl.rng().random(), bl.rng().random(), random.random(), np.random.randn(), self.own.random()]
        if self.with_torch:
            import torch

            draws.append(torch.rand((), dtype=torch.float64).item())
        return {"index": index, "draws": draws, "epochs": [bl.epoch(), self.told_epoch]}


def fails_at(bad, error=KeyError):
    def load(index):
        if index in bad:
            raise error(f"bad {index}")
        return index

    return load


def flat(batches):
    return [value for batch in batches for value in np.asarray(batch).tolist()]


on_linux = sys.platform == "linux"
