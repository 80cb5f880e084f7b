"""The crops' pixels, geometry, inputs and outputs, with Pillow as the reference."""

import enum
import math
import pickle
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pictures import decode, distance, encode, photo, resample
from PIL import Image

import batchline as bl
from batchline import vision
from batchline._context.running import draw_key, keyed
from batchline._native.image import render
from batchline._transforms import geometry
from batchline._transforms.protocol import planning

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
PHOTO = photo(150, 200)
JPEG = encode(PHOTO, quality=90)
each_filter = pytest.mark.parametrize("interpolation", FILTERS)


def assert_resized(found, image, size, interpolation="bilinear", box=None):
    """`found` is `box` of `image` resized to `size`."""
    # Pillow rounds between the two axes, and which it takes first depends on its version and on the shape.
    across_first = image.resize((size[0], image.height), FILTERS[interpolation]).resize(size, FILTERS[interpolation])
    assert distance(found, across_first.crop(box)).max() <= (1 if interpolation == "bilinear" else 2)
    assert distance(found, image.resize(size, FILTERS[interpolation]).crop(box)).mean() < 0.6 or found.size < 3000


@settings(max_examples=200, deadline=None, derandomize=True)
@given(*[st.integers(1, 100)] * 4, st.sampled_from(list(FILTERS)), st.booleans(), st.booleans())
def test_resizing_matches_pillow_on_any_cpu(height, width, rows, columns, interpolation, flip, channels_first):
    pixels = np.asarray(photo(height, width))
    ops = [resample((0, height, rows), (0, width, columns), list(FILTERS).index(interpolation), flip)]
    both = np.empty((2, *((3, rows, columns) if channels_first else (rows, columns, 3))), np.uint8)
    found, plain = both.transpose(0, 2, 3, 1) if channels_first else both
    for out in (found, plain):
        render([(pixels, ops, None, out)], portable=out is plain)
    assert np.array_equal(found, plain)
    assert_resized(found[:, ::-1] if flip else found, Image.fromarray(pixels), (columns, rows), interpolation)


@each_filter
def test_shrinking_a_long_way_keeps_its_precision(interpolation):
    image = photo(900, 6000)
    found = bl.CenterCrop((3, 5), (3, 5), interpolation=interpolation)(image)
    assert_resized(found, image, (5, 3), interpolation)


@each_filter
@pytest.mark.parametrize(
    ("shape", "resized", "corner"),
    [((375, 500), (341, 256), (58, 16)), ((500, 333), (256, 384), (16, 80)), ((90, 121), (344, 256), (60, 16))],
)
def test_center_crop_is_resize_then_crop(shape, resized, corner, interpolation):
    data = encode(photo(*shape))
    found = bl.CenterCrop(224, resize=256, interpolation=interpolation)(data)
    assert_resized(found, decode(data), resized, interpolation, (*corner, corner[0] + 224, corner[1] + 224))


@pytest.mark.parametrize(
    ("size", "box"),
    [
        ((100, 100), (50, 25, 150, 125)),
        ((149, 197), (2, 0, 199, 149)),  # halves round to even
        ((153, 205), (-2, -1, 203, 152)),  # padding puts the odd pixel last
        ((20, 300), (-50, 65, 250, 85)),
    ],
)
def test_center_crop_without_resize_copies_or_pads(size, box):
    assert np.array_equal(bl.CenterCrop(size)(JPEG), decode(JPEG).crop(box))


def test_center_crop_pads_after_resizing():
    assert_resized(bl.CenterCrop(40, resize=30)(PHOTO), PHOTO, (40, 30), box=(0, -5, 40, 35))


