"""Adaptive workers beside the best fixed number, the cures that `stats()` names, and what its timings cost.

Samples that wait sleep for 4 ms, and those that compute run Python for about 0.3 ms. A fixed number is timed for a
second after its first batches, and "adaptive" for a second after its first four. In the rows on cures, the verdict is
printed to stderr, and whole runs are timed before and after doing what it says.

    python benchmarks/waiting.py [adaptive] [cures] [cost]
"""

import re
import sys
import time
import timeit
from functools import partial

import numpy as np
from harness import drain, fashion_mnist, figure, medians, rate, row, seconds

import batchline as bl
from batchline._context.timing import LONGEST_GAP_SECONDS, Probe
from batchline._loader.stats import Meter


def waits(value):
    time.sleep(0.004)
    return value


def computes(value):
    sum(i * i % 7 for i in range(3000))
    return value


class Samples:
    """Those in the second half of a long epoch may be of another kind."""

    def __init__(self, work, length=10**7, later=None, turn=0):
        self.work, self.length, self.later, self.turn = work, length, later, turn

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return (self.later if self.later and index >= self.turn else self.work)(index)


def steady(dataset, batch_size, workers, settle, skip, chosen):
    """Samples a second, once `skip` samples and then `settle` seconds have passed. `chosen` gets the workers."""
    with bl.DataLoader(
        dataset, batch_size, isinstance(dataset, tuple), num_workers=workers, persistent_workers=True
    ) as loader:
        batches = (batch for _ in range(10**9) for batch in loader)
        for _ in range(skip // batch_size + 1):
            next(batches)
        for span in (settle, 1.0):
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < span:
                next(batches)
                count += batch_size
        chosen.append(loader.stats().workers)
        return count / elapsed


def adaptive():
    changing = Samples(waits, later=computes, turn=8000)
    for work, dataset, like, batch_size, counts, skip in [
        ("samples that wait", Samples(waits), None, 8, (32, 64), 0),
        ("samples that compute", Samples(computes), None, 32, (2, 4), 0),
        ("ready arrays", fashion_mnist(), None, 256, (0, 1, 2), 0),
        ("samples that wait at first and then compute", changing, Samples(computes), 32, (2, 4), 8000),
    ]:
        chosen = []
        runs = {count: partial(steady, like or dataset, batch_size, count, 0.4, 0, []) for count in counts}
        runs["adaptive"] = partial(steady, dataset, batch_size, "adaptive", 4, skip, chosen)
        found = medians(runs, warm_up=False)
        best, workers = max(counts, key=found.get), " or ".join(map(str, sorted(set(chosen))))
        ours, peer = f"{figure(found['adaptive'])} samples/s, {workers} workers", f"{best}: {figure(found[best])}"
        row(f'`"adaptive"`, {work}', ours, f"a fixed {peer}", found["adaptive"] / found[best])


def cure(planted, named, make, apply, epochs=1, step=0.0):
    def run(loader):
        with loader:
            return seconds(lambda: drain(step and time.sleep(step) for _ in range(epochs) for _ in loader))

    before = run(loader := make())
    print(verdict := str(loader.stats()), end="\n\n", file=sys.stderr)
    assert named in verdict, planted
    count = (found := re.search(r"(?:num_workers|concurrency)=(\d+)", verdict)) and int(found[1])
    after = run(apply(count))
    row(f"the cure for {planted}", f"{figure(after)} s", f"before: {figure(before)} s", before / after)


def cures():
    def loader(data, size=8, **options):
        return bl.DataLoader(data, size, **options)

    slow_io, cheap, stream = Samples(waits, 1024), Samples(abs, 20_000), bl.Stream(range(400))
    stalls = Samples(lambda index: time.sleep(3 * (index == 12_345)) or index, 20_000)
    chain = {"transform": [abs, computes, float]}
    collate = {"collate_fn": lambda samples: np.array([computes(sample) for sample in samples])}
    cure("slow I/O", "It waits", lambda: loader(slow_io, num_workers=2), lambda n: loader(slow_io, num_workers=n))
    cure(
        "one slow sample",
        "index 12345",
        lambda: loader(stalls, 64, num_workers=2),
        lambda _: loader(cheap, 64, num_workers=2),
    )
    cure(
        "a slow step",
        "step computes",
        lambda: loader(range(5000), **chain),
        lambda n: loader(range(5000), num_workers=n, **chain),
    )
    cure(
        "a slow `collate_fn`",
        "Collation",
        lambda: loader(range(5000), **collate),
        lambda n: loader(range(5000), num_workers=n, **collate),
    )
    cure(
        "a slow `Stream.map`",
        "map(waits)",
        lambda: loader(stream.map(waits)),
        lambda n: loader(stream.map(waits, concurrency=n)),
    )
    short = {"data": Samples(abs, 64), "num_workers": 2}
    cure("short epochs", "persistent", lambda: loader(**short), lambda _: loader(**short, persistent_workers=True), 50)
    cure(
        "no cause: twice the workers",
        "not the bottleneck",
        lambda: loader(cheap, 100, num_workers=1),
        lambda _: loader(cheap, 100, num_workers=2),
        step=0.005,
    )


def cost():
    """Too small for a comparison of whole runs to show, so the timing code is timed alone, beside a whole batch."""
    meter, probe, clock = Meter(), Probe(), time.perf_counter

    def for_each_batch():
        started = clock()
        if started < 0:
            probe.begin()
        meter.pending.append((clock() - started, 0.0, 0.0, ()))
        meter.totals.elapsed_seconds += started
        if len(meter.pending) > 512:
            meter.add_up()

    each = min(timeit.repeat(for_each_batch, number=10_000, repeat=5)) / 10_000
    probing = min(timeit.repeat(lambda: probe.end(probe.begin()), number=200, repeat=5)) / 200 / LONGEST_GAP_SECONDS
    batch = 256 / medians({"": rate(bl.DataLoader(fashion_mnist(), 256, True), 60_000, 10)})[""]
    row("the timings' share of a batch of Fashion-MNIST arrays", f"{100 * (each / batch + probing):.1f} %")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (adaptive, cures, cost)}
    for name in sys.argv[1:] or parts:
        parts[name]()
