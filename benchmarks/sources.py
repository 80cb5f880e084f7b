"""BatchFiles, Tokens and Table beside Arrays on the same bytes, and Packed beside a plain list.

Speed is samples per second over whole shuffled epochs with no workers, the files being in the page cache. Each source
runs at one size and at ten times that size. Memory is the process's private memory (Linux only), which leaves out
the page cache.

    python benchmarks/sources.py [batch_files] [tokens] [table] [csv] [packed]
"""

import gc
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from harness import drain, fashion_mnist, figure, medians, rate, row, seconds

import batchline as bl

SCALES = (1, 10)
rng = np.random.default_rng(0)


def memory_mb(process="self", kind="Anonymous"):
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(kind)) / 1000


def opened(make):
    """A source, and what it took to open."""
    gc.collect()
    pa.default_memory_pool().release_unused()
    before, start = memory_mb(), time.perf_counter()
    source = make()
    took = time.perf_counter() - start
    return source, f"opens in {figure(took * 1000)} ms and {max(0, memory_mb() - before):.0f} MB"


def compare(work, make, arrays, batch_size):
    source, cost = opened(make)
    loaders = {
        name: bl.DataLoader(data, batch_size, True, seed=0) for name, data in (("ours", source), ("peer", arrays))
    }
    epochs = max(1, 2000 * batch_size // len(source))
    speed = medians({name: rate(loader, len(source), epochs) for name, loader in loaders.items()})
    ours, peer = f"{figure(speed['ours'])} /s; {cost}", f"Arrays: {figure(speed['peer'])} /s"
    row(f"{work}, batches of {batch_size}", ours, peer, speed["ours"] / speed["peer"])


def compare_batch_files(work, folder, x, y, per_file):
    for number, at in enumerate(range(0, len(x), per_file)):
        bl.write_batch_file(folder / f"batch_{number}.bin", x[at : at + per_file], y[at : at + per_file])
    compare(f"BatchFiles, {work} in {len(x) // per_file} files", lambda: bl.BatchFiles(folder), bl.Arrays(x, y), 256)


def batch_files(folder):
    images, labels = fashion_mnist()
    compare_batch_files("Fashion-MNIST", folder / "fashion", images.astype("f4"), labels.astype("f4"), 1000)
    for scale in SCALES:
        x = rng.random((500_000 * scale, 16), np.float32)
        compare_batch_files(f"{figure(len(x))} rows of 16", folder / str(scale), x, x[:, 0].copy(), 10_000)


def tokens(folder):
    """Tokens also widens to int64, so it writes four times the bytes that Arrays does."""
    for scale in SCALES:
        windows = rng.integers(0, 50_000, (25_000 * scale, 1024), np.uint16)
        path = folder / f"{scale}.bin"
        windows.tofile(path)
        work = f"Tokens, {figure(windows.size)} in windows of 1,024"
        compare(work, lambda path=path: bl.Tokens(path, 1024), bl.Arrays(windows), 64)


def table(folder):
    for scale in SCALES:
        columns = {f"c{i}": rng.random(200_000 * scale, np.float32) for i in range(16)}
        path = folder / f"{scale}.parquet"
        pyarrow.parquet.write_table(pa.table(columns), path, use_dictionary=False)
        work = f"Table, Parquet, {figure(200_000 * scale)} rows of 16 columns"
        compare(work, lambda path=path: bl.Table(path), bl.Arrays(**columns), 256)
        arrays, stacked = bl.Arrays(x=np.stack(list(columns.values()), axis=1)), {"x": list(columns)}
        compare(f"{work} stacked", lambda path=path, stacked=stacked: bl.Table(path, stacked), arrays, 256)


def csv(folder):
    for scale in SCALES:
        rows, path = 100_000 * scale, folder / f"{scale}.csv"
        columns = {f"c{i}": rng.random(rows).round(5) for i in range(8)} | {"label": rng.integers(10, size=rows)}
        pyarrow.csv.write_csv(pa.table(columns), path)
        runs = {"ours": bl.Table, "peer": pyarrow.csv.read_csv}
        took = medians({name: lambda f=f, path=path: seconds(lambda: f(path)) for name, f in runs.items()}, 3)
        ours, peer = f"{figure(took['ours'])} s", f"pyarrow.csv: {figure(took['peer'])} s"
        row(f"Table, opening a CSV file of {figure(rows)} rows of 9 columns", ours, peer, took["peer"] / took["ours"])


def worker_id(_samples):
    """Collates nothing, and tells which process made the batch."""
    return os.getpid()


def growth(paths):
    """What the largest of four forked workers has written to, after the first batches and after the last."""
    options = {"num_workers": 4, "backend": "processes", "multiprocessing_context": "fork", "persistent_workers": True}
    start = time.perf_counter()
    with bl.DataLoader(paths, 1024, True, seed=0, collate_fn=worker_id, **options) as loader:
        batches, workers = iter(loader), set()
        while len(workers) < 4:
            workers.add(next(batches))
        first = max(memory_mb(pid, "Private_Dirty") for pid in workers)
        drain(batches)
        last = max(memory_mb(pid, "Private_Dirty") for pid in workers)
    return f"{first:.0f} to {last:.0f} MB in {figure(time.perf_counter() - start)} s"


def packed(_folder):
    """A worker's memory at the start and the end of an epoch. The list is not run at ten times: it needs 8 GB."""
    for scale in SCALES:
        count = 2_000_000 * scale
        paths, cost = opened(lambda n=count: bl.Packed(f"/data/photos/train/{10**9 + i}.jpg" for i in range(n)))
        ours, peer = f"{growth(paths)}; {cost}", f"list: {growth(list(paths))}" if scale == 1 else ""
        row(f"Packed, {figure(count)} paths: memory of each of 4 workers over an epoch", ours, peer)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (batch_files, tokens, table, csv, packed)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
