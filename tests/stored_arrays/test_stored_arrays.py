"""What arrays in HDF5 and in Zarr have in common."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from shard_server import serving
from support import check_promises, same

import batchline as bl
from batchline._formats.array_format import ArrayFormat

h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")

VALUES = np.arange(60 * 4, dtype=np.float32).reshape(60, 4)


@pytest.fixture
def data(tmp_path):
    """Four arrays, each with other chunks."""
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("gzip", data=VALUES, chunks=(8, 4), compression="gzip")
        file.create_dataset("lzf", data=VALUES, chunks=(5, 2), compression="lzf")
    zarr.create_array(tmp_path / "a.zarr", data=VALUES, chunks=(11, 3))
    return bl.Arrays(a=tmp_path / "a.h5/gzip", b={"c": tmp_path / "a.h5/lzf"}, d=tmp_path / "a.zarr", row=range(60))


def check_aligned(batches):
    for batch in batches:
        assert all(same(each, VALUES[batch["row"]]) for each in (batch["a"], batch["b"]["c"], batch["d"]))
    assert sorted(row for batch in batches for row in batch["row"]) == list(range(60))


def test_arrays_with_other_chunks_stay_aligned_and_keep_the_promises(data):
    for epoch in check_promises(data, batch_size=16, shuffle=True):
        check_aligned(epoch)
    assert data.counts.tolist() == [11] * 5 + [5]
    check_aligned(list(bl.DataLoader(data, 16, sampler=bl.ShardSampler(data.counts, 2), transform=dict)))
    train, _ = bl.random_split(data, [0.5, 0.5])
    assert sorted(row for batch in bl.DataLoader(train, 8, True) for row in batch["row"]) == train.indices.tolist()


def test_spawned_workers_give_the_same_batches(data):
    batches = list(
        bl.DataLoader(data, 16, True, num_workers=1, backend="processes", multiprocessing_context="spawn", seed=0)
    )
    assert same(batches, list(bl.DataLoader(data, 16, True, seed=0)))


def test_a_killed_worker_changes_no_batch_and_each_chunk_is_decoded_once(data, tmp_path, monkeypatch):
    unpack, log, marker = ArrayFormat.unpack, tmp_path / "log", tmp_path / "killed"

    def logged(self, place, out):
        result = unpack(self, place, out)
        with open(log, "a") as file:
            file.write(f"{self.label} {place.span.start}\n")
        return result

    def kill_once(sample):
        if sample["row"] == 33 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return sample

    monkeypatch.setattr(ArrayFormat, "unpack", logged)
    options = {"batch_size": 8, "shuffle": True, "seed": 1}
    expected = list(bl.DataLoader(data, num_workers=3, backend="processes", **options))
    lines = log.read_text().splitlines()
    assert len(lines) == len(set(lines)) > 6
    with pytest.warns(RuntimeWarning, match="killed"):
        assert same(
            list(bl.DataLoader(data, transform=kill_once, num_workers=2, backend="processes", **options)), expected
        )
    assert marker.exists()


def test_workers_are_forked_while_remote_chunks_are_on_their_way(data, tmp_path):
    with serving() as server:
        server.files = {str(p.relative_to(tmp_path)): p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()}
        url = f"{server.url}/a"
        remote = bl.Arrays(a=f"{url}.h5/gzip", b={"c": f"{url}.h5/lzf"}, d=f"{url}.zarr", row=range(60))
        check_aligned(list(bl.DataLoader(remote, 8, True, num_workers=2, backend="processes")))


def test_sorted_rows_are_mixed_and_the_order_is_the_stored_one(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:  # no chunk is written, as only the order matters
        for name, rows in ("small", 60_000), ("large", 10**8):
            file.create_dataset(name, (rows, 784), "u1", chunks=(128, 784), compression="gzip")
    orders = {}
    for name in ("small", "large"):
        data = bl.Arrays(tmp_path / "a.h5" / name)
        loader = bl.DataLoader(data, 256, shuffle=True, seed=0)
        batches = [np.array(loader.indices(step, 0)) for step in range(0, 200, 10)]
        assert np.mean([len(set(batch * 10 // len(data))) for batch in batches]) >= 9.5
        orders[name] = [int(data.counts[0]), batches[1][:8].tolist()]
    assert orders == json.loads((Path(__file__).parents[1] / "golden" / "array_orders.json").read_text())


def test_a_tuple_of_paths_stays_a_dataset_of_paths():
    assert list(bl.DataLoader(("a.zarr", "b.h5/x"), 2)) == [["a.zarr", "b.h5/x"]]


@pytest.mark.parametrize(("module", "name", "extra"), [("h5py", "a.h5/gzip", "hdf5"), ("zarr", "a.zarr", "zarr")])
def test_a_missing_extra_is_named(data, tmp_path, monkeypatch, module, name, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf"batchline\[{extra}\]"):
        bl.Arrays(tmp_path / name)
