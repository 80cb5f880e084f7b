"""Shards over local files: batches, counts, the cached index, and the loader's promises."""

import gzip
import json
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import check_promises, run_script, same
from tar_making import archive, member, npy, numbered, saved

import batchline as bl
from batchline._formats.tar.format import Tar, TarReader
from batchline._io import parallel


def write(folder, counts, ending="tar", compress=bytes):
    folder.mkdir(exist_ok=True)
    starts = np.cumsum([0, *counts]).tolist()
    return [saved(folder / f"{n:05d}.{ending}", compress(numbered(starts[n], count))) for n, count in enumerate(counts)]


def labels(shards):
    return [shards[i]["cls"] for i in range(len(shards))]


@pytest.mark.parametrize(("ending", "compress"), [("tar", bytes), ("tar.gz", gzip.compress)])
def test_the_loaders_promises_hold(tmp_path, ending, compress):
    write(tmp_path, [5, 0, 9, 3], ending, compress)
    shards = bl.Shards(tmp_path, ("jpg;cls", "__key__"))
    assert shards.counts.tolist() == [5, 0, 9, 3]
    epoch = check_promises(shards, batch_size=4, shuffle=True)[0]
    assert sorted(label for batch in epoch for label in batch[0]) == list(range(17))
    assert all(list(map(int, keys)) == numbers.tolist() for numbers, keys in epoch)


COLUMNS = {
    "alike": [npy(np.full((2, 3), i, "f4")) for i in range(4)],
    "large": [npy(np.full(9000, i, "i2")) for i in range(4)],
    "scalars": [npy(np.float64(i)) for i in range(4)],
    "empty": [npy(np.zeros((0, 2)))] * 4,
    "types": [npy(np.ones(2, kind)) for kind in ("i4", "f4", "i4", "u1")],
    "swapped": [npy(np.arange(3, dtype=">i4"))] * 4,
    "fortran": [npy(np.asfortranarray(np.arange(6).reshape(2, 3)))] * 4,
}


@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize("numbers", [[b"1", b"-2\n", b"007", b"3"], [b"1", b" 2", b"+3", b"%d" % 2**63]])
def test_a_batch_equals_its_collated_samples(tmp_path, column, numbers):
    fields = [
        {"npy": data, "cls": number, "json": b'{"a": [%d]}' % i, "jpg": b"j" * i, "txt.gz": gzip.compress(b"t")}
        for i, (data, number) in enumerate(zip(COLUMNS[column], numbers, strict=True))
    ]
    members = [b"".join(member(f"{i}.{name}", data) for name, data in row.items()) for i, row in enumerate(fields)]
    paths = [saved(tmp_path / "a.tar", archive(*members[:3])), saved(tmp_path / "b.tar", archive(members[3]))]
    for choice in (None, "npy cls", ("png;jpg", "__url__", "json", "id;cls", "npy", "npy"), ["txt;cls"]):
        for decode in (True, False):
            shards = bl.Shards(paths, choice, decode)
            for indices in ([3, 0, 2, 2, 1], [0], [-1, 1]):
                assert same(shards.__getbatch__(np.array(indices)), bl.collate([shards[i] for i in indices]))


def test_alike_samples_take_the_native_path(tmp_path, monkeypatch):
    path = saved(tmp_path / "a.tar", archive(*(member(f"{i}.npy", npy(np.full(3, i))) for i in range(3))))
    monkeypatch.setattr(TarReader, "read_samples", None)
    assert bl.Shards(path).__getbatch__(np.array([2, 0]))["npy"].tolist() == [[2] * 3, [0] * 3]


def test_a_missing_field_is_that_samples_error(tmp_path):
    path = saved(tmp_path / "a.tar", archive(member("a.jpg", b"1"), member("b.txt"), member("c.png", b"3")))
    shards = bl.Shards(path, ["jpg;png"])
    with pytest.raises(
        bl.FormatError, match=r"sample 'b' in .*a.tar has no field 'jpg' or 'png'; it has 'txt'"
    ) as info:
        list(bl.DataLoader(shards, 3))
    assert "key 'b'" in info.value.__notes__[0]
    assert list(bl.DataLoader(shards, 3, on_error="skip")) == [([b"1", b"3"],)]


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range(tmp_path, index):
    shards = bl.Shards(write(tmp_path, [3]))
    for read in (lambda: shards[index], lambda: shards.__getbatch__(np.array([0, index]))):
        with pytest.raises(IndexError, match=f"index {index} is out of range"):
            read()


