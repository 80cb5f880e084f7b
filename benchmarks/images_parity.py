"""How near the crops are to torchvision's, on the photos in $PHOTOS. It fails if they are too far apart.

Pixels: the mean absolute difference from torchvision on Pillow, in levels of 255; random crops get the same box.
Boxes: the largest Kolmogorov-Smirnov distance between our boxes' and torchvision's top, left, height and width.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torchvision
from harness import figure, photos, row
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional

import batchline as bl
from batchline._context.running import draw_key, keyed
from batchline._transforms import geometry

BOXES = 10_000
misses = []


def report(work, found, holds):
    row(work, found)
    if not holds:
        misses.append(work)


def pixels(files, mode):
    center = bl.CenterCrop(224, resize=256, interpolation=mode)
    random = bl.RandomResizedCrop(224, interpolation=mode)
    errors = {"CenterCrop(224, resize=256)": [], "RandomResizedCrop(224)": []}
    for seed, file in enumerate(files):
        data, image = file.read_bytes(), Image.open(file).convert("RGB")
        with keyed(seed):
            box = geometry.random_box(draw_key(), image.height, image.width, random.scale, random.ratio)
        with keyed(seed):
            ours = center(data), random(data)
        theirs = (
            functional.center_crop(functional.resize(image, 256, mode), 224),
            functional.resized_crop(image, *box, (224, 224), mode),
        )
        for found, a, b in zip(errors.values(), ours, theirs, strict=True):
            found.append(np.abs(a.astype(np.int16) - np.asarray(b)).mean())
    for name, found in errors.items():
        summary = f"{np.mean(found):.3f} on average; {max(found):.2f} in the worst photo"
        report(f"`{name}`, {mode.value}: levels off torchvision", summary, np.mean(found) <= 1.5)


def boxes():
    torch.manual_seed(0)
    scale, ratio, largest = (0.08, 1.0), (3 / 4, 4 / 3), 0
    for height, width in [(375, 500), (500, 200), (40, 900)]:
        image = Image.new("L", (width, height))
        theirs = np.array([transforms.RandomResizedCrop.get_params(image, scale, ratio) for _ in range(BOXES)])
        ours = np.array([geometry.random_box(key, height, width, scale, ratio) for key in range(BOXES)])
        for a, b in zip(ours.T, theirs.T, strict=True):
            gap = np.cumsum(np.bincount(a, minlength=1000) - np.bincount(b, minlength=1000))
            largest = max(largest, np.abs(gap).max() / BOXES)
    # Two samples of one distribution pass this bound once in 4,000 times.
    report("Random boxes: distance from torchvision's distribution", figure(largest), largest < 0.03)


def folder_and_chain(files):
    with tempfile.TemporaryDirectory() as root:
        for i, file in enumerate(files):
            link = Path(root, ["b", "A", "a-1", "10", "9"][i % 5], ["", "x", "x-y", "x/z"][i % 4], file.name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.resolve())
        ours = bl.ImageFolder(root)
        theirs = torchvision.datasets.ImageFolder(root, loader=lambda path: Path(path).read_bytes())
        equal = ours.classes == theirs.classes and list(ours) == list(theirs)
        report("`ImageFolder`: classes and order beside torchvision's", "equal" if equal else "differ", equal)

        chain = [bl.RandomResizedCrop(224, output="pil"), transforms.TrivialAugmentWide(), transforms.PILToTensor()]
        runs = [
            torch.cat([x for x, _ in bl.DataLoader(ours, 10, True, seed=0, transform=(chain, None), num_workers=n)])
            for n in (0, 1, 3)
        ]
        equal = all(torch.equal(run, runs[0]) for run in runs)
        report("A chain with `TrivialAugmentWide`, 0, 1 and 3 workers", "equal" if equal else "differ", equal)


if __name__ == "__main__":
    for mode in (transforms.InterpolationMode.BILINEAR, transforms.InterpolationMode.BICUBIC):
        pixels(photos(), mode)
    boxes()
    folder_and_chain(photos()[:100])
    sys.exit(f"too far from torchvision: {misses}" if misses else 0)
