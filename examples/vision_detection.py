"""Detection, on a folder of photos and a folder of Pascal VOC's XML files. Each cell of a grid predicts one box.

python examples/vision_detection.py images annotations
"""

import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch
from torch import nn

import batchline as bl
from batchline import vision as v2

CELL = 16  # pixels


def read(images, annotations):
    """The samples, and the number of classes. Class 0 is the background."""
    numbers, samples = {}, []
    for path in sorted(Path(annotations).glob("*.xml")):
        root = ElementTree.parse(path)
        objects = root.findall("object")
        boxes = [[float(o.findtext(f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax")] for o in objects]
        labels = np.array([numbers.setdefault(o.findtext("name"), len(numbers) + 1) for o in objects], np.int64)
        image = {"bytes": None, "path": str(Path(images, root.findtext("filename")))}  # read when it is loaded
        samples.append({"image": image, "boxes": boxes, "labels": labels})
    return bl.Packed(samples), len(numbers) + 1


def block(inputs, outputs, stride=2):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())


def loss_of(output, boxes, labels):
    """The cell that holds a box's middle should give its class and its corners."""
    row, place = torch.nonzero(labels, as_tuple=True)  # padding has the label 0
    corners = boxes[row, place] / CELL
    cells = ((corners[:, :2] + corners[:, 2:]) / 2).long()
    x, y = cells.T
    truth = torch.zeros_like(output[:, 0], dtype=torch.int64).index_put((row, y, x), labels[row, place])
    misplaced = (output[row, :4, y, x] - (corners - cells.repeat(1, 2))).abs().sum() / max(4 * len(row), 1)
    return 10 * nn.functional.cross_entropy(output[:, 4:], truth) + misplaced


def main(images, annotations, epochs=10, size=128):
    samples, classes = read(images, annotations)
    steps = [v2.RandomResizedCrop(size, (0.4, 1)), v2.RandomHorizontalFlip(), v2.ColorJitter(0.3, 0.3, 0.3, 0.05)]
    recipe = v2.Compose([*steps, v2.ToTensor()], image="image", boxes="boxes", labels=["labels"])
    pad = {"boxes": bl.Pad(), "labels": bl.Pad()}
    loader = bl.DataLoader(samples, 16, shuffle=True, seed=0, transform=recipe, collate_fn=pad, num_workers="auto")

    body = [block(3, 16), block(16, 32), block(32, 64), block(64, 64), block(64, 64, 1)]
    model = nn.Sequential(*body, nn.Conv2d(64, 4 + classes, 1))
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for epoch in range(epochs):
        for batch in loader:
            loss = loss_of(model(batch["image"]), batch["boxes"], batch["labels"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:3])
