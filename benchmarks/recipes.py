"""Whole image recipes on the photos in $PHOTOS, from files to normalised `float32` batches, on two workers.

    python benchmarks/recipes.py [RECIPE ...]

torchvision runs the same steps in PyTorch's loader with persistent workers, both on Pillow and on its own decoder;
the row shows the faster. albumentations decodes with OpenCV, in the same loader. DALI has two threads. Both have the
nearest steps that they offer, and leave MixUp and CutMix to torchvision. A peer that is not installed is left out.
DINO takes every tenth photo. The masks are made from the photos: palette PNGs with smooth regions of 21 classes.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import torchvision
from harness import drain, figure, installed, medians, photos, rate, row, seconds
from PIL import Image
from torchvision.transforms import v2 as tv

import batchline as bl
from batchline import vision

WORKERS, SIZE, CLASSES = 2, 224, 1000
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Size, share of the area, and the chances of a blur and of solarising.
VIEWS = [(224, (0.4, 1.0), 1.0, 0.0), (224, (0.4, 1.0), 0.1, 0.2), *[(96, (0.05, 0.4), 0.5, 0.0)] * 8]
RECIPES = {
    "classification": "Crop, flip, `TrivialAugmentWide`, normalise, `RandomErasing`",
    "mixed": "The same with `MixUp` or `CutMix`",
    "dino": "DINO's ten views",
    "segmentation": "Segmentation: a JPEG and a palette PNG, crop, flip, normalise",
    "crop": "Crop and flip alone, to `uint8`",
}


def chains(v2, recipe):
    """One chain for each view. `v2` is torchvision's module or ours."""
    output = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    crop = [v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()]
    if recipe == "dino":
        return [
            [
                v2.RandomResizedCrop(size, scale, interpolation=tv.InterpolationMode.BICUBIC),
                v2.RandomHorizontalFlip(),
                v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                v2.RandomGrayscale(0.2),
                v2.RandomApply([v2.GaussianBlur(9, (0.1, 2.0))], blur),
                v2.RandomSolarize(128, solarize),
                *output,
            ]
            for size, scale, blur, solarize in VIEWS
        ]
    if recipe in ("crop", "segmentation"):
        return [crop + (output[:1] if recipe == "crop" else output)]
    return [[*crop, v2.TrivialAugmentWide(), *output, v2.RandomErasing(0.1)]]


def mix(v2):
    return v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)])