@each_filter
def test_a_random_crop_is_its_box_resized_and_sometimes_mirrored(interpolation):
    crop = bl.RandomResizedCrop((48, 64), flip=True, interpolation=interpolation)
    flips = 0
    for seed in range(60):
        with keyed(seed):
            found = crop(JPEG)
        with keyed(seed):
            key = draw_key()
        top, left, height, width = geometry.random_box(key, 150, 200, crop.scale, crop.ratio)
        part = decode(JPEG).crop((left, top, left + width, top + height))
        assert_resized(found[:, ::-1] if geometry.coin(key) else found, part, (64, 48), interpolation)
        flips += geometry.coin(key)
    assert 18 < flips < 42


def test_nothing_is_mirrored_by_default():
    crop = bl.RandomResizedCrop((150, 200), scale=(1, 1), ratio=(4 / 3, 4 / 3))
    assert all(np.array_equal(crop(PHOTO), PHOTO) for _ in range(20))


def test_boxes_are_uniform_in_area_log_ratio_and_place():
    boxes = [geometry.random_box(key, 10000, 10000, (0.1, 0.4), (0.5, 2)) for key in range(4000)]
    top, left, height, width = np.array(boxes, float).T
    shares = [
        (height * width / 1e8 - 0.1) / 0.3,
        np.log(width / height) / math.log(4) + 0.5,
        top / (10000 - height),
        left / (10000 - width),
    ]
    for share in shares:
        assert np.abs(np.sort(share) - np.linspace(0, 1, 4000)).max() < 0.03
    assert np.abs(np.corrcoef([*shares, list(map(geometry.coin, range(4000)))]) - np.eye(5)).max() < 0.06


@settings(deadline=None, derandomize=True)
@given(st.integers(0, 2**64 - 1), st.integers(1, 5000), st.integers(1, 5000), st.floats(0.01, 100), st.floats(0, 3))
def test_a_box_lies_in_its_image(key, height, width, ratio, scale):
    top, left, h, w = geometry.random_box(key, height, width, (scale, scale + 0.1), (ratio, ratio * 2))
    assert 0 <= top < top + h <= height
    assert 0 <= left < left + w <= width


def test_when_no_box_fits_the_middle_is_taken():
    assert geometry.random_box(0, 30, 3000, (0.5, 1), (3 / 4, 4 / 3)) == (0, 1480, 30, 40)
    assert geometry.random_box(0, 3000, 30, (0.5, 1), (3 / 4, 4 / 3)) == (1480, 0, 40, 30)


def test_the_boxes_of_a_key_never_change():
    boxes = [geometry.random_box(key, 375, 500, (0.08, 1), (3 / 4, 4 / 3)) for key in (0, 1)]
    assert boxes == [(58, 121, 271, 279), (110, 45, 162, 216)]


def test_outside_a_loader_each_call_differs():
    assert len({bl.RandomResizedCrop(16)(JPEG).tobytes() for _ in range(5)}) > 1


def test_every_form_of_an_image_gives_the_same_bytes():
    torch = pytest.importorskip("torch")
    pixels = np.array(decode(JPEG))
    forms = [
        *(
            bytearray(JPEG),
            memoryview(JPEG),
            np.frombuffer(JPEG, np.uint8),
            torch.tensor(list(JPEG), dtype=torch.uint8),
        ),
        *(decode(JPEG), decode(JPEG).convert("RGBA"), encode(decode(JPEG), "PNG")),
        *(pixels, np.asfortranarray(pixels), pixels[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1]),
        *(np.dstack([pixels, pixels[..., 0]]), torch.from_numpy(pixels).permute(2, 0, 1).contiguous()),
    ]
    crop = bl.CenterCrop(50, 64)
    for form in forms:
        assert np.array_equal(crop(form), crop(image=JPEG))
    grey = np.array(PHOTO.convert("L"))
    for form in (grey, grey[..., None], torch.from_numpy(grey), torch.from_numpy(grey)[None]):
        assert np.array_equal(crop(form), crop(PHOTO.convert("L").convert("RGB")))


