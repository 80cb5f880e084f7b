"""Python datasets on two process workers, batch 64, beside the better of PyTorch's 0 and 2 workers.

Each run is one shuffled epoch with the workers' start and end included, and the consumer reads one value in each
batch. Memory is the proportional set size of the whole process tree, taken in the middle of each epoch.
"""

import multiprocessing
import sys
import time
from functools import partial

import numpy as np
import psutil
import torch
from harness import fashion_mnist, figure, medians, row, seconds

import batchline as bl


class Ready(torch.utils.data.Dataset):
    def __init__(self, length):
        self.length, self.images = length, torch.rand(64, 3, 224, 224)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.images[index % 64]


class Small(Ready):
    def __init__(self, length, kind=np.asarray):
        self.length, self.images = length, kind(fashion_mnist()[0][:length].astype(np.float32))

    def __getitem__(self, index):
        return {"image": self.images[index % 60_000], "label": index % 10}


class PurePython(Ready):
    def __init__(self, length):
        self.length = length

    def __getitem__(self, index):
        return torch.tensor(sum(i * i % 7 for i in range(index % 7, 4000)))


def epoch_rate(loader):
    def read():
        for batch in loader:
            (batch["image"] if isinstance(batch, dict) else batch).view(-1)[-1].item()

    return lambda: len(loader.dataset) / seconds(read)


def bare_forks(dataset):
    def load(indices):
        for start in range(0, len(indices), 64):
            bl.collate([dataset[index] for index in indices[start : start + 64]])

    def run():
        halves = np.random.default_rng().permutation(len(dataset)).reshape(2, -1).tolist()
        forks = [multiprocessing.get_context("fork").Process(target=load, args=(half,)) for half in halves]
        for fork in forks:
            fork.start()
        for fork in forks:
            fork.join()

    return lambda: len(dataset) / seconds(run)


def compare(work, dataset, workers=2, instead=None):
    with bl.DataLoader(dataset, 64, True, num_workers=workers, output="torch") as ours:
        theirs = partial(torch.utils.data.DataLoader, dataset, 64, True)
        runs = {0: epoch_rate(theirs()), 2: epoch_rate(theirs(num_workers=2))}
        found = medians({"ours": instead or epoch_rate(ours), **runs})
    print({name: figure(value) for name, value in found.items()}, file=sys.stderr)
    best = max((0, 2), key=found.get)
    peer = f"torch, {best} workers: {figure(found[best])}"
    row(work, f"{figure(found['ours'])} samples/s", peer, found["ours"] / found[best])


def first_batch(kind, dataset):
    def run():
        start = time.perf_counter()
        batches = iter(kind(dataset, 64, True, num_workers=2))
        next(batches)
        return 1000 * (time.perf_counter() - start)

    return run


def memory_by_epoch(dataset, **arguments):
    me, found = psutil.Process(), []
    with bl.DataLoader(dataset, 64, True, num_workers=2, **arguments) as loader:
        for _ in range(20):
            for step, _batch in enumerate(loader):
                if step == len(loader) // 2:
                    time.sleep(0.1)  # for the window to fill
                    found.append(sum(p.memory_full_info().pss for p in (me, *me.children(recursive=True))) / 1e6)
    return f"{figure(max(found[1:5]))} MB in epochs 2 to 5, {figure(max(found[-4:]))} MB in 17 to 20"


if __name__ == "__main__":
    compare("ready 3 × 224 × 224 `float32` tensors", Ready(3200))
    compare("the same, in an epoch ten times as long", Ready(32_000))
    compare("dicts of a 28 × 28 `float32` array and a label", Small(60_000))
    compare("the same, in an epoch ten times as long", Small(600_000))
    compare("the same, ours with no workers", Small(60_000), workers=0)
    tensors = Small(60_000, torch.from_numpy)
    compare("dicts of a 28 × 28 `float32` tensor and a label", tensors)
    compare("the same, in an epoch ten times as long", Small(600_000, torch.from_numpy))
    compare("the same, ours with no workers", tensors, workers=0)
    compare("the same, the limit: two forks that collate and hand nothing over", tensors, instead=bare_forks(tensors))
    compare("samples that spend their time in Python", PurePython(3200))
    small = Small(6400)
    found = medians(
        {"ours": first_batch(bl.DataLoader, small), "torch": first_batch(torch.utils.data.DataLoader, small)}
    )
    peer = f"torch: {figure(found['torch'])}"
    row("first batch from two new workers", f"{figure(found['ours'])} ms", peer, found["torch"] / found["ours"])
    row("memory over 20 epochs", memory_by_epoch(Ready(1024)))
    row("the same, persistent workers", memory_by_epoch(Ready(1024), persistent_workers=True))