def write_files(root, with_masks):
    for folder in ("images/0", "masks/0"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for i, file in enumerate(photos()):
        if not (link := root / f"images/0/{i:04d}.jpg").exists():
            link.symlink_to(file.resolve())
        if with_masks and not (path := root / f"masks/0/{i:04d}.png").exists():
            size = (image := Image.open(file)).size
            image.draft("L", (7, 7))
            coarse = image.convert("L").resize((7, 7), Image.Resampling.BOX)
            mask = coarse.resize(size, Image.Resampling.BICUBIC).point(lambda level: level // 40 * 3)
            mask.putpalette(np.random.default_rng(0).bytes(768))
            mask.save(path)


def our_loader(root, recipe, workers=WORKERS):
    dataset, steps = bl.ImageFolder(root / "images"), chains(vision, recipe)
    transform = (vision.Views(steps) if recipe == "dino" else vision.Compose(steps[0]), None)
    if recipe == "segmentation":
        dataset = bl.ImageFolder(root / "images", masks=root / "masks")
        transform = vision.Compose(steps[0], image=0, masks=[1])
    return bl.DataLoader(
        bl.Subset(dataset, range(0, len(dataset), 10)) if recipe == "dino" else dataset,
        batch_size(recipe),
        shuffle=True,
        seed=0,
        num_workers=workers,
        transform=transform,
        batch_transform=mix(vision) if recipe == "mixed" else None,
    )


def batch_size(recipe):
    return 10 if recipe == "dino" else 50


def mask_of(path):
    return path.replace("/images/", "/masks/").replace(".jpg", ".png")


class Files(torch.utils.data.Dataset):
    def __init__(self, paths, load):
        self.paths, self.load = paths, load

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.load(self.paths[index]), 0


def in_torchs_loader(paths, recipe, load):
    stack, blend = torch.utils.data.default_collate, mix(tv)
    loader = torch.utils.data.DataLoader(
        Files(paths, load),
        batch_size(recipe),
        shuffle=True,
        num_workers=WORKERS,
        collate_fn=(lambda samples: blend(*stack(samples))) if recipe == "mixed" else stack,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    return rate(loader, len(paths))


def with_torchvision(paths, recipe, on_pillow):
    views = [tv.Compose(steps) for steps in chains(tv, recipe)]

    def load(path):
        image = Image.open(path).convert("RGB") if on_pillow else torchvision.io.decode_image(path, "RGB")
        if recipe == "segmentation":
            return views[0](image, torchvision.tv_tensors.Mask(Image.open(mask_of(path))))
        return [view(image) for view in views] if recipe == "dino" else views[0](image)

    return in_torchs_loader(paths, recipe, load)


def with_albumentations(paths, recipe):
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the network
    import albumentations as a
    import cv2

    cv2.setNumThreads(0)
    crop = [a.RandomResizedCrop((SIZE, SIZE)), a.HorizontalFlip()]
    output = [a.Normalize(MEAN, STD), a.ToTensorV2()]
    policy = [
        *(a.NoOp(), a.Affine(shear={"x": (-45, 45), "y": 0}, p=1), a.Affine(shear={"x": 0, "y": (-45, 45)}, p=1)),
        *(a.Affine(translate_px={axis: (-32, 32), other: 0}, p=1) for axis, other in ("xy", "yx")),
        *(a.Rotate(135, cv2.INTER_NEAREST, p=1), a.RandomBrightnessContrast(0.99, 0, p=1)),
        *(a.ColorJitter(0, 0, 0.99, 0, p=1), a.RandomBrightnessContrast(0, 0.99, p=1), a.Sharpen(p=1)),
        *(a.Posterize((2, 7), p=1), a.Solarize((0, 1), p=1), a.AutoContrast(p=1), a.Equalize(p=1)),
    ]
    erase = a.Erasing(p=0.1)
    steps = {"crop": output[1:], "segmentation": output}.get(recipe, [a.OneOf(policy, 1), output[0], erase, output[1]])
    views = [a.Compose(crop + steps)]
    if recipe == "dino":
        views = [
            a.Compose(
                [
                    a.RandomResizedCrop((size, size), scale, interpolation=cv2.INTER_CUBIC),
                    *(a.HorizontalFlip(), a.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8), a.ToGray(p=0.2)),
                    *(a.GaussianBlur((9, 9), (0.1, 2.0), p=blur), a.Solarize(p=solarize), *output),
                ]
            )
            for size, scale, blur, solarize in VIEWS
        ]

    def load(path):
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
        if recipe == "segmentation":
            return views[0](image=image, mask=np.array(Image.open(mask_of(path))))
        found = [view(image=image)["image"] for view in views]
        return found if recipe == "dino" else found[0]

    return in_torchs_loader(paths, recipe, load)


def with_dali(paths, recipe):
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.auto_aug import trivial_augment

    def chance(p):
        return fn.random.coin_flip(probability=p, dtype=types.BOOL)

    def spread(least, most):
        return fn.random.uniform(range=[least, most])

    def normalised(image, mirror=0):
        return fn.crop_mirror_normalize(image, mean=np.multiply(MEAN, 255), std=np.multiply(STD, 255), mirror=mirror)

    def read(files):
        return fn.readers.file(files=files, random_shuffle=True, initial_fill=64, seed=1)

    # DALI turns the conditions in the decorated function, and in those it calls, into branches of its graph.
    def view(image, size, scale, blur, solarize):
        image = fn.random_resized_crop(image, size=[size, size], random_area=scale, interp_type=types.INTERP_CUBIC)
        if chance(0.8):
            factors = {"brightness": spread(0.6, 1.4), "contrast": spread(0.6, 1.4), "saturation": spread(0.8, 1.2)}
            image = fn.color_twist(image, hue=spread(-36, 36), **factors)
        if chance(0.2):
            image = fn.saturation(image, saturation=0)
        if chance(blur):
            image = fn.gaussian_blur(image, window_size=9, sigma=spread(0.1, 2))
        if chance(solarize):
            image = fn.lookup_table(
                image, keys=list(range(256)), values=[min(i, 255 - i) for i in range(256)], dtype=types.UINT8
            )
        return normalised(image, fn.random.coin_flip())

    @pipeline_def(batch_size=batch_size(recipe), num_threads=WORKERS, device_id=None, enable_conditionals=True)
    def pipeline():
        data, labels = read(paths)
        if recipe == "dino":
            image = fn.decoders.image(data, adjust_orientation=False)
            return tuple([view(image, *arguments) for arguments in VIEWS])
        crop, mirror = {"random_area": [0.08, 1.0], "seed": 2, "adjust_orientation": False}, fn.random.coin_flip()
        image = fn.resize(fn.decoders.image_random_crop(data, **crop), size=[SIZE, SIZE])
        if recipe == "segmentation":
            mask = fn.decoders.image_random_crop(read(list(map(mask_of, paths)))[0], output_type=types.GRAY, **crop)
            mask = fn.resize(mask, size=[SIZE, SIZE], interp_type=types.INTERP_NN, antialias=False)
            return normalised(image, mirror), fn.flip(mask, horizontal=mirror)
        if recipe == "crop":
            return fn.flip(image, horizontal=mirror), labels
        image = normalised(trivial_augment.trivial_augment_wide(image, interp_type=types.INTERP_NN), mirror)
        if chance(0.1):
            image = fn.erase(image, anchor=[40, 40], shape=[90, 90], axis_names="HW")
        return image, labels

    pipe, steps, blend = pipeline(), len(paths) // batch_size(recipe), mix(tv)

    def step():
        batch = pipe.run()
        if recipe == "mixed":
            images = torch.from_numpy(np.asarray(batch[0].as_tensor()))
            blend(images, torch.zeros(len(images), dtype=torch.int64))

    def run():
        # It never stops working ahead: use up what it has ready, and afterwards let it come to rest.
        drain(step() for _ in range(2))
        spent = seconds(lambda: drain(step() for _ in range(steps)))
        time.sleep(3 * spent / steps)
        return steps * batch_size(recipe) / spent

    return run


def compare(root, recipe):
    paths = sorted(map(str, root.glob("images/0/*")))[:: 10 if recipe == "dino" else 1]
    runs = {
        "torchvision on Pillow": with_torchvision(paths, recipe, True),
        "torchvision on its decoder": with_torchvision(paths, recipe, False),
    }
    if installed("albumentations"):
        runs["albumentations"] = with_albumentations(paths, recipe)
    if installed("nvidia.dali"):
        runs["DALI on the CPU"] = with_dali(paths, recipe)
    rates = medians(runs | {"ours": rate(our_loader(root, recipe), len(paths))}, warm_up=False)
    ours = rates.pop("ours")
    del rates[min(list(rates)[:2], key=rates.get)]
    for name, theirs in rates.items():
        row(RECIPES[recipe], f"{figure(ours)} images/s", f"{name}: {figure(theirs)}", ours / theirs)


def memory(root):
    loader, sizes = our_loader(root, "mixed"), []
    for _ in range(12):
        drain(loader)
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    row(
        "Memory with `MixUp` or `CutMix`",
        f"{max(sizes[1:4]):.0f} MB in epochs 2 to 4, {max(sizes[9:]):.0f} MB in 10 to 12",
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        names = sys.argv[1:] or [*RECIPES, "memory"]
        write_files(Path(folder), "segmentation" in names)
        for name in names:
            memory(Path(folder)) if name == "memory" else compare(Path(folder), name)
