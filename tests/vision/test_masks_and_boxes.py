"""An image, its masks and its boxes stay together."""

import collections

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pictures import encode, filtered_png, opened, operation, photo
from PIL import Image, ImageOps

import batchline as bl
from batchline import vision as v2
from batchline._context.running import keyed
from batchline._formats.png_mask import read_mask

BOXES = np.array([[4, 6, 30, 28], [40, 10, 76, 30], [20, 36, 60, 58]])
CLASSES = [60, 130, 200]
MASK = np.zeros((64, 80), np.uint8)
for (left, top, right, bottom), value in zip(BOXES, CLASSES, strict=True):
    MASK[top:bottom, left:right] = value
IMAGE = np.dstack([MASK] * 3)
FILL = {"image": 0, "mask": 255}
UPRIGHT = [
    *(v2.Resize(90), v2.Resize((50, 70), "nearest-exact"), v2.RandomResizedCrop(64, (0.4, 1)), v2.CenterCrop(56)),
    *(v2.RandomCrop(60, 4, True, FILL), v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(), v2.GaussianBlur(3, 0.1)),
    *(operation("TranslateX", 9, fill=FILL), lambda sample: sample),
]
SLANTED = [operation("Rotate", -40, fill=FILL), operation("ShearX", 0.3), operation("ShearY", -0.3)]


def with_palette(mask):
    image = Image.fromarray(mask)
    image.putpalette(np.random.default_rng(0).bytes(768))
    return image


def whole(steps):
    return v2.Compose(steps, image="image", masks=["mask", "each"], boxes="boxes", labels=["classes", "names"])


def sample():
    return {
        "image": encode(Image.fromarray(IMAGE), "PNG"),
        "mask": encode(with_palette(MASK), "PNG"),
        "each": np.uint8([value == MASK for value in CLASSES]),
        "boxes": BOXES.tolist(),
        "classes": np.array(CLASSES),
        "names": list("abc"),
        "other": 7,
    }


@settings(max_examples=150)
@given(st.lists(st.sampled_from(UPRIGHT + SLANTED), min_size=1, max_size=4), st.integers(0, 999))
def test_they_stay_together_through_any_chain(steps, seed):
    with keyed(seed):
        found = whole(steps)(sample())
    mask, slack = found["mask"], 2 * len(steps)
    assert set(np.unique(mask)) <= {0, *CLASSES, 255} and found["other"] == 7
    # They may differ along the edges of the shapes, where the image is blended.
    assert (found["image"][..., 0] != np.where(mask == 255, 0, mask)).mean() < 0.08 + 0.06 * len(steps)
    assert found["names"] == ["abc"[CLASSES.index(value)] for value in found["classes"]]
    assert all((mask == value).sum() < 100 for value in set(CLASSES) - set(found["classes"]))
    for box, value, own in zip(found["boxes"], found["classes"], found["each"] == 1, strict=True):
        assert np.array_equal(own, mask == value)
        assert 0 <= box[0] < box[2] <= mask.shape[1] and 0 <= box[1] < box[3] <= mask.shape[0]
        if own.any():
            rows, columns = np.nonzero(own)
            gaps = (np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) - box) * (1, 1, -1, -1)
            assert gaps.min() > -slack
            assert gaps.max() < slack or any(step in SLANTED for step in steps)


def test_boxes_are_clipped_and_the_empty_dropped_with_their_labels():
    found = whole([operation("TranslateX", -35), v2.Resize((32, 160)), v2.ToImage()])(sample())
    assert found["boxes"].tolist() == [[10, 5, 82, 15], [0, 18, 50, 29]]
    assert (found["classes"].tolist(), found["names"], found["each"].shape) == ([130, 200], ["b", "c"], (2, 32, 160))
    assert all(torch.is_tensor(found[key]) for key in ("image", "mask", "each", "boxes", "classes"))