@pytest.mark.parametrize(
    "arguments",
    [{"decode": "rgb9"}, {"decode": None}, {"fields": []}, {"fields": [1]}, {"counts": [1, 2]}, {"counts": [-1]},
     {"counts": [1.5]}, {"cache_size": 0}, {"cache_size": "1GB"}, {"storage_options": "x"}],
)  # fmt: skip
def test_a_bad_argument_fails_in_the_constructor(tmp_path, arguments):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(arguments))}|image spec"):
        bl.Shards(write(tmp_path, [1]), **arguments)


def test_shards_with_no_sample_say_what_one_is(tmp_path):
    with pytest.raises(bl.EmptyError, match=r"key\.jpg"):
        bl.Shards(saved(tmp_path / "a.tar", archive(member("README"))))


def test_counts_and_stats_open_without_a_shard_and_are_checked(tmp_path):
    paths = [tmp_path / "00000.tar", tmp_path / "00001.tar"]
    by_counts = bl.Shards(paths, counts=2)
    for path in paths:
        (tmp_path / f"{path.stem}_stats.json").write_text(json.dumps({"count": 9, "successes": 2}))
    by_stats = bl.Shards(paths)
    write(tmp_path, [2, 3])
    for shards in (by_counts, by_stats):
        assert (len(shards), shards[1]["cls"]) == (4, 1)
        with pytest.raises(bl.FormatError, match=r"00001\.tar has 3 samples, but 2 were expected"):
            shards[2]


def test_the_index_is_built_once_and_outside_the_data(tmp_path, monkeypatch):
    paths = write(tmp_path / "data", [3, 4])
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda _: labels(bl.Shards(paths, cache_dir=tmp_path / "cache")), range(6)))
    assert found == [list(range(7))] * 6
    assert len(os.listdir(tmp_path / "data")) == len(os.listdir(tmp_path / "cache" / "index")) == 2
    monkeypatch.setattr(Tar, "scan", None)
    assert labels(bl.Shards(paths, cache_dir=tmp_path / "cache")) == list(range(7))


@pytest.mark.parametrize("compress", [bytes, lambda data: gzip.compress(data, 0)])
def test_a_rewritten_shard_is_noticed_even_with_its_old_size_and_date(tmp_path, compress):
    path = tmp_path / "a.tar"
    for first in range(3):
        saved(path, compress(numbered(first, 2)))
        os.utime(path, (0, 0))
        assert bl.Shards(path)[0]["__key__"] == str(first)


@pytest.mark.parametrize("content", [b"", numbered(1, 3)], ids=["cut", "rewritten"])
def test_a_shard_that_changes_while_it_is_open_is_an_error(tmp_path, content):
    shards = bl.Shards(write(tmp_path, [3]))
    copy = pickle.loads(pickle.dumps(shards))
    assert labels(shards) == [0, 1, 2]
    saved(tmp_path / "00000.tar", content)
    for reader in (shards, copy):
        with pytest.raises(bl.FormatError, match=r"00000\.tar has changed since it was opened"):
            reader[2]


def test_a_file_that_is_cut_during_a_read_does_not_end_the_process(tmp_path):
    path = saved(tmp_path / "a.tar", numbered(0, 2000))
    run_script(f"""
        import faulthandler, os, threading, numpy as np, pytest, batchline as bl
        shards, indices = bl.Shards({path!r}, ["cls"]), np.arange(2000).repeat(50)
        shards[0]
        faulthandler.enable()
        threading.Timer(0.02, os.truncate, ({path!r}, 0)).start()
        with pytest.raises(bl.FormatError, match="has changed"):
            while True:
                shards.__getbatch__(indices)
    """)


def test_a_damaged_index_is_made_again(tmp_path):
    paths = write(tmp_path / "data", [3])
    bl.Shards(paths, cache_dir=tmp_path)
    (index,) = (tmp_path / "index").iterdir()
    good = index.read_bytes()
    for content in [b"", good[:-1], *(good[:i] + b"\xff" + good[i + 1 :] for i in range(0, len(good), 7))]:
        index.unlink()
        index.write_bytes(content)
        assert labels(bl.Shards(paths, cache_dir=tmp_path)) == [0, 1, 2]


def test_an_unwritable_cache_serves_plain_shards_and_is_named_for_others(tmp_path):
    cache = saved(tmp_path / "file", b"") + "/cache"
    shards = bl.Shards(write(tmp_path / "plain", [2, 1]), cache_dir=cache)
    assert labels(shards) == labels(pickle.loads(pickle.dumps(shards))) == [0, 1, 2]
    with pytest.raises(OSError, match=r"cannot use the cache .*cache_dir"):
        bl.Shards(write(tmp_path / "packed", [2], "tgz", gzip.compress), cache_dir=cache)


