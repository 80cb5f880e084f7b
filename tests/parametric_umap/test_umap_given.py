"""Fits that are given neighbours or labels."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from umap_cases import blobs, one_thread, quick  # noqa: F401

from batchline.umap import ParametricUMAP, _fitting

X, LABELS = blobs()
DISTANCES, INDICES = NearestNeighbors(n_neighbors=30).fit(X).kneighbors(X)
# Two classes that the rows' neighbours hardly tell apart.
NOISE = np.random.default_rng(0).standard_normal((400, 12)).astype(np.float32)
SIDES = (NOISE[:, -1] > 0).astype(int)
NOISE[:, -1] *= 0.5


def agreement(points, labels):
    return KNeighborsClassifier(5).fit(points[::2], labels[::2]).score(points[1::2], labels[1::2])


def test_a_given_graph_decides_the_layout_and_nothing_is_searched(monkeypatch):
    monkeypatch.setattr(_fitting, "nearest", None)
    distances, indices = NearestNeighbors(n_neighbors=15).fit(apart := np.c_[NOISE, 100 * SIDES]).kneighbors(apart)
    assert agreement(quick(max_steps=200).fit_transform(NOISE, neighbors=(indices, distances)), SIDES) > 0.8


@pytest.mark.parametrize(
    "columns", [slice(15), slice(1, 15), slice(1, None), slice(None, None, -1)], ids=["self", "others", "more", "back"]
)
def test_a_graph_may_hold_the_row_itself_and_more_neighbours_in_any_order(columns, monkeypatch):
    graphs, make = [], _fitting.fuzzy_graph
    monkeypatch.setattr(_fitting, "fuzzy_graph", lambda *found: graphs.append(make(*found)) or graphs[-1])
    for neighbors in None, (torch.tensor(INDICES[:, columns].copy()), DISTANCES[:, columns] * 1e200):
        quick(max_steps=1).fit(X, neighbors=neighbors)
    searched, given = graphs
    np.testing.assert_array_equal(given.starts, searched.starts)
    np.testing.assert_array_equal(given.neighbors, searched.neighbors)
    np.testing.assert_allclose(given.weights, searched.weights, atol=1e-3)


def expected():
    return quick(max_steps=3).fit_transform(X)


def changed(array, value):
    array = array.copy()
    array[150, 3] = value
    return array


@pytest.mark.parametrize(
    ("indices", "distances", "message"),
    [
        (changed(INDICES, 200), DISTANCES, "row 150 of neighbors has the index 200"),
        (changed(INDICES, -1), DISTANCES, "row 150 of neighbors has the index -1"),
        (changed(INDICES, INDICES[150, 4]), DISTANCES, "row 150 .* twice"),
        (INDICES, changed(DISTANCES, np.nan), "row 150 of neighbors has the distance NaN"),
        (INDICES, changed(DISTANCES, np.inf), "row 150 .* must be finite"),
        (INDICES, changed(DISTANCES, -1), "row 150 .* negative"),
        ([*INDICES[:150], INDICES[0, :3], *INDICES[151:]], DISTANCES, "row 150 of the neighbours' indices has 3"),
        (INDICES[1:], DISTANCES[1:], r"shape \(200, k\).*not int64 of shape \(199, 30\)"),
        (INDICES, DISTANCES[:, 1:], r"\(200, 30\), but their distances \(200, 29\)"),
        (DISTANCES, INDICES, "give the distances first"),
        (INDICES[:, :1], DISTANCES[:, :1], "other than itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_graph_is_refused_with_its_row(indices, distances, message):
    with pytest.raises(ValueError, match=message):
        quick().fit(X, neighbors=(indices, distances))


def test_labels_separate_classes_that_the_neighbours_do_not():
    plain, led = (quick(max_steps=300, target_weight=weight).fit_transform(NOISE, SIDES) for weight in (0, 0.5))
    assert agreement(led, SIDES) > agreement(plain, SIDES) + 0.2


def test_y_is_ignored_without_a_weight():
    np.testing.assert_array_equal(quick(max_steps=3).fit_transform(X, "anything"), expected())


def test_classes_may_be_of_any_type(tmp_path):
    codes = np.where(np.arange(200) % 5, np.arange(200) % 3, -1)
    model = quick(max_steps=3, target_weight=1).fit(X, codes)
    names = [None if code < 0 else "abc"[code] for code in codes]
    for y in (
        names,
        pd.Series(names, dtype="string"),
        np.where(codes < 0, np.nan, codes),
        torch.tensor(codes)[:, None],
    ):
        np.testing.assert_array_equal(quick(max_steps=3, target_weight=1).fit_transform(X, y), model.embedding_)
    model.save(tmp_path / "m")
    assert ParametricUMAP.load(tmp_path / "m").target_weight == 1


@pytest.mark.parametrize(
    ("weight", "y", "message"),
    [(0.5, None, "requires y"), (0.5, LABELS[1:], "200 rows"), (0.5, X[:, 0], "row 0 has"), (2, LABELS, "at most 1")],
)
def test_bad_labels_are_refused(weight, y, message):
    with pytest.raises(ValueError, match=message):
        quick(target_weight=weight).fit(X, y)
