"""Trains a small network to tell which way a square moves. No single frame shows that.

python examples/video_classifier.py
"""

import tempfile
from pathlib import Path

import av
import numpy as np
import torch
from torch import nn

import batchline as bl
from batchline import video, vision

MOVES = [(0, 2), (0, -2), (2, 0), (-2, 0)]


def write_videos(folder, count):
    """Pairs of a path and a label. Put your own files here."""
    random = np.random.default_rng(0)
    for number in range(count):
        path, label = folder / f"{number}.mp4", number % len(MOVES)
        pixels = np.zeros((32, 32, 3), np.uint8)
        pixels[:10, :10] = random.integers(128, 256, 3)
        pixels = np.roll(pixels, random.integers(32, size=2), (0, 1))
        with av.open(path, "w") as file:
            track = file.add_stream("libx264", 25, width=32, height=32)
            for _ in range(12):
                pixels = np.roll(pixels, MOVES[label], (0, 1))
                file.mux(track.encode(av.VideoFrame.from_ndarray(pixels)))
            file.mux(track.encode())
        yield path, label


def main(epochs=8):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv3d(3, 16, 3), nn.ReLU(), nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    augment = vision.Compose([vision.RandomResizedCrop(16, (0.7, 1)), vision.ToTensor()])
    with tempfile.TemporaryDirectory() as folder:
        train, test = bl.random_split(list(write_videos(Path(folder), 48)), [2 / 3, 1 / 3])
        decode = video.Decode(4, stride=2, random=True, transform=augment)
        loader = bl.DataLoader(train, 4, shuffle=True, seed=0, transform=(decode, None), num_workers="auto")
        for _ in range(epochs):
            for clips, labels in loader:  # batch × frames × 3 × height × width
                loss = nn.functional.cross_entropy(model(clips.transpose(1, 2)), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

        decode = video.Decode(4, stride=2, transform=vision.Compose([vision.Resize(16), vision.ToTensor()]))
        clips, labels = next(iter(bl.DataLoader(test, len(test), transform=(decode, None))))
    accuracy = (model(clips.transpose(1, 2)).argmax(1) == labels).float().mean().item()
    print(f"{accuracy:.0%} of the held-out videos are right")
    return accuracy


if __name__ == "__main__":
    main()
