"""Where one thread's time goes in each recipe of recipes.py, over the photos in $PHOTOS.

The native code reads a clock between its stages, and those laps share out the thread's CPU time. The rest is files,
planning, masks and mixing.
Then the crop beside Pillow on the same boxes: the photos, the path for CPUs without AVX2 or Neon, progressive and large
JPEGs.
"""

import io
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from harness import ROUNDS, drain, figure, medians, photos, row, seconds
from PIL import Image
from recipes import RECIPES, our_loader, write_files

from batchline._native import image as native
from batchline._transforms.geometry import random_box, whole

STAGES = (
    *("headers and Huffman tables", "entropy decoding", "inverse DCT", "chroma upsampling and colour"),
    *("crop, resize and flip", "padding, rotation and shear", "blur and sharpness", "changes of colour"),
    *("converting and writing out", "the rest"),
)


def split(loader):
    """Each stage's microseconds for a photo, in one epoch."""
    render, stages = native.render, np.zeros(len(STAGES) - 1)

    def timed(jobs):
        start = time.thread_time()
        laps = np.array(render(jobs, timed=True))
        stages[:] += laps / laps.sum() * (time.thread_time() - start)

    start = time.thread_time()
    with mock.patch.object(native, "render", timed):
        drain(loader)
    return np.array([*stages, time.thread_time() - start - stages.sum()]) / len(loader.dataset) * 1e6


def compare(name, files, **options):
    out = np.zeros((224, 224, 3), np.uint8)
    boxes = [random_box(key, *native.jpeg_size(data), (0.08, 1), (3 / 4, 4 / 3)) for key, data in enumerate(files)]

    def ours():
        for data, (top, left, height, width) in zip(files, boxes, strict=True):
            y, x = (whole(at + size).cropped(at, size).resized_to(224) for at, size in [(top, height), (left, width)])
            native.render([(data, [(native.RESAMPLE, 0, *y, *x)], None, out)], **options)

    def with_pillow():
        for data, (top, left, height, width) in zip(files, boxes, strict=True):
            image = Image.open(io.BytesIO(data)).convert("RGB")
            image.crop((left, top, left + width, top + height)).resize((224, 224), Image.Resampling.BILINEAR)

    spent = medians({"ours": lambda: seconds(ours), "Pillow": lambda: seconds(with_pillow)})
    rates = [f"{figure(len(files) / value)} images/s" for value in spent.values()]
    row(f"Random resized crop, one thread: {name}", rates[0], f"Pillow: {rates[1]}", spent["Pillow"] / spent["ours"])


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
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), with_masks=True)
        loaders = [our_loader(Path(folder), recipe, workers=0) for recipe in RECIPES]
        table = np.median([[split(loader) for loader in loaders] for _ in range(ROUNDS)], axis=0).T
    print(f"| µs a photo | {' | '.join(RECIPES)} |")
    for stage, spent in zip([*STAGES, "all"], [*table, table.sum(0)], strict=True):
        print(f"| {stage} | {' | '.join(f'{value:,.0f}' for value in spent)} |")
    files = [path.read_bytes() for path in photos()]
    some = files[::10]
    compare("the photos", some)
    compare("plain C++", some, portable=True)
    compare("progressive", [saved(data, progressive=True) for data in some])
    compare("12 megapixels", [mosaic(files)] * 4)