def test_a_sample_may_have_no_boxes():
    empty = {"boxes": [], "classes": np.zeros(0, int), "names": [], "each": np.zeros((0, 64, 80), np.uint8)}
    found = whole([v2.RandomResizedCrop(8), v2.RandAugment()])(sample() | empty)
    assert (found["boxes"].shape, found["boxes"].dtype, found["each"].shape) == ((0, 4), np.float32, (0, 8, 8))


def test_colours_and_erasing_leave_masks_and_boxes_alone():
    steps = [v2.ColorJitter(1, 1, 1, 0.5), v2.RandomSolarize(0, 1), v2.ToDtype(np.float32, scale=True)]
    found = whole([*steps, v2.Normalize([1], [2]), v2.RandomErasing(1, value=9)])(sample())
    assert found["mask"].dtype == np.uint8 and np.array_equal(found["mask"], MASK)
    assert np.array_equal(found["boxes"], BOXES)


def test_masks_are_padded_with_255_and_converted_for_the_loss():
    steps = [v2.RandomCrop((68, 84), 2, fill=FILL), v2.ToImage()]
    convert = v2.ToDtype({"image": torch.float32, "mask": torch.int64}, scale=True)
    image, mask = v2.Compose([*steps, convert], image=0, masks=1)(IMAGE, with_palette(MASK))
    assert mask.dtype == torch.int64 and np.array_equal(mask, np.pad(MASK, 2, constant_values=255))
    assert np.allclose(image[0], np.pad(MASK, 2) / 255)


@pytest.mark.parametrize(
    "values",
    [
        MASK > 99,
        MASK * np.uint16(300),
        -MASK.astype(">i4"),
        MASK.astype(np.int64) << 40,
        MASK / 7,
        IMAGE + np.arange(3),
    ],
    ids=lambda values: str(values.dtype),
)
def test_a_mask_of_any_type_keeps_its_values(values):
    chain = v2.Compose([v2.Resize((32, 20)), v2.RandomHorizontalFlip(1)], image=0, masks=[1])
    found = chain((IMAGE, values))[1]
    assert found.dtype.name == values.dtype.name and np.array_equal(found, values[::2, ::4][:, ::-1])


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (with_palette(MASK), {}),
        (with_palette(MASK), {"transparency": 0}),
        *((with_palette(MASK % 2**bits), {"bits": bits}) for bits in (1, 2, 4)),
        (Image.fromarray(MASK), {}),
        (Image.fromarray(MASK > 99), {}),
        (Image.fromarray(MASK * np.uint16(300)), {}),
        (photo(64, 80), {}),
    ],
    ids=lambda value: getattr(value, "mode", str(value)),
)
def test_a_mask_file_gives_its_own_numbers(image, options):
    found = v2.Compose([v2.RandomVerticalFlip(1)], image=0, masks=1)((IMAGE, encode(image, "PNG", **options)))[1]
    assert np.array_equal(found[::-1], image) and found.dtype == (np.uint16 if image.mode == "I;16" else np.uint8)


@given(*[st.integers(1, 40)] * 2, st.sampled_from([1, 2, 4, 8]), st.integers(0, 999))
def test_our_reader_of_masks_gives_pillows_values_for_every_filter(height, width, bits, seed):
    data = filtered_png(height, width, bits, np.random.default_rng(seed))
    assert np.array_equal(read_mask(data, (height, width)), opened(data))


def test_a_mask_with_any_changed_byte_or_cut_is_left_to_pillow():
    data = filtered_png(5, 6, 8, np.random.default_rng(0))
    for at in range(len(data)):
        assert read_mask(data[:at], (5, 6)) is None
        assert read_mask(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], (5, 6)) is None


