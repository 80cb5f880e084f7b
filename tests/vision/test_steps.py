"""Each step's pixels, with Pillow and plain formulas as the reference. benchmarks/images_parity.py has torchvision."""

import colorsys
import enum
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pictures import decode, distance, encode, opened, operation, photo
from PIL import Image, ImageEnhance, ImageOps
from scipy import ndimage

import batchline as bl
from batchline import vision as v2
from batchline._context.running import keyed
from batchline.vision._policies import OPERATIONS, _matrix

PHOTO = photo(75, 101)
PIXELS = np.asarray(PHOTO)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NEAREST, BILINEAR = Image.Resampling.NEAREST, Image.Resampling.BILINEAR
each_mode = pytest.mark.parametrize("image", [PHOTO, PHOTO.convert("L")], ids=["RGB", "grey"])


def affine(image, *matrix):
    return image.transform(image.size, Image.Transform.AFFINE, matrix, NEAREST)


# For each operation, amounts and what Pillow makes of one.
BY_PILLOW = {
    "Identity": ([0], lambda image, _: image),
    "ShearX": ([-0.77, 0.31], lambda image, a: affine(image, 1, a, 0, 0, 1, 0)),
    "ShearY": ([-0.77, 0.31], lambda image, a: affine(image, 1, 0, 0, a, 1, 0)),
    "TranslateX": ([-9.9, 200], lambda image, a: affine(image, 1, 0, -int(a), 0, 1, 0)),
    "TranslateY": ([-9.9, 32], lambda image, a: affine(image, 1, 0, 0, 0, 1, -int(a))),
    "Rotate": ([-130.5, 9], lambda image, a: image.rotate(a, NEAREST)),
    "Brightness": ([-0.6, 0.9], lambda image, a: ImageEnhance.Brightness(image).enhance(1 + a)),
    "Color": ([-0.6, 0.9], lambda image, a: ImageEnhance.Color(image).enhance(1 + a)),
    "Contrast": ([-0.6, 0.9], lambda image, a: ImageEnhance.Contrast(image).enhance(1 + a)),
    "Sharpness": ([-0.6, 0.9], lambda image, a: ImageEnhance.Sharpness(image).enhance(1 + a)),
    "Posterize": ([2, 7], ImageOps.posterize),
    "Solarize": ([0, 0.3, 1], lambda image, a: ImageOps.solarize(image, 255 * a)),
    "AutoContrast": ([0], lambda image, _: ImageOps.autocontrast(image)),
    "Equalize": ([0], lambda image, _: ImageOps.equalize(image)),
}


@each_mode
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_of_the_policies_is_pillows(image, name):
    image = image.point(lambda level: 30 + level * 3 // 4) if name == "AutoContrast" else image
    amounts, reference = BY_PILLOW[name]
    for amount in amounts:
        assert distance(operation(name, amount)(image), reference(image, amount)).mean() < 0.7


@pytest.mark.parametrize(("name", "amount"), [("ShearX", 0.2), ("ShearY", -0.2), ("Rotate", 90)])
def test_between_two_pixels_the_nearest_is_the_one_that_pytorch_picks(name, amount):
    height, width = 75, 100
    a, b, c, d, e, f = _matrix(name, amount, height, width)
    middle = [(a * width + b * height - width) / 2 + c, (d * width + e * height - height) / 2 + f]
    theta = torch.tensor([[a, d], [b, e], middle], dtype=torch.float32) / torch.tensor([width / 2, height / 2])
    y, x = np.indices((height, width))
    places = torch.tensor(np.dstack([x - (width - 1) / 2, y - (height - 1) / 2, x * 0 + 1]), dtype=torch.float32)
    image = torch.from_numpy(PIXELS[:, :width].copy()).permute(2, 0, 1)
    expected = torch.nn.functional.grid_sample(image[None].float(), (places @ theta)[None], "nearest", "zeros", False)
    assert distance(operation(name, amount)(image), expected[0]).mean() < 0.5


def test_a_bilinear_rotation_blends_with_the_fill():
    found = operation("Rotate", 33, interpolation="bilinear", fill=(9, 99, 199))(PHOTO)
    for channel, fill in enumerate((9, 99, 199)):
        plane = PIXELS[..., channel].astype(float)
        expected = ndimage.rotate(plane, 33, reshape=False, order=1, mode="grid-constant", cval=fill)
        assert np.abs(found[..., channel] - expected).max() < 2


@pytest.mark.parametrize("turn", [-0.5, -0.07, 0.01, 0.3])
def test_hue_turns_the_colour_wheel(turn):
    pixels = PIXELS[::3, ::3]
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels.reshape(-1, 3).tolist()]
    expected = np.reshape([colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in hsv], pixels.shape)
    assert np.abs(v2.ColorJitter(hue=(turn, turn))(pixels) - expected).max() < 1.2


