"""A stream of tar shards, beside the webdataset package.

Fashion-MNIST's 60,000 training images lie in 10 tars as npy + cls, in the page cache. Both sides shuffle the shards
and a buffer of 1,000 samples, decode, and make batches of 256; webdataset batches within its two workers.
The async rows count the items of a source that never has to wait, so they show only the cost of crossing threads.
"""

import asyncio
import tempfile
from pathlib import Path

import torch
import webdataset
from harness import fashion_mnist, figure, medians, rate, row, seconds

import batchline as bl

SAMPLES = 60_000


def write_shards(folder: Path) -> list[str]:
    with bl.ShardWriter(folder / "train-%02d.tar", max_count=6000) as writer:
        for image, label in zip(*fashion_mnist(), strict=True):
            writer.write({"npy": image, "cls": label})
    return sorted(map(str, folder.glob("*.tar")))


def samples(shards: bl.Stream) -> bl.Stream:
    return shards.read_tars().shuffle(1000).decode().to_tuple("npy", "cls")


def async_rate(make, count: int):
    async def drain() -> None:
        async for _ in make():
            pass

    return lambda: count / seconds(lambda: asyncio.run(drain()))


def beside_webdataset(paths: list[str]) -> None:
    shards = bl.Stream.shards(paths).shuffle(10)
    theirs = webdataset.WebDataset(paths, shardshuffle=10).shuffle(1000).decode().to_tuple("npy", "cls").batched(256)
    peer = medians({"": rate(torch.utils.data.DataLoader(theirs, None, num_workers=2), SAMPLES)}, 3, False)[""]
    runs = {
        "two workers, `split_by_worker()`": rate(
            bl.DataLoader(samples(shards.split_by_worker()), 256, num_workers=2), SAMPLES
        ),
        "two workers, read once": rate(bl.DataLoader(samples(shards), 256, num_workers=2), SAMPLES),
        "no workers": rate(bl.DataLoader(samples(shards), 256), SAMPLES),
        "`async for`": async_rate(lambda: bl.DataLoader(samples(shards), 256), SAMPLES),
    }
    for name, found in medians(runs).items():
        row(f"`Stream`, {name}", f"{figure(found)} samples/s", f"webdataset {figure(peer)}", found / peer)


def async_source(count: int = 10_000) -> None:
    async def numbers():
        for number in range(count):
            yield number

    runs = {
        "a `Stream`, item by item": async_rate(lambda: bl.Stream(numbers()).map(abs), count),
        "a loader, in batches of 256": async_rate(lambda: bl.DataLoader(numbers(), 256), count),
    }
    for name, found in medians(runs, 3).items():
        row(f"an async generator through {name}", f"{figure(found)} items/s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        beside_webdataset(write_shards(Path(temporary)))
    async_source()
