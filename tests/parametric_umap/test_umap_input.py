import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from umap_cases import accuracy, blobs, one_thread, quick  # noqa: F401

import batchline as bl
from batchline.umap import _features, _neighbors, _rows

X, LABELS = blobs()
NEW, NEW_LABELS = blobs(60, seed=1)
NAMES = [f"c{i}" for i in range(12)]


class Pairs:
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return torch.from_numpy(X[index]), "label"


def saved(folder, array=X):
    np.save(folder / "x.npy", array)
    return folder / "x.npy"


def embedded(rows=X):
    return pd.DataFrame({"text": "a", "tags": [["b"]] * 200, "vector": list(rows), "label": LABELS})


def as_arrow_types(frame):
    return frame.astype({"vector": pd.ArrowDtype(pa.list_(pa.float32()))})


KINDS = {
    "fortran": lambda _: np.asfortranarray(X),
    "big-endian": lambda _: X.astype(">f4"),
    "images": lambda _: X.reshape(-1, 3, 2, 2),
    "memmap": lambda folder: np.load(saved(folder), mmap_mode="r"),
    "path": saved,
    "frame": lambda _: pd.DataFrame(X, columns=NAMES, index=np.arange(200)[::-1]),
    "tensor": lambda _: torch.tensor(X, requires_grad=True),
    "tensors": lambda _: list(torch.tensor(X)),
    "sparse": lambda _: scipy.sparse.coo_matrix(X),
    "pairs": lambda _: list(zip(X, LABELS, strict=True)),
    "tuple": lambda _: (X, LABELS),
    "Arrays": lambda _: bl.Arrays(X, LABELS),
    "named": lambda _: bl.Arrays(y=LABELS, x=X),
    "Concat": lambda _: bl.Concat(bl.Arrays(X[:50]), bl.Arrays(X[50:])),
    "Table": lambda _: bl.Table(pd.DataFrame(X, columns=NAMES)),
    "embeddings in a frame": lambda _: embedded(),
    "lists in a frame": lambda _: as_arrow_types(embedded()),
    "embeddings in a series": lambda _: embedded()["vector"],
    "embeddings in Parquet": lambda folder: embedded().to_parquet(folder / "t.parquet") or bl.Table(folder),
    "chunks": lambda folder: (
        embedded().to_parquet(folder / "t.parquet", row_group_size=30) or bl.Table(folder, in_memory=False)
    ),
    "dataset": lambda _: Pairs(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_input_gives_the_same_points(kind, tmp_path):
    data, expected = KINDS[kind](tmp_path), quick(max_steps=5).fit_transform(X)
    model = quick(max_steps=5).fit(data)
    np.testing.assert_array_equal(model.embedding_, expected)
    np.testing.assert_array_equal(model.transform(data), expected)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.tolist(),
        lambda x: (x * 5 + 128).astype(np.uint8),
        lambda x: x > 0,
        lambda x: torch.tensor(x).bfloat16(),
        lambda x: pd.DataFrame(x).convert_dtypes(),
        lambda x: x * np.float32(1e30),
        lambda x: x * np.float32(1e-30),
        lambda x: x.astype(np.float64) + 1e12,
        lambda x: np.tile(x, 100),
    ],
    ids=["lists", "uint8", "bool", "bfloat16", "nullable", "huge", "tiny", "offset", "wide"],
)
def test_types_and_units_do_not_matter(convert):
    assert accuracy(quick().fit(convert(X)), LABELS, convert(NEW), NEW_LABELS) > 0.9


@pytest.mark.parametrize("changes", [{}, {"normalize": True}, {"metric": "cosine"}, {"encoder": "in place"}], ids=str)
def test_the_callers_data_is_not_changed(changes):
    if "encoder" in changes:
        changes = {"encoder": torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Linear(12, 2))}
    data = X.copy()
    quick(**changes).fit(data).transform(torch.from_numpy(data))
    np.testing.assert_array_equal(data, X)


