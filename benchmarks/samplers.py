"""The samplers: speed, memory, and how well `ShardSampler` mixes. Name parts to run only those.

weighted   Set-up and one epoch of batches of 256 indices through a loader, inline, on one thread. Ours gathers them
           from `np.arange(n)`. PyTorch's gets a dataset whose `__getitems__` hands the indices back, and no
           collation, so that it does nothing else. The median of three runs with replacement; otherwise one run.
tenfold    The same with 10⁸ weights, which takes about 4 GB.
others     Set-up and one epoch of indices, asked for about 32,768 at a time. One run.
simulated  A fresh process builds a `ShardSampler` and a loader, and asks for one rank's first indices. Memory is the
           growth of its peak resident size. No shard exists, and none is needed for planning.
mixing     1,280,000 samples in 1,000 equal classes, sorted by class and cut into shards. webdataset's order comes from
           its own `shuffle(1000)` stage, over shuffled shards that are split over the ranks, one reader on each. The
           figure is the mean number of distinct classes in the first 100 global batches.

Other memory figures are the peak that `tracemalloc` sees during set-up and the first batch, beyond the input.
"""

import itertools
import multiprocessing
import sys
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from harness import drain, figure, medians, row, seconds

import batchline as bl


class Indices:
    """A dataset whose samples are their own indices."""

    def __init__(self, n):
        self.n = n

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        return index

    def __getitems__(self, indices):
        return indices

    def __getbatch__(self, indices):
        return indices


def plan(sampler, count):
    """Ask for the first `count` positions."""
    at, step = (sampler.batches_at, 512) if hasattr(sampler, "batches_at") else (sampler.indices_at, 32_768)
    for start in range(0, count, step):
        at(np.arange(start, min(start + step, count)), 0)


