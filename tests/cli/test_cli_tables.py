"""Tables in every format and place."""

import gzip
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commanding import encoded, fails, photo_samples, run, serving, write_files, write_shards
from hub_server import serving_hub

import batchline as bl
from batchline._cli import source

ROWS = [{"vector": [n / 2, n % 5], "label": n % 2} for n in range(20)]
LINES = "".join(f"{json.dumps(row)}\n" for row in ROWS).encode()


def write_parquet(path, rows=ROWS):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=5, compression="none", write_page_checksum=True)


def problems(*arguments):
    found = run("verify", *arguments, "-j", 0, "--json", status=1).json
    return found["samples"], [(os.path.basename(each["file"]), each["sample"]) for each in found["problems"]]


@pytest.mark.parametrize(
    "name",
    [
        "lines",
        "lines/*.jsonl.gz",
        "t.json",
        "t.dat --format jsonl",
        "parts/p-{0,1}.parquet --chunked",
        "URL/parts/p-{0,1}.parquet",
        "URL/parts/p-index.json",
        "URL/t.dat --format jsonl",
    ],
)
def test_every_command_takes_a_table(here, name):
    write_files(here, {"lines/t.jsonl.gz": gzip.compress(LINES), "t.json": LINES, "t.dat": LINES})
    write_parquet("parts/p-0.parquet", ROWS[:12])
    write_parquet("parts/p-1.parquet", ROWS[12:])
    run("index", "parts")
    with serving() as url:
        given = [*name.replace("URL", url).split(), "--json"]
        shown = run("show", *given).json
        assert (shown["kind"], shown["samples"], shown["fields"][0]["max"]) == ("table", 20, 9.5)
        assert run("verify", *given, "-j", 0).json["samples"] == 20
        assert run("bench", *given, "-j", 0, "--seconds", 0.001).json["samples"] == 20
        assert run("umap", *given, "-o", "p.npy", "--no-plot", "--max-steps", 1).json["inputs"] == ["vector"]


def test_a_folder_on_the_hub_is_what_it_holds(here, monkeypatch):
    write_parquet("t.parquet")
    write_shards("s-%d.tar", photo_samples(2))
    files = {"README.md": b"", "data/t.parquet": (here / "t.parquet").read_bytes()}
    monkeypatch.setenv("HF_HOME", "home")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with serving_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.commit("me/set", files | {"tars/s.tar": (here / "s-0.tar").read_bytes()})
        run("index", "hf://datasets/me/set/data", "--out", "list.json")
        for name in ("hf://datasets/me/set/data", "hf://datasets/me/set/data/*", "list.json"):
            assert run("verify", name, "--json", "-j", 2).json["samples"] == 20
        assert run("show", "hf://datasets/me/set/tars/", "--json").json["kind"] == "shards"


def test_index_writes_a_tables_counts(here):
    write_parquet("parts/p-0.parquet", ROWS[:12])
    write_parquet("parts/p-1.parquet", ROWS[12:])
    found = run("index", "parts", "--json").json
    assert found["shards"] == [{"url": "p-0.parquet", "nsamples": 12}, {"url": "p-1.parquet", "nsamples": 8}]
    assert run("index", "parts/*").out.endswith("p-index.json: 20 samples in 2 files\n")
    os.rename("parts", "moved")
    os.unlink("moved/p-1.parquet")
    assert bl.Table("moved/p-index.json").counts.tolist() == [5, 5, 2, 5, 3]
    assert problems("moved/p-index.json") == (12, [("p-1.parquet", None)] * 2)
    (here / "t.csv").write_text("a\n1\n")
    assert "CSV, which has no chunks" in fails("index", "t.csv")


def test_a_bad_line_is_one_sample_and_a_bad_chunk_one_problem(here, monkeypatch):
    (here / "t.jsonl").write_bytes(LINES.replace(b"[3.5", b"[3.5]]"))
    assert problems("t.jsonl") == (20, [("t.jsonl", 7)])
    write_parquet("t.parquet")
    monkeypatch.setattr(source, "_LARGE_TABLE", 0)
    run("show", "t.parquet")
    (here / "t.parquet").write_bytes((here / "t.parquet").read_bytes().replace(np.float64(3.5).tobytes(), bytes(8), 1))
    assert problems("t.parquet") == (15, [("t.parquet", None)])


def test_json_beside_other_data_does_not_make_a_table(here):
    write_files(here, {"a/1.jpg": encoded(), "a/1.json": b"{}", "a/notes.json": b"{}"})
    write_shards("b/s-%d.tar", photo_samples(2))
    kinds = [run("show", name, "--json").json["kind"] for name in ("a", "b/*-index.json", "b/s-index.json")]
    assert kinds == ["images", "shards", "shards"]
