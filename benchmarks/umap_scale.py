"""ParametricUMAP at ten times the rows: time, memory, and the cost of one step.

The larger set is Fashion-MNIST's 60,000 images and nine copies, moved by up to two pixels, in a memory-mapped `.npy`
file of `uint8`. Each size is fitted once with default settings in a fresh process. Memory is the most that the process
held beyond what it had before the fit, sampled every 10 ms, without the mapped file's pages, which the system can drop.
A step's time is the median over the judged stretches of the warm start, and of the edge stage. Linux only.
"""

import concurrent.futures
import itertools
import multiprocessing
import statistics
import tempfile
import threading
from pathlib import Path

import numpy as np
from harness import fashion_mnist, figure, row, seconds

SHIFTS = [*itertools.product((0, -1, 1), repeat=2), (2, 0)]


def private_megabytes():
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) / 1024


def fit(path, rows):
    from batchline.umap import ParametricUMAP

    x = np.load(path, mmap_mode="r")[:rows]
    ParametricUMAP(max_steps=20).fit(x[:5000])
    sizes, records, done = [private_megabytes()], [], threading.Event()

    def watch():
        while not done.wait(0.01):
            sizes.append(private_megabytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        took = seconds(lambda: ParametricUMAP(random_state=0).fit(x, callback=records.append))
    finally:
        done.set()
        watcher.join()
    steps = [1000 * (b.elapsed - a.elapsed) / (b.step - a.step) for a, b in itertools.pairwise(records)]
    warm, edges = statistics.median(steps), statistics.median(steps[-3:])
    row(
        f"UMAP, {rows:,} rows from a memory map: fit, memory, warm-start step, edge step",
        f"{figure(took)} s, {figure(max(sizes) - sizes[0])} MB, {warm:.1f} ms, {edges:.1f} ms",
    )


def main():
    images, _ = fashion_mnist()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "images.npy")
        np.save(path, np.concatenate([np.roll(images, shift, axis=(1, 2)) for shift in SHIFTS]))
        for rows in (len(images), len(images) * len(SHIFTS)):
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pool.submit(fit, path, rows).result()


if __name__ == "__main__":
    main()
