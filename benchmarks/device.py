"""How well the copy to a GPU hides behind the consumer's step. It prints nothing where there is no GPU.

Batches are 64 × 3 × 224 × 224 `float32` from four persistent process workers. The step is a chain of matrix products,
and ends by reading a loss. PyTorch's loader pins memory, and its batches are copied with `non_blocking=True`.
"""

import sys

import torch
from harness import figure, medians, row, seconds
from workers import Ready

import batchline as bl


def per_step(batches, weights):
    def train():
        for batch in batches:
            product = weights
            for _ in range(6):
                product = product @ weights
            (product[0, 0] + batch.to("cuda", non_blocking=True).sum()).item()

    return lambda: 1000 * seconds(train) / len(batches)


if __name__ == "__main__":
    if not torch.cuda.device_count():
        print("there is no GPU", file=sys.stderr)
        sys.exit()
    dataset, weights = Ready(6400), torch.eye(8192, dtype=torch.bfloat16, device="cuda")
    workers = {"num_workers": 4, "persistent_workers": True}
    loaders = {
        "ours": bl.DataLoader(dataset, 64, True, device="cuda", **workers),
        "torch": torch.utils.data.DataLoader(dataset, 64, True, pin_memory=True, **workers),
        "alone": [dataset.images.cuda()] * 100,
    }
    found = medians({name: per_step(batches, weights) for name, batches in loaders.items()})
    work = f"a step of {figure(found['alone'])} ms on an {torch.cuda.get_device_name()}, with its 38.5 MB batch"
    row(work, f"{figure(found['ours'])} ms", f"torch: {figure(found['torch'])}", found["torch"] / found["ours"])