def test_relative_paths_outlive_a_change_of_folder(tmp_path, monkeypatch):
    write(tmp_path, [1])
    monkeypatch.chdir(tmp_path)
    shards = bl.Shards("00000.tar")
    monkeypatch.chdir("/")
    assert shards[0]["__url__"] == "00000.tar"


def test_descriptors_stay_bounded_with_10_000_shards(tmp_path):
    paths = write(tmp_path, [1] * 10)
    run_script(f"""
        import resource, numpy as np, batchline as bl
        from batchline._sources import chunked
        chunked._MOST_OPEN[False] = 4000
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        shards = bl.Shards({paths!r} * 1000, ["cls"])
        assert sum(batch.sum() for batch, in bl.DataLoader(shards, 500, shuffle=True, num_workers=2)) == 45_000
    """)


def test_long_indexing_shows_progress(tmp_path, monkeypatch, capsys):
    paths = write(tmp_path, [1, 1])
    monkeypatch.setattr(parallel, "_PATIENCE_SECONDS", 600)
    bl.Shards(paths)
    assert not capsys.readouterr().err
    shown, make_bar = threading.Event(), parallel.progress_bar
    monkeypatch.setattr(parallel, "_PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(parallel, "progress_bar", lambda *arguments: shown.set() or make_bar(*arguments))
    scan = Tar.scan
    monkeypatch.setattr(Tar, "scan", lambda *arguments: shown.wait(60) and scan(*arguments))
    bl.Shards(paths, cache_dir=tmp_path / "other")
    assert "Indexing shards: 100%" in capsys.readouterr().err


def test_shuffle_keeps_few_compressed_shards_open_also_through_views(tmp_path):
    plain = bl.Shards(write(tmp_path / "plain", [4] * 3), ["cls"])
    packed = bl.Shards(write(tmp_path / "packed", [8] * 40, "tgz", gzip.compress), ["cls"])
    jumbled = bl.Subset(packed, np.random.default_rng(0).permutation(320))
    assert bl.DataLoader(plain, shuffle=True).state_dict()["order"]["sampler"]["kind"] == "random"
    views = [
        packed,
        jumbled,
        bl.random_split(packed, [0.8, 0.2])[0],
        bl.Subset(bl.Concat(plain, jumbled), range(12, 332)),
    ]
    for dataset in [*views, bl.Concat([(0,)] * 5, packed)]:
        loader = bl.DataLoader(dataset, 32, shuffle=True, seed=0)
        assert loader.state_dict()["order"]["sampler"]["kind"] == "shard"
        batches = [batch for (batch,) in loader]
        assert len(set(batches[0] // 8)) <= 20
        assert sorted(np.concatenate(batches)) == sorted(dataset[i][0] for i in range(len(dataset)))


def test_a_state_carries_its_order_between_plain_and_compressed_copies(tmp_path):
    copies = [write(tmp_path / "plain", [6] * 5), write(tmp_path / "packed", [6] * 5, "tgz", gzip.compress)]
    for before, after in (copies, copies[::-1]):
        first = bl.DataLoader(bl.Shards(before, ["cls"]), 2, shuffle=True, rank=0, world_size=3)
        batches = iter(first)
        next(batches)
        second = bl.DataLoader(bl.Shards(after, ["cls"]), 2, shuffle=True, rank=0, world_size=3)
        second.load_state_dict(first.state_dict())
        assert same(list(second), list(batches))


@pytest.mark.parametrize("decode", [True, False])
@pytest.mark.parametrize("fields", [None, ("cls", "__key__", "one.npy", "npy;other.npy", "json")])
@pytest.mark.parametrize("odd", [None, "order", "shape"])
def test_many_samples_are_those_that_come_one_by_one(tmp_path, decode, fields, odd):
    def members(n):
        found = [
            member(f"{n}.npy", npy(np.full((3 if (n, odd) == (5, "shape") else 2, 2), n))),
            member(f"{n}.one.npy", npy(np.int64(n))),
            member(f"{n}.cls", b"%d" % n),
            member(f"{n}.json", b"[%d]" % n),
        ]
        return b"".join(found[::-1] if (n, odd) == (5, "order") else found)

    shards = bl.Shards(saved(tmp_path / "a.tar", archive(*map(members, range(12)))), fields, decode)
    together = shards.__getitems__(range(12))
    assert repr(together) == repr([shards[n] for n in range(12)])
    values = together[3] if fields else together[3].values()
    assert all(value.flags.owndata for value in values if isinstance(value, np.ndarray))
