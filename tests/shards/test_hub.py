"""hf://datasets/…, against a Hub on loopback that the real client can use too."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hub_server import serving_hub
from support import check_promises, run_script
from tar_making import numbered

import batchline as bl
from batchline._io import remote, retries

ROOT = "hf://datasets/me/data"
FILES = {"README.md": b"", "v1.0/a b#.tar": numbered(6, 2), **{f"train/s{n}.tar": numbered(2 * n, 2) for n in range(3)}}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with serving_hub() as running:
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("BATCHLINE_CACHE", str(tmp_path))
        running.first, running.page_size = running.commit("me/data", FILES), 2
        yield running


@pytest.fixture
def clock(hub, monkeypatch):
    """The waits so far. They take no time, but move the Hub's clock."""
    slept = []
    hub.clock = lambda: sum(slept)
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=slept.append, monotonic=lambda: 1 + sum(slept)))
    return slept


def labels(urls, **options):
    return [label for (label,) in bl.Shards(urls, "cls", **options)]


def test_the_real_client_works_against_this_hub(hub):
    hub.tokens["me/data"] = "SECRET"
    code = """
        import huggingface_hub as hf, huggingface_hub.errors as errors, pytest
        with pytest.raises(errors.RepositoryNotFoundError):
            hf.dataset_info("me/data", token=False)
        with pytest.raises(errors.RevisionNotFoundError):
            hf.dataset_info("me/data", revision="none")
        files = hf.HfFileSystem()
        names = files.glob("hf://datasets/me/data/**/*.tar")
        whole = open(hf.hf_hub_download("me/data", "v1.0/a b#.tar", repo_type="dataset"), "rb").read()
        assert files.cat_file(names[-1], 512, 600) == whole[512:600]
        print(hf.dataset_info("me/data").sha, len(whole), *names, sep=",")
    """
    said = run_script(code, env=os.environ | {"HF_TOKEN": "SECRET", "HF_HUB_DISABLE_TELEMETRY": "1"}).stdout
    tars = sorted(f"datasets/me/data/{name}" for name in FILES if name.endswith(".tar"))
    assert said.strip().split(",") == [hub.first, str(len(numbered(6, 2))), *tars]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, range(6)) for name in ["/train/*.tar", "/train/", "/train", "@main/train/s{0..2}.tar", "/t*/*"]),
        ("/**/*.tar", range(8)),
        ("/v1.0", [6, 7]),
        ("/v1.0/a b#.tar", [6, 7]),
        *((f"@{name}", [9]) for name in ["refs/convert/parquet", "refs%2Fconvert%2Fparquet/a.tar", "~parquet/*"]),
    ],
)
def test_every_way_to_name_files(hub, name, expected):
    hub.commit("me/data", {"a.tar": numbered(9, 1)}, "refs/convert/parquet")
    assert labels(ROOT + name) == list(expected)
    assert [int(sample["cls"]) for sample in bl.Stream.shards(ROOT + name).read_tars()] == list(expected)


def test_the_promises_hold_with_one_request_for_each_file(hub):
    check_promises(bl.Shards(f"{ROOT}/train/*.tar", "cls"), batch_size=2, shuffle=True)
    assert hub.counts == {"api": 3, "resolvers": 3}


def test_a_dataset_stays_at_the_commit_that_it_was_opened_at(hub):
    listed = json.dumps({"shardlist": [{"url": "train/s1.tar", "nsamples": 2}]}).encode()
    first = hub.commit("me/data", FILES | {"list.json": listed})
    opened = [bl.Shards(f"{ROOT}/{name}", "cls", counts=2) for name in ("train/s1.tar", "list.json")]
    stream = bl.Stream.shards(f"{ROOT}/train/s1.*").read_tars().decode().to_tuple("cls")
    hub.commit("me/data", {"train/s1.tar": numbered(50, 2)})
    assert [list(each) for each in [*opened, stream]] == [[(2,), (3,)]] * 3
    assert labels(f"{ROOT}/train/*.tar") == [50, 51]
    assert bl.Shards(f"{ROOT}@{first}/train/*.tar")[0]["__url__"] == f"{ROOT}@{first}/train/s0.tar"


def test_what_is_cached_of_a_commit_needs_no_request_and_damage_is_fetched_again(hub, tmp_path):
    pattern = f"{ROOT}@{hub.first}/train/*.tar"
    labels(pattern)
    before = len(hub.requests), len(hub.storage.requests)
    assert labels(pattern) == list(range(6))
    assert (len(hub.requests), len(hub.storage.requests)) == before
    (path,) = (path for path in (tmp_path / "hub").iterdir() if not path.suffix)
    content = path.read_bytes()
    for damaged in (b"", content[:-5], content[:30] + b"?" + content[31:]):
        path.write_bytes(damaged)
        assert labels(pattern) == list(range(6))


