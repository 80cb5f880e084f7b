"""Shuffled rows of compressed HDF5 and Zarr arrays, and of a sparse matrix on disk.

Unless a row says otherwise, each of our rounds opens the arrays with an empty cache. PyTorch's loader reads
one row at a time through h5py or zarr, and is timed on 4,096 random rows with the better of 0 and 2 workers.

The sparse matrices have 20,000 columns, 5 % of them counts, in annbatch's own layout. The one of 20,000 rows can be
open all at once, and the one of 80,000 cannot. annbatch holds 16,384 rows, which it reads in blocks of 512 (its
default) or of 64. It needs Python 3.12, so it takes its turns in the interpreter that ANNBATCH_PYTHON names, which has
annbatch and zarrs. Both give dense batches.

Memory is the peak proportional set size of a fresh process and its two workers, and its anonymous part: the rest is
mapped files, chiefly decoded chunks, which the system can drop. Linux only.

    python benchmarks/stored_arrays.py [dense] [sparse] [memory]
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
from harness import drain, fashion_mnist, figure, medians, rate, row, seconds

BATCH = 256
GENES = 20_000


def cold_rate(open_data, **options):
    import batchline as bl

    def run():
        with tempfile.TemporaryDirectory() as os.environ["BATCHLINE_CACHE"]:
            start = time.perf_counter()
            drain(bl.DataLoader(data := open_data(), BATCH, shuffle=True, **options))
            return len(data) / (time.perf_counter() - start)

    return run


def classes_in_a_batch(batches, length, classes=10):
    """Were the rows sorted by class."""
    return np.mean([len(set(np.asarray(rows) * classes // length)) for rows in batches if len(rows) == BATCH])


def our_mixing(data, classes):
    import batchline as bl

    loaders = [bl.DataLoader(data, BATCH, shuffle=True, seed=seed) for seed in range(3)]
    return classes_in_a_batch([each.indices(n, 0) for each in loaders for n in range(len(each))], len(data), classes)


class RowByRow:
    """Opens its file in the process that reads it, as PyTorch's users must."""

    def __init__(self, open_group, length):
        self.open_group, self.length, self.opened = open_group, length, {}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if os.getpid() not in self.opened:
            self.opened[os.getpid()] = (group := self.open_group())["x"], group["y"][:]
        x, y = self.opened[os.getpid()]
        return x[index], y[index]


def dense(folder):
    import h5py
    import torch
    import zarr

    import batchline as bl

    x, y = fashion_mnist()
    with h5py.File(folder / "a.h5", "w") as file:
        for name, values in ("x", x), ("y", y):
            file.create_dataset(name, data=values, chunks=(128, *values.shape[1:]), compression="gzip")
    for name, values in ("x", x), ("y", y):
        zarr.open_group(folder / "a.zarr").create_array(name, data=values, chunks=(128, *values.shape[1:]))
    for kind, path, opener in ("gzip HDF5", folder / "a.h5", h5py.File), ("Zarr", folder / "a.zarr", zarr.open):

        def peer(workers, path=path, opener=opener):
            data = RowByRow(lambda: opener(path, mode="r"), len(x))
            sampler = torch.utils.data.RandomSampler(data, num_samples=4096)
            loader = torch.utils.data.DataLoader(data, BATCH, sampler=sampler, num_workers=workers)
            return 4096 / seconds(lambda: drain(loader))

        runs = {"ours": cold_rate(lambda path=path: bl.Arrays(path / "x", path / "y"))}
        rates = medians(runs | {0: lambda: peer(0), 2: lambda: peer(2)})
        ours, best = rates["ours"], max(rates[0], rates[2])
        work = f"Fashion-MNIST, {kind} in chunks of 128 rows, batch {BATCH}"
        row(work, f"{figure(ours)} rows/s", f"torch: {figure(best)}", ours / best)
    mixing = our_mixing(bl.Arrays(folder / "a.h5/x", folder / "a.h5/y"), 10)
    row("classes in a batch, if those rows are sorted by class", figure(mixing), "a full shuffle: 10")


def write_cells(path, cells):
    import zarr

    rng, each = np.random.default_rng(0), GENES // 20
    group = zarr.open_group(path)
    group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": [cells, GENES]})
    some = {
        "data": rng.geometric(0.5, 4000 * each).astype(np.float32),
        "indices": (np.arange(each) * 20 + rng.integers(20, size=(4000, each))).astype(np.int32).ravel(),
    }
    members = {name: np.resize(values, cells * each) for name, values in some.items()}
    blosc = zarr.codecs.BloscCodec(cname="lz4", clevel=3, shuffle="shuffle")
    for name, values in (members | {"indptr": np.arange(cells + 1, dtype=np.int32) * each}).items():
        group.create_array(name, data=values, chunks=(64 * each,), shards=(8192 * each,), compressors=blosc)