@pytest.mark.parametrize(
    ("name", "enhance"),
    [("brightness", ImageEnhance.Brightness), ("contrast", ImageEnhance.Contrast), ("saturation", ImageEnhance.Color)],
)
def test_jitter_by_a_fixed_factor(name, enhance):
    assert distance(v2.ColorJitter(**{name: (1.4, 1.4)})(PHOTO), enhance(PHOTO).enhance(1.4)).mean() < 0.7


@each_mode
def test_grey_solarize_and_flips(image):
    assert distance(v2.RandomGrayscale(1)(image), image.convert("L").convert(image.mode)).max() <= 1
    assert np.array_equal(v2.RandomSolarize(128, 1)(image), ImageOps.solarize(image, 128))
    assert np.array_equal(v2.RandomHorizontalFlip(1)(image), ImageOps.mirror(image))
    assert np.array_equal(v2.RandomVerticalFlip(1)(image), ImageOps.flip(image))


@given(*[st.integers(1, 70)] * 2, *[st.integers(0, 15)] * 2, st.floats(0.05, 9))
def test_blur_is_a_gaussian_with_mirrored_edges(height, width, down, across, sigma):
    pixels = np.asarray(photo(height, width))
    expected = ndimage.gaussian_filter(pixels.astype(float), sigma, mode="mirror", radius=(down, across), axes=(0, 1))
    assert np.abs(v2.GaussianBlur((2 * across + 1, 2 * down + 1), sigma)(pixels) - expected).max() < 1


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ({"size": 30}, (30, 40)),
        ({"size": [30]}, (30, 40)),
        ({"size": (30, 7)}, (30, 7)),
        ({"size": 150, "max_size": 160}, (118, 160)),
        ({"size": None, "max_size": 50}, (37, 50)),
    ],
    ids=str,
)
def test_resize_picks_torchvisions_size(arguments, shape):
    assert distance(v2.Resize(**arguments)(PHOTO), PHOTO.resize(shape[::-1], BILINEAR)).mean() < 0.6