def test_outputs():
    torch = pytest.importorskip("torch")
    array, tensor, image = (bl.CenterCrop((30, 70), 64, output=kind)(JPEG) for kind in ("numpy", "torch", "pil"))
    assert (array.shape, array.dtype, array.flags.writeable) == ((30, 70, 3), np.uint8, True)
    assert (tensor.dtype, tensor.is_contiguous(), image.mode) == (torch.uint8, True, "RGB")
    assert np.array_equal(tensor.permute(1, 2, 0), array)
    assert np.array_equal(image, array)


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_planned_samples_collate_to_the_same_batch(output):
    crop = bl.RandomResizedCrop((20, 30), flip=True, output=output)
    samples = [PHOTO, JPEG, JPEG, encode(PHOTO, "PNG"), np.asarray(PHOTO), JPEG, PHOTO, JPEG]
    with keyed(1):
        called = bl.collate([crop(sample) for sample in samples])
    with keyed(1):
        planned = bl.collate([planning(crop)(sample) for sample in samples])
    assert type(planned) is type(called)
    assert np.array_equal(planned, called)


@pytest.mark.parametrize("output", ["numpy", "torch", "pil"])
@pytest.mark.parametrize("kind", [bl.RandomResizedCrop, bl.CenterCrop])
def test_a_crop_gives_the_same_alone_in_a_batch_and_in_a_chain(kind, output):
    crop = kind((20, 250), interpolation="bicubic", output=output)
    for image in (JPEG, PHOTO.convert("L"), np.tile(PHOTO, (4, 4, 1))):
        found = []
        for run in (crop, vision.Compose([crop]), lambda image: bl.collate([planning(crop)(image)])[0]):
            with keyed(0):
                found.append(run(image))
        assert all(type(one) is type(found[0]) and np.array_equal(one, found[0]) for one in found)


def test_python_runs_while_a_batch_is_rendered():
    out = np.zeros((300, 4, 4, 3), np.uint8)
    data = encode(Image.new("L", (1000, 1000), 255))
    jobs = [(data, [resample((0, 1000, 4), (0, 1000, 4))], None, row) for row in out]

    def seen_midway():
        out[:] = seen = 0
        thread = threading.Thread(target=render, args=(jobs,))
        thread.start()
        while thread.is_alive() and not seen:
            seen = out[0, 0, 0, 0] and not out[-1, 0, 0, 0]
        thread.join()
        return seen

    assert any(seen_midway() for _ in range(20))  # a busy machine may not run this thread during one of them


def test_arguments_survive_pickling_and_show_in_the_repr():
    mode = enum.Enum("InterpolationMode", {"BICUBIC": "bicubic"}).BICUBIC
    crop = pickle.loads(pickle.dumps(bl.CenterCrop([224], 256, interpolation=mode)))
    assert repr(crop) == "CenterCrop(size=(224, 224), interpolation='bicubic', output='numpy', resize=256)"


@pytest.mark.parametrize(
    "argument",
    [
        *({"size": size} for size in (0, 2.5, (1, 2, 3), "224", 10**6)),
        *({"scale": scale} for scale in (0.5, (1, 0.5), (-1, 1), (0, 0), (0, math.nan), ("a", "b"))),
        *({"ratio": (0, 1)}, {"flip": 0.5}, {"interpolation": "nearest"}, {"output": "jax"}),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(argument):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(argument))} must"):
        bl.RandomResizedCrop(**{"size": 8, **argument})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ((JPEG, 3), r"transform=\(crop, None\)"),
        ({"jpg": JPEG}, "transform={field: crop}"),
        ("cat.jpg", "read the file first"),
        (np.zeros((8, 8, 3)), "must be uint8, not float64"),
        (np.zeros((3, 8, 8), np.uint8), r"channels last, not \(3, 8, 8\)"),
        (np.zeros((0, 8, 3), np.uint8), r"not \(0, 8, 3\)"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_wrong_input_says_what_to_do(value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bl.CenterCrop(4)(value)
