"""How near `batchline.vision` is to torchvision's v2 on `uint8` tensors. It fails if they are too far apart.

    PHOTOS=folder python benchmarks/vision_parity.py [pixels] [draws] [accuracy]

pixels: with its parameters fixed, each step's mean absolute difference in levels of 255, over every 25th photo.
draws: each random parameter beside torchvision's, by the two-sample Kolmogorov-Smirnov test, or by chi-squared for a
choice. A row has the least p-value of its transform. With about forty tests, equal distributions pass 0.0001 in all but
one run of 250.
accuracy: timm's resnet18.a1_in1k on the photos, which must be one for each ImageNet class, in the classes' order.
"""

import collections
import sys
from unittest import mock

import numpy as np
import torch
from harness import figure, photos, row
from PIL import Image
from scipy import stats
from torchvision.transforms import v2 as tv
from torchvision.transforms.v2 import functional as F

import batchline as bl
from batchline import vision
from batchline._context.running import draw_key, keyed
from batchline._native import image as native
from batchline._transforms.geometry import Box, random_box
from batchline._transforms.image_plan import ImagePlan
from batchline._transforms.sample_plan import SamplePlan
from batchline.vision._policies import OPERATIONS

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MODES = {mode.value: mode for mode in tv.InterpolationMode}
DRAWS = 5000
misses = []


def report(work, found, holds):
    row(work, found)
    if not holds:
        misses.append(work)


def both(name, *arguments, **options):
    """Our transform of that name and torchvision's, or what a function makes of each module."""
    return [
        (name(v2, *arguments) if callable(name) else getattr(v2, name)(*arguments, **options)) for v2 in (vision, tv)
    ]


def operation(name, amount, mode):
    ours, theirs = both("TrivialAugmentWide", interpolation=MODES[mode])
    ours._change = lambda plan: ours._operate(plan, name, amount)
    return ours, lambda image: theirs._apply_image_or_video_transform(image, name, amount, MODES[mode], theirs._fill)


def resized_crop(mode):
    ours = vision.RandomResizedCrop(224, interpolation=mode)
    box = lambda image: random_box(draw_key(), *image.shape[1:], ours._scale, ours._ratio)  # noqa: E731
    return ours, lambda image: F.resized_crop(image, *box(image), [224, 224], MODES[mode])


def erasing():
    ours = vision.RandomErasing(1, value=(9, 99, 199))
    ours._box = lambda height, width: Box(3, 5, height // 2, width // 3)
    colour = torch.tensor(ours._value)[:, None, None]
    return ours, lambda image: F.erase(image, *ours._box(*image.shape[1:]), colour)


def mixing(name):
    """Ours draws; torchvision is told the share, and the box that differs."""
    ours, theirs = both(name, num_classes=2)
    pair, labels = lambda image: torch.stack([image, 255 - image]), torch.arange(2)

    def told(image):
        mixed, shares = ours(pair(image).float(), labels)
        y, x = (found.tolist() or [-1] for found in (mixed[0, 0] != image[0]).nonzero().T)
        box = (max(min(x), 0), max(min(y), 0), max(x) + 1, max(y) + 1)
        return theirs.transform(
            pair(image).float(), {"lam": float(shares[0, 0]), "box": box, "labels": None, "batch_size": 2}
        )

    return lambda image: ours(pair(image).float(), labels)[0], told


def fixed_steps():
    """For each row, pairs of our step and torchvision's."""
    modes = ["bilinear", "bicubic", "nearest", "nearest-exact"]
    jitters = [{name: (f, f)} for name in ("brightness", "contrast", "saturation") for f in (0.6, 1.4)]
    scaled = lambda v2, *steps: v2.Compose([*steps, lambda image: image * 255])  # noqa: E731

    def padded(v2, mode):
        return v2.Compose([v2.CenterCrop(40), v2.RandomCrop((50, 60), (10, 5), fill=7, padding_mode=mode)])

    found = {
        "`Resize`": [both("Resize", size, MODES[mode]) for mode in modes for size in (232, (600, 99))],
        "`RandomResizedCrop`": list(map(resized_crop, modes)),
        "`CenterCrop`, `RandomCrop` and the flips": [
            *(both("CenterCrop", size) for size in (223, (601, 100))),
            *(both(padded, mode) for mode in ("constant", "edge", "reflect", "symmetric")),
            *(both("RandomHorizontalFlip", 1), both("RandomVerticalFlip", 1)),
        ],
        "`ColorJitter`": [both("ColorJitter", **j) for j in [*jitters, {"hue": (-0.4, -0.4)}, {"hue": (0.05, 0.05)}]],
        "`RandomGrayscale` and `RandomSolarize`": [both("RandomGrayscale", 1), both("RandomSolarize", 128, 1)],
        "`GaussianBlur`": [both("GaussianBlur", *a) for a in [(23, 2.0), ((3, 9), 0.8), (5, 0.1)]],
        "`ToDtype`, `ToTensor` and `Normalize`": [
            both(lambda v2: scaled(v2, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD))),
            (scaled(vision, vision.ToTensor()), lambda image: F.to_dtype(image, scale=True) * 255),
        ],
        "`RandomErasing`, `MixUp` and `CutMix`": [erasing(), mixing("MixUp"), mixing("CutMix")],
    }
    amounts = {"Rotate": [-130.5, 9, 90], "Posterize": [2, 7], "Solarize": [0.3, 1], "TranslateX": [-9.6, 32]}
    amounts |= {"TranslateY": [-9.6, 32], "Identity": [0], "AutoContrast": [0], "Equalize": [0]}
    for name in OPERATIONS:
        group = "shear, translation and rotation" if name in OPERATIONS[:6] else "eight changes of colour"
        found.setdefault(f"The policies' {group}", []).extend(
            operation(name, amount, mode)
            for amount in amounts.get(name, [-0.99, 0.2])
            for mode in ("nearest", "bilinear")[: 1 + (name in OPERATIONS[1:6])]
        )
    return found


