import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commanding import encoded, fails, photo_samples, run, serving, write_files, write_shards, write_tar

import batchline as bl
from batchline.text import Documents


def places(result):
    return [(os.path.basename(p["file"] or ""), p["sample"], p["field"]) for p in result.json["problems"]]


@pytest.mark.parametrize("workers", [0, 2, 10])
def test_every_bad_shard_and_sample_is_listed(here, workers):
    samples = photo_samples(50)
    samples[3] = {"jpg": encoded()[:-300], "cls": b"three"}
    samples[7]["jpg"] = b"<html>"
    samples[11]["jpg"] = b""
    samples[44]["json"] = b"{"
    write_shards("s-%d.tar", samples)
    os.truncate("s-1.tar", os.path.getsize("s-1.tar") // 2)
    os.unlink("s-2.tar")
    write_tar("s-3.tar", {"a.cls": b"1"})
    result = run("verify", "s-index.json", "--json", "-j", workers, status=1)
    assert sorted(places(result), key=str) == [
        ("s-0.tar", "000000003", "cls"),
        ("s-0.tar", "000000003", "jpg"),
        ("s-0.tar", "000000007", "jpg"),
        ("s-1.tar", "000000011", "jpg"),
        ("s-1.tar", None, None),
        ("s-2.tar", None, None),
        ("s-3.tar", None, None),
        ("s-4.tar", "000000044", "json"),
    ]
    assert (result.json["ok"], result.json["bad_files"], result.json["bad_samples"]) == (False, 3, 4)
    assert "it has 1 samples, but the shard list says 10" in result.out


@pytest.mark.parametrize("workers", [0, 3])
def test_each_sample_of_whole_shards_counts_once(workers):
    write_shards("s-%d.tar.gz", photo_samples(25), 100)
    assert run("verify", ".", "-j", workers).out == "25 samples read: no problem found\n"


def test_members_that_lie_apart_are_whole():
    write_tar("s.tar", {"a.cls": b"1", "b.cls": b"x", "c.cls": b"3", "a.txt": b"a", "b.txt": b"b", "c.txt": b"c"})
    result = run("verify", "s.tar", "--json", "-j", 0, status=1)
    assert (result.json["samples"], places(result)) == (3, [("s.tar", "b", "cls")])


def test_fields_lists_the_samples_that_lack_one():
    write_tar("s.tar", {"a.cls": b"1", "a.txt": b"", "b.cls": b"2", "b.json": b"{"})
    assert "txt (1)" in run("verify", "s.tar", "-j", 0, status=1).out
    assert places(run("verify", "s.tar", "--fields", "cls,txt;text", "--json", status=1)) == [
        ("s.tar", "b", "txt;text")
    ]


def test_pickles_are_opened_only_on_request():
    write_tar("s.tar", {"a.pkl": b"not a pickle"})
    assert "1 pickle went undecoded" in run("verify", "s.tar", "-j", 0).err
    assert places(run("verify", "s.tar", "--allow-pickle", "--json", status=1)) == [("s.tar", "a", "pkl")]


def test_fields_that_nothing_decodes_are_listed():
    write_shards("s-%d.tar", [{"pdf": b"%PDF", "jpg": encoded(), "cls": 0, "mp": [b"x"] * 20}] * 2)
    assert "content is not checked: mp (2), pdf (2)\n" in run("verify", "s-0.tar", "-j", 0).out
    found = run("verify", "s-0.tar", "--fields", "jpg,cls", "--no-images", "--json", "-j", 0).json
    assert found["unchecked"] == {"pdf": 2, "jpg": 2, "mp": 2}
    pq.write_table(pa.table({"audio": [{"bytes": b"fLaC", "path": "a"}]}), "t.parquet")
    assert run("verify", "t.parquet", "--no-media", "--json", "-j", 0).json["unchecked"] == {"audio.bytes": 1}


def test_names_in_the_data_stay_text():
    write_tar("s.tar", {"a.\x1b[2j\n.cls": b"x"})
    out = run("verify", "s.tar", "-j", 0, status=1).out
    assert "\x1b" not in out
    assert len(out.splitlines()) == 2


def test_remote_shards(here):
    write_shards("s-%d.tar", photo_samples(20))
    with serving() as base:
        result = run("verify", base + "/s-{0..2}.tar?token=secret", "--json", "-j", 2, status=1)
        run("index", base + "/s-{0..1}.tar", "--out", "remote.json")
        assert run("show", "remote.json", "--json").json["samples"] == 20
    assert (result.json["samples"], places(result)) == (20, [("s-2.tar", None, None)])
    assert "secret" not in result.out


def test_images(here):
    write_files(
        here, {"a/1.jpg": encoded(), "a/2.jpg": b"", "b/1.png": encoded(kind="PNG")[:-50], "b/2.jpg": encoded()}
    )
    assert places(run("verify", ".", "--json", status=1)) == [("2.jpg", 1, "image"), ("1.png", 2, "image")]
    assert places(run("verify", "a", "--json", "-j", 0, status=1)) == [("2.jpg", 1, "image")]
    assert run("verify", ".", "--no-images", "--json", "-j", 0).json["samples"] == 4


def test_batch_files():
    for number in (0, 1, 2, 3, 4, 6):
        inputs = np.zeros((4, 5 if number == 0 else 3))
        inputs[2] = np.nan if number == 4 else 0
        bl.write_batch_file(f"batch_{number}.bin", inputs, np.zeros(4))
    os.truncate("batch_1.bin", 30)
    os.truncate("batch_3.bin", 0)
    result = run("verify", ".", "--finite", "--json", status=1)
    files = [(f"batch_{number}.bin", None, None) for number in (1, 3, 0)]
    assert places(result) == [("", None, None), *files, ("batch_4.bin", 2, "inputs")]
    assert "no 5" in result.out


def test_arrays():
    x = np.zeros((9, 2))
    x[[1, 8], 0] = np.inf
    for name, array in {"x": x, "y": np.arange(9), "short": np.arange(8), "cut": x}.items():
        np.save(name, array)
    os.truncate("cut.npy", 150)
    assert run("verify", "x.npy", "y.npy", "-j", 0).out.startswith("9 samples")
    result = run("verify", "*.npy", "--finite", "--json", status=1)
    assert places(result) == [("cut.npy", None, None), ("", None, None), ("x.npy", 1, "row"), ("x.npy", 8, "row")]


def test_tables():
    for number in range(4):
        images = [{"bytes": encoded()}, {"bytes": encoded()[: -300 if number == 2 else None]}]
        pq.write_table(pa.table({"image": images, "y": [1, 2]}), f"t{number}.parquet")
    os.truncate("t0.parquet", 100)
    os.truncate("t3.parquet", 100)
    found = places(run("verify", ".", "--json", "-j", 0, status=1))
    assert found == [("t0.parquet", None, None), ("t2.parquet", 1, "image.bytes"), ("t3.parquet", None, None)]
    pq.write_table(pa.table({"y": [1], "z": [2]}), "other.parquet")
    assert "has the columns" in run("verify", "t1.parquet", "other.parquet", "-j", 0, status=1).out


def test_token_files(here):
    Documents([[1, 2, 0], [3, 0], [4]]).save("t")
    with serving() as base:
        assert run("verify", f"{base}/t.bin", "-j", 0).out.startswith("3 samples read")
    os.truncate("t.bin", 4)
    write_files(here, {"a.bin": bytes(3), "b.bin": bytes(8)})
    assert places(run("verify", ".", "-j", 0, "--json", status=1)) == [("a.bin", None, None), ("t.bin", None, None)]


DATASET = """
import os, batchline as bl
class Data:
    def __len__(self): return 200
    def __getitem__(self, i):
        if i in (5, 150): raise KeyError(i)
        if i == 6: raise bl.Skip
        if i == 70: os._exit(3)
        return i
def stream():
    yield from range(3)
    raise OSError("lost")
"""


def test_a_dataset_is_read_past_errors_and_crashes(here):
    (here / "mine.py").write_text(DATASET)
    result = run("verify", "mine:Data", "--json", "-j", 2, status=1)
    assert [problem["sample"] for problem in result.json["problems"]] == [5, 70, 150]
    assert result.json["samples"] == 200
    assert "index" not in result.json["problems"][1]["error"]
    assert not result.err


def test_a_stream_that_breaks_is_not_whole(here):
    (here / "mine.py").write_text(DATASET)
    (problem,) = run("verify", "mine:stream", "--json", status=1).json["problems"]
    assert problem["sample"] == 3
    assert "lost" in problem["error"]


def test_img2dataset_stats_are_compared(here):
    write_shards("%05d.tar", photo_samples(3))
    (here / "00000_stats.json").write_text(json.dumps({"successes": 4}))
    assert "its _stats.json says 4" in run("verify", ".", "-j", 0, status=1).out


def test_no_samples_is_an_error():
    write_tar("s.tar", {"README": b""})
    assert "no sample" in fails("verify", "s.tar", "-j", 0)


def test_webdataset_test_files(shared):
    assert run("verify", shared / "data/webdataset", "--json").json["samples"] == 1293


def test_images_in_a_long_list_are_decoded():
    write_shards("s-%d.tar", [{"mp": [encoded()] * 20 + [encoded()[:-300]]}])
    assert places(run("verify", ".", "--json", "-j", 0, status=1)) == [("s-0.tar", "000000000", "mp.20")]
