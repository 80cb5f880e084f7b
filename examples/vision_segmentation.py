"""Segmentation, on a folder of photos and a folder of masks with the same names, as in CamVid or Pascal VOC.

python examples/vision_segmentation.py CamVid/train CamVid/trainannot 12
"""

import sys

import torch
from torch import nn

import batchline as bl
from batchline import vision as v2

IGNORED = 255


def block(inputs, outputs, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())


def main(images, masks, classes, epochs=5, size=192):
    steps = [
        v2.RandomChoice([v2.Resize(size * quarters // 4) for quarters in range(3, 7)]),
        v2.RandomCrop(size, pad_if_needed=True, fill={"image": 0, "mask": IGNORED}),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(0.3, 0.3, 0.3),
        v2.ToImage(),
        v2.ToDtype({"image": torch.float32, "mask": torch.int64}, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    pairs = bl.ImageFolder(images, masks=masks, classes=False)
    recipe = v2.Compose(steps, image=0, masks=[1])
    loader = bl.DataLoader(pairs, 16, shuffle=True, seed=0, transform=recipe, num_workers="auto")

    head = nn.Sequential(nn.Conv2d(48, classes, 1), nn.Upsample(size, mode="bilinear"))
    model = nn.Sequential(block(3, 16, 2), block(16, 32, 2), block(32, 48, 2), block(48, 48, 1), head)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for epoch in range(epochs):
        for photos, truth in loader:
            scores = model(photos)
            loss = nn.functional.cross_entropy(scores, truth, ignore_index=IGNORED)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        right = (scores.argmax(1) == truth)[truth != IGNORED].float().mean()
        print(f"epoch {epoch}: loss {losses[-1]:.3f}, {right:.1%} of the last batch's pixels right")
    return losses


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
