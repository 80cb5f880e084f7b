"""Each row's nearest other rows: candidates are found cheaply, and then measured under the metric itself."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from sklearn.neighbors import NearestNeighbors

from batchline._errors import require
from batchline._native import umap as native
from batchline.umap._features import Projection, Scaling, scaled
from batchline.umap._rows import Float32s, Indices, InputRows
from batchline.umap._settings import new_team

EXACT_ROWS = 4096
BLOCK_VALUES = 2**27  # of the data in memory at once: 512 MB
_MOST_BLOCKS = 8
_SOURCE_BLOCKS, _SMALL_BLOCK_VALUES = 4, 2**22
_QUERIES = 8192


@dataclass(frozen=True)
class Space:
    """The rows as the metric sees them: a Minkowski distance of order `p`, which for cosine is between unit rows."""

    rows: InputRows
    scaling: Scaling | None
    projection: Projection
    p: float

    def read(self, start: int, stop: int, check: Callable[[], None]) -> Float32s:
        block = np.empty((stop - start, self.rows.width), np.float32)
        for piece in self.rows.pieces(start, stop):
            check()
            block[piece.start - start : piece.stop - start] = self.piece(piece)
        return block

    def piece(self, piece: slice) -> Float32s:
        return self.projection.centered(scaled(self.rows[piece], self.scaling))


def nearest(
    space: Space, scores: Float32s, count: int, seed: int, check: Callable[[], None]
) -> tuple[Indices, Float32s]:
    """`count` neighbours of each row, nearest first, and their distances. `check` is called often, and may raise."""
    rows = space.rows
    blocks = math.ceil(len(rows) * rows.width / BLOCK_VALUES)
    euclidean = space.p == 2
    if len(rows) <= EXACT_ROWS and blocks == 1:
        block = space.read(0, len(rows), check)
        found = _exact(block, count, space.p, check)
        distances = np.empty(found.shape, np.float32)
        native.compare(block, block, 0, found, distances, space.p, new_team())
    elif euclidean and (scores.shape[1] == rows.width or blocks > _MOST_BLOCKS):
        # The scores are the rows, rotated; or else measuring would read the data too many times.
        found, distances = _candidates(scores, count, seed, check)
    else:
        found, _ = _candidates(scores, min(len(rows) - 1, count * (2 if euclidean else 6)), seed, check)
        # A source may lie on disk because it does not fit in memory, so a part of it is held even where all would do.
        least = 1 if rows.is_array else min(_SOURCE_BLOCKS, math.ceil(len(rows) * rows.width / _SMALL_BLOCK_VALUES))
        distances = _measure(space, found, max(blocks, least), check)

    best, lengths = np.empty((len(rows), count), np.int64), np.empty((len(rows), count), np.float32)
    for start in range(0, len(rows), _QUERIES):
        check()
        piece = slice(start, start + _QUERIES)
        order = np.argsort(distances[piece], axis=1)[:, :count]
        best[piece] = np.take_along_axis(found[piece], order, axis=1)
        lengths[piece] = np.take_along_axis(distances[piece], order, axis=1)
    if space.projection.unit_rows:
        lengths = lengths**2 / np.float32(2 / space.projection.size**2)
    return best, lengths


def _without_self(found: Indices, own: Indices) -> np.ndarray:
    """A mask that drops one of each row: the row itself, or the farthest where its duplicates crowded it out."""
    keep = found != own[:, None]
    keep[keep.all(axis=1), -1] = False
    return keep


def _exact(block: Float32s, count: int, p: float, check: Callable[[], None]) -> Indices:
    found = np.empty((len(block), count), np.int64)
    team = new_team()
    everyone = np.arange(len(block))
    index = NearestNeighbors(n_neighbors=count + 1, algorithm="brute").fit(block) if p == 2 else None
    step = max(1, (2**32 if index else 2**25) // block.size)
    for start in range(0, len(block), step):
        check()
        queries = block[start : start + step]
        if index:
            near = index.kneighbors(queries, return_distance=False)
        else:
            distances = np.empty((len(queries), len(block)), np.float32)
            native.compare(queries, block, 0, np.tile(everyone, (len(queries), 1)), distances, p, team)
            near = np.argpartition(distances, count, axis=1)[:, : count + 1]
        found[start : start + step] = near[_without_self(near, everyone[start : start + step])].reshape(-1, count)
    return found


def _candidates(scores: Float32s, count: int, seed: int, check: Callable[[], None]) -> tuple[Indices, Float32s]:
    """Approximate Euclidean neighbours: the rows are put in k-means cells, and a query searches the nearest cells."""
    faiss = require("faiss", "umap")
    total, width = scores.shape
    cells = max(1, min(int(2.5 * math.sqrt(total)), total // 40))
    sample = scores[np.random.default_rng(seed).choice(total, min(total, 32 * cells), replace=False)]
    centers = sample[:cells]
    for _ in range(5):  # one round at a time, to stay ready to stop
        check()
        means = faiss.Kmeans(width, cells, niter=1, min_points_per_centroid=1, seed=seed % 2**31)
        means.train(sample, init_centroids=centers)
        centers = means.centroids
    index = faiss.IndexIVFFlat(means.index, width, cells)
    index.nprobe = min(cells, max(8, math.ceil(8 * count * cells / total)))
    # Duplicates can fill one cell with most of the rows, and searching it whole would take quadratic time.
    index.max_codes = 4 * index.nprobe * (total // cells + 1)

    homes = np.empty(total, np.int64)
    for start in range(0, total, _QUERIES):
        check()
        homes[start : start + _QUERIES] = means.index.assign(scores[start : start + _QUERIES], 1)[:, 0]
    index.add_core(total, faiss.swig_ptr(scores), None, faiss.swig_ptr(homes))

    found, distances = np.empty((total, count), np.int64), np.empty((total, count), np.float32)
    # In the order of their cells, consecutive queries search the same memory.
    for own in np.array_split(np.argsort(homes, kind="stable"), -(-total // _QUERIES)):
        check()
        squares, near = index.search(scores[own], count + 1)
        if (short := near[:, -1] < 0).any():
            squares[short], near[short] = faiss.knn(scores[own[short]], scores, count + 1)
        keep = _without_self(near, own)
        found[own], distances[own] = near[keep].reshape(-1, count), np.sqrt(squares[keep]).reshape(-1, count)
    return found, distances


def _measure(space: Space, candidates: Indices, blocks: int, check: Callable[[], None]) -> Float32s:
    """The distance to every candidate. The data is read in order, once for each block of it that fits in memory."""
    total = len(candidates)
    size, team = -(-total // blocks), new_team()
    distances = np.empty(candidates.shape, np.float32)
    for start in range(0, total, size):
        stop = min(start + size, total)
        block = space.read(start, stop, check)
        for piece in space.rows.pieces():
            check()
            held = start <= piece.start and piece.stop <= stop
            queries = block[piece.start - start : piece.stop - start] if held else space.piece(piece)
            native.compare(queries, block, start, candidates[piece], distances[piece], space.p, team)
        block = queries = np.empty((0, 0), np.float32)  # freed before the next is read
    return distances
