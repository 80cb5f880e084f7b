"""JPEG to batch: the photos in $PHOTOS, shuffled, from tar shards, random resized crop to 224 with flip, batch 50.

Every loader has two workers and gives `uint8` batches; the shards are in the page cache. On a larger machine, run it
under `taskset -c 0,1`. PyTorch's loader gets persistent workers and a ready index of the shards, and is timed both
with Pillow and with torchvision's own decoder on tensors. DALI decodes only the crop's region, as batchline does.
A peer that is not installed (mlx-data, nvidia-dali-cuda120) is left out.
"""

import io
import os
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torchvision
from harness import drain, figure, installed, medians, photos, rate, row, seconds
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

import batchline as bl

BATCH, WORKERS, SIZE = 50, 2, 224


def write_shards(files, folder):
    with bl.ShardWriter(f"{folder}/photos-%06d.tar", max_count=250) as writer:
        for i, file in enumerate(files):
            writer.write({"__key__": f"{i:07d}", "jpg": file.read_bytes(), "cls": i % 1000})
    return sorted(map(str, Path(folder).glob("*.tar")))


def members(shard):
    """Each sample's two members, by field."""
    samples = {}
    with tarfile.open(shard) as tar:
        for member in tar:
            key, field = member.name.split(".")
            samples.setdefault(key, {})[field] = member
    return list(samples.values())


class TarPhotos(torch.utils.data.Dataset):
    def __init__(self, shards, load):
        self.samples = [(fd, sample) for s in shards for fd in [os.open(s, os.O_RDONLY)] for sample in members(s)]
        self.load = load

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        fd, sample = self.samples[index]
        image, label = (os.pread(fd, sample[field].size, sample[field].offset_data) for field in ("jpg", "cls"))
        return self.load(image), int(label)


def with_torch(shards, load):
    dataset = TarPhotos(shards, load)
    options = {"num_workers": WORKERS, "persistent_workers": True, "multiprocessing_context": "fork"}
    return rate(torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, **options), len(dataset))


def with_pillow(shards):
    chain = transforms.Compose(
        [transforms.RandomResizedCrop(SIZE), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    )
    return with_torch(shards, lambda data: chain(Image.open(io.BytesIO(data)).convert("RGB")))


def with_tensors(shards):
    chain = v2.Compose([v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()])

    def load(data):
        return chain(torchvision.io.decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8), "RGB"))

    return with_torch(shards, load)


def with_mlx(shards):
    import mlx.data

    samples = [{"tar": s.encode(), "file": m["jpg"].name.encode(), "label": 0} for s in shards for m in members(s)]
    stream = (
        mlx.data.buffer_from_vector(samples)
        .shuffle()
        .read_from_tar("tar", "file", "image", from_key=True)
        .load_image("image", from_memory=True)
        .image_random_area_crop("image", (0.08, 1.0), (3 / 4, 4 / 3))
        .image_resize("image", SIZE, SIZE)
        .image_random_h_flip("image", 0.5)
        .batch(BATCH)
        .ordered_prefetch(2 * WORKERS, WORKERS)
    )
    return lambda: len(samples) / seconds(lambda: (stream.reset(), drain(stream)))


def with_dali(shards, count):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=WORKERS, device_id=None)
    def pipeline():
        data, labels = fn.readers.webdataset(paths=shards, ext=["jpg", "cls"], random_shuffle=True, initial_fill=250)
        images = fn.decoders.image_random_crop(data, output_type=types.RGB, random_area=[0.08, 1.0])
        return fn.flip(fn.resize(images, size=[SIZE, SIZE]), horizontal=fn.random.coin_flip()), labels

    pipe, steps = pipeline(), count // BATCH

    def run():
        # It never stops working ahead: use up what it has ready, and afterwards let it come to rest.
        drain(pipe.run() for _ in range(3))
        spent = seconds(lambda: drain(pipe.run() for _ in range(steps)))
        time.sleep(0.3)
        return steps * BATCH / spent

    return run


def with_batchline(dataset, crop):
    loader = bl.DataLoader(dataset, BATCH, shuffle=True, seed=0, num_workers=WORKERS, transform=(crop, None))
    images, _ = next(iter(loader))
    assert images.shape == (BATCH, SIZE, SIZE, 3) and images.dtype == np.uint8
    return rate(loader, len(dataset), epochs=2)


def main(folder):
    files = photos()
    shards = write_shards(files, folder)
    dataset = bl.Shards(shards, fields=("jpg", "cls"), cache_dir=f"{folder}/cache")
    peers = {
        "PyTorch with Pillow": with_pillow(shards),
        "PyTorch with torchvision's decoder": with_tensors(shards),
    }
    if installed("mlx.data"):
        peers["mlx-data"] = with_mlx(shards)
    if installed("nvidia.dali"):
        peers["DALI on the CPU"] = with_dali(shards, len(files))
    rates = medians(
        peers
        | {"random": with_batchline(dataset, bl.RandomResizedCrop(SIZE, flip=True))}
        | {"center": with_batchline(dataset, bl.CenterCrop(SIZE, resize=256))}
    )
    for name in peers:
        ours, theirs = f"{figure(rates['random'])} images/s", f"{name}: {figure(rates[name])} images/s"
        row("JPEGs from tar shards, random resized crop", ours, theirs, rates["random"] / rates[name])
    row("JPEGs from tar shards, resize and centre crop", f"{figure(rates['center'])} images/s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
