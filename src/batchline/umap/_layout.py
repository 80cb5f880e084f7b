"""The picture that the warm start teaches the network: UMAP's forces applied to free points, from their PCA."""

from collections.abc import Callable

import numpy as np

from batchline._native import umap as native
from batchline.umap._graph import Graph
from batchline.umap._rows import Float32s
from batchline.umap._settings import new_team

START_DEVIATION = 4.0  # along the first principal axis
SWEEPS = 400
_RATE = 5.0
_RAMP = 0.6


def direct_layout(
    graph: Graph,
    scores: Float32s,
    dims: int,
    kernel: tuple[float, float],
    repulsion: float,
    sweeps: int,
    rng: np.random.Generator,
    check: Callable[[], None],
) -> Float32s:
    """`scores` are principal components, the first with a standard deviation near 1."""
    points = rng.standard_normal((len(scores), dims), np.float32) * np.float32(0.01)
    points[:, : scores.shape[1]] += START_DEVIATION * scores[:, :dims].clip(-8, 8)
    team = new_team()
    for number in range(sweeps):
        check()
        done = number / sweeps
        # Under weak repulsion the clusters gather and pass one another; raising it slowly then opens them up.
        push = min(repulsion, 1 + repulsion * done / _RAMP)
        key = int(rng.integers(2**63))
        rate = _RATE * (1 - done) ** 2
        native.sweep(points, graph.starts, graph.neighbors, graph.weights, *kernel, push, rate, key, team)
        if number % 4 == 3:
            _limit_outliers(points)
    return points - points.mean(axis=0)


def _limit_outliers(points: Float32s) -> None:
    """Bring back tiny islands, which can chase their own overshoot far out of the picture."""
    sample = points[:: max(1, len(points) // 1000)]
    points -= sample.mean(axis=0)
    reach = 2 * np.quantile(np.linalg.norm(sample, axis=1), 0.9)
    points[np.flatnonzero(np.einsum("ij,ij->i", points, points) > reach**2)] *= 0.8
