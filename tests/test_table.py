import datetime
import decimal
import pickle

import numpy as np
import pytest

import batchline as bl

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

SMALL = pa.table(
    {"a": pa.array([1, 2, 3], pa.int16()), "b": pa.array([0.5, None, 2.5], pa.float32()), "s": list("xyz")}
)


def write_arrow(table, path, new=pa.ipc.new_file):
    with new(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


WRITERS = {
    "t.parquet": lambda table, path: parquet.write_table(table, path, row_group_size=2),
    "t.feather": write_arrow,
    "t.arrow": lambda table, path: write_arrow(table, path, pa.ipc.new_stream),
}


def whole(table):
    return table.__getbatch__(np.arange(len(table)))


@pytest.mark.parametrize("name", WRITERS)
def test_files_are_told_by_their_content_and_keep_their_types(tmp_path, name):
    WRITERS[name](SMALL, tmp_path / "data")
    batch = whole(pickle.loads(pickle.dumps(bl.Table(tmp_path / "data"))))
    np.testing.assert_equal(batch, {"a": [1, 2, 3], "b": [0.5, np.nan, 2.5], "s": ["x", "y", "z"]})
    assert (batch["a"].dtype, batch["b"].dtype) == (np.int16, np.float32)


@pytest.mark.parametrize("name", WRITERS)
def test_a_cut_file_never_reads_as_a_shorter_one(tmp_path, name):
    WRITERS[name](SMALL, tmp_path / name)
    data = (tmp_path / name).read_bytes()
    for size in range(0, len(data), 8):
        (tmp_path / name).write_bytes(data[:size])
        with pytest.raises(bl.FormatError, match=name):
            bl.Table(tmp_path / name)


def test_every_kind_of_column_gives_batches_equal_to_its_collated_rows():
    moments = [datetime.datetime(2024, 1, day) for day in (1, 2, 3, 4)]
    arrow = pa.table(
        {
            "flag": [True, True, False, True],
            "big": pa.array([0, 2**64 - 1, 2, 3], pa.uint64()),
            "half": np.arange(4, dtype=np.float16),
            "text": ["-", "a", None, ""],
            "category": pa.array(["-", "u", None, "u"]).dictionary_encode(),
            "bytes": [b"-", b"\0", b"", b"c"],
            "time": moments,
            "day": [moment.date() for moment in moments],
            "span": [moment - moments[0] for moment in moments],
            "money": [decimal.Decimal(text) for text in ("0.00", "1.25", "2.50", "3.75")],
            "vector": pa.array([[0, 0], [1, None], [2, 2], [3, 3]], pa.list_(pa.float32(), 2)),
            "grid": [[[i, i], [i, 9]] for i in range(4)],
            "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(24, dtype=np.uint8).reshape(4, 2, 3)),
            "record": [{"n": i, "name": None if i else "-"} for i in range(4)],
            "words": [["p", str(i)] for i in range(4)],
            "nothing": [None] * 4,
        }
    )
    table = bl.Table(pa.concat_tables([arrow[1:3], arrow[3:]]))
    first = table[0]
    np.testing.assert_equal(first["vector"], [1, np.nan])
    assert first["big"] == 2**64 - 1
    assert (first["time"], first["money"]) == (np.datetime64("2024-01-02"), 1.25)
    assert (first["grid"].tolist(), first["image"].tolist()) == ([[1, 1], [1, 9]], [[6, 7, 8], [9, 10, 11]])
    assert (first["record"], first["words"]) == ({"n": 1, "name": None}, ["p", "1"])
    batch, collated = table.__getbatch__(np.array([2, 1, 0])), bl.collate([table[i] for i in (2, 1, -3)])
    assert (batch["text"], batch["category"], batch["bytes"]) == (["", None, "a"], ["u", None, "u"], [b"c", b"", b"\0"])
    assert repr(batch) == repr(collated)


def test_strings_as_polars_gives_them_are_read():
    views = pa.array(["u", "v"], pa.string_view())
    columns = {
        "text": views,
        "category": pa.DictionaryArray.from_arrays([1, None], views),
        "words": pa.LargeListArray.from_arrays([0, 2, 2], views),
    }
    assert list(bl.Table(pa.table(columns))) == [
        {"text": "u", "category": "v", "words": ["u", "v"]},
        {"text": "v", "category": None, "words": []},
    ]


def test_ragged_lists_are_arrays_that_the_reader_may_change():
    table = bl.Table(pa.table({"ids": pa.array([[1], [], [2, 3]], pa.list_(pa.int32())), "pair": [[1, 2]] * 3}))
    table[2]["ids"][:] = table[2]["pair"][:] = 0
    assert [row["ids"].tolist() for row in table] == [[1], [], [2, 3]]
    assert (table[2]["pair"].tolist(), table[1]["ids"].dtype) == ([1, 2], np.int32)


@pytest.mark.parametrize(
    "values", [[1, None], [True, None], [b"a", None], [[1], None], [[1, 2], [3, None]], [datetime.date.min, None]]
)
def test_other_nulls_name_their_column_row_and_file(tmp_path, values):
    parquet.write_table(pa.table({"ok": [0], "holes": values[:1]}), tmp_path / "0.parquet")
    parquet.write_table(pa.table({"ok": [1, 2], "holes": values}), tmp_path / "1.parquet")
    with pytest.raises(bl.FormatError, match=r"column 'holes' has no value in row 1 .*1\.parquet"):
        bl.Table(tmp_path)
    assert whole(bl.Table(tmp_path, ["ok"]))["ok"].tolist() == [0, 1, 2]


def test_columns_are_chosen_renamed_and_stacked():
    arrow = SMALL.append_column("gaps", [[True, None, False]]).append_column(
        "v", pa.array([[7, 8]] * 3, pa.list_(pa.int8()))
    )
    batch = whole(bl.Table(arrow, {"x": ["b", "a", "gaps", "v"], "one": ["a"], "y": "s"}))
    np.testing.assert_equal(batch["x"], [[0.5, 1, 1, 7, 8], [np.nan, 2, np.nan, 7, 8], [2.5, 3, 0, 7, 8]])
    assert (batch["x"].dtype, batch["one"].tolist(), batch["y"]) == (np.float32, [[1], [2], [3]], ["x", "y", "z"])
    assert list(bl.Table(arrow, ["s", "a"])[0].items()) == [("s", "x"), ("a", 1)]


def test_stacking_is_right_past_one_block_of_rows():
    values = np.random.default_rng(0).random((40_000, 3))
    table = bl.Table(dict(zip("abc", values.T, strict=True)), {"x": list("abc")})
    np.testing.assert_array_equal(whole(table)["x"], values)


@pytest.mark.parametrize(
    ("columns", "error", "cause"),
    [
        (["Id"], ValueError, r"no column 'Id' \(is it 'id'\?\); it has 'a', 'b'"),
        ({"x": ["a", "s"]}, ValueError, "column 's' holds string"),
        ({"x": ["b", "id"]}, ValueError, r"'id' has integers past 2\*\*53"),
        ({"x": []}, ValueError, "at least one"),
        ({"a", "b"}, TypeError, "not a set"),
        ([["a"]], TypeError, "needs names"),
    ],
)
def test_bad_columns_are_refused(columns, error, cause):
    with pytest.raises(error, match=cause):
        bl.Table(SMALL.append_column("id", [[0, 0, 2**53 + 1]]), columns)


@pytest.mark.parametrize("index", [3, -4])
def test_a_row_out_of_range_is_refused(index):
    with pytest.raises(IndexError, match="out of range"):
        bl.Table(SMALL)[index]
    with pytest.raises(IndexError, match="out of range"):
        bl.Table(SMALL, "s").__getbatch__(np.array([index]))


def test_several_files_are_joined_in_natural_order(tmp_path):
    (tmp_path / "part-9.csv").write_text("a,s\n1,\n")
    (tmp_path / "part-10.csv").write_text("s;a\nx;2,5\n")
    (tmp_path / "_SUCCESS").touch()
    assert list(bl.Table(tmp_path)) == [{"a": 1.0, "s": None}, {"a": 2.5, "s": "x"}]
    (tmp_path / "part-11.csv").write_text("a,s\nword,y\n")
    with pytest.raises(bl.FormatError, match=r"part-11\.csv do not fit.*Field a"):
        bl.Table(tmp_path / "*.csv")
    (tmp_path / "part-11.csv").write_text("a,t\n1,y\n")
    with pytest.raises(bl.FormatError, match=r"part-11\.csv has the columns \['s', 't'\]"):
        bl.Table(tmp_path)


def test_a_partitioned_folder_keeps_the_column_in_its_names(tmp_path):
    parquet.write_to_dataset(SMALL, tmp_path, partition_cols=["s"])
    assert list(bl.Table(tmp_path, ["a", "s"])) == [{"a": a, "s": s} for a, s in zip((1, 2, 3), "xyz", strict=True)]


def test_a_data_frame_is_read_by_position_without_its_index(tmp_path):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"n": [1, 2, 3], "kind": pd.Categorical(["a", None, "b"]), 7: [0.5, 1.5, 2.5]}).iloc[[2, 0, 1]]
    assert list(bl.Table(frame, ["kind", 7])) == [{"kind": k, "7": v} for k, v in (("b", 2.5), ("a", 0.5), (None, 1.5))]
    frame[["n"]].to_parquet(tmp_path / "t.parquet")
    assert bl.Table(tmp_path / "t.parquet")[0] == {"n": 3}
    frame["mixed"] = [1, "a", 2.5]
    assert len(bl.Table(frame, "n")) == 3
    with pytest.raises(bl.FormatError, match="column 'mixed'"):
        bl.Table(frame)


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_saving_over_an_arrow_file_does_not_change_an_open_table(tmp_path, new):
    write_arrow(pa.table({"a": [1, 2], "b": [0, 0], "s": ["x", "y"]}), tmp_path / "t.arrow", new)
    table = bl.Table(tmp_path / "t.arrow", ["s", "a"])
    write_arrow(pa.table({"a": [3, 4], "b": [0, 0], "s": ["v", "w"]}), tmp_path / "t.arrow", new)
    assert list(table[1].items()) == [("s", "y"), ("a", 2)]