def pixels():
    images = [F.pil_to_tensor(Image.open(file).convert("RGB")).contiguous() for file in photos()[::25]]
    for name, pairs in fixed_steps().items():
        errors = np.empty((len(pairs), len(images)))
        for place, seed in np.ndindex(errors.shape):
            results = []
            for step in pairs[place]:
                with keyed(seed):
                    results.append(step(images[seed]))
            assert results[0].shape == results[1].shape and results[0].dtype == results[1].dtype, name
            errors[place, seed] = (results[0].float() - results[1]).abs().mean()
        worst = errors.mean(1).max()
        report(
            f"{name}: levels off", f"{worst:.3f} at the worst setting; {errors.max():.2f} in the worst photo", worst < 1
        )


def our_calls(step, owner, method, image, count=DRAWS):
    """The arguments that `step` gives a method of its plan, which is not run."""
    found = []
    with keyed(0), mock.patch.object(owner, method, lambda _, *given: found.append(given)):
        for _ in range(count):
            step._planned(image)
    return found


def their_draws(step, image, *names):
    return [[found[name] for name in names] for found in (step.make_params([image]) for _ in range(DRAWS))]


def continuous(ours, theirs):
    return [
        stats.ks_2samp(a, b).pvalue for a, b in zip(np.array(ours, float).T, np.array(theirs, float).T, strict=True)
    ]


def discrete(ours, theirs):
    a, b = collections.Counter(ours), collections.Counter(theirs)
    return [stats.chi2_contingency([[a[k] for k in a], [b[k] for k in a]]).pvalue if a.keys() == b.keys() else 0]