def test_fields_are_named_by_key_position_or_attribute():
    pair = collections.namedtuple("pair", "photo truth")
    for given_, image, mask in [
        (pair(IMAGE, MASK), "photo", "truth"),
        (pair(IMAGE, MASK), 0, 1),
        ([IMAGE, MASK], 0, -1),
    ]:
        found = v2.Compose([v2.CenterCrop(8)], image=image, masks=[mask])(given_)
        assert type(found) is type(given_) and np.array_equal(found[1], MASK[28:36, 36:44])


def test_each_view_has_its_own_masks_and_boxes():
    one, other = whole([v2.Views([v2.RandomHorizontalFlip(1), v2.CenterCrop((64, 10))])])(sample())
    assert np.array_equal(one["mask"], MASK[:, ::-1]) and np.array_equal(other["mask"], MASK[:, 35:45])
    assert (one["names"], other["names"]) == (["a", "b", "c"], ["b", "c"])


def test_with_exif_masks_and_boxes_belong_to_the_upright_image():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode(photo(80, 64), exif=exif)
    chain = v2.Compose([v2.RandomHorizontalFlip(0)], image=0, masks=[1, 2], boxes=3, exif=True)
    image, *masks, boxes = chain((data, MASK, encode(Image.fromarray(np.rot90(MASK)), "PNG", exif=exif), BOXES))
    assert np.array_equal(image, ImageOps.exif_transpose(opened(data)))
    assert np.array_equal(masks, [MASK, MASK]) and np.array_equal(boxes, BOXES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": MASK[1:]}, r"mask 'mask' has the shape \(63, 80\), but its image is \(64, 80\)"),
        ({"mask": encode(with_palette(MASK), "PNG")[:-30]}, "PNG"),
        ({"mask": None}, "a mask must be"),
        ({"image": None}, "'image' should hold the image"),
        ({"image": encode(photo(64, 80))[:-200]}, "cut short"),
        ({"boxes": [1, 2, 3, 4]}, r"boxes 'boxes' must be .* not of the shape \(4,\)"),
        ({"boxes": [[1, 2, 3], [1]]}, r"shape \(n, 4\)"),
        ({"boxes": [[30, 30, 5, 5]] * 3}, "x1 <= x2"),
        ({"boxes": [[0, 0, 5, np.nan]] * 3}, "nan"),
        ({"names": ["a"]}, "'names' must have an entry for each of the 3 boxes"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_bad_input_is_that_samples_error(change, message):
    samples = [sample(), sample() | change, sample()]
    options = {"batch_size": 3, "transform": whole([v2.RandomHorizontalFlip()])}
    with pytest.raises((TypeError, ValueError), match=f"(?s){message}.*index 1"):
        list(bl.DataLoader(samples, **options))
    assert [len(batch["image"]) for batch in bl.DataLoader(samples, on_error="skip", **options)] == [2]


def test_a_fill_that_the_mask_cannot_hold_is_an_error():
    with pytest.raises(ValueError, match="is of bool, which cannot hold fill=255"):
        v2.Compose([v2.RandomCrop((66, 82), 1, fill=FILL)], image=0, masks=1)((IMAGE, MASK > 0))


def test_a_missing_field_is_named():
    with pytest.raises(ValueError, match=r"names the field 'image', but the sample has only the fields \['mask'\]"):
        whole([v2.CenterCrop(8)])({"mask": MASK})


@pytest.mark.parametrize("crop", [bl.RandomResizedCrop(8), v2.Compose([v2.Resize(8), v2.RandomCrop(8)])], ids=repr)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_crop_each_for_an_image_and_its_mask_gets_a_warning(crop, workers):
    pairs = bl.Packed([(sample()["image"], sample()["mask"])] * 4)
    with pytest.warns(UserWarning, match=r"Compose\(image=\.\.\., masks=\.\.\.\)"):
        list(bl.DataLoader(pairs, 2, transform=(crop, crop), num_workers=workers))
    assert len(list(bl.DataLoader(pairs, 2, transform=(bl.CenterCrop(8), bl.CenterCrop(8))))) == 2
