import gzip
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from record_files import example, field, masked_crc, record
from support import check_promises, same
from table_files import rows_of

import batchline as bl

WRITTEN = Path(__file__).parent / "written_by_others" / "examples.tfrecord"  # by tfrecord 1.14.6


def write(path, *examples):
    path.write_bytes(b"".join(record(each if isinstance(each, bytes) else example(each)) for each in examples))
    return path


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord-00000-of-00001", "train-00000-of-01024"])
def test_a_file_of_another_writer_gives_its_values(tmp_path, pack, name):
    (tmp_path / name).write_bytes(pack(WRITTEN.read_bytes()))
    table = bl.Table(tmp_path / name, format=None if "tfrecord" in name or pack is bytes else "tfrecord")
    for n, row in enumerate(rows_of(table)):
        assert row.pop("words") == [b"a"] * n
        expected = {
            "boxes": np.full(n, 0.5, np.float32),
            "id": np.int64(n - 2**40),
            "image": b"\0\xff" * n,
            "pair": np.array([n, -n]),
            "rare": np.float64(7 if n == 1 else "nan"),
            "score": np.float32(n / 2),
        }
        assert same(row, expected)


def test_the_promises_hold_and_rows_are_those_of_any_table(tmp_path):
    for part, ids in enumerate((range(25), (), range(25, 60))):
        write(tmp_path / f"{part}.tfrecords", *({"id": [n], "text": [f"é{n}".encode()]} for n in ids))
    table = bl.Table(tmp_path, dtypes={"text": str})
    assert same(rows_of(table), rows_of(bl.Table({"id": range(60), "text": [f"é{n}" for n in range(60)]})))
    assert table.counts.tolist() == [25, 0, 35]
    check_promises(table, batch_size=16, shuffle=True)


def test_a_feature_is_a_list_if_it_is_one_in_any_file(tmp_path):
    write(tmp_path / "0.tfrecord", {"n": [0], "v": [1]}, {"n": [1]})
    write(tmp_path / "1.tfrecord", {"n": [2], "v": [2, 3]}, {"n": [3], "v": []})
    write(tmp_path / "2.tfrecord", {"n": [4]})
    for in_memory in (False, True):
        assert [row["v"].tolist() for row in bl.Table(tmp_path, in_memory=in_memory)] == [[1], [], [2, 3], [], []]
    assert bl.Table(tmp_path)[0]["v"].dtype == np.int64
    with pytest.raises(bl.FormatError, match="column 'v'"):
        bl.Table(tmp_path, dtypes={"v": str})[2]


def test_numbers_may_be_unpacked_and_the_last_of_two_features_counts(tmp_path):
    floats = field(2, b"".join(b"\x0d" + struct.pack("<f", value) for value in (1.5, 2)))
    entries = [(b"i", field(3, b"\x08\x09")), (b"f", floats), (b"i", field(3, b"\x08\x01\x08\xac\x02"))]
    content = field(1, b"".join(field(1, field(1, name) + field(2, feature)) for name, feature in entries))
    row = bl.Table(write(tmp_path / "a.tfrecord", content))[0]
    assert (row["f"].tolist(), row["i"].tolist()) == ([1.5, 2], [1, 300])


def test_records_may_straddle_the_parsers_runs_and_a_length_may_look_like_gzips_mark(tmp_path, monkeypatch):
    monkeypatch.setattr("batchline._formats.tfrecord._RUN_BYTES", 100)
    monkeypatch.setattr("batchline._io.file._PIECE", 64)
    values = [bytes(0x8B1F - 23), b"", *(bytes([n]) * n for n in range(0, 250, 10))]
    path = write(tmp_path / "a.tfrecord", *({"v": [value]} for value in values))
    assert path.read_bytes().startswith(b"\x1f\x8b") and bl.Table(path).column("v") == values


def test_a_bad_record_costs_one_row(tmp_path):
    records = [bytearray(record(example({"n": [n]}))) for n in range(5)]
    records[1][-5] ^= 1
    records[3] = record(b"plain text")
    (path := tmp_path / "a.tfrecord").write_bytes(b"".join(records))
    for row, cause in (1, "fails its checksum"), (3, "is not a tf.train.Example"):
        with pytest.raises(bl.FormatError, match=rf"a\.tfrecord, record {row}: it {cause}"):
            bl.Table(path)[row]
    assert next(iter(bl.DataLoader(bl.Table(path), 5, on_error="skip")))["n"].tolist() == [0, 2, 4]


def test_a_file_that_is_cut_within_a_record_never_reads(tmp_path):
    data = record(example({"n": [1]}))
    for size in range(1, len(data), 3):
        (path := tmp_path / f"{size}.tfrecord").write_bytes(data + data[:size])
        with pytest.raises(bl.FormatError, match=rf"record 1 at offset {len(data)}: the file is cut short"):
            bl.Table(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a,b\n1,2\n" * 5, "record 0 at offset 0: .*is not TFRecord"),
        ((length := struct.pack("<Q", 2**64 - 1)) + masked_crc(length) + bytes(9), "past the limit of 256 MiB"),
        (record(field(1, b"") + field(2, b"")), "SequenceExample"),
        (record(example({"v": [1]})) + record(example({"v": [b"1"]})), "mixes bytes, floats and integers"),
        (record(example({str(n): [] for n in range(10_001)})), "limit of 10,000"),
    ],
    ids=range(5),
)
def test_what_is_not_read_gets_a_message_with_the_cause(tmp_path, content, cause):
    (tmp_path / "a.tfrecord").write_bytes(content)
    with pytest.raises(bl.FormatError, match=rf"a\.tfrecord.*{cause}"):
        bl.Table(tmp_path / "a.tfrecord")
