"""DINO's two large and eight small views of each photo in a folder. A student learns to agree with its own average.

python examples/vision_dino.py photos
"""

import copy
import sys

import torch
from torch import nn

import batchline as bl
from batchline import vision as v2


def view(size, scale, blur, solarize=0.0):
    return v2.Compose(
        [
            v2.RandomResizedCrop(size, scale, interpolation="bicubic"),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(9, (0.1, 2.0))], p=blur),
            v2.RandomSolarize(128, p=solarize),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 4, 4), nn.BatchNorm2d(outputs), nn.ReLU())


class Prototypes(nn.Linear):
    def forward(self, features):
        return nn.functional.normalize(features) @ nn.functional.normalize(self.weight).T


def main(folder, epochs=3, large=224, small=96):
    chains = [view(large, (0.4, 1), 1.0), view(large, (0.4, 1), 0.1, 0.2), *[view(small, (0.05, 0.4), 0.5)] * 8]
    photos = bl.ImageFolder(folder, classes=False)
    loader = bl.DataLoader(
        photos, 16, shuffle=True, drop_last=True, seed=0, transform=v2.Views(chains), num_workers="auto"
    )

    student = nn.Sequential(
        block(3, 32),
        block(32, 64),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.BatchNorm1d(64),
        Prototypes(64, 128, bias=False),
    )
    teacher, center = copy.deepcopy(student).requires_grad_(False), torch.zeros(128)
    optimizer, losses = torch.optim.AdamW(student.parameters(), 3e-3), []
    for epoch in range(epochs):
        for views in loader:  # a list of ten batches
            scores, answers = [teacher(x) for x in views[:2]], [student(x) / 0.1 for x in views]
            center.lerp_(torch.cat(scores).mean(0), 0.1 if losses else 1)
            targets = [((score - center) / 0.04).softmax(1) for score in scores]
            pairs = [(answers[i], targets[j]) for i in range(10) for j in range(2) if i != j]
            loss = sum(nn.functional.cross_entropy(*pair) for pair in pairs) / len(pairs)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.02)
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main(sys.argv[1])
