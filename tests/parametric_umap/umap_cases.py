"""Small data and quick models for the UMAP tests."""

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from batchline.umap import ParametricUMAP


@pytest.fixture(autouse=True)
def one_thread():
    """Tests run side by side, and PyTorch's threads are very slow when they share cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def blobs(n=200, width=12, seed=0):
    """Four clusters, whose centres do not depend on the seed, and their labels."""
    labels = np.arange(n) % 4
    centers = 5 * np.random.default_rng(99).standard_normal((4, width))
    return (centers[labels] + np.random.default_rng(seed).standard_normal((n, width))).astype(np.float32), labels


def quick(**changes):
    return ParametricUMAP(**{"hidden_sizes": (24, 24), "max_steps": 20, "batch_size": 32, "random_state": 0} | changes)


def accuracy(model, labels, new, new_labels):
    return KNeighborsClassifier(5).fit(model.embedding_, labels).score(model.transform(new), new_labels)


def image_encoder():
    """For rows of shape (1, 3, 4)."""
    nn = torch.nn
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Conv2d(1, 8, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(48, 2)
        )