def test_ranks_that_start_together_on_a_machine_ask_once(hub):
    code = f"import batchline as bl; input(); print(len(bl.Shards('{ROOT}/train/*.tar')))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    ranks = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(3)]
    assert [rank.communicate(b"\n")[0] for rank in ranks] == [b"6\n"] * 3
    assert hub.counts == {"api": 3, "resolvers": 3}
    hub.commit("me/data", {"train/s0.tar": numbered(0, 1)})
    assert run_script(code, input="\n").stdout == "1\n"


@pytest.mark.parametrize("place", ["option", "variable", "file"])
def test_the_token_goes_to_the_hub_alone(hub, tmp_path, monkeypatch, place):
    hub.tokens["me/data"], hub.renamed["me/old"] = "SECRET", "me/data"
    with pytest.raises(PermissionError, match=r"hf://datasets/me/data.*401 RepoNotFound.*HF_TOKEN"):
        labels(f"{ROOT}/train")
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "token").write_text("SECRET\n" if place == "file" else "other")
    monkeypatch.setenv("HF_TOKEN", {"option": "other", "variable": "SECRET", "file": ""}[place])
    options = {"token": "SECRET"} if place == "option" else None
    for _ in range(2):
        assert len(list(bl.Stream.shards("hf://datasets/me/old/train", storage_options=options).read_tars())) == 6
    assert set(hub.storage.logins) == {None}
    assert not any(b"SECRET" in path.read_bytes() for path in (tmp_path / "hub").iterdir())
    with pytest.raises(PermissionError):
        labels(f"{ROOT}/train", storage_options={"token": False})


def test_a_signed_url_is_used_until_it_expires_also_within_a_broken_body(hub, clock):
    url, content = f"{ROOT}@{hub.first}/train/s0.tar", FILES["train/s0.tar"]
    version = remote.stat(url, None).tag
    assert [remote.read_range(url, None, at, at + 9, version) for at in (0, 9)] == [content[:9], content[9:18]]
    assert hub.counts == {"resolvers": 1}
    hub.storage.faults[f"{hub.first}/train/s0.tar"].append(lambda _: clock.append(4000) or "cut")
    assert b"".join(remote.download(url, None).pieces) == content
    assert hub.counts == {"resolvers": 2}
    assert hub.storage.heard[-1]["Range"] == f"bytes={len(content) // 2}-"


def test_past_the_hubs_limits_it_waits_for_the_next_window(hub, clock):
    hub.limits = {"api": 2, "resolvers": 2}
    assert len(list(bl.Stream.shards(f"{ROOT}/train").read_tars())) == 6
    assert hub.counts == {"api": 3, "resolvers": 3, "refused": 2}
    assert 600 < sum(clock) < 610


def test_a_listing_survives_faults_between_its_pages(hub, clock):
    hub.faults[f"api/datasets/me/data/tree/{hub.first}/train"] = ["cut", None, 500, "drop", (200, {}, b"<html>busy")]
    assert labels(f"{ROOT}/train/*") == list(range(6))


def test_two_hubs_are_told_apart_and_the_option_wins(hub):
    with serving_hub() as other:
        assert other.commit("me/data", {"train/s0.tar": numbered(7, 1)}) == hub.first
        assert labels(f"{ROOT}/train/s0.*") == [0, 1]
        assert labels(f"{ROOT}/train/s0.*", storage_options={"endpoint": other.url}) == [7]


@pytest.mark.parametrize(
    ("url", "options", "kind", "message"),
    [
        (f"{ROOT}@none/*.tar", None, FileNotFoundError, "me/data@none.*RevisionNotFound"),
        (f"{ROOT}/gone.tar", None, FileNotFoundError, "gone.tar.*EntryNotFound"),
        (f"{ROOT}/gone/*.tar", None, FileNotFoundError, "gone/.*EntryNotFound"),
        (ROOT, None, FileNotFoundError, r"for subfolders, end it in \*\*"),
        ("hf://me/model/a.tar", None, ValueError, "expected hf://datasets/owner/name"),
        (f"{ROOT}/../../a.tar", None, ValueError, "expected hf://datasets/owner/name"),
        (f"{ROOT}/train", {"region": "x"}, ValueError, "takes token.*region"),
    ],
)
def test_a_wrong_name_is_explained(hub, url, options, kind, message):
    with pytest.raises(kind, match=message):
        bl.Shards(url, storage_options=options)
