"""`batchline.torch.DataLoader` beside `torch.utils.data.DataLoader`, given the same dataset and arguments.

Each run is whole shuffled epochs, with the start of their workers, and the consumer does nothing with a batch. In
the training rows it trains a 784-128-10 network for an epoch after the same `torch.manual_seed`, and the two lists of
losses must be equal. Pass words to run only the rows that contain one of them.
"""

import io
import sys

import numpy as np
import torch
from harness import fashion_mnist, figure, medians, photos, rate, row, seconds
from PIL import Image
from torch.utils import data

from batchline.torch import DataLoader


class Large(data.Dataset):
    """Samples that cost nothing to make, so that what is measured is their way to the consumer."""

    def __init__(self, length):
        self.length, self.images = length, torch.rand(16, 3, 224, 224)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.images[index % 16], index


class Flipped(data.Dataset):
    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        return (image[:, ::-1] if np.random.rand() < 0.5 else image).astype(np.float32), int(self.labels[index])


class Photos(data.Dataset):
    def __init__(self, paths):
        self.files = [path.read_bytes() for path in paths]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.files[index])).convert("RGB").resize((224, 224))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).float().div(255), index


class Tokens(data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        worker = data.get_worker_info()
        for index in range(worker.id, self.length, worker.num_workers) if worker else range(self.length):
            yield {"tokens": torch.randint(50_000, (512,)), "id": index}


def wanted(work):
    return not sys.argv[1:] or any(word in work for word in sys.argv[1:])


def compare(work, dataset, samples, seed=None, epochs=1, **arguments):
    if wanted(work):
        arguments["shuffle"] = not isinstance(dataset, data.IterableDataset)
        loaders = {"ours": DataLoader(dataset, seed=seed, **arguments), "peer": data.DataLoader(dataset, **arguments)}
        rates = medians({name: rate(loader, samples, epochs) for name, loader in loaders.items()})
        ours, peer = f"{figure(rates['ours'])} samples/s", f"PyTorch {figure(rates['peer'])}"
        row(f"Drop-in, {work}", ours, peer, rates["ours"] / rates["peer"])


def train(kind, dataset, workers, losses):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    losses.clear()
    for images, labels in kind(dataset, 128, shuffle=True, num_workers=workers):
        loss = torch.nn.functional.cross_entropy(model(images / 255), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())


def compare_training(work, dataset, workers):
    if wanted(work):
        ours, peer = [], []
        took = medians(
            {
                "ours": lambda: seconds(lambda: train(DataLoader, dataset, workers, ours)),
                "peer": lambda: seconds(lambda: train(data.DataLoader, dataset, workers, peer)),
            },
            rounds=3,
        )
        assert ours == peer
        saved = f"{figure(took['ours'])} s ({1 - took['ours'] / took['peer']:.0%} saved), equal losses"
        row(f"Drop-in, {work}", saved, f"PyTorch {figure(took['peer'])} s", took["peer"] / took["ours"])


def main():
    images, labels = fashion_mnist()
    tensors = data.TensorDataset(torch.from_numpy(images), torch.from_numpy(labels))
    floats = data.TensorDataset(tensors.tensors[0].float(), tensors.tensors[1])
    part = data.random_split(tensors, [50_000, 10_000])[0]
    name = "`TensorDataset` of Fashion-MNIST"
    compare(f"{name}, batch 256", tensors, 60_000, batch_size=256)
    compare(f"{name}, batch 32", tensors, 60_000, batch_size=32)
    compare(f"{name} as `float32`, batch 256", floats, 60_000, batch_size=256)
    compare(f"{name}, batch 256, 2 workers", tensors, 60_000, batch_size=256, num_workers=2)
    compare(f"{name}, batch 256, with `seed=`", tensors, 60_000, seed=0, batch_size=256)
    compare(f"`Subset` of a {name}, batch 256", part, 50_000, batch_size=256)

    compare("3 × 224 × 224 `float32`, batch 64, 2 workers", Large(2560), 2560, batch_size=64, num_workers=2)
    compare("3 × 224 × 224 `float32`, batch 64, no workers", Large(1280), 1280, batch_size=64)
    for workers, count in [(0, "no"), (2, "2")]:
        flipped = Flipped(images[:20_000], labels)
        compare(
            f"flipped NumPy images, batch 128, {count} workers", flipped, 20_000, batch_size=128, num_workers=workers
        )
        stream = Tokens(10_000)
        compare(
            f"`IterableDataset` of tokens, batch 32, {count} workers",
            stream,
            10_000,
            batch_size=32,
            num_workers=workers,
        )
    words = [(f"word {n}", n) for n in range(5_000)]
    compare("a list of (text, label), batch 1, no workers", words, 5_000)
    compare("a list of (text, label), batch 1, 2 workers", words[:1_000], 1_000, num_workers=2)
    compare("a short epoch of 8 batches, no workers", words[:256], 256, epochs=300, batch_size=32)
    compare("a short epoch of 8 batches, 2 workers", words[:256], 256, batch_size=32, num_workers=2)
    compare("JPEGs decoded by Pillow, batch 16, 2 workers", Photos(photos()[:128]), 128, batch_size=16, num_workers=2)

    compare_training("training on Fashion-MNIST for an epoch, no workers", tensors, 0)
    compare_training("training on Fashion-MNIST for an epoch, 2 workers", tensors, 2)


if __name__ == "__main__":
    main()