def write_parts(folder, **parts):
    for key, columns in parts.items():
        (folder / f"k={key}").mkdir(parents=True)
        parquet.write_table(pa.table(columns), folder / f"k={key}" / "part.parquet")
    return folder


def test_partitions_keep_their_own_columns_and_types(tmp_path):
    folder = write_parts(tmp_path, a={"x": np.float32([1])}, b={"x": [0.1], "z": [2.0]})
    assert [bl.Table(folder, ["x", "k"])[row] for row in (0, 1)] == [{"x": 1, "k": "a"}, {"x": 0.1, "k": "b"}]
    with pytest.raises(bl.FormatError, match=r"k=b/part.parquet has the columns \['z'\]"):
        bl.Table(folder)
    with pytest.raises(ValueError, match=r"k=a/part.parquet has no column 'z'"):
        bl.Table(folder, "z")


def test_partitioned_folders_may_be_listed_or_lie_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_parts(tmp_path / "one", a={"x": [1]})
    table = bl.Table(["~/one", write_parts(tmp_path / "two", b={"x": [2]})])
    assert [table[0], table[1]] == [{"x": 1, "k": "a"}, {"x": 2, "k": "b"}]


def test_files_in_subfolders_are_not_passed_over_in_silence(tmp_path):
    for name in ("more/deep", "_temporary", "parts.parquet"):
        (tmp_path / name).mkdir(parents=True)
    parquet.write_table(SMALL, tmp_path / "_temporary" / "t.parquet")
    parquet.write_table(SMALL, tmp_path / "parts.parquet" / "0.parquet")
    assert len(bl.Table(tmp_path)) == 3
    parquet.write_table(SMALL, tmp_path / "more" / "deep" / "t.parquet")
    with pytest.warns(UserWarning, match="more/deep/t.parquet give a glob"):
        assert len(bl.Table(tmp_path)) == 3
    with pytest.raises(bl.EmptyError, match="subfolders are not read"):
        bl.Table(tmp_path / "more")
