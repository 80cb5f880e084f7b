"""Every format of `Table`, from every kind of store, and from a server that misbehaves."""

import json
import pickle
import threading

import numpy as np
import pyarrow as pa
import pytest
from hub_server import serving_hub
from record_files import example, mds_shard, record, write_mds
from shard_server import clear_environment
from support import check_promises, same
from table_files import WRITERS, plain_rows, rows_of, write_parquet, write_parts

import batchline as bl
from batchline._sources.table_open import table_list

QUICK = {"retry_config": {"max_retries": 10, "backoff": {"init_backoff": "1ms", "base": 1}}}
STORES = ["web", "s3", "gs", "az", "hf"]
OTHERS = {
    "csv": lambda ids: ("id,text\n" + "".join(f"{n},é{n}\n" for n in ids)).encode(),
    "mds": lambda ids: mds_shard({"id": "int"}, [[np.int64(n).tobytes()] for n in ids]),
    "tfrecord": lambda ids: b"".join(record(example({"id": [n]})) for n in ids),
}
SUFFIXES = [*WRITERS, *OTHERS]


class Remote:
    """One server that is every kind of store. The Hub's redirects lead to it."""

    def __init__(self, hub, folder):
        self.hub, self.server, self.folder = hub, hub.storage, folder
        self.commit = hub.commit("me/box", {}, folder="box")

    def upload(self):
        files = (path for path in self.folder.rglob("*") if path.is_file())
        self.server.files |= {f"box/d/{path.relative_to(self.folder)}": path.read_bytes() for path in files}

    def write(self, suffix):
        """Three parts, of which one is empty. Gives the rows as they read from the local disk."""
        if suffix in OTHERS:
            for part, ids in enumerate([range(25), [], range(25, 60)]):
                (self.folder / f"part-{part}.{suffix}").write_bytes(OTHERS[suffix](ids))
        else:
            write_parts(self.folder, suffix)
        self.upload()
        return rows_of(bl.Table(self.folder / f"part-*.{suffix}"))

    def place(self, store):
        at = self.server.url
        root, options = {
            "web": (f"{at}/box", {}),
            "s3": ("s3://box", {"endpoint": at, "access_key_id": "me", "secret_access_key": "word"}),
            "gs": ("gs://box", {"base_url": at, "skip_signature": True}),
            "az": ("az://box", {"endpoint": at, "account_name": "me", "account_key": "d29yZA=="}),
            "hf": ("hf://datasets/me/box", {"endpoint": self.hub.url, "token": False}),
        }[store]
        return f"{root}/d", options | QUICK

    def open(self, store, name, *arguments, **named):
        root, options = self.place(store)
        return bl.Table(f"{root}/{name}", *arguments, storage_options=options, **named)


