import os

import numpy as np
import pyarrow as pa
import pytest
from support import same
from table_files import plain_rows, rows_of, write_arrow

import batchline as bl


def test_a_saved_dataset_is_mapped_and_fully_shuffled(tmp_path):
    datasets = pytest.importorskip("datasets")
    saved = datasets.Dataset(plain_rows(2500))
    saved.save_to_disk(tmp_path / "saved", num_shards=2)
    table = bl.Table(tmp_path / "saved", in_memory=False, cache_dir=tmp_path / "cache")
    assert table.counts.tolist() == [1000, 250, 1000, 250]
    assert [row["text"] for row in rows_of(table)] == list(saved["text"])
    batches = (list(bl.DataLoader(data, 500, shuffle=True, seed=0)) for data in (table, bl.Table(tmp_path / "saved")))
    assert same(*batches)
    assert os.listdir(tmp_path / "cache") == ["index"]


def test_cutting_a_mapped_file_is_an_error_and_not_a_crash(tmp_path):
    write_arrow(plain_rows(3000), path := tmp_path / "a.arrow", 3000)
    table = bl.Table(path, in_memory=False)
    assert table[0]["id"] == 0
    os.truncate(path, 100)
    with pytest.raises(bl.FormatError, match=r"a\.arrow has changed"):
        table[2999]


@pytest.mark.parametrize("deltas", [False, True])
def test_dictionaries_may_be_replaced_or_extended(tmp_path, deltas):
    words = [["a", "b"], ["a", "b", "c"], ["d"], ["d", "e"]]
    table = pa.table({"word": pa.chunked_array([pa.array(each).dictionary_encode() for each in words])})
    write_arrow(table, tmp_path / "a.arrows", stream=True, emit_dictionary_deltas=deltas)
    assert [row["word"] for row in rows_of(bl.Table(tmp_path, in_memory=False))] == list("ababcdde")


@pytest.mark.parametrize("stream", [False, True])
def test_a_cut_file_is_refused(tmp_path, stream):
    write_arrow(plain_rows(30), path := tmp_path / "a.arrow", stream=stream)
    for size in (path.stat().st_size - 8, 1000, 4, 0):
        os.truncate(path, size)
        with pytest.raises(bl.FormatError, match=r"a\.arrow is cut short"):
            bl.Table(path, in_memory=False)


def test_offsets_that_point_outside_are_damage(tmp_path):
    write_arrow(pa.table({"text": ["a" * 77, "b" * 11, "c"]}), path := tmp_path / "a.arrow")
    offsets = np.array([0, 77, 88, 89], np.int32)
    path.write_bytes(path.read_bytes().replace(offsets.tobytes(), (offsets * [1, 9999, 1, 1]).astype("i4").tobytes()))
    with pytest.raises(bl.FormatError, match=r"rows 0 to 2: .*a\.arrow is damaged"):
        bl.Table(path, in_memory=False)[0]
