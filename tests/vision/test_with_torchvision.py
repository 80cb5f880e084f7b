"""torchvision's transforms in our chains. Run this file in the benchmarks' environment, which has torchvision."""

import numpy as np
import pytest
import torch
from pictures import decode, encode, photo
from support import check_promises

import batchline as bl
from batchline import vision as v2

torchvision = pytest.importorskip("torchvision")
theirs, marks = pytest.importorskip("torchvision.transforms.v2"), torchvision.tv_tensors

JPEG = encode(photo(40, 56))
PIXELS = np.asarray(decode(JPEG))
MASK = (PIXELS[..., 0] // 64).astype(np.uint8)


def steps(module):
    return [
        *(module.CenterCrop(30), module.RandomVerticalFlip(1), module.RandomSolarize(99, 1), module.ToImage()),
        *(module.ToDtype(torch.float32, scale=True), module.Normalize([0.5] * 3, [0.2] * 3), module.CenterCrop(20)),
    ]


@pytest.mark.parametrize("place", range(7))
def test_any_step_may_be_torchvisions(place):
    mixed = steps(v2)
    mixed[place] = steps(theirs)[place]
    assert torch.allclose(v2.Compose(mixed)(JPEG), theirs.Compose(steps(theirs))(decode(JPEG)), atol=1e-6)


@pytest.mark.parametrize("module", [theirs, torchvision.transforms], ids=["v2", "v1"])
def test_it_acts_on_a_numpy_chain_too(module):
    assert np.array_equal(v2.Compose([module.RandomInvert(1), v2.RandomVerticalFlip(1)])(JPEG), 255 - PIXELS[::-1])
    assert torch.equal(v2.Compose([module.PILToTensor()])(JPEG), v2.ToImage()(JPEG))


def test_it_moves_masks_and_boxes_and_may_drop_boxes():
    moves = [theirs.Pad(2, {marks.Mask: 255, "others": 0}), theirs.SanitizeBoundingBoxes(5), v2.RandomVerticalFlip(1)]
    chain = v2.Compose(moves, image=0, masks=1, boxes=2, labels=3)
    image, mask, boxes, labels = chain((JPEG, MASK, [[0, 0, 2, 2], [10, 5, 30, 20]], ["small", "large"]))
    assert np.array_equal(image[2:-2, 2:-2], PIXELS[::-1])
    assert np.array_equal(mask, np.pad(MASK, 2, constant_values=255)[::-1])
    assert (boxes.tolist(), labels) == ([[12, 22, 32, 37]], ["large"])


def test_what_would_part_an_image_from_its_mask_is_refused():
    with pytest.raises(TypeError, match="without its masks and boxes"):
        v2.Compose([torchvision.transforms.RandomRotation(9)], image=0, masks=1)((JPEG, MASK))
    with pytest.raises(TypeError, match=r"Compose\(image=\.\.\., masks=\.\.\.\)"):
        v2.Resize(8)(marks.Mask(MASK))


def test_its_classes_serve_as_keys_and_as_input():
    crop = v2.RandomCrop((44, 60), 2, fill={marks.Image: 0, marks.Mask: 255})
    convert = v2.ToDtype({marks.Image: torch.float32, marks.Mask: torch.int64, "others": None}, scale=True)
    boxes = marks.BoundingBoxes([[1, 2, 3, 4]], format="XYXY", canvas_size=(40, 56))
    chain = v2.Compose([crop, convert], image=0, masks=1, boxes=2)
    image, mask, moved = chain(theirs.ToImage()(decode(JPEG)), marks.Mask(MASK), boxes)
    assert (image.dtype, mask.dtype, mask[0, 0], moved.tolist()) == (torch.float32, torch.int64, 255, [[3, 4, 5, 6]])
    with pytest.raises(ValueError, match="their format is XYWH"):
        chain(JPEG, MASK, theirs.ConvertBoundingBoxFormat("XYWH")(boxes))


def test_the_promises_hold_with_its_draws():
    chain = v2.Compose([v2.RandomResizedCrop(16), theirs.RandomPerspective(), v2.ToTensor()])
    first, second = check_promises(bl.Packed([JPEG] * 6), batch_size=4, transform=chain)
    assert not torch.equal(first[0], second[0])
