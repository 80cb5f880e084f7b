import datetime
import decimal
import json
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
            "nothing": [None] * 4,
        }
    )
    table = bl.Table(pa.concat_tables([arrow[1:3], arrow[3:]]))
    first = table[0]
    np.testing.assert_equal(first["vector"], [1, np.nan])
    assert first["big"] == 2**64 - 1
    assert (first["time"], first["money"]) == (np.datetime64("2024-01-02"), 1.25)
    assert (first["grid"].tolist(), first["image"].tolist()) == ([[1, 1], [1, 9]], [[6, 7, 8], [9, 10, 11]])
    assert first["record"] == {"n": 1, "name": None}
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
    parquet.write_table(pa.table({"a": ["word"], "s": ["y"]}), tmp_path / "part-11.pq")
    with pytest.raises(bl.FormatError, match=r"part-11\.pq do not fit.*Field a"):
        bl.Table(tmp_path / "part-*")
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


def test_files_of_another_table_format_are_not_passed_over_in_silence(tmp_path):
    (tmp_path / "b.orc").touch()
    with pytest.raises(bl.EmptyError, match=r"convert files such as b\.orc"):
        bl.Table(tmp_path)
    (tmp_path / "b.orc").rename(tmp_path / "a.jsonl")
    parquet.write_table(SMALL, tmp_path / "t.parquet")
    with pytest.warns(UserWarning, match=r"a\.jsonl, are in another format.*give a glob"):
        assert len(bl.Table(tmp_path)) == 3


@pytest.mark.parametrize("words", [[["a", "b"], ["c", "d"]], [["a"], []]])
def test_lists_of_strings_and_records_are_one_list_for_each_row(words):
    chat = [[{"text": word} for word in row] for row in words]
    table = bl.Table(pa.table({"words": words, "chat": chat, "inside": [{"words": row} for row in words]}))
    assert table[0] == {"words": words[0], "chat": chat[0], "inside": {"words": words[0]}}
    assert next(iter(bl.DataLoader(table, 2))) == {"words": words, "chat": chat, "inside": {"words": words}}


def test_an_image_cell_may_lack_its_bytes_or_its_path():
    cells = [{"bytes": b"x", "path": None}, {"bytes": None, "path": "a.jpg"}]
    assert bl.Table(pa.table({"image": cells})).column("image") == cells


def test_lists_of_text_may_pass_two_gib():
    piece = pa.array([["x" * 2**24]])  # shared by all the pieces
    table = bl.Table(pa.table({"c": pa.chunked_array([piece] * 130 + [pa.array([["last"]])])}))
    assert (len(table[129]["c"][0]), table[130]["c"]) == (2**24, ["last"])


@pytest.mark.parametrize("kind", [pa.decimal128(10, 2), pa.decimal128(38, 18), pa.decimal256(60, 30)])
def test_a_decimal_becomes_the_nearest_float(kind):
    values = [decimal.Decimal(cents) / 100 for cents in range(-1000, 1000)]
    assert bl.Table({"v": pa.array(values, kind)}).column("v").tolist() == list(map(float, values))


def test_far_dates_and_nanoseconds_survive_sparks_timestamps(tmp_path):
    parts = [np.array(["2024-01-01"], "M8[ns]"), np.array(["0001-01-01", "9999-12-31"], "M8[us]")]
    for number, times in enumerate([*parts, fine := parts[0] + np.timedelta64(1, "ns")]):
        path = tmp_path / f"{number}.parquet"
        parquet.write_table(pa.table({"t": times}), path, use_deprecated_int96_timestamps=True, store_schema=False)
    assert bl.Table(tmp_path / "2.parquet")[0]["t"] == fine[0]
    found = bl.Table(tmp_path / "[01].parquet").column("t")
    assert np.datetime_as_string(found, "D").tolist() == ["2024-01-01", "0001-01-01", "9999-12-31"]


@pytest.mark.parametrize("name", WRITERS)
def test_parts_whose_writers_chose_other_types_are_joined(tmp_path, name):
    parts = [
        {"s": pa.array(["a"]).dictionary_encode(), "n": pa.array([1], pa.int8()), "v": pa.array([[1]])},
        {"n": [2.5], "s": pa.array([None], pa.float64()), "v": pa.array([[2]], pa.list_(pa.int32(), 1))},
        {"s": pa.array(["b"], pa.large_string()), "n": [None], "v": [[3]]},
    ]
    for number, part in enumerate(parts):
        WRITERS[name](pa.table(part), tmp_path / f"{number}{name}")
    np.testing.assert_equal(
        whole(bl.Table(tmp_path)), {"s": ["a", None, "b"], "n": [1, 2.5, np.nan], "v": [[1], [2], [3]]}
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["007", "7"], ["007", "7"]),
        (["-1", "10", "2"], [-1, 10, 2]),
        (["__HIVE_DEFAULT_PARTITION__", "a%2Fb"], [None, "a/b"]),
    ],
)
def test_partition_values_keep_their_spelling(tmp_path, keys, expected):
    write_parts(tmp_path, **{key: {"x": [1, 2]} for key in keys})
    for source in (tmp_path, [tmp_path / f"k={key}" / "*.parquet" for key in keys]):
        assert list(bl.Table(source, "k").column("k"))[::2] == expected


