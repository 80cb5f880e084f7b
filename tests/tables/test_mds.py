import gzip
import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from record_files import mds_shard, write_mds
from shard_server import serving
from support import check_promises, same
from table_files import rows_of

import batchline as bl

MOSAIC = Path(__file__).parent / "written_by_others"  # by mosaicml-streaming 0.13.0
COLUMNS = {"id": "int", "text": "str"}


def rows(count, first=0):
    return [[np.int64(n).tobytes(), f"é{n}".encode() * (n % 3)] for n in range(first, first + count)]


@pytest.mark.parametrize("in_memory", [False, True])
def test_every_encoding_of_mosaics_writer_gives_its_value(in_memory):
    image = pytest.importorskip("PIL.Image")
    table = bl.Table(MOSAIC / "every_encoding", allow_pickle=True, in_memory=in_memory)
    for n, row in enumerate(rows_of(pickle.loads(pickle.dumps(table)))):
        pixels = np.full((2, 3, 3), n, np.uint8)
        decoded = [np.array(image.open(io.BytesIO(each))) for each in (row.pop("png"), *row.pop("pngs"))]
        assert same([*decoded, row.pop("pil"), *row.pop("pils")], [pixels] * (2 + 2 * n))
        assert row.pop("jpegs") == [b"jpeg%d" % n] * (n + 1)
        expected = {
            "any": np.full((n + 1, 2), n, ("f2", "i8", "u1")[n]),
            "big": 2**70 + n,
            "bytes": b"\0" * n,
            "f16": np.float16(n / 2),
            "f64": np.float64(n / 3),
            "fixed": np.arange(6, dtype=np.int16).reshape(2, 3) + n,
            "int": np.int64(-n),
            "json": {"n": [n, None]},
            "money": [0.0, 0.35, 0.7][n],
            "pkl": {n},
            "real": n / 7,
            "str": "é" * n,
            "typed": np.arange(1 + 150 * n, dtype=np.uint32),
            "u8": np.uint8(n),
        }
        assert same(row, expected)


@pytest.mark.parametrize("packing", ["plain", "br", "bz2", "gz", "snappy"])
def test_every_compression_reads_from_a_folder_a_shard_and_a_url(packing):
    expected = rows_of(bl.Table({"id": [0, 1, 2], "text": ["", "é", "éé"]}))
    with serving() as server:
        server.files = {f"d/{path.name}": path.read_bytes() for path in (MOSAIC / packing).iterdir()}
        remote = bl.Table(f"{server.url}/d/")
        assert not any("shard" in request for request in server.requests)
        for table in (remote, bl.Table(MOSAIC / packing), bl.Table(MOSAIC / packing / "shard*")):
            assert same(rows_of(table), expected)


def test_a_local_copy_that_mosaics_reader_has_unpacked_is_read(tmp_path):
    shutil.copy(MOSAIC / "gz" / "index.json", tmp_path)
    (tmp_path / "shard.00000.mds").write_bytes(gzip.decompress((MOSAIC / "gz" / "shard.00000.mds.gz").read_bytes()))
    assert bl.Table(tmp_path)[2] == {"id": 2, "text": "éé"}


def test_pickles_need_consent_only_if_they_are_chosen():
    with pytest.raises(bl.FormatError, match=r"column 'pkl' holds pickles.*allow_pickle=True"):
        bl.Table(MOSAIC / "every_encoding")
    assert bl.Table(MOSAIC / "every_encoding", "str")[1] == {"str": "é"}


def test_the_promises_hold_and_the_index_changes_no_order(tmp_path):
    write_mds(tmp_path, COLUMNS, rows(25), rows(0), rows(35, 25))
    epochs = check_promises(bl.Table(tmp_path), batch_size=16, shuffle=True)
    assert sorted(np.concatenate([batch["id"] for batch in epochs[0]])) == list(range(60))
    assert same(list(bl.DataLoader(bl.Table(tmp_path / "*.mds"), 16, shuffle=True, seed=7)), epochs[0])


def test_a_count_that_looks_like_gzips_mark_is_a_count(tmp_path):
    write_mds(tmp_path, {"n": "uint8"}, [[b"\7"]] * 0x8B1F)
    assert bl.Table(tmp_path)[-1] == {"n": 7}


def test_a_bad_row_costs_one_row(tmp_path):
    samples = [[*row, b"1"] for row in rows(6)]
    samples[1][1], samples[3][0], samples[4][2] = b"\xff", b"short", b"{"
    write_mds(tmp_path, COLUMNS | {"meta": "json"}, samples)
    table = bl.Table(tmp_path)
    for row, cause in (1, "row 1: column 'text' is not UTF-8"), (3, "row 3: its values"), (4, "(?s)'meta'.*row 4"):
        with pytest.raises(bl.FormatError, match=cause):
            list(bl.DataLoader(table, sampler=[row]))
    assert next(iter(bl.DataLoader(table, 6, on_error="skip")))["id"].tolist() == [0, 2, 5]


def test_a_cut_or_lengthened_shard_never_reads(tmp_path):
    data = mds_shard(COLUMNS, rows(4))
    for size in [*range(0, len(data), 19), len(data) + 1]:
        (path := tmp_path / f"{size}.mds").write_bytes((data + b"\0")[:size])
        with pytest.raises(bl.FormatError, match=rf"{size}\.mds is (cut short|damaged)"):
            bl.Table(path)[0]


def test_shards_that_differ_from_their_index_or_each_other_are_refused(tmp_path):
    write_mds(tmp_path, {"v": "json"}, [[b"1"]])
    (tmp_path / "other.mds").write_bytes(mds_shard({"v": "str_int"}, [[b"1"]]))
    with pytest.raises(bl.FormatError, match=r"'v' of .*\.mds is not encoded as in other shards"):
        rows_of(bl.Table(tmp_path / "*.mds"))
    (tmp_path / "shard.00000.mds").write_bytes(mds_shard({"v": "json"}, [[b"1"], [b"2"]]))
    with pytest.raises(bl.FormatError, match=r"shard\.00000\.mds has changed since it was counted"):
        bl.Table(tmp_path)[0]
    (tmp_path / "index.json").write_text(json.dumps({"shards": [{"format": "mds"}]}))
    with pytest.raises(bl.FormatError, match=r"index\.json is damaged"):
        bl.Table(tmp_path)


def test_an_unknown_encoding_matters_only_if_it_is_chosen(tmp_path):
    write_mds(tmp_path, {"a": "new", "b": "str"}, [[b"1", b"x"]])
    assert bl.Table(tmp_path, "b")[0] == {"b": "x"}
    with pytest.raises(bl.FormatError, match=r"column 'a' of .* has the unknown encoding 'new'"):
        bl.Table(tmp_path)