def parameters():
    """Each random transform's name, and its p-values."""
    image, small = torch.zeros(3, 200, 500, dtype=torch.uint8), torch.randint(256, (3, 8, 9), dtype=torch.uint8)
    ours, theirs = both("RandomResizedCrop", 8)
    boxes = [call[0] for call in our_calls(ours, SamplePlan, "crop", image)]
    yield "RandomResizedCrop", continuous(boxes, their_draws(theirs, image, "top", "left", "height", "width"))

    ours, theirs = both("RandomCrop", 224, (1, 2, 3, 4), pad_if_needed=True)
    corners = [(top - pad[1], left - pad[0]) for top, left, pad in their_draws(theirs, image, "top", "left", "padding")]
    yield "RandomCrop", continuous([call[0][:2] for call in our_calls(ours, SamplePlan, "crop", image)], corners)

    ours, theirs = both("RandomErasing", 1)
    boxes = [found[:4] for found in their_draws(theirs, image, *"ijhwv") if found[4] is not None]
    yield "RandomErasing", continuous([call[0] for call in our_calls(ours, ImagePlan, "erase", image)], boxes)

    ours, theirs = both("GaussianBlur", 5)
    sigmas = [sigma[:1] for [sigma] in their_draws(theirs, image, "sigma")]
    yield "GaussianBlur", continuous([call[-1:] for call in our_calls(ours, ImagePlan, "change", image)], sigmas)

    ours, theirs = both("ColorJitter", 1.2, 0.4, 0.2, 0.1)
    codes = [native.BRIGHTNESS, native.CONTRAST, native.SATURATE, native.HUE]
    calls = [dict(four) for four in np.reshape(our_calls(ours, ImagePlan, "change", image), (-1, 4, 2))]
    drawn = their_draws(
        theirs, image, "fn_idx", *(f"{n}_factor" for n in ("brightness", "contrast", "saturation", "hue"))
    )
    orders = discrete([tuple(map(codes.index, call)) for call in calls], [tuple(d[0].tolist()) for d in drawn])
    yield "ColorJitter", orders + continuous([list(map(call.get, codes)) for call in calls], [d[1:] for d in drawn])

    for name in ("TrivialAugmentWide", "RandAugment"):
        (ours, theirs), picks = both(name), []
        theirs._apply_image_or_video_transform = lambda image, *pick, picks=picks, **_: picks.append(pick) or image
        for _ in range(3 * DRAWS):
            theirs(image)
        sides = [call[1:] for call in our_calls(ours, type(ours), "_operate", image, 3 * DRAWS)], picks
        # An operation with no magnitude counts as one pick, and a translation is by whole pixels.
        digits = dict.fromkeys(["Identity", "AutoContrast", "Equalize"], -9)
        yield (
            name,
            discrete(
                *(
                    [(op, int(a) if "Translate" in op else round(a, digits.get(op, 3))) for op, a in side]
                    for side in sides
                )
            ),
        )

    for name, make in {
        "RandomHorizontalFlip": lambda v2: v2.RandomHorizontalFlip(),
        "RandomVerticalFlip": lambda v2: v2.RandomVerticalFlip(0.2),
        "RandomGrayscale": lambda v2: v2.RandomGrayscale(),
        "RandomSolarize": lambda v2: v2.RandomSolarize(99),
        "RandomApply": lambda v2: v2.RandomApply([v2.RandomHorizontalFlip(1)], 0.8),
        "RandomChoice": lambda v2: v2.RandomChoice([v2.RandomHorizontalFlip(p) for p in (0, 1)], [1, 3]),
    }.items():
        with keyed(0):
            yield name, discrete(*([torch.equal(step(small), small) for _ in range(DRAWS)] for step in both(make)))

    batch = torch.stack([torch.zeros(1, 20, 30), torch.ones(1, 20, 30)]), torch.arange(2)
    for name in ("MixUp", "CutMix"):
        sides = []
        for step in both(name, alpha=0.5, num_classes=2):
            with keyed(0):  # the share, and how much of the other image lies in the upper and in the left third
                mixed = [(images[0, 0], shares[0, 0]) for images, shares in (step(*batch) for _ in range(DRAWS))]
            sides.append(np.round([(share, x[:7].mean(), x[:, :10].mean()) for x, share in mixed], 3))
        yield name, continuous(*sides)


def draws():
    torch.manual_seed(0)
    for name, chances in parameters():
        report(f"`{name}`: draws", f"p = {figure(min(chances))}", min(chances) > 1e-4)


def accuracy():
    import timm

    model, files = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval(), photos()

    def recipe(v2):
        output = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
        return v2.Compose([v2.Resize(235, MODES["bicubic"]), v2.CenterCrop(224), *output])

    chains = recipe(vision), [lambda file: F.pil_to_tensor(Image.open(file).convert("RGB")), recipe(tv)]
    guesses = []
    for samples, chain in zip([[file.read_bytes() for file in files], files], chains, strict=True):
        with torch.inference_mode():
            batches = (
                batch.to(memory_format=torch.channels_last) for batch in bl.DataLoader(samples, 10, transform=chain)
            )
            guesses.append(torch.cat([model(batch).argmax(1) for batch in batches]))
    ours, theirs = (int((found == torch.arange(len(files))).sum()) for found in guesses)
    summary = f"{ours} right, and {theirs} through torchvision; {int((guesses[0] != guesses[1]).sum())} answers differ"
    report(f"`resnet18.a1_in1k` on {len(files):,} photos", summary, abs(ours - theirs) <= 3)


if __name__ == "__main__":
    for part in (pixels, draws, accuracy):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
    sys.exit(f"too far from torchvision: {misses}" if misses else 0)