def test_a_writers_unfinished_work_is_not_data(tmp_path):
    folder = tmp_path / "_mine"
    (folder / "_temporary" / "0").mkdir(parents=True)
    (folder / "_SUCCESS").touch()
    parquet.write_table(SMALL, folder / "t.parquet")
    parquet.write_table(SMALL[:1], folder / "_temporary" / "0" / "t.parquet")
    assert [len(bl.Table(folder / pattern)) for pattern in ("**/*.parquet", "**", "_temp*/*/*")] == [3, 3, 1]


def test_a_saved_hugging_face_dataset_is_the_files_that_it_lists(tmp_path):
    for name in ("data-00000-of-00001.arrow", "cache-1f.arrow"):
        write_arrow(SMALL, tmp_path / name, pa.ipc.new_stream)
    (tmp_path / "dataset_info.json").write_text("{}")
    (tmp_path / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}))
    assert [len(bl.Table(tmp_path / pattern)) for pattern in ("", "*.arrow", "*", "cache-*")] == [3] * 4
    (tmp_path / "data-00000-of-00001.arrow").unlink()
    with pytest.raises(FileNotFoundError, match="data-00000"):
        bl.Table(tmp_path)


GAPS = pa.table({"n": [3, None], "f": [0.5, np.nan], "s": ["b", None], "ok": [True, None], "v": [[1, None], None]})


def test_nulls_fill_the_columns_that_can_hold_them():
    np.testing.assert_equal(
        whole(bl.Table(GAPS, ["n", "f", "s", "ok"], nulls=0)),
        {"n": [3, 0], "f": [0.5, 0], "s": ["b", None], "ok": [1, 0]},
    )
    table = bl.Table(GAPS, {"x": ["n", "f"], "n": "n", "s": "s"}, nulls={"n": 0.25, "f": -1, "s": "?"})
    np.testing.assert_equal(whole(table), {"x": [[3, 0.5], [0.25, -1]], "n": [3, 0.25], "s": ["b", "?"]})
    assert bl.Table(GAPS[:1], "v", nulls=7)[0]["v"].tolist() == [1, 7]
    assert bl.Table(GAPS[1:], "v", nulls={"v": []})[0]["v"].tolist() == []


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array([b"a", None], pa.binary(1)), None),
        (pa.array([datetime.date.min, None]), np.datetime64("NaT", "D")),
        (pa.array([datetime.time(1), None]), None),
        (pa.array([[1], None]), []),
        (pa.array([[1], None], pa.list_view(pa.int8())), []),
        (pa.array([["a"], None]), []),
        (pa.array([[(1, 2)], None], pa.map_(pa.int8(), pa.int8())), []),
        (pa.array([[1, 2], None], pa.list_(pa.int8(), 2)), [7, 7]),
        (
            pa.fixed_shape_tensor(pa.int8(), [1, 2]).wrap_array(pa.array([[1, 2], None], pa.list_(pa.int8(), 2))),
            [[7, 7]],
        ),
        (pa.array([{"n": 1, "s": "a", "v": [1]}, None]), {"n": 7, "s": None, "v": []}),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_one_value_for_nulls_opens_every_kind_of_column(values, expected):
    table = bl.Table({"v": values}, nulls=7)
    np.testing.assert_equal(table[1]["v"], expected)
    if expected is None:
        assert whole(table)["v"] == values.to_pylist()


@pytest.mark.parametrize("in_memory", [True, False])
def test_lists_of_lists_may_be_required_or_null_in_either_mode(tmp_path, in_memory):
    kind = pa.list_(pa.list_(pa.int32()))
    schema = pa.schema([pa.field("required", kind, False), ("gaps", kind)])
    parquet.write_table(pa.table([[[[1], [2, 3]]] * 2, [[[1], [2, 3]], None]], schema=schema), tmp_path / "t.parquet")
    assert bl.Table(tmp_path, nulls=0, in_memory=in_memory)[1] == {"required": [[1], [2, 3]], "gaps": []}


