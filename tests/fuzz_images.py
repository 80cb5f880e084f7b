"""The image targets of fuzz.py: random chains on images of random sizes and layouts, and on mutated files."""

import io
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
from PIL import Image

import batchline as bl
from batchline import vision as v2
from batchline._context.running import keyed
from batchline._formats.png_mask import read_mask
from batchline._native import image as native

RENDER = native.render


def side(rng):
    return rng.choice([1, 2, 3, 31, 32, 33, 64, rng.randrange(1, 24), rng.randrange(1, 150)])


def random_step(rng):
    size, fill = (side(rng), side(rng)), rng.randrange(256)
    smooth, turn = rng.choice(["bilinear", "bicubic", "nearest", "nearest-exact"]), rng.choice(["nearest", "bilinear"])
    return rng.choice(
        [
            v2.Resize(size, smooth),
            v2.RandomResizedCrop(size, (0.001, 1), (0.1, 10), smooth),
            v2.CenterCrop(size),
            v2.RandomCrop(size, side(rng), True, fill, rng.choice(["constant", "edge", "reflect", "symmetric"])),
            v2.RandomChoice(
                [v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1), v2.RandomErasing(1, value="random")]
            ),
            v2.ColorJitter(*(rng.choice([0, 0.5, 3, 60000]) for _ in range(3)), 0.5),
            v2.GaussianBlur([2 * length - 1 for length in size], rng.choice([1e-9, 0.3, 2, 50, 1e9])),
            v2.TrivialAugmentWide(interpolation=turn, fill=fill),
            v2.RandAugment(3, rng.randrange(31), 31, turn, fill),
        ]
    )


def saved(pixels, mode, kind, **options):
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def render_both_ways(jobs):
    """On a new thread, whose scratch memory is no larger than these jobs need, so that a sanitizer sees an overrun."""
    plain = [(*job[:3], np.empty_like(job[3])) for job in jobs]
    with ThreadPoolExecutor(1) as thread:
        thread.submit(RENDER, jobs).result()
        thread.submit(RENDER, plain, portable=True).result()
    assert all(a[3].tobytes() == b[3].tobytes() for a, b in zip(jobs, plain, strict=True))


def fuzz_chain(rng, mutate):
    """The vector and the plain code must give equal bytes, and only a damaged file may be refused."""
    size, noise = (side(rng), side(rng)), np.random.default_rng(rng.randrange(2**32))
    pixels = noise.integers(0, rng.choice([2, 256, 256]), (*size, 3), np.uint8)
    options = {"progressive": rng.random() < 0.3, "optimize": rng.random() < 0.5, "subsampling": rng.randrange(3)}
    jpeg = saved(pixels, rng.choice(["RGB", "L", "CMYK"]), "JPEG", **options)
    damaged = rng.random() < 0.3
    image = rng.choice([jpeg, jpeg, pixels, pixels[::-1, ::-1], pixels[..., 0].copy(), np.asfortranarray(pixels)])
    chains = [[random_step(rng) for _ in range(rng.randrange(1, 5))] for _ in range(rng.choice([1, 1, 3]))]
    floats = v2.ToDtype(rng.choice([np.float16, np.float32, np.float32, np.float64]), scale=True)
    output = [floats, v2.Normalize([0.1, 0.2, 0.3], [1, 2, 3])][: rng.randrange(3)]
    steps = [v2.Views(chains), *output, *[v2.ToImage()] * rng.randrange(2)]
    with keyed(rng.randrange(2**32)), mock.patch.object(native, "render", render_both_ways):
        if not damaged:
            mask = pixels[..., 0].astype(rng.choice(["u1", "i2", "f4", "i8"]))
            for found, moved in v2.Compose(steps, image=0, masks=1)((image, mask)):
                assert tuple(moved.shape) in (found.shape[:2], found.shape[-2:])
            return True
        try:
            with mock.patch.object(Image, "MAX_IMAGE_PIXELS", 10**5):
                v2.Compose(steps)(bytes(mutate(rng, jpeg)))
        except bl.FormatError:
            return False
    return True


def fuzz_png_mask(rng, mutate):
    """What is accepted must be what Pillow reads. The checksums are mended, or they would catch nearly everything."""
    height, width, bits = side(rng), side(rng), rng.choice([1, 2, 4, 8])
    rows = b"".join(bytes([rng.randrange(5)]) + rng.randbytes((width * bits + 7) // 8) for _ in range(height))
    parts = [b"IHDR" + width.to_bytes(4) + height.to_bytes(4) + bytes([bits, 3, 0, 0, 0]), b"PLTE" + bytes(3 << bits)]
    parts += [b"IDAT" + zlib.compress(mutate(rng, rows)), b"IEND"]
    if rng.random() < 0.3:
        parts[0] = b"IHDR" + mutate(rng, parts[0][4:])
    data = b"\x89PNG\r\n\x1a\n" + b"".join((len(p) - 4).to_bytes(4) + p + zlib.crc32(p).to_bytes(4) for p in parts)
    found = read_mask(data, (height, width))
    assert found is None or np.array_equal(found, Image.open(io.BytesIO(data)))
    return found is not None
