"""What every format of a chunked table has in common."""

import datetime
import decimal
import json
import os
import pickle
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from shard_server import serving
from support import check_promises, run_script, same
from table_files import WRITERS, plain_rows, rows_of, write_arrow, write_parquet, write_parts

import batchline as bl
from batchline._formats.parquet import Parquet
from batchline._io import memory
from batchline._sources.table_open import table_list


def chunked(source, *columns, **options):
    return bl.Table(source, *columns, in_memory=False, **options)


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_row_is_the_same_in_every_format_and_mode(tmp_path, suffix):
    expected = bl.Table(write_parts(tmp_path, suffix))
    wanted = np.array([59, 0, 31, 7, 24, 25, 31])
    for in_memory in (False, True, None):
        table = bl.Table(tmp_path, in_memory=in_memory)
        for each in (table, pickle.loads(pickle.dumps(table))):
            assert same(rows_of(each), rows_of(expected))
            assert same(each.__getbatch__(wanted), expected.__getbatch__(wanted))
            assert same(each[-1], expected[59])
        assert table.counts.sum() == 60
        assert all(same(table.column(key), expected.column(key)) for key in expected[0])
        with pytest.raises(IndexError):
            table[60]


def test_text_keeps_an_accent_in_any_place_and_a_chunk_may_have_very_many_columns(tmp_path):
    texts = [
        "a" * at + mark + "b" * (size - at) for size in range(26) for at in range(size + 1) for mark in ("", "é", "\0")
    ]
    pq.write_table(pa.table({"text": texts}), tmp_path / "text.parquet", row_group_size=20)
    assert chunked(tmp_path / "text.parquet").__getbatch__(np.arange(len(texts)))["text"] == texts
    pq.write_table(pa.table({str(n): [n] for n in range(600)}), tmp_path / "wide.parquet")
    assert chunked(tmp_path / "wide.parquet")[0] == {str(n): n for n in range(600)}