def test_dtypes_apply_to_a_samples_keys():
    columns = {"x": ["n", "f"], "y": "ok", "text": "n", "v": "v"}
    dtypes = {"x": np.float16, "y": "int8", "text": str, "v": "float32"}
    table = bl.Table(GAPS, columns, dtypes=dtypes, nulls={"ok": -1, "v": [0, 0]})
    expected = {"x": [[3, 0.5], [np.nan] * 2], "y": [1, -1], "text": ["3", None], "v": [[1, np.nan], [0, 0]]}
    np.testing.assert_equal(batch := whole(table), expected)
    assert [batch[key].dtype for key in "xyv"] == [np.float16, np.int8, np.float32]


def test_categories_are_codes_in_sorted_order():
    arrow = pa.table({"s": ["b", None, "a", "b"], "n": [10, 2, 2, 7]})
    table = bl.Table(arrow, {"y": "s", "n": "n"}, dtypes={"y": "category", "n": "category"}, nulls="none")
    assert table.categories == {"y": ["a", "b", "none"], "n": [2, 7, 10]}
    table.column("y")[:] = 0
    assert (table.column("y").tolist(), table.column("n").tolist()) == ([1, 2, 0, 1], [2, 0, 0, 1])
    assert table.column("y").dtype == np.int64
    with pytest.raises(ValueError, match="no key 's'; it has 'y', 'n'"):
        table.column("s")


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        ([1, 300], {"dtypes": {"v": "uint8"}}, "300 in row 1 .*uint8 cannot hold"),
        ([1, -1], {"dtypes": {"v": "uint64"}}, "-1 in row 1"),
        ([1, 2], {"dtypes": {"v": bool}}, "2 in row 1"),
        ([[1.0], [2.0, 2.5]], {"dtypes": {"v": int}}, "2.5 in row 1"),
        ([1.0, 1e300], {"dtypes": {"v": "float32"}}, "in row 1 .*float32 cannot hold"),
        ([1.0, None], {"dtypes": {"v": int}}, "nan in row 1 .*nulls="),
        ([datetime.date(2000, 1, 1)] * 2 + [datetime.date.max], {"dtypes": {"v": "M8[ns]"}}, "9999-12-31 in row 2"),
        (["a"], {"dtypes": {"v": float}}, "holds string, which cannot become float64"),
        (["a", None], {"dtypes": {"v": "category"}}, "no value in row 1 .*nulls="),
        ([[1]], {"dtypes": {"v": "category"}}, "cannot be a category"),
        ([1], {"dtypes": {"V": int}}, r"no key 'V' \(is it 'v'"),
        ([1], {"dtypes": {"w": "category"}}, "no key 'w'"),
        ([1], {"dtypes": {"v": object}}, "needs a NumPy type"),
        ([1], {"nulls": {"w": 0}}, "no chosen column 'w'"),
        ([1], {"nulls": {"v": "x"}}, "gives 'x' for column 'v'"),
        ([1, None], {"nulls": 0.5}, "no value in row 1 .*dtypes="),
        ([True, None], {"nulls": -1}, "no value in row 1"),
        ([1], {"delimiter": ";"}, "delimiter= can be used only with CSV"),
    ],
)
def test_dtypes_and_nulls_never_change_a_value_or_go_unused(values, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        bl.Table({"v": values}, **options)


def test_a_table_with_gaps_and_categories_trains_a_model_without_pandas(tmp_path):
    torch = pytest.importorskip("torch")
    rows = [
        f"{n % 4 if n % 7 else ''},{(n % 4 == 0) + n / 1e3},{'rare' if n % 4 == 0 else 'usual'}" for n in range(200)
    ]
    (tmp_path / "t.csv").write_text("\n".join(["a,b,kind", *rows]))
    columns, dtypes = {"x": ["a", "b"], "y": "kind"}, {"x": "float32", "y": "category"}
    table = bl.Table(tmp_path / "t.csv", columns, dtypes=dtypes, nulls=0)
    train, valid = bl.random_split(table, [0.8, 0.2], stratify=(labels := table.column("y")))
    assert np.bincount(labels[valid.indices]).tolist() == [10, 30]
    model = torch.nn.Linear(2, len(table.categories["y"]))
    optimizer = torch.optim.SGD(model.parameters(), 1)
    loader = bl.DataLoader(train, 8, sampler=bl.StratifiedSampler(labels[train.indices]), seed=0, device="cpu")
    for batch in [*loader, *loader, *loader]:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"]).backward()
        optimizer.step()
    found = model(torch.from_numpy(table.column("x")[valid.indices])).argmax(1)
    assert found.tolist() == labels[valid.indices].tolist()
