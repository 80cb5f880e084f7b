"""Files as they occur, and damaged ones."""

import struct
import zlib

import numpy as np
import pytest
from pictures import decode, distance, encode, photo, region, synthetic_jpeg, with_size
from PIL import Image, ImageFile

import batchline as bl
from batchline._native.image import Damaged, jpeg_size

PHOTO = photo(48, 64)
whole = bl.CenterCrop((48, 64))
corner = bl.RandomResizedCrop(8, scale=(0.01, 0.02))

JPEGS = {
    "baseline": encode(PHOTO, quality=90),
    "progressive": encode(PHOTO, quality=90, progressive=True),
    "restarts": encode(PHOTO, quality=90, restart_marker_blocks=2),
    "cmyk": encode(PHOTO.convert("CMYK"), quality=90),
    "three scans": synthetic_jpeg(48, 64, [(2, 2), (1, 1), (1, 1)], interleaved=False),
}
each_jpeg = pytest.mark.parametrize("data", JPEGS.values(), ids=JPEGS)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *[("PNG", mode) for mode in ("RGB", "RGBA", "P", "L", "LA", "1")],
        *[("WEBP", "RGB"), ("WEBP", "RGBA"), ("GIF", "P"), ("BMP", "RGB"), ("PPM", "RGB"), ("TIFF", "CMYK")],
    ],
)
def test_other_formats_read_as_pillow_converts_them(kind, mode):
    image = PHOTO.convert(mode)
    if "A" in mode:
        image.putalpha(photo(48, 64, 1).convert("L"))
    data = encode(image, kind)
    assert np.array_equal(whole(data), decode(data))


def test_a_palette_with_transparency_reads_without_a_warning():
    image = PHOTO.quantize(16)
    assert np.array_equal(whole(encode(image, "PNG", transparency=bytes(range(16)))), image.convert("RGB"))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bit_grey_is_scaled_not_clipped(kind):
    grey = np.asarray(PHOTO.convert("L"))
    assert np.array_equal(whole(encode(Image.fromarray(grey.astype(np.uint16) * 257), kind)), np.dstack([grey] * 3))


def png(height, width, depth, rows):
    def chunk(name, payload):
        return struct.pack(">I", len(payload)) + name + payload + struct.pack(">I", zlib.crc32(name + payload))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + body + chunk(b"IEND", b"")


def test_sixteen_bit_colour():
    assert np.array_equal(whole(png(48, 64, 16, (np.asarray(PHOTO).astype(int) * 257).astype(">u2"))), PHOTO)


def test_values_with_no_set_range_are_refused():
    with pytest.raises(bl.FormatError, match="float32 values"):
        whole(encode(PHOTO.convert("F"), "TIFF"))


def test_a_jpeg_without_huffman_tables_goes_to_pillow():
    clean = JPEGS["baseline"]
    bare = clean[: clean.index(b"\xff\xc4")] + clean[clean.index(b"\xff\xda") :]
    assert jpeg_size(bare) is None
    assert np.array_equal(whole(bare), decode(clean))


def test_exif_rotation_is_not_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(whole(encode(PHOTO, quality=90, exif=exif)), whole(JPEGS["baseline"]))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [(1, 1), (1, 30000), (30000, 1), (2, 5000)], ids=str)
def test_extreme_shapes(kind, size):
    data = encode(Image.new("RGB", size, (200, 90, 30)), kind)
    colour = np.asarray(decode(data))[0, 0]
    for crop in (bl.RandomResizedCrop(32), bl.CenterCrop(32, 40), bl.CenterCrop(32, (32, 32), interpolation="bicubic")):
        assert distance(crop(data), np.broadcast_to(colour, (32, 32, 3))).max() == 0


@each_jpeg
def test_every_cut_is_an_error_whatever_the_crop(data, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    for length in range(3, len(data)):
        with pytest.raises(bl.FormatError, match="cut short"):
            corner(data[:length])


@each_jpeg
def test_a_cut_that_was_given_an_end_marker_is_an_error(data):
    for length in range(3, len(data) - 3):
        with pytest.raises(bl.FormatError, match="the JPEG is damaged"):
            corner(data[:length] + b"\xff\xd9")


@each_jpeg
def test_lost_or_overwritten_stretches_are_errors(data):
    start = (data.index(b"\xff\xda") + len(data)) // 2
    zeros = [data[:start].ljust(length, b"\0") + end for length in (len(data), 10**5) for end in (b"", b"\xff\xd9")]
    for damaged in (data[:start] + data[start + 500 :], data[:start] + b"\xff" * 300 + data[start + 300 :], *zeros):
        with pytest.raises(bl.FormatError, match="the JPEG is damaged"):
            corner(damaged)


def test_data_for_more_rows_than_the_header_says_is_an_error():
    with pytest.raises(bl.FormatError, match="left over"):
        corner(with_size(JPEGS["baseline"], 16, 64))


def test_a_repeated_progressive_scan_is_an_error():
    data = JPEGS["progressive"]
    with pytest.raises(bl.FormatError, match="do not follow"):
        corner(data[:-2] + data[data.rindex(b"\xff\xda") :])


@each_jpeg
def test_a_mutated_jpeg_has_one_outcome_for_every_region_and_cpu(data):
    def outcome(mutated, *box, **options):
        try:
            return region(mutated, *box, **options)[:4, :4].tobytes()
        except Damaged as error:
            return str(error)

    rng = np.random.default_rng(0)
    outcomes = []
    for _ in range(1500):
        mutated = np.frombuffer(data, np.uint8).copy()
        mutated[rng.integers(rng.choice([700, len(data)]), size=2)] = rng.integers(256, size=2)
        mutated = mutated.tobytes()
        try:
            height, width = jpeg_size(mutated) or (0, 0)
        except Damaged:
            continue
        if min(height, width) >= 4 and height * width < 10**5:
            outcomes.append(outcome(mutated, 0, 0, height, width))
            assert outcome(mutated, 0, 0, 4, 4, portable=True) == outcomes[-1]
    assert {type(found) for found in outcomes} == {bytes, str}


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF", "BMP"])
def test_other_formats_cut_short(kind):
    data = encode(PHOTO, kind)
    for length in (1, 20, len(data) // 2, len(data) - 30):
        with pytest.raises(bl.FormatError):
            whole(data[:length])


def test_a_png_with_a_changed_byte_is_an_error():
    data = bytearray(encode(PHOTO, "PNG", compress_level=0))
    data[len(data) // 2] ^= 1
    with pytest.raises(bl.FormatError, match=r"PNG cannot be decoded.*checksum"):
        whole(data)


def test_what_is_no_image_is_named():
    with pytest.raises(bl.FormatError, match="empty"):
        whole(b"")
    with pytest.raises(bl.FormatError, match="start with b'<!DOCTYPE html>"):
        whole(b"<!DOCTYPE html><title>Not found</title>")


@pytest.mark.parametrize("data", [with_size(JPEGS["baseline"], 60000, 60000), png(60000, 60000, 8, [])], ids=len)
def test_huge_images_are_refused_from_their_header(data):
    with pytest.raises(bl.FormatError, match="the limit is 178,956,970 pixels"):
        whole(data)


def test_the_limits_can_be_moved_and_still_hold(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(bl.FormatError, match="64 × 48 pixels; the limit is 2,000"):
        whole(JPEGS["baseline"])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    with pytest.raises(bl.FormatError, match="cut short"):
        whole(with_size(JPEGS["progressive"], 60000, 60000))
    with pytest.raises(bl.FormatError, match="the limit for a side"):
        whole(png(2**24 + 1, 1, 8, []))
