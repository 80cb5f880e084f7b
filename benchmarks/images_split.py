"""Where one thread's time goes in a random resized crop to 224 with flip, over the photos in $PHOTOS, from memory.

The native code reads a clock between its stages. "Python" is choosing the boxes.
Beside Pillow on the same boxes: the photos, the path for CPUs without AVX2 or Neon, progressive and large JPEGs.
"""

import io

import numpy as np
from harness import ROUNDS, figure, medians, photos, row, seconds
from PIL import Image

import batchline as bl
from batchline._context.running import keyed
from batchline._native.image import render

STAGES = ("headers and tables", "entropy decoding", "inverse DCT", "upsampling and colour", "resize and flip", "Python")
BATCH = 50
crop = bl.RandomResizedCrop(224, flip=True)
out = np.zeros((BATCH, 224, 224, 3), np.uint8)


def plan(files):
    with keyed(0):
        return [crop._job(data) for data in files]


def run(jobs, **options):
    batches = [jobs[start : start + BATCH] for start in range(0, len(jobs), BATCH)]
    return np.sum([render(batch, out[: len(batch)], **options) for batch in batches], axis=0)


def with_pillow(jobs):
    for data, y, x, _ in jobs:
        image = Image.open(io.BytesIO(data)).convert("RGB")
        box = (x.start, y.start, x.start + x.length, y.start + y.length)
        image.crop(box).resize((224, 224), Image.Resampling.BILINEAR)


def compare(name, files, **options):
    jobs = plan(files)
    ours, theirs = medians(
        {"ours": lambda: seconds(lambda: run(jobs, **options)), "Pillow": lambda: seconds(lambda: with_pillow(jobs))}
    ).values()
    rates = [f"{figure(len(jobs) / spent)} images/s" for spent in (ours, theirs)]
    row(f"Random resized crop, one thread: {name}", rates[0], f"Pillow: {rates[1]}", theirs / ours)


def saved(data, **options):
    image, file = Image.open(io.BytesIO(data)).convert("RGB"), io.BytesIO()
    image.save(file, "JPEG", quality=90, **options)
    return file.getvalue()


def mosaic(files):
    """A 12-megapixel JPEG with real detail throughout."""
    image, file = Image.new("RGB", (4000, 3000)), io.BytesIO()
    for i in range(64):
        image.paste(Image.open(io.BytesIO(files[i % len(files)])).resize((500, 375)), (i % 8 * 500, i // 8 * 375))
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


if __name__ == "__main__":
    files = [path.read_bytes() for path in photos()]
    jobs = plan(files)
    split = np.median([[*run(jobs, timed=True), seconds(lambda: plan(files))] for _ in range(ROUNDS)], axis=0)
    for stage, spent in zip(STAGES, split, strict=True):
        row(f"Time per photo: {stage}", f"{figure(spent / len(files) * 1e6)} µs ({spent / split.sum():.0%})")
    some = files[::10]
    compare("the photos", some)
    compare("plain C++", some, portable=True)
    compare("progressive", [saved(data, progressive=True) for data in some])
    compare("12 megapixels", [mosaic(files)] * 4)
