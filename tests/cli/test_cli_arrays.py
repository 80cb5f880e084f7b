"""Arrays in HDF5 and Zarr."""

import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr
from commanding import fails, run, serving

X = np.arange(120, dtype=np.float32).reshape(40, 3)


@pytest.fixture(autouse=True)
def files(here):
    with h5py.File("d.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(10, 3), compression="gzip")
        group, matrix = file.create_group("cells"), scipy.sparse.csr_matrix(X)
        group.attrs.update({"encoding-type": "csr_matrix", "shape": X.shape})
        group.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr)
    zarr.create_array("x.zarr", data=X, chunks=(8, 3))
    np.save("y.npy", np.arange(40) % 2)


@pytest.mark.parametrize(
    ("name", "fields"), [("d.h5/x y.npy", "x y"), ("d.h5/cells", "cells"), ("x.zarr/", "x"), ("URL/x.zarr", "x")]
)
def test_every_command_takes_an_array(name, fields):
    with serving() as url:
        given = [*name.replace("URL", url).split(), "--json"]
        shown = run("show", *given, "-n", 40).json
        assert (shown["kind"], shown["samples"], shown["fields"][0]["max"]) == ("arrays", 40, 119)
        assert [field["name"] for field in shown["fields"]] == fields.split()
        assert run("verify", *given, "-j", 0).json["samples"] == 40
        assert run("bench", *given, "-j", 0, "--seconds", 0.001).json["samples"] == 40
        assert run("umap", *given, "-o", "p.npy", "--no-plot", "--max-steps", 1).json["samples"] == 40


def test_a_file_alone_lists_its_arrays():
    assert "cells" in fails("show", "d.h5")


def test_a_damaged_chunk_is_one_problem_though_the_cache_has_it():
    run("show", "x.zarr", "-n", 40)
    with open("x.zarr/c/2/0", "wb") as chunk:
        chunk.write(b"damaged")
    (problem,) = run("verify", "x.zarr", "--json", "-j", 2, status=1).json["problems"]
    assert (problem["file"], problem["sample"]) == ("x.zarr", None)
