"""Made-up images, and a JPEG writer for the layouts that Pillow reads but does not write."""

import io
import itertools
import struct
import zlib

import numpy as np
from PIL import Image

from batchline import vision
from batchline._native.image import RESAMPLE, render


def photo(height, width, seed=0):
    """Smooth colours with sharp edges and grain, so that every frequency occurs."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (height // 12 + 2, width // 12 + 2, 3), np.uint8))
    pixels = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC)).astype(int)
    pixels[height // 3 : height // 2, width // 4 : width // 2] = (255, 0, 255)
    pixels[height // 2 :] += rng.integers(-40, 41, pixels[height // 2 :].shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def encode(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def decode(data):
    return opened(data).convert("RGB")


def operation(name, amount, **options):
    """One of the policies' operations, as a step that always takes it."""
    policy = vision.TrivialAugmentWide(**options)
    policy._change = lambda plan: policy._operate(plan, name, amount)
    return policy


def resample(y, x, interpolation=0, flip=False):
    """The native operation that takes (start, length, size) along each axis: those pixels, resized to that size."""
    return RESAMPLE, interpolation, *y, 0, y[2], False, *x, 0, x[2], flip


def region(source, top, left, height, width, **options):
    """A part of an image from the native code, at its own size."""
    out = np.empty((height, width, 3), np.uint8)
    render([(source, [resample((top, height, height), (left, width, width))], None, out)], **options)
    return out


def distance(a, b):
    a, b = np.asarray(a), np.asarray(b)
    assert a.shape == b.shape
    return np.abs(a.astype(int) - b)


def filtered_png(height, width, bits, rng):
    """A palette PNG of random bytes, with a random filter on each row and its data in two chunks."""
    rows = rng.integers(0, 256, (height, (width * bits + 7) // 8 + 1), np.uint8)
    rows[:, 0] %= 5
    packed, header = zlib.compress(rows.tobytes()), struct.pack(">IIBB3x", width, height, bits, 3)
    chunks = [b"IHDR" + header, b"PLTE" + bytes(3 << bits), b"IDAT" + packed[:5], b"IDAT" + packed[5:], b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)


def segment(marker, payload):
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + bytes(payload)


def with_size(jpeg, height, width):
    """The JPEG with another size in its header."""
    at = max(jpeg.find(b"\xff\xc0"), jpeg.find(b"\xff\xc2")) + 5
    return jpeg[:at] + struct.pack(">HH", height, width) + jpeg[at + 4 :]


def synthetic_jpeg(height, width, sampling, *, seed=0, interleaved=True, restart=0, ids=None, adobe=None):
    """A sequential JPEG of random coefficients, with codes of every length and 16-bit quantiser steps."""
    rng = np.random.default_rng(seed)
    ids = ids or range(1, len(sampling) + 1)
    common = [0x01, 0x02, 0x00, 0x11, 0x03]
    rare = [0xF0, *(run << 4 | size for run in range(16) for size in range(1, 11) if run << 4 | size not in common)]
    rng.shuffle(rare)
    dc_table, dc = _huffman(list(range(12)), [0, 1, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1])
    ac_table, ac = _huffman(common + rare, [0, 1, 2, 2, 2, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 45])

    data = b"\xff\xd8"
    if adobe is not None:
        data += segment(0xEE, b"Adobe" + struct.pack(">HHHB", 100, 0, 0, adobe))
    data += segment(0xDB, b"\x10" + rng.integers(1, 3, 64).astype(">u2").tobytes())
    components = b"".join(bytes([name, h << 4 | v, 0]) for name, (h, v) in zip(ids, sampling, strict=True))
    data += segment(0xC1, struct.pack(">BHHB", 8, height, width, len(sampling)) + components)
    data += segment(0xC4, b"\x00" + dc_table + b"\x10" + ac_table) + segment(0xDD, struct.pack(">H", restart))

    most_h, most_v = map(max, zip(*sampling, strict=True))
    every = list(range(len(sampling)))
    for scan in [every] if interleaved else [[c] for c in every]:
        h, v = sampling[scan[0]] if len(scan) == 1 else (1, 1)
        mcus = -(-width * h // (8 * most_h)) * -(-height * v // (8 * most_v))
        members = scan if len(scan) == 1 else [c for c in scan for _ in range(sampling[c][0] * sampling[c][1])]
        data += segment(0xDA, [len(scan), *(byte for c in scan for byte in (ids[c], 0)), 0, 63, 0])
        for number, first in enumerate(range(0, mcus, restart or mcus)):
            if number:
                data += bytes([0xFF, 0xD0 + (number - 1) % 8])
            data += _interval(rng, members * min(restart or mcus, mcus - first), dc, ac)
    return data + b"\xff\xd9"


def _huffman(symbols, counts):
    counts = counts + [0] * (16 - len(counts))
    codes, code, waiting = {}, 0, iter(symbols)
    for length, count in enumerate(counts, 1):
        for symbol in itertools.islice(waiting, count):
            codes[symbol] = f"{code:0{length}b}"
            code += 1
        code <<= 1
    return bytes(counts + symbols), codes


def _interval(rng, members, dc, ac):
    bits, last = [], {}
    for component in members:
        level = int(rng.integers(-300, 300))
        bits.append(_coded(dc, 0, level - last.get(component, 0)))
        last[component] = level
        block = rng.integers(-5, 6, 63) * (rng.random(63) < rng.choice([0, 0.04, 0.3, 1]))
        block[rng.integers(63)] = rng.choice([0, -600, -130, 40, 520])
        before = -1
        for k in np.flatnonzero(block).tolist():
            sixteens, run = divmod(k - before - 1, 16)
            bits.append(ac[0xF0] * sixteens + _coded(ac, run, int(block[k])))
            before = k
        bits.append(ac[0] * (before < 62))
    text = "".join(bits)
    text += "1" * (-len(text) % 8)
    return int(text, 2).to_bytes(len(text) // 8).replace(b"\xff", b"\xff\x00")


def _coded(codes, run, value):
    size = value.bit_length()
    return codes[run << 4 | size] + (f"{value if value > 0 else value + (1 << size) - 1:0{size}b}" if size else "")
