"""The native decoder gives Pillow's pixels exactly, for every region, with and without vector instructions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pictures import decode, encode, photo, region, resample, segment, synthetic_jpeg

from batchline._native.image import RESAMPLE, jpeg_size, render


def assert_regions_match(data, seed=0, reference=None):
    expected = np.asarray(decode(reference or data))
    height, width, _ = expected.shape
    assert jpeg_size(data) == (height, width)
    rng = np.random.default_rng(seed)
    boxes = [(0, 0, height, width), (0, 0, 1, 1), (height - 1, width - 1, 1, 1)]
    for _ in range(8):
        top, left = int(rng.integers(height)), int(rng.integers(width))
        boxes.append((top, left, int(rng.integers(height - top)) + 1, int(rng.integers(width - left)) + 1))
    for top, left, h, w in boxes:
        for portable in (False, True):
            found = region(data, top, left, h, w, portable=portable)
            assert np.array_equal(found, expected[top : top + h, left : left + w]), (top, left, h, w, portable)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    height=st.integers(1, 70),
    width=st.integers(1, 70),
    mode=st.sampled_from(["RGB", "RGB", "L", "CMYK"]),
    subsampling=st.sampled_from(["4:4:4", "4:2:2", "4:2:0"]),
    quality=st.sampled_from([1, 30, 75, 95, 100]),
    progressive=st.booleans(),
    optimize=st.booleans(),
    restart_marker_blocks=st.sampled_from([0, 0, 1, 7]),
)
def test_what_pillow_writes(height, width, mode, **options):
    assert_regions_match(encode(photo(height, width).convert(mode), **options), height * width)


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    "sampling",
    [
        [(1, 1)],
        [(2, 2)],
        [(1, 1), (1, 1), (1, 1)],
        [(1, 2), (1, 1), (1, 1)],
        [(4, 1), (1, 1), (1, 1)],
        [(1, 4), (1, 1), (1, 1)],
        [(4, 2), (1, 1), (1, 1)],
        [(3, 1), (1, 1), (1, 1)],
        [(2, 2), (2, 1), (1, 2)],
        [(2, 2), (1, 2), (1, 2)],
        [(4, 1), (2, 1), (1, 1)],
        [(1, 1), (2, 2), (1, 1)],
        [(2, 1), (2, 1), (2, 1)],
        [(2, 2), (1, 1), (1, 1), (2, 2)],
    ],
    ids=str,
)
def test_every_subsampling(sampling, interleaved):
    for height, width, restart in [(53, 75, 0), (34, 33, 3), (3, 4, 0), (2, 5, 1)]:
        assert_regions_match(synthetic_jpeg(height, width, sampling, interleaved=interleaved, restart=restart))


@pytest.mark.parametrize(
    ("count", "marks"),
    [(3, {"adobe": 0}), (3, {"adobe": 1}), (3, {"ids": b"RGB"}), (4, {"adobe": 0}), (4, {"adobe": 2}), (4, {})],
    ids=str,
)
def test_colour_spaces(count, marks):
    assert_regions_match(synthetic_jpeg(40, 40, [(1, 1)] * count, **marks))


def test_components_that_share_an_id():
    data = synthetic_jpeg(20, 20, [(1, 1)] * 3, ids=[1, 1, 1])
    assert_regions_match(data, reference=synthetic_jpeg(20, 20, [(1, 1)] * 3))


@pytest.mark.parametrize("progressive", [False, True])
def test_large_flat_areas(progressive):
    image = photo(1, 1).resize((900, 400))
    image.paste(photo(20, 50), (800, 370))
    assert_regions_match(encode(image, progressive=progressive, optimize=True))


@pytest.mark.parametrize("progressive", [False, True])
def test_harmless_oddities_of_real_files(progressive):
    clean = encode(photo(40, 56), progressive=progressive)
    thumbnail = segment(0xE1, b"Exif\0\0" + encode(photo(8, 8)))
    tables = clean.index(b"\xff\xdb")
    for data in [
        clean + b"trailing bytes \xff\xd8\xff" + encode(photo(8, 8)),
        clean[:2] + thumbnail + segment(0xFE, b"") + clean[2:],
        clean[:tables] + b"\0\0stray\xff\xff" + clean[tables:],
        clean[:-2] + b"\xff\xff\xff\xd9",
        clean[:-2] + b"\x12\x34" + clean[-2:],
        clean[:-2] + bytes(300) + clean[-2:],
    ]:
        assert_regions_match(data, reference=clean)


def test_a_sequential_scan_with_a_wrong_band_is_read():
    clean = encode(photo(24, 24))
    assert_regions_match(clean.replace(b"\x11\x00\x3f\x00", b"\x11\x00\x00\x00", 1), reference=clean)


def test_one_decoder_serves_unlike_images_in_turn():
    files = [
        encode(photo(size, size + 9, size).convert(mode), progressive=progressive)
        for size in (90, 31, 64)
        for mode in ("RGB", "L", "CMYK")
        for progressive in (True, False)
    ]
    out = np.empty((len(files), 20, 20, 3), np.uint8)
    render([(data, [resample((9, 20, 20), (17, 20, 20))], None, row) for data, row in zip(files, out, strict=True)])
    assert np.array_equal(out, [np.asarray(decode(data))[9:29, 17:37] for data in files])


@pytest.mark.parametrize("axis", [(-1, 4, 4, 0), (5, 4, 4, 0), (0, 0, 4, 0), (0, 4, 0, 0), (0, 4, 4, 4), (0, 4, 4, -4)])
def test_the_native_call_checks_its_bounds(axis):
    out, good = np.empty((4, 4, 3), np.uint8), (0, 4, 4, 0)
    for source in (encode(photo(8, 8)), np.zeros((8, 8, 3), np.uint8)):
        for y, x in [(axis, good), (good, axis)]:
            with pytest.raises(ValueError, match=r"does not lie in the image|out of range"):
                render([(source, [(RESAMPLE, 0, *y, 4, False, *x, 4, False)], None, out)])
        with pytest.raises(ValueError, match="does not have the result's shape"):
            render([(source, [resample((0, 4, 4), (0, 4, 5))], None, out)])
