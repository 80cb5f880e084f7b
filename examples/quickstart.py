"""Train a small classifier on scikit-learn's digits, stop mid-epoch, and resume with another number of workers."""

import hashlib
import json
import time

import numpy as np
from sklearn.datasets import load_digits

import batchline as bl

EPOCHS, STOP_AFTER = 30, 333


def jitter(image):
    return image + bl.rng().normal(0, 0.05, image.shape).astype(np.float32)


def make_loader(data, workers):
    return bl.DataLoader(
        data, 64, shuffle=True, seed=0, transform=(jitter, None), num_workers=workers, persistent_workers=True
    )


def train(weights, loader, digest, stop_after=None):
    """Softmax regression. Returns the loader's state if it stops early."""
    for _ in range(loader.epoch, EPOCHS):
        for images, labels in loader:
            scores = images @ weights
            chances = np.exp(scores - scores.max(1, keepdims=True))
            chances /= chances.sum(1, keepdims=True)
            chances[np.arange(len(labels)), labels] -= 1
            weights -= 0.5 * images.T @ chances / len(labels)
            digest.update(images.tobytes() + labels.tobytes())
            if loader.stats().batches == stop_after:
                return loader.state_dict()
    return None


def main():
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    training, held_out = bl.random_split((images, labels), [0.8, 0.2])

    start = time.perf_counter()
    plain = bl.DataLoader(training, 64, shuffle=True, seed=0)
    samples = sum(len(y) for _ in range(10 * EPOCHS) for _, y in plain)
    print(f"loading alone: {samples / (time.perf_counter() - start):,.0f} samples/s")

    unbroken, unbroken_digest = np.zeros((64, 10), np.float32), hashlib.sha256()
    start = time.perf_counter()
    with make_loader(training, workers=0) as loader:
        train(unbroken, loader, unbroken_digest)
    speed = loader.stats().samples / (time.perf_counter() - start)
    print(f"unbroken run, no workers, with training and a Python transform of each sample: {speed:,.0f} samples/s")

    weights, digest = np.zeros((64, 10), np.float32), hashlib.sha256()
    with make_loader(training, workers=1) as loader:
        saved = json.dumps(train(weights, loader, digest, STOP_AFTER))
    print(f"second run, 1 worker, stopped in epoch {loader.epoch} after step {loader.step}:\n  {saved}")
    with make_loader(training, workers=3) as loader:
        loader.load_state_dict(json.loads(saved))
        train(weights, loader, digest)

    same = digest.digest() == unbroken_digest.digest() and np.array_equal(weights, unbroken)
    print(f"resumed with 3 workers; same batches and weights as the unbroken run: {same}")
    right = sum(((x @ weights).argmax(1) == y).sum() for x, y in bl.DataLoader(held_out, 256))
    print(f"accuracy on {len(held_out)} held-out digits: {right / len(held_out):.1%}")
    raise SystemExit(not same)


if __name__ == "__main__":
    main()