@pytest.fixture
def remote(tmp_path, monkeypatch):
    clear_environment(monkeypatch, tmp_path)
    monkeypatch.setenv("BATCHLINE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    with serving_hub() as hub:
        yield Remote(hub, tmp_path / "data")
    for thread in threading.enumerate():
        if thread.name == "batchline-download":
            thread.join()


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_rows_are_the_same_from_every_store(remote, store, suffix):
    expected = remote.write(suffix)
    remote.server.files["box/d/_SUCCESS"], remote.server.page_size = b"", 2
    names = [f"part-{{0..2}}.{suffix}", "", f"*.{suffix}", "**"]
    name = names[0 if store == "web" else (STORES.index(store) + SUFFIXES.index(suffix)) % 4]
    assert same(rows_of(pickle.loads(pickle.dumps(remote.open(store, name)))), expected)


@pytest.mark.parametrize(("store", "suffix"), [("s3", "parquet"), ("hf", "jsonl.gz"), ("web", "arrow")])
def test_the_promises_hold(remote, store, suffix):
    remote.write(suffix)
    epoch = check_promises(remote.open(store, f"part-{{0..2}}.{suffix}", ["id"]), batch_size=12, shuffle=True)[0]
    assert sorted(np.concatenate([batch["id"] for batch in epoch])) == list(range(60))


@pytest.mark.parametrize("habit", ["faults", "short bodies", "no ranges", "no version", "chunked"])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_server_that_misbehaves_gives_the_same_rows(remote, suffix, habit):
    expected, server = remote.write(suffix), remote.server
    server.ranges, server.etags, server.chunked = habit != "no ranges", habit != "no version", habit == "chunked"
    server.most_bytes = 300 if habit == "short bodies" else None
    for path in server.files:
        server.faults[path] = [503, "cut", "drop", None] * (3 if habit == "faults" else 1)
    store = ["web", "s3", "hf"][(SUFFIXES.index(suffix) + len(habit)) % 3]
    assert same(rows_of(remote.open(store, f"part-{{0..2}}.{suffix}")), expected)


@pytest.mark.parametrize("habit", ["", "no ranges", "no version"])
@pytest.mark.parametrize("suffix", WRITERS)
def test_rows_of_two_versions_are_never_mixed(remote, suffix, habit):
    def put(first):
        WRITERS[suffix](plain_rows(30, first).select(["id"]), remote.folder / f"a.{suffix}")
        remote.upload()

    remote.server.ranges, remote.server.etags = habit != "no ranges", habit != "no version"
    put(100)
    table = remote.open("web", f"a.{suffix}")
    assert table[0]["id"] == 100
    put(200)
    try:
        assert table[29]["id"] == 129
    except (OSError, bl.FormatError) as error:
        assert f"a.{suffix}" in str(error) and "changed" in str(error) and "damaged" not in str(error)
    assert [row["id"] for row in rows_of(remote.open("web", f"a.{suffix}"))] == list(range(200, 230))


@pytest.mark.parametrize(("status", "kind"), [(403, PermissionError), (404, FileNotFoundError), (500, ConnectionError)])
@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl.gz"])
def test_a_lasting_fault_keeps_its_type_and_is_over_in_a_later_epoch(remote, suffix, status, kind):
    remote.write(suffix)
    root, options = remote.place("s3")
    (index := remote.folder / "index.json").write_text(json.dumps(table_list(f"{root}/", options, str(remote.folder))))
    table = bl.Table(index, ["id"], storage_options=options, cache_dir=remote.folder / "cache")
    remote.server.faults[f"box/d/part-2.{suffix}"] = [status] * 999
    loader = bl.DataLoader(table, 30)
    with pytest.raises(kind, match=f"s3://box/d/part-2.{suffix}"):
        list(loader)
    remote.server.faults.clear()
    loader.set_epoch(1)
    assert sum(len(batch["id"]) for batch in loader) == 60


def test_only_the_footer_and_the_chosen_column_are_fetched(remote):
    wide = {f"x{at}": np.random.default_rng(at).random(8000) for at in range(8)}
    write_parquet(pa.table(wide | {"label": np.arange(8000) % 10}), remote.folder / "a.parquet", 2000)
    remote.upload()
    assert sum(row["label"] for row in rows_of(remote.open("s3", "a.parquet", ["label"]))) == 36_000
    assert remote.server.bytes_sent < len(remote.server.files["box/d/a.parquet"]) / 20


def test_the_hub_is_asked_once_for_a_file_and_not_at_all_to_open_a_list(remote):
    expected = remote.write("parquet")
    assert same(rows_of(remote.open("hf", "part-{0..2}.parquet")), expected)
    assert remote.hub.counts == {"api": 1, "resolvers": 3}
    root, options = remote.place("hf")
    (index := remote.folder / "index.json").write_text(json.dumps(table_list(root, options, str(remote.folder))))
    before = len(remote.hub.requests), len(remote.server.requests)
    assert len(bl.Table(f"hf://datasets/me/box@{remote.commit}/d/*.parquet", storage_options=options)) == 60
    listed = bl.Table(index, storage_options=options, cache_dir=remote.folder / "cache")
    assert (len(remote.hub.requests), len(remote.server.requests)) == before
    remote.hub.commit("me/box", {})
    assert same(rows_of(listed), expected)


@pytest.mark.parametrize("store", STORES)
def test_a_saved_dataset_is_read_by_its_own_list_at_one_commit(remote, store):
    whole = write_parts(remote.folder, "arrows")
    (remote.folder / "cache-0.arrow").write_bytes((remote.folder / "part-0.arrows").read_bytes())
    files = [{"filename": f"part-{part}.arrows"} for part in range(3)]
    (remote.folder / "state.json").write_text(json.dumps({"_data_files": files}))
    remote.upload()
    table = remote.open(store, "", ["id"])
    remote.hub.commit("me/box", {})
    assert rows_of(table) == whole.select(["id"]).to_pylist()


@pytest.mark.parametrize("store", STORES)
def test_an_mds_folder_is_opened_by_its_index_alone(remote, store):
    write_mds(remote.folder, {"id": "int"}, *([[np.int64(n).tobytes()]] for n in range(3)))
    remote.upload()
    table = remote.open(store, "")
    assert remote.server.sent == ["box/d/index.json"]
    assert [row["id"] for row in rows_of(table)] == [0, 1, 2]
