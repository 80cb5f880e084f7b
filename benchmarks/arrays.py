"""Shuffled batches of arrays in memory, beside PyTorch's loader and two loops written by hand.

Each run is whole epochs with the shuffle included. The hand loops draw a NumPy permutation and slice it. Ours is the
best of 0, 1 and 2 workers. Start-up and import are each timed in fresh processes.
"""

import compileall
import statistics
import subprocess
import sys

import numpy as np
import torch
from harness import fashion_mnist, figure, medians, rate, row

import batchline as bl


class HandLoop:
    def __init__(self, x, y, batch_size, take):
        self.x, self.y, self.batch_size, self.take = x, y, batch_size, take
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        x, y, size = self.x, self.y, self.batch_size
        order = self.rng.permutation(len(x))
        for start in range(0, len(x), size):
            rows = order[start : start + size]
            yield (x.take(rows, 0), y.take(rows, 0)) if self.take else (x[rows], y[rows])


def compare(work, x, y, batch_size):
    n = len(x)
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    runs = {w: rate(bl.DataLoader((x, y), batch_size, True, num_workers=w), n, 20) for w in (0, 1, 2)}
    runs["`x[rows]` loop"] = rate(HandLoop(x, y, batch_size, False), n, 10)
    runs["`x.take` loop"] = rate(HandLoop(x, y, batch_size, True), n, 10)
    runs["torch"] = rate(torch.utils.data.DataLoader(dataset, batch_size, shuffle=True), n)
    found = medians(runs)
    best = max((0, 1, 2), key=found.get)
    print({name: figure(value) for name, value in found.items()}, file=sys.stderr)
    for peer in ("torch", "`x[rows]` loop", "`x.take` loop"):
        ours = f"{figure(found[best])} samples/s, {best} workers"
        row(work, ours, f"{peer}: {figure(found[peer])}", found[best] / found[peer])


START = """
import time, numpy as np, batchline as bl
def peak(): return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
class Billion:
    def __len__(self): return 10**9
    def __getitem__(self, index): return index
bl.DataLoader
memory, start = peak(), time.perf_counter()
loader = bl.DataLoader(Billion(), 256, shuffle=True)
next(iter(loader))
resumed = bl.DataLoader(Billion(), 256, shuffle=True)
resumed.load_state_dict({**loader.state_dict(), "position": 9 * 10**8})
next(iter(resumed))
print(1000 * (time.perf_counter() - start), (peak() - memory) / 1024)
"""

IMPORT = """
import time, numpy
start = time.perf_counter()
import batchline
imported = time.perf_counter()
batchline.DataLoader
print(1000 * (imported - start), 1000 * (time.perf_counter() - start))
"""


def in_fresh_processes(code):
    compileall.compile_dir(bl.__path__[0], quiet=1)  # as an installation does
    outputs = [subprocess.check_output([sys.executable, "-c", code]).split() for _ in range(9)]
    return [figure(statistics.median(map(float, column))) for column in zip(*outputs, strict=True)]


if __name__ == "__main__":
    compare("Fashion-MNIST `uint8`, batch 256", *fashion_mnist(), 256)
    rng = np.random.default_rng(0)
    compare("200,000 × 32 `float32`, batch 1,024", rng.random((200_000, 32), "f"), rng.integers(0, 9, 200_000), 1024)
    ms, mb = in_fresh_processes(START)
    row("10⁹ samples: first batch, and a resume at 90 %", f"{ms} ms, {mb} MB")
    bare, full = in_fresh_processes(IMPORT)
    row("`import batchline` on top of NumPy", f"{bare} ms; {full} ms with `DataLoader`")