@pytest.mark.parametrize("suffix", ["parquet", "arrows", "feather", "jsonl", "jsonl.zst"])
def test_the_promises_hold(tmp_path, suffix):
    write_parts(tmp_path, suffix)
    epochs = check_promises(chunked(tmp_path), batch_size=16, shuffle=True)
    first, second = (np.concatenate([batch["id"] for batch in epoch]).tolist() for epoch in epochs)
    assert sorted(first) == sorted(second) == list(range(60)) != first != second


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl.gz"])
def test_a_killed_worker_changes_no_batch(tmp_path, suffix):
    write_parts(tmp_path / "data", suffix)
    table, marker = chunked(tmp_path / "data", ["id", "text"]), tmp_path / "killed"

    def kill_once(row):
        if row["id"] == 33 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    loader = bl.DataLoader(table, 4, shuffle=True, seed=1, transform=kill_once, num_workers=2, backend="processes")
    with loader, pytest.warns(RuntimeWarning, match=r"row 8 .*part-2"):
        assert same(list(loader), list(bl.DataLoader(table, 4, shuffle=True, seed=1)))
    assert marker.exists()


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "feather"])
def test_every_arrow_type_reads_as_it_does_in_memory(tmp_path, suffix):
    ids = np.arange(23)
    images = [{"bytes": bytes([n]) * n if n % 2 else None, "path": None if n % 2 else f"{n}.png"} for n in range(23)]
    columns = {
        "small": ids.astype(np.uint8),
        "time": ids.astype("M8[ms]"),
        "day": [datetime.date(2020, 1, 1 + n) for n in range(23)],
        "price": [decimal.Decimal(n) / 4 for n in range(23)],
        "blob": [bytes(n) for n in range(23)],
        "kind": pa.array(["abc"[n % 3] for n in ids]).dictionary_encode(),
        "tokens": [list(range(n if n > 9 else 3)) for n in range(23)],
        "boxes": [[[n, 1.5]] * (n % 3 if n > 9 else 0) for n in range(23)],
        "sentences": [[[1], [2, 3][: 1 + (n == 22)]] for n in range(23)],
        "grid": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(23 * 6, dtype=np.float32).reshape(23, 2, 3)),
        "image": images,
        "turns": [[{"role": "user", "n": n}] * (n % 3) for n in range(23)],
        "nothing": pa.nulls(23),
    }
    WRITERS[suffix](pa.table(columns), path := tmp_path / f"all.{suffix}")
    table, expected = chunked(path), bl.Table(path)
    for found, row in zip(rows_of(table), rows_of(expected), strict=True):
        assert [key for key in row if not same(found[key], row[key])] == []
    even = [name for name in columns if name not in ("tokens", "boxes")]
    assert same(chunked(path, even).__getbatch__(ids[::-2]), bl.Table(path, even).__getbatch__(ids[::-2]))


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl"])
def test_types_nulls_and_categories_span_the_chunks(tmp_path, suffix):
    whole = write_parts(tmp_path, suffix)
    columns = {"x": ["score", "id", "pair"], "y": "text", "flag": "flag"}
    options = {"dtypes": {"x": "float32", "y": "category", "flag": "uint8"}, "nulls": {"score": -1, "text": "?"}}
    table, expected = chunked(tmp_path, columns, **options), bl.Table(whole, columns, **options)
    assert table.categories == expected.categories
    assert same(rows_of(table), rows_of(expected))
    assert same(table.column("y"), expected.column("y"))
    assert chunked(tmp_path, columns, **{**options, "nulls": {"score": -2, "text": "?"}})[0]["x"][0] == -2


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_lists_of_lists_are_as_in_memory_whichever_chunk_decides(tmp_path, suffix):
    cells = {
        "uneven at the end": [[[1, 2]], [[3, 4]], [[5], [6, 7]]],
        "wider at the end": [[[1, 2]], [], [[3, 4, 5]]],
        "empty at first": [[], [], [[1.5, 2]]],
        "deep": [[[[1], [2]]], [], [[[3], [4]]]],
        "deep and uneven": [[[[1]]], [[]], [[[2]]]],
    }
    cells["record"] = [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
    whole = pa.table(cells)
    for number, repeats in enumerate([10_001, 1, 1]):
        part = whole.take([number] * repeats)
        if suffix == "parquet":
            pq.write_table(part, tmp_path / f"{number}.parquet")
        else:
            (tmp_path / f"{number}.jsonl").write_text((json.dumps(part[:1].to_pylist()[0]) + "\n") * repeats)
    for _ in range(2):  # the second time, the shapes come from the cache
        rows = chunked(tmp_path).__getitems__([0, -2, -1])
        assert same(rows, rows_of(bl.Table(whole)))
    assert rows[0]["uneven at the end"] == [[1, 2]]
    assert rows[0]["record"]["empty at first"].shape == (0, 2)


def test_a_type_for_lists_of_lists_spares_the_pass_over_them(tmp_path, monkeypatch):
    pq.write_table(pa.table({"boxes": [[[1, 2]], [], [[3, 4]]]}), tmp_path / "t.parquet", row_group_size=1)
    groups, read = [], Parquet.read
    monkeypatch.setattr(
        Parquet, "read", lambda self, place, schema: groups.append(place.first) or read(self, place, schema)
    )
    table = chunked(tmp_path, dtypes={"boxes": "float32"})
    assert groups == [0]
    assert same(table[1]["boxes"], np.empty((0, 2), np.float32))


def test_options_that_cannot_work_are_refused_on_opening(tmp_path):
    write_parts(tmp_path, "parquet")
    for columns, options, message in [
        (["idd"], {}, r"part-0.parquet has no column 'idd' \(is it 'id'"),
        ({"x": ["id", "text"]}, {}, "only numbers can be stacked"),
        (None, {"dtypes": {"nope": "int8"}}, "no key 'nope'"),
        (None, {"delimiter": ";"}, "only with CSV"),
        (None, {"format": "orc"}, "format must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            chunked(tmp_path, columns, **options)
    with pytest.raises(ValueError, match="for files"):
        chunked(plain_rows(3))
    (tmp_path / "more.csv").write_text("id\n1\n")
    with pytest.raises(ValueError, match=r"more\.csv is taken for CSV"):
        chunked(tmp_path / "more.csv")
    write_arrow(plain_rows(3), tmp_path / "more.arrow")
    with pytest.raises(ValueError, match="different formats"):
        chunked([tmp_path / "part-0.parquet", tmp_path / "more.arrow"])


def test_parts_get_the_types_that_hold_them_all(tmp_path):
    parts = [
        {"n": pa.array([1], pa.int8()), "s": pa.array([None], pa.float64())},
        {"s": pa.array(["a"]).dictionary_encode(), "n": [2.5]},
        {"n": [3], "s": pa.array(["b"], pa.large_string())},
    ]
    for number, part in enumerate(parts):
        write_parquet(pa.table(part), tmp_path / f"{number}.parquet")
    assert same(rows_of(chunked(tmp_path)), rows_of(bl.Table(tmp_path)))
    write_parquet(pa.table({"n": ["x"], "s": ["c"]}), tmp_path / "3.parquet")
    with pytest.raises(bl.FormatError, match=r"3\.parquet do not fit.*row 0.*'n' holds string"):
        chunked(tmp_path)
    assert chunked(tmp_path, "s")[3] == {"s": "c"}
    write_parquet(pa.table({"n": [1]}), tmp_path / "3.parquet")
    with pytest.raises(bl.FormatError, match=r"3\.parquet has the columns \['s'\]"):
        chunked(tmp_path)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_folder_names_are_columns(tmp_path, suffix):
    for year in (2023, 2024):
        (tmp_path / f"year={year}").mkdir()
        WRITERS[suffix](plain_rows(3, year), tmp_path / f"year={year}" / f"part.{suffix}")
    assert chunked(tmp_path).__getbatch__([0, 5])["year"].tolist() == [2023, 2024]
    assert same(rows_of(chunked(tmp_path, "year")), [{"year": np.int32(2023 + n // 3)} for n in range(6)])


def test_a_value_that_cannot_be_converted_costs_one_row(tmp_path):
    write_parquet(pa.table({"n": [None if n in (12, 17) else n for n in range(30)]}), path := tmp_path / "a.parquet")
    table = chunked(path)
    assert [table[n]["n"] for n in (11, 13, 19)] == [11, 13, 19]
    with pytest.raises(bl.FormatError, match=r"'n' has no value in row 17 .*a\.parquet.*nulls="):
        table[17]
    assert chunked(path, nulls=-1)[17]["n"] == -1


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl"])
def test_a_file_that_changes_is_reported(tmp_path, suffix):
    write_parts(tmp_path, suffix)
    table = chunked(tmp_path)
    WRITERS[suffix](plain_rows(34), tmp_path / f"part-2.{suffix}")
    with pytest.raises(bl.FormatError, match=r"rows \d+ to 34.*part-2.* has changed"):
        table[59]
    assert same(chunked(tmp_path)[58], bl.Table(plain_rows(34))[33])


def test_rows_are_counted_once_and_an_interrupted_pass_goes_on(tmp_path, monkeypatch):
    write_parts(tmp_path, "parquet", [5] * 6)
    scanned, scan = [], Parquet.scan

    def counting(self, file, stop_at="part-4"):
        if stop_at and stop_at in file.name:
            raise KeyboardInterrupt
        scanned.append(file.name)
        return scan(self, file)

    monkeypatch.setattr(Parquet, "scan", counting)
    with pytest.raises(KeyboardInterrupt):
        chunked(tmp_path)
    monkeypatch.setattr(Parquet, "scan", lambda self, file: counting(self, file, None))
    assert len(rows_of(chunked(tmp_path))) == len(rows_of(chunked(tmp_path, "id"))) == 30
    assert sorted(scanned) == sorted(map(str, tmp_path.iterdir()))


def test_a_chunk_is_decoded_once_for_all_workers(tmp_path, monkeypatch):
    write_parts(tmp_path / "data", "parquet", [100])
    read = Parquet.read

    def noting(self, place, schema):
        with open(tmp_path / "log", "a") as log:
            print(place.span.start, file=log)
        return read(self, place, schema)

    monkeypatch.setattr(Parquet, "read", noting)
    with bl.DataLoader(chunked(tmp_path / "data"), 4, shuffle=True, num_workers=3, backend="processes") as loader:
        assert len(list(loader)) == 25
    assert sorted((tmp_path / "log").read_text().split()) == list("0123456789")


def test_decoded_chunks_stay_within_cache_size(tmp_path):
    write_parquet(pa.table({"n": np.arange(200_000)}), tmp_path / "a.parquet", 2000)
    table, sizes, total = chunked(tmp_path / "a.parquet", cache_dir=tmp_path / "cache", cache_size=400_000), [], 0
    for start in range(0, 200_000, 1000):
        total += table.__getbatch__(np.arange(start, start + 1000))["n"].sum()
        sizes.append(sum(file.stat().st_size for file in (tmp_path / "cache" / "decoded").iterdir()))
    assert total == sum(range(200_000))
    assert 200_000 < max(sizes) <= 400_000


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_chunks_past_the_bound_are_unmapped_as_soon_as_a_batch_does_without_them(tmp_path, monkeypatch):
    def mapped():
        return Path("/proc/self/maps").read_text().count(f"{tmp_path}/cache/decoded/")

    monkeypatch.setattr("batchline._sources.chunked.DECODED_BYTES", 20_000)
    pq.write_table(pa.table({"id": np.arange(4000)}), tmp_path / "t.parquet", row_group_size=1000)
    table = chunked(tmp_path / "t.parquet", cache_dir=tmp_path / "cache")
    for indices, expected in ([0, 1000, 2000, 3000], 4), ([2001, 3001], 2):
        assert table.__getbatch__(indices)["id"].tolist() == indices
        assert mapped() == expected


def test_a_shuffle_keeps_few_chunks_open_and_views_keep_that(tmp_path):
    write_parquet(pa.table({"n": np.arange(4000)}), tmp_path / "a.parquet", 40)
    table = chunked(tmp_path / "a.parquet")
    assert table.counts.tolist() == [40] * 100
    for data in (table, bl.random_split(table, [0.9, 0.1], seed=0)[0]):
        first = next(iter(bl.DataLoader(data, 200, shuffle=True, seed=0)))["n"]
        assert 25 <= len(set(first // 40)) <= 50


@pytest.mark.parametrize("suffix", ["parquet", "arrows", "feather", "jsonl", "jsonl.gz"])
def test_a_list_opens_without_touching_the_files(tmp_path, suffix):
    write_parts(tmp_path / "a", suffix)
    expected = list(bl.DataLoader(chunked(tmp_path / "a"), 8, shuffle=True, seed=0))
    (tmp_path / "a" / "part-index.json").write_text(json.dumps(table_list(tmp_path / "a", None, str(tmp_path / "a"))))
    assert len(chunked(str(tmp_path / "a" / "*"))) == len(chunked(tmp_path / "a")) == 60
    (tmp_path / "b").mkdir()
    table = bl.Table(shutil.copy(tmp_path / "a" / "part-index.json", tmp_path / "b"))
    assert len(table) == 60
    shutil.copytree(tmp_path / "a", tmp_path / "b", dirs_exist_ok=True)
    assert same(list(bl.DataLoader(table, 8, shuffle=True, seed=0)), expected)
    WRITERS[suffix](plain_rows(40), tmp_path / "b" / f"part-2.{suffix}")
    with pytest.raises(bl.FormatError, match=r"rows \d+ to 34.*part-2.* has changed since it was counted"):
        bl.Table(tmp_path / "b" / "part-index.json")[59]


@pytest.mark.parametrize("suffix", ["parquet", "feather", "jsonl"])
def test_a_table_that_cannot_fit_is_refused(tmp_path, monkeypatch, suffix):
    WRITERS[suffix](pa.table({"n": range(50), "text": [f"{n}" * 1000 for n in range(50)]}), tmp_path / f"a.{suffix}")
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "cgroup_limit", lambda: 20_000)
    with pytest.raises(MemoryError, match=rf"a\.{suffix} needs at least.*in_memory=False"):
        bl.Table(tmp_path, in_memory=True)
    assert len(bl.Table(tmp_path, "n", in_memory=True)) == len(rows_of(chunked(tmp_path))) == 50


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/a/b\n", {"a/memory.max": "500", "a/b/memory.max": "max"}),
        ("3:cpu:/\n2:memory:/a\n", {"memory/a/memory.limit_in_bytes": "500"}),
        ("2:cpu,memory:/a\n", {"cpu,memory/a/memory.limit_in_bytes": "500"}),
    ],
)
def test_the_memory_limit_is_the_tightest_of_the_cgroups(tmp_path, membership, limits):
    for name, text in {"cgroup": membership, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.cgroup_limit(tmp_path, tmp_path / "cgroup") == 500


def test_a_script_may_end_while_chunks_are_being_decoded(tmp_path):
    write_parquet(pa.table({"text": [f"{n:0100}" for n in range(200_000)]}), tmp_path / "a.parquet", 2000)
    code = """
        import batchline as bl
        batches = iter(bl.DataLoader(bl.Table("a.parquet", in_memory=False), 64, shuffle=True))
        print(sum(len(next(batches)["text"]) for _ in range(20)))
    """
    result = run_script(code, cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("1280\n", "")


@pytest.mark.parametrize("ranges", [True, False])
def test_every_format_reads_from_a_url(tmp_path, monkeypatch, ranges):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serving() as server:
        server.ranges, server.files["a.csv"] = ranges, b"n;x\n1;2,5\n"
        assert bl.Table(f"{server.url}/a.csv?key=secret")[0] == {"n": 1, "x": 2.5}
        for suffix in WRITERS:
            expected = bl.Table(write_parts(tmp_path / suffix, suffix))
            server.files |= {path.name: path.read_bytes() for path in (tmp_path / suffix).iterdir()}
            assert same(rows_of(bl.Table(f"{server.url}/part-{{0..2}}.{suffix}")), rows_of(expected))
