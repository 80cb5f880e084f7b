"""Remote shards, from an HTTP server on loopback that runs in a process of its own.

Bytes: 256 shards of 200 to 600 small samples; each rank reads a shuffled epoch through its own cache of 48 shards.
Resume: one rank with an empty cache loads a state at 90 % of that epoch.
Photos: the JPEGs in $PHOTOS, repeated to 6,400 in 64 shards, cropped to 224 by two workers in batches of 64. The
server waits 50 ms before each answer, and the cache is empty in every round. A rate counts from the first batch on.
The server and the downloads take the same cores as the workers; with one worker, they have a core to themselves.
webdataset streams from the same server, with Pillow's draft mode and resize for the same crop.
"""

import contextlib
import io
import json
import tempfile
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset
from harness import figure, medians, photos, row
from PIL import Image
from web_server import serving, take_log

import batchline as bl

PHOTO_SHARDS, PHOTOS_EACH = 64, 100


def shards_sent(folder: Path) -> list[str]:
    return [name for name, _ in take_log(folder) if name.endswith(".tar")]


def write_small(folder: Path) -> None:
    """Every shard is the start of one archive, which is much quicker to write than 100,000 samples."""
    with bl.ShardWriter(folder / "whole%d.tar") as writer:
        for number in range(600):
            writer.write({"cls": number})
    whole = (folder / "whole0.tar").read_bytes()
    listed = []
    for number, count in enumerate(np.random.default_rng(0).integers(200, 600, 256).tolist()):
        (folder / f"small{number}.tar").write_bytes(whole[: 1024 * count] + bytes(1024))
        listed.append({"url": f"small{number}.tar", "nsamples": count})
    (folder / "small.json").write_text(json.dumps({"wids_version": 1, "shardlist": listed}))


@contextlib.contextmanager
def small_loader(url: str, **ranks: int) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as cache:
        shards = bl.Shards(f"{url}/small.json", ["__url__", "cls"], cache_dir=cache, cache_size=48 * 400 * 1024)
        yield bl.DataLoader(shards, 64, shuffle=True, seed=0, **ranks)


def bytes_fetched(folder: Path, url: str) -> None:
    data = sum(file.stat().st_size for file in folder.glob("small*.tar"))
    for world_size in (1, 4, 8):
        for rank in range(world_size):
            with small_loader(url, rank=rank, world_size=world_size) as loader:
                list(loader)
        fetched = sum((folder / name).stat().st_size for name in shards_sent(folder))
        work = (
            f"bytes fetched in an epoch of 256 shards, {world_size} rank{'s' * (world_size > 1)} with separate caches"
        )
        row(work, f"{figure(fetched / data)} × the data")


def resume(folder: Path, url: str) -> None:
    with small_loader(url) as loader:
        loader.load_state_dict(loader.state_dict() | {"position": loader.num_samples * 9 // 10})
        batches = iter(loader)
        then_open = set(next(batches)[0])
        at_first = shards_sent(folder)
        read = then_open.union(*(urls for urls, _ in batches))
        in_all = at_first + shards_sent(folder)
    found = f"{len(at_first)} shards before the first batch, of {len(then_open)} open"
    row("resume at 90 % of an epoch", f"{found}; {len(in_all)} to the end, of {len(read)} read")


def once_started(batches: Iterable[Any]) -> float:
    batches = iter(batches)
    next(batches)
    start = time.perf_counter()
    return sum(len(labels) for _, labels in batches) / (time.perf_counter() - start)


def pillow_crop(data: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(data))
    image.draft("RGB", (224, 224))
    side = min(image.size) * 7 // 8
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return np.array(image.convert("RGB").resize((224, 224), Image.BILINEAR, (left, top, left + side, top + side)))


def photo_rates(folder: Path, url: str) -> None:
    with bl.ShardWriter(folder / "photos-%02d.tar", max_count=PHOTOS_EACH) as writer:
        for path in islice(cycle(photos()), PHOTO_SHARDS * PHOTOS_EACH):
            writer.write({"jpg": path.read_bytes(), "cls": 0})

    def ours(place: object, workers: int = 2) -> float:
        with tempfile.TemporaryDirectory() as cache:
            shards = bl.Shards(f"{place}/photos-index.json", ("jpg", "cls"), cache_dir=cache)
            crop = bl.CenterCrop(224, 256)
            return once_started(bl.DataLoader(shards, 64, shuffle=True, num_workers=workers, transform=(crop, None)))

    def theirs() -> float:
        urls = [f"{url}/photos-{number:02d}.tar" for number in range(PHOTO_SHARDS // 2)]
        samples = webdataset.WebDataset(urls, shardshuffle=100).decode().to_tuple("jpg", "cls")
        batches = samples.map_tuple(pillow_crop, int).batched(64)
        return once_started(torch.utils.data.DataLoader(batches, None, num_workers=2))

    local, remote = medians({"local": partial(ours, folder), "remote": partial(ours, url)}, 3, False).values()
    peer = theirs()
    work = "photos at 50 ms a request, cold cache"
    row(work, f"{figure(remote)} photos/s", f"local files {figure(local)}", remote / local)
    row(work, f"{figure(remote)} photos/s", f"webdataset {figure(peer)}", remote / peer)
    local, remote = ours(folder, 1), ours(url, 1)
    row(f"{work}, one worker", f"{figure(remote)} photos/s", f"local files {figure(local)}", remote / local)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_small(root := Path(temporary))
        with serving(root) as address:
            bytes_fetched(root, address)
            resume(root, address)
        with serving(root, 0.05) as address:
            photo_rates(root, address)
