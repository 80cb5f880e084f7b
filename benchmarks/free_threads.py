"""Python transforms on two threads beside two processes. Run it with a free-threaded Python; it needs no PyTorch."""

import json
import statistics
import subprocess
import sys
import sysconfig

import numpy as np
import psutil
from harness import ROUNDS, drain, fashion_mnist, figure, row, seconds

import batchline as bl

WORDS = {f"w{n}": n for n in range(2000)}


def augment(sample):
    image, label = sample
    rng = bl.rng()
    top, left = rng.integers(5, size=2)
    padded = np.zeros((32, 32), np.uint8)
    padded[2:30, 2:30] = image
    image = padded[top : top + 28, left : left + 28]
    return (image[:, ::-1] if rng.random() < 0.5 else image).astype(np.float32) / 255, label


def encode(text):
    return np.array([WORDS.get(word.strip(".,"), 0) for word in text.lower().split()])


def normalize(image):
    return (image.astype(np.float32) - 118) / 57


def texts():
    numbers = np.random.default_rng(0).integers(2500, size=(12_000, 128)).tolist()
    return np.array([" ".join(f"W{n}," for n in line) for line in numbers])


WORK = {
    "Fashion-MNIST, cropped and flipped with NumPy": (fashion_mnist, augment),
    "128 words looked up in plain Python": (texts, encode),
    "224 × 224 images to `float32`": (lambda: np.full((1024, 224, 224, 3), 7, np.uint8), normalize),
}


def measure(work, backend):
    """Samples a second with workers that are already running, and the memory of all processes, counted once."""
    make, transform = WORK[work]
    options = {"shuffle": True, "transform": transform, "num_workers": 2, "persistent_workers": True}
    with bl.DataLoader(make(), 64, backend=backend, **options) as loader:
        drain(loader)
        rate = loader.num_samples / seconds(lambda: drain(loader))
        assert loader.stats().backend == ("threads" if backend == "auto" else backend)
        processes = [psutil.Process(), *psutil.Process().children()]
        return rate, sum(process.memory_full_info().pss for process in processes) / 2**20


def main():
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        print("skipped: this needs a free-threaded Python", file=sys.stderr)
        return
    for work in WORK:
        found = {"auto": [], "processes": []}
        for _ in range(ROUNDS):
            for backend, runs in found.items():
                runs.append(json.loads(subprocess.check_output([sys.executable, __file__, work, backend])))
        ours, theirs = ([statistics.median(values) for values in zip(*runs, strict=True)] for runs in found.values())
        cells = [f"{figure(rate)} samples/s in {figure(memory)} MiB" for rate, memory in (ours, theirs)]
        row(work, cells[0], f"two processes: {cells[1]}", ours[0] / theirs[0])


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(*sys.argv[1:])))
    else:
        main()
