"""torchvision's reference recipe for classification, on a folder with a subfolder of photos for each class.

python examples/vision_classification.py photos
"""

import sys

import torch
from torch import nn

import batchline as bl
from batchline import vision as v2  # was: from torchvision.transforms import v2

NORMALIZE = [
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
]


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())


def main(folder, epochs=5, size=176):
    photos = bl.ImageFolder(folder)
    classes = len(photos.classes)
    training, held_out = bl.random_split(photos, [0.8, 0.2])

    augment = [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), v2.TrivialAugmentWide(interpolation="bilinear")]
    recipe = v2.Compose([*augment, *NORMALIZE, v2.RandomErasing(0.1)])
    mix = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=classes), v2.CutMix(num_classes=classes)])
    loader = bl.DataLoader(
        training, 32, shuffle=True, seed=0, transform=(recipe, None), batch_transform=mix, num_workers="auto"
    )
    center = v2.Compose([v2.Resize(size * 8 // 7), v2.CenterCrop(size), *NORMALIZE])
    validation = bl.DataLoader(held_out, 64, transform=(center, None), num_workers="auto")

    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))
    model = nn.Sequential(block(3, 16), block(16, 32), block(32, 64), block(64, 64), head)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
    for epoch in range(epochs):
        model.train()
        for images, probabilities in loader:
            loss = nn.functional.cross_entropy(model(images), probabilities, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        model.eval()
        with torch.no_grad():
            right = sum((model(images).argmax(1) == labels).sum().item() for images, labels in validation)
        print(f"epoch {epoch}: loss {losses[-1]:.3f}, accuracy {right / len(held_out):.1%}")
    return losses


if __name__ == "__main__":
    main(sys.argv[1])
