"""UMAP's fuzzy graph and its kernel (McInnes, Healy and Melville 2018, sections 3.1 and 3.2)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.optimize
import scipy.sparse
from numpy.typing import NDArray

from batchline.umap._rows import Float32s, Indices

_PIECE = 8192


@dataclass(frozen=True)
class Graph:
    """A symmetric graph in compressed rows: row i has the edges `starts[i]` to `starts[i + 1]`."""

    starts: Indices
    neighbors: NDArray[np.int32]
    weights: Float32s

    def ends(self, edges: Indices) -> Indices:
        """The edges' first rows, followed by their second rows."""
        return np.concatenate([np.searchsorted(self.starts, edges, side="right") - 1, self.neighbors[edges]])


def fuzzy_graph(neighbors: Indices, distances: Float32s, check: Callable[[], None]) -> Graph:
    """The graph of each row's neighbours, not counting itself. A weight is the chance that either end has the edge."""
    total, count = neighbors.shape
    strengths = np.empty(distances.shape, np.float32)
    for start in range(0, total, _PIECE):
        check()
        strengths[start : start + _PIECE] = _memberships(distances[start : start + _PIECE])
    starts = np.arange(0, total * count + 1, count)
    directed = scipy.sparse.csr_matrix((strengths.ravel(), neighbors.ravel(), starts), (total, total), copy=True)
    directed.sort_indices()
    return _union(directed, check)


def supervised(graph: Graph, classes: Indices, weight: float, check: Callable[[], None]) -> Graph:
    """Weakens the edges between classes, and a little those of unlabelled rows, by umap-learn's factors.

    Each row's strongest edge then gets full strength again, so that no row is left loose.
    """
    degrees = np.diff(graph.starts)
    first, second = np.repeat(classes, degrees), classes[graph.neighbors]
    apart = min(2.5 / max(1 - weight, 1e-9), 60)  # further would be zero in float32
    penalty = np.where((first < 0) | (second < 0), 1, np.where(first == second, 0, apart))
    weights = graph.weights * np.exp(-penalty)
    weights /= np.repeat(np.maximum.reduceat(weights, graph.starts[:-1]), degrees)
    size = len(classes), len(classes)
    return _union(scipy.sparse.csr_matrix((weights.astype(np.float32), graph.neighbors, graph.starts), size), check)


def _union(directed: scipy.sparse.csr_matrix, check: Callable[[], None]) -> Graph:
    reverse = directed.T.tocsr()
    check()
    union = directed + reverse - directed.multiply(reverse)
    return Graph(union.indptr.astype(np.int64), union.indices.astype(np.int32, copy=False), union.data)


def _memberships(distances: Float32s) -> Float32s:
    """exp(-(distance - nearest) / width), with the width at which a row's sum is log2(n_neighbors)."""
    n_neighbors = distances.shape[1] + 1
    lengths = distances.T.copy()
    mean = lengths.sum(axis=0) / np.float32(n_neighbors)
    lengths /= np.where(mean, mean, np.float32(1))
    # Duplicates do not count as the nearest, and get full strength.
    excess = np.maximum(lengths - np.where(lengths > 0, lengths, np.inf).min(axis=0), 0)
    # Bisection on the logarithm. No width is under a thousandth of the mean distance.
    log_width, stride = np.zeros(len(mean), np.float32), float(np.log(1000))
    for _ in range(20):
        stride /= 2
        too_wide = _decay(excess, log_width).sum(axis=0) > np.log2(n_neighbors)
        log_width += np.where(too_wide, np.float32(-stride), np.float32(stride))
    return _decay(excess, log_width).T


def _decay(excess: Float32s, log_width: Float32s) -> Float32s:
    return np.exp(np.maximum(excess * -np.exp(-log_width), -40))


def kernel(min_dist: float) -> tuple[float, float]:
    """The a and b for which 1 / (1 + a d ** 2b) is nearest to 1 up to `min_dist`, and to exp(min_dist - d) beyond.

    Distances are in units of `spread`, here and in all of training.
    """
    d = np.linspace(0, 3, 300)[1:]
    (a, b), _ = scipy.optimize.curve_fit(lambda d, a, b: 1 / (1 + a * d ** (2 * b)), d, np.exp(-(d - min_dist).clip(0)))
    return float(a), float(b)