@given(*[st.integers(1, 200)] * 2, st.sampled_from(["nearest", "nearest-exact"]))
def test_nearest_neighbours_are_pytorchs(height, width, mode):
    tensor = torch.from_numpy(PIXELS.copy()).permute(2, 0, 1)
    expected = torch.nn.functional.interpolate(tensor[None].contiguous(), (height, width), mode=mode)[0]
    assert torch.equal(v2.Resize((height, width), mode)(tensor), expected)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_padding_is_numpys(mode, dtype):
    pixels = PIXELS[:5, :9].astype(dtype)
    expected = np.pad(pixels, [(2, 14), (1, 3), (0, 0)], mode, **{"constant_values": 7} if mode == "constant" else {})
    assert np.array_equal(v2.RandomCrop((21, 13), (1, 2, 3, 14), fill=7, padding_mode=mode)(pixels), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_conversion_and_normalising(dtype):
    found = v2.Compose([v2.ToImage(), v2.ToDtype(dtype, scale=True), v2.Normalize(MEAN, STD)])(PHOTO)
    expected = torch.from_numpy((PIXELS / 255 - MEAN) / STD).permute(2, 0, 1)
    assert found.dtype == dtype and found.is_contiguous()
    assert (found - expected).abs().max() < 6 * torch.finfo(dtype).eps


def test_without_to_image_the_result_is_numpy_with_its_channels_last():
    found = v2.Compose([v2.ToDtype(np.float32, scale=True), v2.Normalize(MEAN, STD)])(encode(PHOTO, "PNG"))
    assert found.dtype == np.float32 and np.allclose(found, (PIXELS / 255 - MEAN) / STD, atol=1e-6)
    assert np.array_equal(v2.ToDtype(np.int64)(PIXELS), PIXELS)
    assert np.array_equal(v2.ToDtype(np.uint8, scale=True)(v2.ToDtype(np.float32, scale=True)(PIXELS)), PIXELS)


def test_to_tensor_scales_and_a_grey_image_keeps_its_one_channel():
    found = v2.Compose([v2.ToTensor(), v2.Normalize((0.5,), (0.25,))])(PHOTO.convert("L"))
    assert found.shape == (1, 75, 101)
    assert np.allclose(found[0], (np.asarray(PHOTO.convert("L")) / 255 - 0.5) / 0.25, atol=1e-6)


@pytest.mark.parametrize("value", [0, (1, 2, 3), "random"])
def test_erasing_sets_one_box_in_the_units_of_the_image(value):
    plain = v2.Compose([v2.ToTensor(), v2.Normalize(MEAN, STD)])
    found = v2.Compose([plain, v2.RandomErasing(1, (0.2, 0.3), (1, 1), value)])(PHOTO)
    changed = (found != plain(PHOTO)).any(0)
    assert changed.sum() == changed.any(0).sum() * changed.any(1).sum() > 1400
    if value == "random":
        assert abs(found[:, changed].mean()) < 0.1 and 0.9 < found[:, changed].std() < 1.1
    else:
        assert (torch.tensor(value) == found[:, changed].T).all()


STEPS = [
    *(v2.Resize(24), v2.Resize((9, 40), "bicubic"), v2.Resize(33, "nearest"), v2.RandomResizedCrop(17)),
    *(v2.CenterCrop(20), v2.RandomCrop(21, 3, True, fill=9), v2.RandomCrop(30, None, True, padding_mode="reflect")),
    *(v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(), v2.ColorJitter(0.5, 0.5, 0.5, 0.2), v2.RandomGrayscale(0.5)),
    *(v2.GaussianBlur(5), v2.RandomSolarize(99), v2.TrivialAugmentWide(), v2.RandAugment(4, 20, 31, "bilinear")),
    *(v2.RandomErasing(1, value=5), v2.ToImage()),
]
FILES = {
    "RGB": encode(photo(40, 56)),
    "grey": encode(photo(40, 56).convert("L")),
    "CMYK": encode(photo(40, 56).convert("CMYK")),
    "palette": encode(photo(40, 56).convert("P"), "PNG"),
    "alpha": encode(photo(40, 56).convert("RGBA"), "PNG"),
    "16 bits": encode(Image.fromarray(np.asarray(photo(40, 56))[..., 0] * np.uint16(257)), "PNG"),
    "1 × 1": encode(photo(1, 1)),
}


@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=7), st.integers(0, 99), st.sampled_from(list(FILES)))
def test_a_chain_gives_what_its_steps_give_one_by_one(steps, seed, kind):
    # A flip joins the resize after it, whose rounding is not quite symmetric.
    steps = sorted(steps, key=lambda step: isinstance(step, v2.RandomHorizontalFlip | v2.RandomVerticalFlip))
    steps += [v2.ToDtype(np.float32, scale=True), v2.Normalize(MEAN, STD), v2.RandomErasing(), v2.CenterCrop(25)]
    with keyed(seed):
        found = v2.Compose(steps)(FILES[kind])
    expected = FILES[kind]
    with keyed(seed):
        for step in steps:
            expected = step(expected)
    assert type(found) is type(expected) and np.array_equal(found, expected)


