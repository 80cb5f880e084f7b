"""Local tar shards, beside the webdataset package.

Fashion-MNIST's 60,000 training images lie in 10 tars as npy + cls, in the page cache. An epoch is shuffled, decoded
and in batches of 256; webdataset shuffles its shards and a buffer of 1,000, and batches within its two workers.
The first index is timed with an empty cache folder, up to a usable `Shards`, beside `tarfile` listing the same files.
"""

import tarfile
import tempfile
from pathlib import Path

import torch
import webdataset
from harness import fashion_mnist, figure, medians, rate, row, seconds

import batchline as bl

FIELDS = ("npy", "cls")


def write_shards(folder: Path) -> list[str]:
    with bl.ShardWriter(folder / "train-%02d.tar", max_count=6000) as writer:
        for image, label in zip(*fashion_mnist(), strict=True):
            writer.write({"npy": image, "cls": label})
    return sorted(map(str, folder.glob("*.tar")))


def epochs(paths: list[str], cache: Path) -> None:
    shards = bl.Shards(paths, FIELDS, cache_dir=cache)
    theirs = webdataset.WebDataset(paths, shardshuffle=10).shuffle(1000).decode().to_tuple(*FIELDS).batched(256)
    peer = medians({"": rate(torch.utils.data.DataLoader(theirs, None, num_workers=2), len(shards))}, 3, False)[""]
    ours = {
        "no workers": bl.DataLoader(shards, 256, shuffle=True),
        "two workers": bl.DataLoader(shards, 256, shuffle=True, num_workers=2),
        "two workers, sample by sample through a transform": bl.DataLoader(
            shards, 256, shuffle=True, num_workers=2, transform=lambda sample: sample
        ),
        "two persistent workers, through a transform": bl.DataLoader(
            shards, 256, shuffle=True, num_workers=2, transform=lambda sample: sample, persistent_workers=True
        ),
    }
    runs = {name: rate(loader, len(shards), 5) for name, loader in ours.items()}
    for name, found in medians(runs).items():
        row(f"`Shards`, {name}", f"{figure(found)} samples/s", f"webdataset {figure(peer)}", found / peer)


def index(paths: list[str], folder: Path) -> None:
    def first_index() -> float:
        return seconds(lambda: bl.Shards(paths, cache_dir=tempfile.mkdtemp(dir=folder)))

    def listing() -> None:
        for path in paths:
            with tarfile.open(path) as archive:
                archive.getmembers()

    members = len(bl.Shards(paths, cache_dir=folder / "kept")) * len(FIELDS)
    ours = medians(
        {"first": first_index, "again": lambda: seconds(lambda: bl.Shards(paths, cache_dir=folder / "kept"))}
    )
    peer = medians({"": lambda: seconds(listing)}, 3, False)[""]
    first, again = (f"{figure(1000 * value)} ms" for value in ours.values())
    row("the first index of 10 tars", first, f"`tarfile` {figure(1000 * peer)} ms", peer / ours["first"])
    row("opening them again", again)
    size = sum(file.stat().st_size for file in (folder / "kept").rglob("*.idx"))
    row("size of the index", f"{figure(size / members)} bytes a sample and field")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        written = write_shards(Path(temporary))
        index(written, Path(temporary))
        epochs(written, Path(temporary) / "kept")