def megabytes(make):
    tracemalloc.start()
    plan(make(), 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{figure(peak / 1e6)} MB"


def weighted_epoch(weights, replacement=True):
    sampler = bl.WeightedRandomSampler(weights, len(weights), replacement)
    drain(bl.DataLoader(np.arange(len(weights)), 256, sampler=sampler, seed=0))


def weighted():
    import torch.utils.data

    torch.set_num_threads(1)

    def theirs(weights, replacement):
        sampler = torch.utils.data.WeightedRandomSampler(weights, len(weights), replacement)
        drain(torch.utils.data.DataLoader(Indices(len(weights)), 256, sampler=sampler, collate_fn=lambda x: x))

    weights = np.random.default_rng(0).lognormal(0, 1, 10**7)
    for replacement in (True, False):
        epochs = {"ours": weighted_epoch, "theirs": theirs}
        runs = {name: partial(seconds, partial(run, weights, replacement)) for name, run in epochs.items()}
        took = medians(runs, rounds=3 if replacement else 1, warm_up=False)
        memory = megabytes(partial(bl.WeightedRandomSampler, weights, replacement=replacement))
        work = f"`WeightedRandomSampler`, 10⁷ weights, {'with' if replacement else 'without'} replacement"
        peer = f"PyTorch {figure(took['theirs'])} s"
        row(work, f"{figure(took['ours'])} s, {memory}", peer, took["theirs"] / took["ours"])


def tenfold():
    weights = np.random.default_rng(0).lognormal(0, 1, 10**8)
    took, memory = seconds(partial(weighted_epoch, weights)), megabytes(partial(bl.WeightedRandomSampler, weights))
    work = "`WeightedRandomSampler`, 10⁸ weights, with replacement"
    row(work, f"{figure(took)} s, {memory}", "PyTorch refuses more than 2²⁴")


def other_samplers(n):
    random = np.random.default_rng(0)
    lengths = np.ceil(random.lognormal(5, 0.7, n))
    return {
        "`StratifiedSampler`, 10 classes": partial(bl.StratifiedSampler, random.integers(0, 10, n)),
        "`StratifiedSampler`, 1,000 classes": partial(bl.StratifiedSampler, random.integers(0, 1000, n)),
        "`ImportanceSampler`": partial(bl.ImportanceSampler, random.normal(size=n)),
        "`MixSampler`, 4 parts": partial(bl.MixSampler, [n // 4] * 4, [0.5, 0.3, 0.15, 0.05]),
        "`ShardSampler`, shards of 1,000": partial(bl.ShardSampler, np.full(n // 1000, 1000)),
        "`BucketSampler`, batches of 64": partial(bl.BucketSampler, lengths, 64),
    }


def whole_epoch(make):
    sampler = make()
    plan(sampler, len(sampler))


def others():
    small, large = other_samplers(10**6), other_samplers(10**7)
    for work in small:
        makers = {"small": small[work], "large": large[work]}
        runs = {size: partial(seconds, partial(whole_epoch, make)) for size, make in makers.items()}
        took = medians(runs, rounds=1, warm_up=False)
        found = "; ".join(f"{figure(took[size])} s, {megabytes(make)}" for size, make in makers.items())
        row(f"{work}: 10⁶ samples; 10⁷", found)

    lengths = np.ceil(np.random.default_rng(0).lognormal(5, 0.7, 100_000))

    def waste(batches):
        return f"{figure(100 - 100 * lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in batches))} %"

    shuffled = waste(np.array_split(np.arange(len(lengths)), len(lengths) // 64))
    for limit, value in [("batch_size", 64), ("max_tokens", 16_384)]:
        sampler = bl.BucketSampler(lengths, **{limit: value})
        work = f"`BucketSampler({limit}={value})`, padding on 100,000 log-normal lengths"
        peer = f"shuffled batches of 64: {shuffled}"
        row(work, waste(sampler.batches_at(np.arange(len(sampler)), 0)), peer)


def peak_resident():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def first_batch(shards):
    before = peak_resident()
    counts = np.full(shards, 10_000)
    counts[::2] += (spread := np.arange(shards // 2) % 5000)
    counts[1::2] -= spread

    def work():
        sampler = bl.ShardSampler(counts)
        loader = bl.DataLoader(Indices(len(sampler)), 256, sampler=sampler, seed=0, rank=517, world_size=1024)
        assert len(set(next(iter(loader)))) == 256

    return seconds(work), peak_resident() - before


def simulated():
    for shards, size in [
        (10**6, "10¹⁰ samples, 10⁶ shards"),
        (10**7, "10¹¹ samples, 10⁷ shards"),
    ]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            took, grown = np.median(list(pool.map(first_batch, [shards] * 3)), axis=0)
        work = f"`ShardSampler`, one rank's first batch, simulated: {size}, 1,024 ranks"
        row(work, f"{figure(took)} s, {figure(grown / 1e6)} MB")


def mixing():
    import webdataset

    total, classes, batch_size, steps = 1_280_000, 1000, 256, 100

    def distinct(ranks):
        """`ranks` has the indices that each rank reads."""
        batches = np.hstack([np.reshape(indices, (steps, batch_size)) for indices in ranks])
        return np.mean([len(set(batch)) for batch in batches // (total // classes)])

    def ours(sampler, world_size):
        loader = partial(bl.DataLoader, np.arange(total), batch_size, sampler=sampler, seed=0, world_size=world_size)
        return distinct([list(itertools.islice(loader(rank=rank), steps)) for rank in range(world_size)])

    def buffered(shards, size, rank):
        samples = (index for shard in shards for index in range(shard * size, (shard + 1) * size))
        return list(itertools.islice(webdataset.shuffle(1000, seed=rank)(samples), steps * batch_size))

    for size, world_size in itertools.product((1250, 10_000), (1, 8)):
        counts, shards = np.full(total // size, size), np.random.default_rng(0).permutation(total // size)
        default, wide = (ours(bl.ShardSampler(counts, lanes), world_size) for lanes in (None, 128))
        peer = distinct([buffered(shards[rank::world_size], size, rank) for rank in range(world_size)])
        full = ours(bl.RandomSampler(total), world_size)
        row(
            f"`ShardSampler`, classes in a global batch of {world_size} × 256, class-sorted shards of {size:,}",
            f"{figure(default)}; {figure(wide)} with `lanes=128`",
            f"webdataset's buffer of 1,000: {figure(peer)}; a full shuffle: {figure(full)}",
            default / peer,
        )


if __name__ == "__main__":
    for part in (weighted, tenfold, others, simulated, mixing):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