@pytest.mark.parametrize("kind", FILES)
def test_every_kind_of_file_goes_through_every_step_as_its_rgb_pixels(kind):
    pixels = np.asarray(decode(FILES[kind])) if kind != "16 bits" else np.asarray(photo(40, 56))[..., [0, 0, 0]]
    for step in [*STEPS, *(operation(name, BY_PILLOW[name][0][0]) for name in OPERATIONS)]:
        with keyed(1):
            found = step(FILES[kind])
        with keyed(1):
            assert np.array_equal(found, step(pixels)), step


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_as_pillow_turns(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(photo(20, 30), kind, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(opened(data)))
    for source in (data, opened(data)):
        assert np.array_equal(v2.Compose([lambda image: image], exif=True)(source), expected)
    assert np.array_equal(bl.CenterCrop(12, exif=True)(data), bl.CenterCrop(12)(expected))
    with keyed(0):
        found = bl.RandomResizedCrop(12, exif=True)(data)
    with keyed(0):
        assert np.array_equal(found, bl.RandomResizedCrop(12)(expected))


def test_a_function_anywhere_gets_what_the_chain_has_so_far():
    steps = [v2.RandomResizedCrop(16), v2.TrivialAugmentWide(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    steps += [v2.Normalize(MEAN, STD), v2.RandomErasing(1), v2.RandomHorizontalFlip(1)]
    for place in range(len(steps) + 1):
        seen = []
        with keyed(place):
            found = v2.Compose([*steps[:place], lambda x, seen=seen: seen.append(x) or x, *steps[place:]])(FILES["RGB"])
        with keyed(place):
            assert torch.equal(found, v2.Compose(steps)(FILES["RGB"]))
        with keyed(place):
            assert np.array_equal(seen[0], v2.Compose(steps[:place])(FILES["RGB"]) if place else decode(FILES["RGB"]))


def test_views_are_what_the_chains_give_alone():
    chains = [v2.RandomResizedCrop(20), v2.Compose([v2.RandomCrop(9), v2.GaussianBlur(3)]), v2.Resize(7, "nearest")]
    for data in FILES["RGB"], FILES["palette"]:
        with keyed(3):
            found = v2.Compose([v2.Views(chains), v2.ToTensor()])(data)
        with keyed(3):
            expected = [v2.ToTensor()(chain(data)) for chain in chains]
        assert type(found) is list and all(map(torch.equal, found, expected)) and len(found) == 3


def test_a_step_leaves_its_input_alone():
    pixels = PIXELS.copy()
    for step in STEPS:
        assert not np.shares_memory(np.asarray(step(pixels)), pixels)
    assert np.array_equal(pixels, PIXELS)


def test_a_chain_survives_pickling_and_takes_torchvisions_forms_of_arguments():
    mode = enum.Enum("InterpolationMode", {"BICUBIC": "bicubic"}).BICUBIC
    chain = v2.Compose(transforms=[v2.Resize(size=[8], interpolation=mode), v2.Resize(4, Image.Resampling.NEAREST)])
    copy = pickle.loads(pickle.dumps(chain))
    assert repr(copy) == (
        "Compose([Resize(size=8, interpolation='bicubic', max_size=None), "
        "Resize(size=4, interpolation='nearest', max_size=None)])"
    )
    assert np.array_equal(copy(PHOTO), chain(PHOTO))


@pytest.mark.parametrize(
    ("step", "arguments", "refused"),
    [
        (v2.Resize, [8], {"antialias": False}),
        (v2.Resize, [8], {"interpolation": "lanczos"}),
        (v2.Resize, [8], {"max_size": 8}),
        (v2.RandomResizedCrop, [8], {"antialias": None}),
        (v2.RandomResizedCrop, [8], {"flip": True}),
        (v2.RandomCrop, [8], {"padding_mode": "wrap"}),
        (v2.RandomCrop, [8], {"padding": (1, 2, 3)}),
        (v2.RandomCrop, [8], {"fill": {"keypoints": 0}}),
        (v2.RandomHorizontalFlip, [], {"p": 1.5}),
        (v2.ColorJitter, [], {"hue": 0.6}),
        (v2.ColorJitter, [], {"contrast": (2, 1)}),
        (v2.GaussianBlur, [], {"kernel_size": 4}),
        (v2.GaussianBlur, [3], {"sigma": 0}),
        (v2.TrivialAugmentWide, [], {"interpolation": "bicubic"}),
        (v2.RandAugment, [], {"magnitude": 31}),
        (v2.ToDtype, [], {"dtype": torch.complex64}),
        (v2.Normalize, [MEAN, STD], {"inplace": True}),
        (v2.Normalize, [MEAN], {"std": (1, 0, 1)}),
        (v2.Normalize, [], {"mean": [math.nan], "std": [1]}),
        (v2.RandomErasing, [], {"inplace": True}),
        (v2.RandomErasing, [], {"value": "noise"}),
        (v2.RandomChoice, [[len, len]], {"p": [1]}),
        (v2.Compose, [], {"steps": [v2.ToImage]}),
        (v2.Compose, [[len]], {"masks": [1]}),
        (v2.Compose, [[len]], {"labels": [1], "image": 0}),
        (v2.MixUp, [], {"alpha": 0}),
        (v2.CutMix, [], {"labels_getter": None}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or (next(iter(value)) if isinstance(value, dict) else ""),
)
def test_what_is_not_supported_is_refused_by_name(step, arguments, refused):
    with pytest.raises((TypeError, ValueError), match=next(iter(refused))):
        step(*arguments, **refused)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([v2.Normalize(MEAN, STD)], "Normalize needs floats"),
        ([v2.ToTensor(), v2.Normalize(MEAN, STD), v2.GaussianBlur(3)], "cannot follow Normalize"),
        ([lambda image: image / 255, v2.Resize(8)], "must be uint8, not float64"),
        ([v2.RandomCrop(76)], r"crop of \(76, 76\) is larger than the image of \(75, 101\)"),
        ([v2.RandomCrop(8, 900, fill=300)], "fill must lie in 0 … 255"),
        ([v2.Resize(60000)], "the limit is 178,956,970 pixels"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_chain_that_cannot_run_says_why(steps, message):
    with keyed(0), pytest.raises((TypeError, ValueError), match=message):
        v2.Compose(steps)(PIXELS)


def test_a_missing_name_says_that_torchvisions_can_stand_in_the_chain():
    with pytest.raises(AttributeError, match=r"no RandomPerspective.*torchvision"):
        v2.RandomPerspective  # noqa: B018
