import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import check_promises, same

import batchline as bl

sparse = pytest.importorskip("scipy.sparse")
h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")

MATRIX = sparse.random(600, 40, 0.2, "csr", np.float32, np.random.default_rng(0))


def write(path, matrix=MATRIX, **changes):
    """As AnnData does."""
    root = zarr.open_group(path, mode="w") if path.suffix == ".zarr" else h5py.File(path, "w")
    group = root.create_group("X")
    group.attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": list(matrix.shape)})
    for name in ("data", "indices", "indptr"):
        create = group.create_array if path.suffix == ".zarr" else group.create_dataset
        create(name, data=changes.get(name, getattr(matrix, name)), chunks=(200 if name != "indptr" else 40,))
    if path.suffix != ".zarr":
        root.close()
    return f"{path}/X"


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 200)), max_size=6), min_size=1, max_size=5),
    st.sampled_from(["?", "i1", "u2", "i4", "i8", "f4", "f8", "c8", "c16"]),
)
def test_rows_are_scipys_also_if_their_columns_repeat_or_are_unsorted(rows, dtype):
    columns, values = np.array([entry for row in rows for entry in row], np.int64).reshape(-1, 2).T
    matrix = sparse.csr_array((values.astype(dtype), columns, np.cumsum([0, *map(len, rows)])), (len(rows), 5))
    assert same(next(iter(bl.DataLoader(matrix, 5))), matrix.toarray())
    assert same(bl.Arrays(matrix)[-1], matrix.toarray()[-1])


def test_a_matrix_in_memory_keeps_the_promises():
    for x, y in check_promises((MATRIX[:30], np.arange(30)), batch_size=8, shuffle=True)[0]:
        assert same(x, MATRIX[y].toarray())
    with pytest.raises(IndexError, match="index 600"):
        bl.Arrays(MATRIX)[600]
    with pytest.raises(TypeError, match=r"array 'x' is a CSC matrix.*\.tocsr\(\)"):
        bl.Arrays(x=MATRIX.tocsc())


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_a_group_on_disk_gives_dense_batches(tmp_path, name):
    data = bl.Arrays(x=write(tmp_path / name), row=np.arange(600))
    assert len(data.counts) > 1
    for batch in bl.DataLoader(data, 128, shuffle=True):
        assert same(batch["x"], MATRIX[batch["row"]].toarray())
    with pytest.raises(bl.FormatError, match=r"its arrays are X \(sparse\)$"):
        bl.Arrays(tmp_path / name)
    with pytest.raises(bl.FormatError, match=r"X is stored by column.*tocsr"):
        bl.Arrays(write(tmp_path / name, MATRIX.tocsc()))


@pytest.mark.parametrize(
    ("rows", "stored", "height", "classes"), [(20_000, 64_000, 1250, 90), (10**6, 2**19, 1047, 45)]
)
def test_sorted_rows_are_mixed(tmp_path, rows, stored, height, classes):
    group = zarr.open_group(tmp_path / "a.zarr")  # no chunk is written, as only the order matters
    group.attrs.update({"encoding-type": "csr_matrix", "shape": [rows, 20_000]})
    for name, length in ("data", 1000 * rows), ("indices", 1000 * rows), ("indptr", rows + 1):
        group.create_array(name, shape=(length,), chunks=(stored,), dtype="i4")
    loader = bl.DataLoader(data := bl.Arrays(tmp_path / "a.zarr"), 256, shuffle=True, seed=0)
    assert data.counts[0] == height  # on which the order depends
    assert np.mean([len({row * 100 // rows for row in loader.indices(step, 0)}) for step in range(0, 70, 7)]) >= classes


def test_an_open_group_counts_as_its_path(tmp_path):
    write(tmp_path / "a.h5ad"), write(tmp_path / "a.zarr")
    with h5py.File(tmp_path / "a.h5ad") as file:
        row = bl.Arrays(file["X"], zarr.open(tmp_path / "a.zarr")["X"])[7]
    assert same(row, (MATRIX.toarray()[7],) * 2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"indices": MATRIX.indices + 1}, "rows 0 to .*outside the 40 columns"),
        ({"indices": MATRIX.indices - 1}, "rows 0 to .*outside the 40 columns"),
        ({"indptr": MATRIX.indptr[::-1]}, "rows 0 to .*out of order"),
        ({"indptr": MATRIX.indptr * 1000}, "rows 0 to .*out of range"),
        ({"indptr": MATRIX.indptr[:-1]}, r"do not suit \(600, 40\)"),
        ({"data": MATRIX.data[:-1]}, "do not suit"),
    ],
)
def test_a_damaged_group_is_refused(tmp_path, changes, cause):
    with pytest.raises(bl.FormatError, match=cause):
        bl.Arrays(write(tmp_path / "a.h5ad", **changes))[0]
