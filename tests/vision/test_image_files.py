"""Files as they occur, and damaged ones."""

import io
import struct
import zlib

import numpy as np
import pytest
from pictures import decode, distance, encode, photo, region, synthetic_jpeg, with_size
from PIL import Image, ImageFile

import batchline as bl
from batchline._formats.images import decode_image, encode_image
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


def grey_tiff(bits, data, width, photometric=1):
    tags = [(256, width), (257, 1), (258, bits), (259, 1), (262, photometric), (273, 8), (278, 1), (279, len(data))]
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags)
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


RAMP = np.array([[0, 0x4040, 0x8080, 0xFFFF]], np.uint16)
DEEP = {
    "12-bit TIFF": grey_tiff(12, bytes.fromhex("000404808fff"), 4),
    "white is zero": grey_tiff(16, (~RAMP).astype("<u2").tobytes(), 4, photometric=0),
    "10-bit PGM": b"P5 4 1 1023\n" + (RAMP >> 6).astype(">u2").tobytes(),
    "16-bit PNG": encode(Image.fromarray(RAMP), "PNG"),
    "floats": encode(Image.fromarray(np.float32(RAMP / 65535)), "TIFF"),
}


@pytest.mark.parametrize("data", DEEP.values(), ids=DEEP)
def test_every_path_scales_by_the_depth_that_the_file_states(data):
    crop = bl.CenterCrop((1, 4))
    for pixels in (crop(data), crop(Image.open(io.BytesIO(data))), *(decode_image(data, s) for s in ("rgb8", "pil"))):
        assert np.asarray(pixels)[0, :, 1].tolist() == [0, 64, 128, 255]
    assert np.allclose(decode_image(data, "rgba"), np.dstack([RAMP / 65535] * 3 + [np.ones((1, 4))]), atol=1e-3)


def test_a_written_image_keeps_the_depth_that_its_format_holds():
    floats = np.array([[-3.5, 0.001, 1e6]], np.float32)
    assert np.array_equal(decode_image(encode_image(floats, "tif"), "l"), floats)
    assert np.array_equal(Image.open(io.BytesIO(encode_image(RAMP, "png"))), RAMP)
    assert decode_image(encode_image(RAMP, "bmp"), "l8").tolist() == [[0, 64, 128, 255]]
    with pytest.raises(ValueError, match="store it as npy"):
        encode_image(np.zeros((2, 2, 3), np.float32), "tiff")


def test_values_with_no_set_range_are_refused():
    wide = encode(Image.fromarray(np.array([[255, 128]], np.int32)), "TIFF")
    for read in (whole, lambda data: decode_image(data, "rgb8")):
        with pytest.raises(bl.FormatError, match="32-bit integers"):
            read(wide)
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
    for length in range(3, len(data) - 3):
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


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 3}], ids=str)
def test_a_jpeg_whose_pixels_are_all_there_is_read(options):
    rng = np.random.default_rng(0)
    for width in range(40, 80):
        data = encode(photo(24, width, width), **options)
        stray = rng.integers(1, 255, 30, np.uint8).tobytes()
        tails = (b"", b"\xff", bytes(3), bytes(100), b"\xff" * 50, stray, stray + b"\xff\xd5" + stray)
        for tail in (*tails, *(tail + b"\xff\xd9" for tail in tails)):
            assert np.array_equal(bl.CenterCrop((24, width))(data[:-2] + tail), decode(data))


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
