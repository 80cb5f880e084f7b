"""What is learned from the rows before any training: column scales, and principal components."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.utils.extmath import randomized_svd
from threadpoolctl import threadpool_limits

from batchline.umap._rows import Float32s, Floats, InputRows

_SAMPLE_ROWS = 8192
_SAMPLE_VALUES = 2**25
_FEWEST_AXES, _MOST_AXES = 64, 256
_VARIANCE_KEPT = 0.85
_LARGEST_SCORE = 1e15  # its square, summed over the axes, is still a float32


@dataclass(frozen=True)
class Scaling:
    """What `normalize` does: each column to mean 0 and standard deviation 1."""

    mean: NDArray[np.float64]
    deviation: NDArray[np.float64]

    @classmethod
    def learn(cls, rows: InputRows) -> "Scaling":
        # Measured from the first row, a constant column is exactly zero.
        origin = rows[0:1][0].astype(np.float64)
        mean, squares = np.zeros(rows.width), np.zeros(rows.width)
        for piece in rows.pieces():
            values = rows[piece] - origin
            own_mean = values.mean(axis=0)
            values -= own_mean
            gap, share = own_mean - mean, len(values) / piece.stop
            squares += np.einsum("ij,ij->j", values, values) + gap**2 * piece.start * share
            mean += gap * share
        deviation = np.sqrt(squares / len(rows))
        varies = deviation > 4 * np.finfo(np.float64).eps * np.abs(origin)
        return cls(origin + mean, np.where(varies, deviation, 1.0))


def scaled(values: Floats, scaling: Scaling | None) -> Floats:
    return values if scaling is None else (values - scaling.mean) / scaling.deviation


@dataclass(frozen=True)
class Projection:
    """Centres rows, brings them near size 1 whatever their unit, and gives their scores on the leading axes."""

    unit_rows: bool  # for the cosine metric
    center: NDArray[np.float64]
    size: float
    axes: Float32s

    @classmethod
    def learn(
        cls, rows: InputRows, scaling: Scaling | None, unit_rows: bool, rng: np.random.Generator
    ) -> tuple["Projection", Float32s]:
        """The projection, and the standard deviation along each of its axes."""
        count = min(len(rows), _SAMPLE_ROWS, max(_MOST_AXES, _SAMPLE_VALUES // rows.width))
        sample = scaled(rows.spread(np.sort(rng.choice(len(rows), count, replace=False))), scaling)
        if unit_rows:
            _to_unit_length(sample)
        median = np.median(sample[:: max(1, count // 256)], axis=0)
        sample -= median

        # A few wild rows, such as those with 1e9 for "unknown", would otherwise be all that the axes show.
        reach = _largest(sample)
        usual = np.quantile(reach, 0.9, method="lower")
        if usual and reach.max() > 50 * usual:
            sample, reach = sample[reach <= 50 * usual], reach[reach <= 50 * usual]
        size = float(reach.max()) or 1.0
        sample /= size
        mean = sample.mean(axis=0, dtype=np.float64)
        sample -= mean.astype(sample.dtype)
        axes, deviations = _principal_axes(sample.astype(np.float32, copy=False), rng)
        return cls(unit_rows, median + mean * size, size, axes), deviations

    def centered(self, values: Floats) -> Float32s:
        """The rows in the space where the metric is measured. `values` is overwritten."""
        if self.unit_rows:
            _to_unit_length(values)
        with np.errstate(over="ignore", invalid="ignore"):  # `scores` reports it
            values -= self.center.astype(values.dtype)
            values /= self.size
            return values.astype(np.float32, copy=False)

    def scores(self, rows: InputRows, piece: slice, scaling: Scaling | None) -> Float32s:
        # PyTorch multiplies, since NumPy's threads would compete with its own.
        found = (torch.from_numpy(self.centered(scaled(rows[piece], scaling))) @ torch.tensor(self.axes)).numpy()
        if not -_LARGEST_SCORE < found.min() <= found.max() < _LARGEST_SCORE:
            row = piece.start + int(np.argmin(_largest(found) < _LARGEST_SCORE))
            raise ValueError(
                f"row {row} of x lies over {_LARGEST_SCORE:g} times as far out as the usual rows; "
                "if a huge number stands for a missing value there, replace it"
            )
        return found


def _largest(values: Floats) -> Floats:
    return np.maximum(values.max(axis=1), -values.min(axis=1))


def _to_unit_length(values: Floats) -> None:
    """In place. A row of zeros stays as it is."""
    largest = _largest(values)
    values /= np.where(largest, largest, 1)[:, None]
    values /= np.sqrt(np.maximum(np.einsum("ij,ij->i", values, values), 1))[:, None]


def _principal_axes(sample: Float32s, rng: np.random.Generator) -> tuple[Float32s, Float32s]:
    count, width = sample.shape
    if width <= 1024:
        tensor = torch.from_numpy(sample)
        products = (tensor.T @ tensor).double().numpy()
        # Its threads would meet thousands of times, which takes half a minute when other programs use the cores.
        with threadpool_limits(1, "blas"):
            values, vectors = np.linalg.eigh(products)
        squares, axes = values[::-1].clip(0), vectors[:, ::-1]
    else:
        _, singular, across = randomized_svd(sample, min(count, _MOST_AXES), n_iter=2, random_state=rng.integers(2**31))
        squares, axes = singular**2, across.T
    total = np.einsum("ij,ij->i", sample, sample).sum(dtype=np.float64)
    needed = int(np.searchsorted(np.cumsum(squares), _VARIANCE_KEPT * total)) + 1
    axes = axes[:, : min(max(-(-needed // 16) * 16, _FEWEST_AXES), _MOST_AXES)]
    # An axis has no direction of its own, and libraries differ in which they pick.
    axes = axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(axes.shape[1])])
    return np.ascontiguousarray(axes, np.float32), np.sqrt(squares[: axes.shape[1]] / count).astype(np.float32)