def test_a_memory_map_is_never_held_whole(tmp_path, monkeypatch):
    data = np.load(saved(tmp_path, blobs(2500, 1500)[0].astype(np.float64)), mmap_mode="r")
    monkeypatch.setattr(_rows, "_PIECE_VALUES", 2**15)
    monkeypatch.setattr(_features, "_SAMPLE_ROWS", 100)
    monkeypatch.setattr(_neighbors, "BLOCK_VALUES", 2**19)
    quick(max_steps=2).fit(data[:600])  # imports are not counted
    tracemalloc.start()
    try:
        model = quick(normalize=True, n_neighbors=5).fit(data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < data.nbytes / 2
    assert accuracy(model, np.arange(2500) % 4, *blobs(60, 1500, seed=1)) > 0.9


def test_a_source_is_never_held_whole_and_gives_the_same_neighbours(tmp_path, monkeypatch):
    data = blobs(2500, 1500)[0]
    monkeypatch.setattr(_rows, "_PIECE_VALUES", 2**15)
    monkeypatch.setattr(_features, "_SAMPLE_ROWS", 100)
    monkeypatch.setattr(_neighbors, "EXACT_ROWS", 10)
    monkeypatch.setattr(_neighbors, "_SMALL_BLOCK_VALUES", 2**15)
    expected, source = quick(max_steps=2, n_neighbors=5).fit_transform(data), bl.Arrays(saved(tmp_path, data))
    tracemalloc.start()
    try:
        points = quick(max_steps=2, n_neighbors=5).fit_transform(source)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.6 * data.nbytes
    np.testing.assert_array_equal(points, expected)


def test_normalize_is_learned_in_fit_and_safe_for_constant_columns(monkeypatch):
    def stretched(x):
        return np.c_[x, 1e6 * np.random.default_rng(len(x)).standard_normal(len(x)), np.full(len(x), 0.1)]

    monkeypatch.setattr(_rows, "_PIECE_VALUES", 14 * 64)
    data, new = stretched(X), stretched(NEW)
    scaling = _features.Scaling.learn(_rows.InputRows(data))
    np.testing.assert_allclose(scaling.mean, data.mean(axis=0))
    np.testing.assert_allclose(scaling.deviation, [*data.std(axis=0)[:-1], 1])
    model = quick(normalize=True).fit(data)
    assert accuracy(model, LABELS, new, NEW_LABELS) > 0.9 > accuracy(quick().fit(data), LABELS, new, NEW_LABELS)
    np.testing.assert_allclose(model.transform(new[:1]), model.transform(new)[:1], atol=1e-4)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("distinct", [1, 2, 50])
def test_duplicates_embed_finitely_and_together(distinct, metric):
    data = np.concatenate([np.zeros((1, 12)), X])[np.arange(200) % distinct]
    model = quick(metric=metric, normalize=distinct == 1).fit(data)
    assert model.stop_reason_ == "max_steps" and np.isfinite(model.embedding_).all()
    np.testing.assert_allclose(model.embedding_[:distinct], model.embedding_[-distinct:], atol=1e-4)


def test_a_wild_row_does_not_spoil_the_others():
    data = X.copy()
    data[7, 3] = 1e9
    assert accuracy(quick(max_steps=60).fit(data), LABELS, NEW, NEW_LABELS) > 0.9


def spoiled(value):
    data = X.copy()
    data[150, 3] = value
    return data


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (spoiled(np.nan), ValueError, "NaN in row 150, column 3"),
        (spoiled(-np.inf), ValueError, "infinity in row 150, column 3"),
        (spoiled(3e38), ValueError, "row 150 of x lies over"),
        (np.ma.masked_equal(spoiled(99), 99), ValueError, "NaN in row 150"),
        (pd.DataFrame(spoiled(np.nan), columns=NAMES).convert_dtypes(), ValueError, "NaN in row 150, column 'c3'"),
        (pd.DataFrame(X, columns=NAMES).assign(name="a"), ValueError, "column 'name' of x does not hold real numbers"),
        (embedded([*X[:150], X[0, :5], *X[151:]]), ValueError, r"row 150 has shape \(5,\), but row 0 has \(12,\)"),
        (embedded([*X[:150], None, *X[151:]]), ValueError, "row 150 has no array"),
        (X[:14], ValueError, "n_neighbors=15 needs at least that many rows, but x has 14 samples"),
        (X[:0], bl.EmptyError, "0 samples"),
        (X[:, 0], ValueError, "Reshape your data"),
        ([[1, 2], [3]], ValueError, "one shape"),
        (bl.Packed([b"jpeg"] * 20), ValueError, "undecoded bytes"),
        (bl.Arrays(a=X, b=X), ValueError, 'name the one to embed "x"'),
        (iter(X), TypeError, "read several times"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_named(data, error, message):
    with pytest.raises(error, match=message):
        quick().fit(data)


def test_transform_refuses_rows_unlike_those_of_the_fit():
    model = quick().fit(X.reshape(-1, 3, 4))
    np.testing.assert_array_equal(model.transform(X), model.embedding_)
    with pytest.raises(ValueError, match="X has 11 features, but ParametricUMAP is expecting 12"):
        model.transform(X[:, :11])
    with pytest.raises(ValueError, match=r"shape \(4, 3\), but the model was fitted on \(3, 4\)"):
        model.transform(X.reshape(-1, 4, 3))
    with pytest.raises(ValueError, match="NaN in row 150"):
        model.transform(spoiled(np.nan))
    frame = pd.DataFrame(X, columns=NAMES)
    with pytest.raises(ValueError, match="same order"):
        quick().fit(frame).transform(frame[NAMES[::-1]])


def test_a_dataset_that_skips_rows_is_refused():
    class Skipping:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            if index:
                raise bl.Skip
            return X[index]

    with pytest.raises(ValueError, match="every row needs a point"):
        quick().fit(X).transform(Skipping())


def test_a_tables_columns_are_known_by_name():
    import pandas as pd

    frame = pd.DataFrame(blobs(width=3)[0], columns=["x", "y", "z"])
    model = quick().fit(bl.Table(frame))
    assert model.feature_names_in_.tolist() == ["x", "y", "z"]
    np.testing.assert_allclose(model.transform(frame), model.embedding_, atol=1e-4)
    with pytest.raises(ValueError, match=r"has the columns \['z', 'y', 'x'\], but the model was fitted on \['x', "):
        model.transform(bl.Table(frame[["z", "y", "x"]]))
