"""What the benchmarks share: interleaved timing, the result rows, and the data."""

import gzip
import importlib.util
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

ROUNDS = int(os.environ.get("BENCH_ROUNDS", "5"))


def medians(runs: dict[str, Callable[[], float]], rounds: int = ROUNDS, warm_up: bool = True) -> dict[str, float]:
    """The median of what each run returns. Runs take turns, so that a noisy minute touches all alike."""
    values: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + warm_up):
        for name, run in runs.items():
            values[name].append(run())
    return {name: statistics.median(found[warm_up:]) for name, found in values.items()}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def drain(batches: Iterable[object], epochs: int = 1) -> None:
    for _ in range(epochs):
        for _batch in batches:
            pass


def rate(batches: Iterable[object], samples: int, epochs: int = 1) -> Callable[[], float]:
    """A run for `medians`: samples per second over whole epochs of `samples` each."""
    return lambda: samples * epochs / seconds(lambda: drain(batches, epochs))


def figure(value: float) -> str:
    """Three significant digits."""
    if abs(value) >= 1e6:
        return f"{figure(value / 1e6)} M"
    return f"{float(f'{value:.3g}'):,g}"


def row(work: str, ours: str, peer: str = "", ratio: float | None = None) -> None:
    """Print one row of the table in docs/benchmarks.md. Everything else that a benchmark says goes to stderr."""
    print(f"| {work} | {ours} | {peer} | {'' if ratio is None else f'{figure(ratio)} ×'} |", flush=True)


def installed(package: str) -> bool:
    """Whether a peer is there to be timed."""
    found = importlib.util.find_spec(package.split(".")[0]) and importlib.util.find_spec(package)
    if not found:
        print(f"{package} is not installed", file=sys.stderr)
    return bool(found)


def fashion_mnist(part: str = "train") -> tuple[np.ndarray, np.ndarray]:
    """Images (n, 28, 28) `uint8` and labels `int64` of "train" or "t10k"."""
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    if not folder.is_dir():
        sys.exit("install Debian's dataset-fashion-mnist, or set FASHION_MNIST to a folder with its four .gz files")
    images = np.frombuffer(gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    return images.reshape(-1, 28, 28).copy(), labels.astype(np.int64)


def photos() -> list[Path]:
    """The JPEGs in the folder that PHOTOS names."""
    folder = os.environ.get("PHOTOS")
    found = sorted(p for p in Path(folder).rglob("*") if p.suffix.lower() in (".jpg", ".jpeg")) if folder else []
    if not found:
        sys.exit("set PHOTOS to a folder of JPEG photos")
    return found