def sparse(folder):
    if not (python := os.environ.get("ANNBATCH_PYTHON")):
        sys.exit("set ANNBATCH_PYTHON to a Python that has annbatch and zarrs")
    command = [python, __file__, "--annbatch"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        for cells in (20_000, 80_000):
            write_cells(path := str(folder / f"{cells}.zarr"), cells)
            beside_annbatch(peer, path, cells)


def beside_annbatch(peer, path, cells):
    import batchline as bl

    mixing = {"ours": our_mixing(bl.Arrays(path), 100)}

    def theirs(block):
        print(json.dumps([path, block]), file=peer.stdin, flush=True)
        speed, mixing[block] = json.loads(peer.stdout.readline())
        return speed

    ours = cold_rate(lambda: bl.Arrays(path), num_workers=2)
    with tempfile.TemporaryDirectory() as os.environ["BATCHLINE_CACHE"]:
        again = rate(bl.DataLoader(bl.Arrays(path), BATCH, shuffle=True, num_workers=2), cells)
        rates = medians({"ours": ours, "again": again, 512: lambda: theirs(512), 64: lambda: theirs(64)})
    for block in (512, 64):
        row(
            f"{cells:,} sparse rows from Zarr, batch {BATCH}; classes in a batch, of 100 sorted ones",
            f"{figure(rates['ours'])} rows/s; {mixing['ours']:.0f}",
            f"annbatch, blocks of {block}: {figure(rates[block])}; {mixing[block]:.0f}",
            rates["ours"] / rates[block],
        )
    best = max(rates[512], rates[64])
    work = "the same in a later epoch, whose chunks are in the cache"
    row(work, f"{figure(rates['again'])} rows/s", f"annbatch: {figure(best)}", rates["again"] / best)


def serve_annbatch():
    import annbatch
    import anndata
    import zarr

    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    for path, size in map(json.loads, sys.stdin):
        start, batches = time.perf_counter(), []
        options = {"chunk_size": size, "preload_nchunks": 32 * 512 // size, "return_index": True, "to": None}
        loader = annbatch.Loader(batch_size=BATCH, shuffle=True, preload_to_gpu=False, **options)
        for batch in loader.add_dataset(anndata.io.sparse_dataset(zarr.open(path, mode="r"))):
            batch["X"].toarray()
            batches.append(batch["index"])
        took, cells = time.perf_counter() - start, sum(map(len, batches))
        print(json.dumps([cells / took, classes_in_a_batch(batches, cells, 100)]), flush=True)


def megabytes(process):
    """The proportional set size of a process and its children, and its anonymous part."""
    texts = [Path(f"/proc/{each.pid}/smaps_rollup").read_text() for each in (process, *process.children(True))]
    return [sum(map(int, re.findall(rf"^{key}: *(\d+)", "".join(texts), re.M))) / 1024 for key in ("Pss", "Pss_Anon")]


def memory(folder):
    import h5py
    import psutil

    chunk, peaks = zlib.compress(np.repeat(fashion_mnist()[0][:4], 32, axis=0).tobytes()), []
    for rows in (400_000, 4_000_000):
        with h5py.File(path := folder / f"{rows}.h5", "w") as file:
            dataset = file.create_dataset("x", (rows, 28, 28), "u1", chunks=(128, 28, 28), compression="gzip")
            for start in range(0, rows, 128):
                dataset.id.write_direct_chunk((start, 0, 0), chunk)
        code = f"""import batchline as bl
for _ in bl.DataLoader(bl.Arrays("{path}/x"), {BATCH}, True, num_workers=2, backend="processes"): pass"""
        child = psutil.Popen([sys.executable, "-c", code], env=os.environ | {"BATCHLINE_CACHE": str(folder / "cache")})
        samples = []
        while child.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):  # a worker has just ended
                samples.append(megabytes(child))
            time.sleep(0.1)
        assert child.returncode == 0
        peaks.append(np.max(samples, axis=0))
    for name, (small, large) in zip(("peak memory", "its anonymous part"), np.transpose(peaks), strict=True):
        row(f"{name}, on 400,000 rows of HDF5 and on 4,000,000", f"{small:.0f} MB and {large:.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--annbatch"]:
        sys.exit(serve_annbatch())
    parts = {part.__name__: part for part in (dense, sparse, memory)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))
