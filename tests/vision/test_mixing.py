"""MixUp and CutMix."""

import numpy as np
import pytest
import torch
from support import check_promises, same

import batchline as bl
from batchline import vision as v2
from batchline._context.running import keyed

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 12, 16, 3), np.uint8)
LABELS = np.array([0, 1, 2, 3, 4])
FORMS = {
    "uint8": IMAGES,
    "float32": IMAGES.astype(np.float32),
    "float64": IMAGES.astype(np.float64),
    "tensor": torch.from_numpy(IMAGES).permute(0, 3, 1, 2).float().contiguous(),
    "strided tensor": torch.from_numpy(IMAGES).permute(0, 3, 1, 2),
    "bfloat16": torch.from_numpy(IMAGES).permute(0, 3, 1, 2).bfloat16(),
}


def mixed(step, form, seed):
    """The images with their channels last, and the share that each has of itself."""
    given = FORMS[form]
    with keyed(seed):
        images, labels = step(given, torch.from_numpy(LABELS) if torch.is_tensor(given) else LABELS)
    assert (type(images), images.dtype, type(labels)) == (type(given), given.dtype, type(given))
    share = float(labels[0, 0])
    assert np.allclose(labels, share * np.eye(5, 6) + (1 - share) * np.roll(np.eye(5, 6), 1, 0), atol=1e-6)
    return images.permute(0, 2, 3, 1).float().numpy() if torch.is_tensor(images) else images, share


@pytest.mark.parametrize("form", FORMS)
def test_mixup_blends_each_row_with_the_one_before(form):
    images, share = mixed(v2.MixUp(num_classes=6), form, 0)
    assert 0.05 < share < 0.95
    assert np.abs(images - share * IMAGES - (1 - share) * np.roll(IMAGES, 1, 0)).max() < (
        2 if form == "bfloat16" else 0.501
    )


@pytest.mark.parametrize("form", FORMS)
def test_cutmix_pastes_one_box_and_weighs_the_labels_by_its_area(form):
    for seed in range(10):
        images, share = mixed(v2.CutMix(num_classes=6), form, seed)
        box = (images != IMAGES).any((0, 3))
        assert box.sum() == box.any(0).sum() * box.any(1).sum() == round((1 - share) * box.size)
        assert np.array_equal(images, np.where(box[..., None], np.roll(IMAGES, 1, 0), IMAGES))


@pytest.mark.parametrize(
    "transform", [None, (v2.Compose([v2.RandomCrop(8), v2.ToTensor()]), None)], ids=["rows", "chain"]
)
def test_as_a_batch_transform_the_batches_are_the_same_for_any_workers(transform):
    mix = v2.RandomChoice([v2.MixUp(num_classes=5), v2.CutMix(num_classes=5)])
    first, second = check_promises((IMAGES, LABELS), batch_size=2, transform=transform, batch_transform=mix)
    assert [tuple(labels.shape) for _, labels in first] == [(2, 5), (2, 5), (1, 5)] and not same(first, second)
    with pytest.raises(ValueError, match="as batch_transform"):
        list(bl.DataLoader((IMAGES, LABELS), 2, transform=mix))


def test_labels_are_found_in_dicts_or_by_a_function_and_may_be_shares():
    with keyed(0):
        images, labels = v2.MixUp(num_classes=5)(IMAGES, LABELS)
    for key, given, options in [
        ("label", LABELS, {}),
        ("cls", np.eye(5, dtype=np.float32), {}),
        ("y", LABELS, {"labels_getter": lambda batch: batch["y"]}),
    ]:
        with keyed(0):
            found = v2.MixUp(num_classes=5, **options)({"x": IMAGES, key: given, "id": LABELS + 1})
        assert same(found, {"x": images, key: labels, "id": LABELS + 1})


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((IMAGES[0], 3), "as batch_transform"),
        ((IMAGES, LABELS + 1), "below num_classes=5"),
        ((IMAGES, LABELS[1:]), "a batch of 4 images"),
        ((IMAGES, np.eye(5, 6)), "6 columns"),
        ({"image": IMAGES, "mask": IMAGES[..., 0], "label": LABELS}, "cannot mix masks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_batch_that_cannot_be_mixed_says_why(batch, message):
    with pytest.raises(ValueError, match=message):
        v2.CutMix(num_classes=5)(batch)
