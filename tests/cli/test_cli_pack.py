import fcntl
import gzip
import json
import os
import tempfile
from pathlib import Path

import pytest
from commanding import fails, photo_samples, run, write_files, write_shards
from hypothesis import given, settings
from hypothesis import strategies as st

import batchline as bl


def contents(shards):
    dataset = bl.Shards(shards, decode=False)
    samples = [dataset[index] for index in range(len(dataset))]
    return {s["__key__"]: {name: value for name, value in s.items() if name[0] != "_"} for s in samples}


def test_classes_become_shuffled_shards_with_an_image_folders_numbers(here):
    write_files(here / "in", {f"{name}/{n}.JPEG": f"{name}{n}".encode() for name in "cab" for n in range(10)})
    write_files(here / "in", {"README.md": b"", "a/.DS_Store": b"", "a/0.png": b"other", "a/1.new.png": b"new"})
    result = run("pack", "in", "out/s-%02d.tar", "--max-count", 8, "--json")
    assert (result.json["samples"], result.json["shards"], result.json["left_out"]) == (32, 4, ["README.md"])
    assert "README.md" in result.err
    folder, packed = bl.ImageFolder("in"), list(bl.Shards("out/s-index.json", ("jpg;png", "cls")))
    assert sorted(packed) == sorted(folder)
    assert len({label for _, label in packed[:8]}) > 1
    assert json.loads(Path("out/s-classes.json").read_text()) == folder.classes


def test_the_seed_fixes_the_bytes(here):
    write_files(here / "in", {f"{n:02d}.txt": b"x" for n in range(20)})
    for name, options in {"a": [], "b": [], "c": ["--seed", 1], "d": ["--no-shuffle"]}.items():
        run("pack", "in", f"{name}/%d.tar", *options)
    assert Path("a/0.tar").read_bytes() == Path("b/0.tar").read_bytes() != Path("c/0.tar").read_bytes()
    assert list(contents("d")) == sorted(contents("a"))


def test_which_files_make_a_sample(here):
    names = ["a.jpg", "a.txt", "a.seg.png", "cat.1.jpg", "cat.2.jpg", "cat_1.jpg"]
    write_files(here / "in", {name: name.encode() for name in names} | {"z.txt.gz": gzip.compress(b"words")})
    run("pack", "in", "out/%d.tar")
    found = contents("out")
    assert gzip.decompress(found.pop("z")["txt.gz"]) == b"words"
    assert found == {
        "a": {"jpg": b"a.jpg", "txt": b"a.txt", "seg.png": b"a.seg.png"},
        "cat_1": {"jpg": b"cat.1.jpg"},
        "cat_2": {"jpg": b"cat.2.jpg"},
        "cat_1_": {"jpg": b"cat_1.jpg"},
    }


@settings(max_examples=25)
@given(st.sets(st.from_regex(r"(d/|d\.e/)?[aA_][a_.1 é]{0,3}\.(jpg|JPEG|txt|seg\.png)", fullmatch=True), min_size=1))
def test_no_file_is_lost_whatever_its_name(names):
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder, "in"), {name: name.encode() for name in names})
        run("pack", f"{folder}/in", f"{folder}/%d.tar", "--no-classes")
        assert sorted(data.decode() for sample in contents(folder).values() for data in sample.values()) == sorted(
            names
        )


def test_include_and_max_bytes(here):
    write_files(here / "in", {"a.JPG": bytes(9000), "b.jpg": bytes(9000), "notes.md": b""})
    found = run("pack", "in", "out/%d.tar", "--include", "*.jpg", "--max-bytes", "20KiB", "--json").json
    assert (found["samples"], found["shards"]) == (2, 1)
    assert run("pack", "in", "small/%d.tar", "--include", "*.jpg", "--max-bytes", "2e4", "--json").json["shards"] == 2


def test_pack_replaces_nothing_unasked(here):
    write_files(here / "in", {"a.txt": b"", "b.txt": b""})
    run("pack", "in", "out/%d.tar", "--max-count", 1)
    assert "--force" in fails("pack", "in", "out/%d.tar")
    assert "1.tar is left from an earlier run" in run("pack", "in", "out/%d.tar", "--force").err
    assert "outside in" in fails("pack", "in", "in/out/%d.tar", status=2)
    assert "one number" in fails("pack", "in", "out.tar", status=2)
    os.symlink(".", "in/loop")
    assert "leads back" in fails("pack", "in", "new/%d.tar")


def test_a_pack_that_fails_leaves_the_old_shards_as_they_were(here):
    write_files(here / "in", {f"{n}.txt": b"x" for n in range(6)})
    run("pack", "in", "100%%/s-%d.tar", "--max-count", 2)
    before = {file: file.read_bytes() for file in (here / "100%").iterdir()}
    assert len(before) == 4
    write_files(here / "in", {"z.txt.gz": b"no gzip"})
    assert "z.txt.gz" in fails("pack", "in", "100%%/s-%d.tar", "--max-count", 2, "--no-shuffle", "--force")
    assert {file: file.read_bytes() for file in (here / "100%").iterdir()} == before


@pytest.mark.parametrize("ending", ["tar", "tar.gz"])
def test_index_writes_the_list_that_the_writer_would(ending):
    write_shards(f"data/train-%03d.{ending}", photo_samples(25))
    written = Path("data/train-index.json").read_bytes()
    os.unlink("data/train-index.json")
    assert run("index", "data", "--json").json["samples"] == 25
    assert Path("data/train-index.json").read_bytes() == written
    run("index", "data")
    assert "--force" in fails("index", f"data/train-{{000..001}}.{ending}")
    run("index", f"data/train-{{000..001}}.{ending}", "--out", "lists/two.json")
    assert bl.Shards("lists/two.json")[19]["cls"] == 1


def test_index_names_every_bad_shard_and_writes_nothing():
    write_shards("s-%d.tar", photo_samples(30))
    os.truncate("s-0.tar", 2000)
    os.unlink("s-2.tar")
    first, second, last = run("index", "s-{0..2}.tar", "--out", "new.json", status=1).err.splitlines()
    assert "s-0.tar" in first
    assert "s-2.tar" in second
    assert "2 of 3 shards" in last
    assert not os.path.exists("new.json")


def test_what_a_killed_run_left_is_removed_and_a_live_runs_is_not(here):
    write_files(here, {"in/a.txt": b"a", "out/.packing-dead/.lock": b"", "out/.packing-dead/s-0.tar": b"x"})
    write_files(here, {"out/.packing-live/.lock": b""})
    with open("out/.packing-live/.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run("pack", "in", "out/s-%d.tar")
    assert sorted(os.listdir("out")) == [".packing-live", "s-0.tar", "s-index.json"]
