import datetime
import gzip
import json
import os
import signal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import run_script, same
from table_files import plain_rows, rows_of, write_parquet

import batchline as bl
from batchline._io import memory

FASHION = "/usr/share/datasets/fashion-mnist/t10k-{}-ubyte.gz"

TRAINING = """
    import json, os, signal, sys
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import numpy as np
    import batchline as bl

    table = bl.Table("fashion.parquet", {{"x": "pixels", "y": "label"}}, dtypes={{"x": "float32"}}, in_memory=False)
    loader = bl.DataLoader(table, 50, shuffle=True, seed=0, num_workers=2, backend="processes")
    weights, step = np.zeros((784, 10)), 0
    if os.path.exists("checkpoint.npz"):
        saved = np.load("checkpoint.npz")
        weights, step = saved["weights"], int(saved["step"])
        loader.load_state_dict(json.loads(str(saved["loader"])))
    for batch in loader:
        x = batch["x"] / 255 - 0.3
        odds = np.exp(x @ weights)
        weights -= 0.1 * x.T @ (odds / odds.sum(1, keepdims=True) - np.eye(10)[batch["y"]]) / len(x)
        if (step := step + 1) == 70:
            np.savez("checkpoint.npz", weights=weights, step=step, loader=json.dumps(loader.state_dict()))
        if step == {kill_at}:
            os.kill(os.getpid(), signal.SIGKILL)
    os.remove("checkpoint.npz")
    print(json.dumps(weights.tolist()))
"""


def test_a_model_trains_from_a_sorted_file_through_a_kill(tmp_path):
    if not os.path.exists(FASHION.format("labels-idx1")):
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    with gzip.open(FASHION.format("images-idx3")) as images, gzip.open(FASHION.format("labels-idx1")) as labels:
        x = np.frombuffer(images.read(), np.uint8, offset=16).reshape(-1, 784)
        y = np.frombuffer(labels.read(), np.uint8, offset=8)
    order = np.argsort(y[:8000], kind="stable")
    table = pa.table({"pixels": pa.FixedSizeListArray.from_arrays(x[order].ravel(), 784), "label": y[order]})
    write_parquet(table, tmp_path / "fashion.parquet", 50)

    assert run_script(TRAINING.format(kill_at=90), check=False, cwd=tmp_path).returncode == -signal.SIGKILL
    resumed, unbroken = (json.loads(run_script(TRAINING.format(kill_at=0), cwd=tmp_path).stdout) for _ in range(2))
    assert resumed == unbroken
    assert (((x[8000:] / 255 - 0.3) @ resumed).argmax(1) == y[8000:]).mean() > 0.72


def test_damage_names_the_file_and_the_row_group(tmp_path):
    write_parquet(plain_rows(40), path := tmp_path / "a.parquet", write_page_checksum=True)
    content, leaf = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(2).column(0)
    content[leaf.data_page_offset - 3] ^= 0x55
    path.write_bytes(content)
    table = bl.Table(path, in_memory=False)
    assert [table[n]["id"] for n in (19, 30)] == [19, 30]
    with pytest.raises(bl.FormatError, match=r"rows 20 to 29 \(row group 2\): .*a\.parquet is damaged"):
        list(bl.DataLoader(table, 4, shuffle=True))
    assert bl.Table(path, "text", in_memory=False)[21]["text"] is None  # which reads no other column


def test_a_cut_file_is_refused(tmp_path):
    write_parquet(plain_rows(40), path := tmp_path / "a.parquet")
    table = bl.Table(path, in_memory=False)
    for size in (path.stat().st_size - 1, 2000, 3, 0):
        os.truncate(path, size)
        with pytest.raises(bl.FormatError, match=r"a\.parquet is cut short.*row groups"):
            bl.Table(path, in_memory=False)
    with pytest.raises(bl.FormatError, match=r"row group 3.*a\.parquet has changed"):
        table[39]


def test_a_small_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    repeated = pa.DictionaryArray.from_arrays(np.zeros(50_000, np.int32), ["x" * 500_000])
    pq.write_table(pa.table({"text": repeated}), path := tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(bl.FormatError, match=r"row group 0.*a\.parquet.*25,000,000,000 bytes, past the limit of 4 GiB"):
        bl.Table(path, in_memory=False)[0]
    monkeypatch.setattr(memory, "cgroup_limit", lambda: 2**33)
    with pytest.raises(MemoryError, match=r"a\.parquet needs at least 23\.28 GiB"):
        bl.Table(path)


def test_a_large_dictionary_and_a_long_footer_read(tmp_path):
    labels = pa.table({"label": [f"label {n % 500}" for n in range(150_000)]})
    pq.write_table(labels, tmp_path / "a.parquet")
    assert bl.Table(tmp_path / "a.parquet", in_memory=False)[-1] == {"label": "label 499"}
    write_parquet(plain_rows(100), tmp_path / "b.parquet", 1)
    assert same(bl.Table(tmp_path / "b.parquet", in_memory=False)[99], bl.Table(plain_rows(100))[99])


def test_sparks_far_dates_survive(tmp_path):
    times = [datetime.datetime(year, 1, 1) for year in (2020, 2021, 9999)]
    write_parquet(pa.table({"at": times}), path := tmp_path / "a.parquet", 1, use_deprecated_int96_timestamps=True)
    assert [row["at"].item() for row in rows_of(bl.Table(path, in_memory=False))] == times
