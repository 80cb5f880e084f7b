import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from umap_cases import blobs, one_thread  # noqa: F401

from batchline.umap import _neighbors
from batchline.umap._features import Projection
from batchline.umap._graph import fuzzy_graph, kernel, supervised
from batchline.umap._rows import InputRows

METRICS = [("euclidean", 2), ("cosine", 2), ("cityblock", 1), ("minkowski", 3), ("chebyshev", np.inf)]


def neighbors_of(x, count=9, metric="euclidean", p=2):
    rows = InputRows(x)
    projection, _ = Projection.learn(rows, None, metric == "cosine", np.random.default_rng(0))
    scores = projection.scores(rows, slice(0, len(rows)), None)
    found, distances = _neighbors.nearest(_neighbors.Space(rows, None, projection, p), scores, count, 0, lambda: None)
    return found, distances if metric == "cosine" else distances * np.float32(projection.size)


def true_distances(x, metric, p):
    distances = cdist(x, x, metric, **({"p": p} if metric == "minkowski" else {}))
    np.fill_diagonal(distances, np.inf)
    return distances


def dense(graph):
    return scipy.sparse.csr_matrix(
        (graph.weights, graph.neighbors, graph.starts), (len(graph.starts) - 1,) * 2
    ).toarray()


def sheet(n, width):
    rng = np.random.default_rng(0)
    return np.tanh(rng.standard_normal((n, 5)) @ rng.standard_normal((5, width)) / 2).astype(np.float32) + 1


@pytest.mark.parametrize(("metric", "p"), METRICS)
def test_small_data_gets_exact_neighbours(metric, p):
    x, _ = blobs(150, 37)
    found, distances = neighbors_of(x, 9, metric, p)
    expected = true_distances(x, metric, p)
    np.testing.assert_allclose(distances, np.sort(expected)[:, :9], rtol=1e-4)
    np.testing.assert_allclose(distances, np.take_along_axis(expected, found, 1), rtol=1e-4)


@pytest.mark.parametrize("width", [20, 70])
@pytest.mark.parametrize(("metric", "p"), METRICS)
def test_large_data_gets_nearly_all_neighbours_under_its_own_metric(metric, p, width, monkeypatch):
    monkeypatch.setattr(_neighbors, "EXACT_ROWS", 10)
    x = sheet(700, width)
    found, distances = neighbors_of(x, 9, metric, p)
    expected = true_distances(x, metric, p)
    np.testing.assert_allclose(distances, np.take_along_axis(expected, found, 1), rtol=1e-3)
    assert np.mean(distances <= np.sort(expected)[:, 8:9] * 1.0001) > 0.95


@pytest.mark.parametrize(("p", "blocks"), [(2, 3), (1, 11), (2, 11)])
def test_data_read_in_blocks_gets_the_same_neighbours(p, blocks, monkeypatch):
    monkeypatch.setattr(_neighbors, "EXACT_ROWS", 10)
    x = sheet(500, 70)
    whole, _ = neighbors_of(x, p=p)
    monkeypatch.setattr(_neighbors, "BLOCK_VALUES", x.size // blocks + 1)
    found, _ = neighbors_of(x, p=p)
    assert np.mean(found == whole) >= (0.98 if (p, blocks) == (2, 11) else 1)


@pytest.mark.parametrize("exact_rows", [10, 4096])
def test_a_row_among_many_duplicates_is_not_its_own_neighbour(exact_rows, monkeypatch):
    monkeypatch.setattr(_neighbors, "EXACT_ROWS", exact_rows)
    x = np.concatenate([np.zeros((1500, 12), np.float32), blobs(20)[0]])
    found, distances = neighbors_of(x)
    assert found.min() >= 0 and not (found == np.arange(len(x))[:, None]).any()
    assert not distances[:1500].any()


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=6, max_size=30), st.integers(1, 5))
def test_the_graph_is_symmetric_and_joins_every_row_fully_to_one_other(points, count):
    graph = fuzzy_graph(*neighbors_of(np.array(points), count), lambda: None)
    weights = dense(graph)
    np.testing.assert_array_equal(weights, weights.T)
    np.testing.assert_allclose(weights.max(axis=1), 1, rtol=1e-6)
    assert weights.min() == 0 and not weights.diagonal().any()
    heads, tails = np.split(graph.ends(np.arange(len(graph.weights))), 2)
    np.testing.assert_array_equal(weights[heads, tails], graph.weights)


PEER = """
import sys, numpy as np
from umap.umap_ import discrete_metric_simplicial_set_intersection, find_ab_params, fuzzy_simplicial_set
given = np.load(sys.argv[1])
known = {"knn_indices": given["found"], "knn_dists": given["distances"]}
graph = fuzzy_simplicial_set(given["x"], 10, None, "euclidean", **known)[0]
led = discrete_metric_simplicial_set_intersection(graph.copy(), given["classes"], far_dist=2.5 / (1 - 0.5))
kernels = [find_ab_params(*pair) for pair in given["shapes"]]
np.savez(sys.argv[1], graph=graph.toarray(), supervised=led.toarray(), kernels=kernels)
"""


@pytest.mark.skipif(not importlib.util.find_spec("umap"), reason="needs umap-learn")
def test_weights_kernel_and_half_labelled_weights_match_umap_learn(tmp_path):
    x, _ = blobs(120)
    x[:3], x[3:8] = x[10], x[11]
    found, distances = neighbors_of(x)
    shapes = [(1, 0.1), (1, 0), (2, 0.5), (0.5, 0.5)]
    with_self = {"found": np.c_[np.arange(120), found], "distances": np.pad(distances, ((0, 0), (1, 0)))}
    classes = np.where(np.arange(120) < 60, np.arange(120) % 3, -1)
    np.savez(tmp_path / "both.npz", x=x, shapes=shapes, classes=classes, **with_self)
    # Compiling umap-learn would take far longer than interpreting it.
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, "-c", PEER, tmp_path / "both.npz"], env=environment, check=True)
    with np.load(tmp_path / "both.npz") as theirs:
        graph = fuzzy_graph(found, distances, lambda: None)
        np.testing.assert_allclose(dense(graph), theirs["graph"], atol=1e-4)
        np.testing.assert_allclose(
            dense(supervised(graph, classes, 0.5, lambda: None)), theirs["supervised"], atol=1e-4
        )
        for (spread, min_dist), expected in zip(shapes, theirs["kernels"], strict=True):
            a, b = kernel(min_dist / spread)
            np.testing.assert_allclose((a / spread ** (2 * b), b), expected, rtol=1e-3)
