"""Shards behind real servers on loopback: retries, secrets, the cache, and fetching ahead."""

import gzip
import json
import logging
import os
import subprocess
import sys
import threading
import time
import traceback
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
from shard_server import serving
from support import check_promises, run_script
from tar_making import by_index, by_stream, numbered

import batchline as bl
from batchline._io import locks
from batchline._sources import chunk_store

QUICK = {"retry_config": {"max_retries": 4, "backoff": {"init_backoff": timedelta(milliseconds=1)}}}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHLINE_CACHE", str(tmp_path))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serving() as running:
        yield running
    for thread in threading.enumerate():
        if thread.name == "batchline-download":
            thread.join()


def publish(server, shards, count, padding=0):
    server.files |= {f"s{n}.tar": numbered(n * count, count, padding) for n in range(shards)}
    return f"{server.url}/s{{0..{shards - 1}}}.tar"


def cached_bytes(folder):
    return sum(file.stat().st_size for file in (folder / "shards").iterdir() if file.name != "lock")


def test_the_promises_hold_and_each_shard_is_downloaded_once(server):
    shards = bl.Shards(publish(server, 4, 4), ["cls"], counts=4)
    assert not server.requests
    epoch = check_promises(shards, batch_size=4, shuffle=True)[0]
    assert sorted(np.concatenate([batch for (batch,) in epoch])) == list(range(16))
    assert len(server.requests) == 4


def test_ranks_that_share_a_cache_download_each_shard_once(server):
    code = f"""if True:
        import sys, batchline as bl
        shards = bl.Shards({publish(server, 6, 10)!r}, ["cls"], counts=10)
        loader = bl.DataLoader(shards, 5, shuffle=True, rank=int(sys.argv[1]), world_size=3)
        print(sum(batch.sum() for batch, in loader))
    """
    ranks = [subprocess.Popen([sys.executable, "-c", code, str(rank)], stdout=subprocess.PIPE) for rank in range(3)]
    assert sum(int(rank.communicate()[0]) for rank in ranks) == sum(range(60))
    assert sorted(server.sent) == sorted(server.files)


def test_a_forked_process_downloads_after_its_parent_has(server):
    result = run_script(f"""
        import os, warnings, pytest, batchline as bl
        warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)  # from Python 3.12 on
        shards = bl.Shards([{publish(server, 3, 2)!r}, "{server.url}/gone.tar"], ["cls"], counts=2)
        shards[0]
        if not os.fork():
            with pytest.raises(FileNotFoundError, match="gone.tar"):
                shards[7]
            print(shards[3], shards[5])
        else:
            os.wait()
    """)
    assert (result.stdout, result.stderr) == ("(3,) (5,)\n", "")


def test_lists_and_stats_spare_the_shards(server):
    server.files["d/l.json"] = json.dumps({"shardlist": [{"url": "../e/00000.tar", "nsamples": 2}]}).encode()
    server.files |= {"e/00000.tar": gzip.compress(numbered(0, 2)), "e/00000_stats.json": b'{"successes": 2}'}
    opened = [bl.Shards(f"{server.url}/{name}", ["cls"]) for name in ("d/l.json?sig=1", "e/00000.tar")]
    assert server.sent == ["d/l.json", "e/00000_stats.json"]
    assert [list(shards) for shards in opened] == [[(0,), (1,)]] * 2


@pytest.mark.parametrize("status", [400, 403, 404])
def test_stats_that_the_server_refuses_are_done_without(server, status):
    server.files["00000.tar"] = numbered(0, 2)
    server.faults["00000_stats.json"] = [status]
    assert len(bl.Shards(f"{server.url}/00000.tar")) == 2


def test_a_remote_list_cannot_name_a_local_file(server):
    server.files["l.json"] = json.dumps({"shardlist": [{"url": "file:///a.tar", "nsamples": 2}]}).encode()
    with pytest.raises(bl.FormatError, match="names a local file"):
        bl.Shards(f"{server.url}/l.json")


def test_counts_are_remembered_past_eviction(server, tmp_path):
    urls, room = publish(server, 30, 2), 10 * (len(numbered(0, 2)) + 300)
    assert len(bl.Shards(urls, cache_size=room)) == len(bl.Shards(urls, cache_size=room)) == 60
    assert len(server.sent) == 30
    assert cached_bytes(tmp_path) <= room


@pytest.mark.parametrize("etags", [True, False])
def test_the_cache_is_keyed_by_the_whole_url_and_the_version(server, tmp_path, etags):
    server.etags = etags
    for first in (0, 2):
        server.files |= {"a/x.tar": numbered(first, 1), "b/x.tar": numbered(first + 1, 1)}
        assert list(bl.Shards(server.url + "/{a,b}/x.tar", ["cls"], counts=1)) == [(first,), (first + 1,)]
    assert len(list(tmp_path.glob("shards/*.tar"))) == 2


@pytest.mark.parametrize("read", [by_index, by_stream])
@pytest.mark.parametrize("etags", [True, False])
def test_passing_faults_are_retried(server, read, etags):
    server.etags = etags
    url = publish(server, 1, 3, padding=2**20).replace("{0..0}", "0")
    server.faults["s0.tar"] = [500, 429, "drop", "cut", 503, "cut"]
    assert [sample["bin"] for sample in read(url, storage_options=QUICK)] == [bytes([i]) * 2**20 for i in range(3)]
    assert not server.faults["s0.tar"]


@pytest.mark.parametrize(
    ("fault", "kind", "requests"),
    [(403, PermissionError, 1), (404, FileNotFoundError, 1), (500, ConnectionError, 5), ("drop", ConnectionError, 5)],
)
def test_a_lasting_fault_names_the_url_and_no_secret(server, tmp_path, caplog, monkeypatch, fault, kind, requests):
    monkeypatch.setattr(chunk_store, "_FAILURE_SECONDS", 600)
    publish(server, 1, 2)
    server.faults["s0.tar"] = [fault] * 100
    secret = "SECRET"
    shards = bl.Shards(f"{server.url}/s0.tar?Signature={secret}", counts=2, storage_options=QUICK)
    with pytest.raises(kind, match=f"{server.url}/s0.tar") as info:
        shards[0]
    assert server.requests == [f"/s0.tar?Signature={secret}"] * requests
    assert info.value.__context__ is None
    loader = bl.DataLoader(shards, 2, shuffle=True, on_error="skip")
    with caplog.at_level(logging.DEBUG):
        assert list(loader) == []
    assert len(server.requests) == requests
    server.faults.clear()
    later = time.time() + 601
    monkeypatch.setattr(chunk_store, "time", SimpleNamespace(time=lambda: later))
    seen = [*traceback.format_exception(info.value), caplog.text, loader.state_dict(), shards, shards[0]]
    seen += [(file, file.is_file() and file.read_bytes()) for file in tmp_path.rglob("*")]
    assert "s0.tar" in caplog.text
    assert secret not in str(seen)


def test_a_damaged_download_is_an_error_and_is_not_kept(server, tmp_path):
    server.files["a.tar"] = numbered(0, 3)[:2048]
    shards = bl.Shards(f"{server.url}/a.tar", counts=3)
    for index in range(3):
        with pytest.raises(bl.FormatError, match=r"a\.tar, offset 2048: the file is cut off"):
            shards[index]
    assert (len(server.requests), cached_bytes(tmp_path)) == (1, 0)


def test_the_cache_recovers_from_a_process_killed_mid_download(server, tmp_path):
    urls = publish(server, 2, 4, padding=2**20)
    server.faults["s0.tar"] = ["stall"]
    code = f"import batchline as bl; bl.Shards({urls!r}, counts=4)[0]"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        assert server.stalled.wait(60)
        process.kill()
    assert list(tmp_path.glob("shards/*.part"))
    shards = bl.Shards(urls, ["cls"], counts=4, cache_size=5 * 2**20)
    assert shards[7] == (7,)
    assert not list(tmp_path.glob("shards/*.part"))
    assert shards[3] == (3,)


def test_a_damaged_cache_entry_is_fetched_again(server, tmp_path):
    shards = bl.Shards(publish(server, 1, 3), ["cls"], counts=3)
    shards[0]
    next(tmp_path.glob("shards/*.tar")).write_bytes(b"x")
    assert shards[2] == (2,)


@pytest.mark.parametrize("kind", ["shards/*.tar", "shards/*.idx", "index/*", "shards/lock"])
@pytest.mark.parametrize("keep_dates", [False, True])
def test_a_changed_byte_anywhere_in_the_cache_never_reaches_a_sample(server, tmp_path, kind, keep_dates):
    url = publish(server, 1, 3, padding=8)
    expected = list(bl.Shards(url))
    (path,) = tmp_path.glob(kind)
    size = path.stat().st_size
    for place in [512, 1536] if path.suffix == ".tar" else range(0, size, 17):
        before = path.stat()
        time.sleep(0.011 * (path.suffix == ".tar"))  # a tick of the file system's clock
        with open(path, "r+b") as file:
            os.pwrite(file.fileno(), bytes([(os.pread(file.fileno(), 1, place) or b"0")[0] ^ 1]), place)
        if keep_dates:
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert list(bl.Shards(url)) == expected


def test_an_entry_that_is_written_to_while_it_is_open_is_fetched_again(server, tmp_path):
    shards = bl.Shards(publish(server, 1, 3), ["cls"], counts=3)
    shards[0]
    next(tmp_path.glob("shards/*.tar")).write_bytes(numbered(4, 3))
    assert list(shards) == [(0,), (1,), (2,)]


@pytest.mark.parametrize("counts", [2, None])
def test_one_name_at_two_endpoints_is_two_objects(server, counts):
    with serving() as other:
        server.files["box/a.tar"], other.files["box/a.tar"] = numbered(0, 2), numbered(5, 2)
        options = [{"endpoint": place.url, "skip_signature": True} for place in (server, other)]
        both = [bl.Shards("s3://box/a.tar", ["cls"], counts=counts, storage_options=given) for given in options]
        assert [shards[0] for shards in both] == [(0,), (5,)]


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "backend": "processes", "persistent_workers": True}])
@pytest.mark.parametrize("page", [b"<html>busy</html>", None])
def test_a_shard_that_was_bad_is_asked_for_again_in_a_later_epoch(server, workers, page):
    shards = bl.Shards(publish(server, 2, 4), ["cls"], counts=4)
    good = server.files.pop("s1.tar")
    server.files |= {"s1.tar": page} if page else {}
    with bl.DataLoader(shards, 2, on_error="skip", **workers) as loader:
        assert sum(len(labels) for (labels,) in loader) == 4
        assert server.requests.count("/s1.tar") <= (3 if workers else 1)
        server.files["s1.tar"] = good
        if workers:
            list(loader)  # they began this epoch while the shard was still bad
        assert sum(len(labels) for (labels,) in loader) == 8


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_passes_through_a_small_cache(server, tmp_path, workers):
    urls = publish(server, 24, 40)
    room = 7 * len(server.files["s0.tar"])
    shards = bl.Shards(urls, ["cls"], counts=40, cache_size=room)
    seen = []
    for (batch,) in bl.DataLoader(shards, 4, sampler=bl.ShardSampler(shards.counts, 2), num_workers=workers):
        seen += batch.tolist()
        if len(seen) % 40 == 0:
            with locks.own(str(tmp_path / "shards" / "lock")):
                assert cached_bytes(tmp_path) <= room
    assert sorted(seen) == list(range(960))
    assert len(server.sent) == 24


def test_a_shard_in_use_is_not_evicted(server):
    urls = publish(server, 6, 50)
    shards = bl.Shards(urls, ["cls"], counts=50, cache_size=int(2.5 * len(server.files["s0.tar"])))
    batches = iter(bl.DataLoader(bl.Subset(shards, range(50)), 5))
    next(batches)
    assert [shards[i] for i in range(50, 300, 50)] == [(i,) for i in range(50, 300, 50)]
    assert len(list(batches)) == 9
    assert server.sent.count("s0.tar") == 1


@pytest.mark.parametrize("batch_size", [2, 32])
def test_a_cache_too_small_for_the_open_lanes_is_an_error(server, batch_size):
    urls = publish(server, 16, 20)
    shards = bl.Shards(urls, counts=20, cache_size=5 * len(server.files["s0.tar"]))
    with pytest.raises(OSError, match=r"cache_size is too small.*fewer lanes"):
        list(bl.DataLoader(shards, batch_size, shuffle=True, on_error="skip", max_errors=None))


def test_a_full_disk_is_an_error_that_names_the_cache(server, tmp_path):
    result = run_script(
        f"""
        import resource, batchline as bl
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        bl.Shards({publish(server, 1, 20)!r})
        """,
        check=False,
    )
    assert f"the disk of the cache {tmp_path} is full" in result.stderr
    assert cached_bytes(tmp_path) == 0


def test_the_next_shards_come_before_they_are_needed_and_several_at_once(server):
    shards = bl.Shards(publish(server, 8, 40), ["cls"], counts=40)
    server.faults |= {name: ["stall"] for name in server.files}
    batches = iter(bl.DataLoader(shards, 20, sampler=bl.ShardSampler(shards.counts, 4)))
    reader = threading.Thread(target=lambda: [next(batches), next(batches)])
    reader.start()
    assert server.wait_until(lambda: len(server.sent) == 4)
    server.resume.set()
    reader.join()
    assert server.wait_until(lambda: len(server.sent) == 8)


def test_a_program_ends_quietly_in_the_middle_of_a_download(server):
    urls = publish(server, 4, 40)
    server.faults["s1.tar"] = ["stall"]
    result = run_script(f"""
        import batchline as bl
        bl.kept = batches = iter(bl.DataLoader(bl.Shards({urls!r}, counts=40), 10))
        next(batches), next(batches), next(batches)
    """)
    assert result.stderr == ""


def test_a_resume_fetches_no_shard_that_was_finished(server):
    shards = bl.Shards(publish(server, 40, 10), ["cls"], counts=10)
    loader = bl.DataLoader(shards, 4, sampler=bl.ShardSampler(shards.counts, 4), seed=0)
    loader.load_state_dict(loader.state_dict() | {"position": 364})
    wanted = {f"s{label // 10}.tar" for (batch,) in loader for label in batch}
    assert sorted(server.sent) == sorted(wanted)
    assert len(wanted) == 4


@pytest.mark.parametrize(
    ("url", "path", "options"),
    [
        ("gs://box/d/a.tar", "box/d/a.tar", lambda url: {"base_url": url}),
        ("az://box/d/a.tar", "box/d/a.tar", lambda url: {"endpoint": url, "account_name": "me"}),
    ],
)
def test_google_and_azure_urls_reach_their_objects(server, url, path, options):
    server.files[path] = numbered(0, 2)
    assert len(by_index(url, storage_options={"skip_signature": True, **options(server.url)})) == 2


@pytest.mark.filterwarnings("ignore")  # moto's and its web server's own
def test_an_s3_bucket(server):
    import boto3
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        endpoint = f"http://127.0.0.1:{moto.get_host_and_port()[1]}"
        client = boto3.client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="id", aws_secret_access_key="secret"
        )
        client.create_bucket(Bucket="box")
        for number, key in enumerate(["a b/0.tar", "a b/1.tar", "a b/deep/2.tar", "a b/notes.txt"]):
            client.put_object(Bucket="box", Key=key, Body=numbered(3 * number, 3))
        options = {"endpoint": endpoint, "access_key_id": "id", "secret_access_key": "secret"}

        def labels(urls, options=options):
            shards = bl.Shards(urls, ["cls"], storage_options=options)
            return sorted(label for (batch,) in bl.DataLoader(shards, 4, shuffle=True) for label in batch)

        assert labels("s3://box/a b/{0,1}.tar") == labels("s3://box/a b/") == labels("s3://box/*/*") == list(range(6))
        assert labels("s3://box/**/*.tar") == list(range(9))
        presigned = client.generate_presigned_url("get_object", {"Bucket": "box", "Key": "a b/1.tar"})
        assert labels(presigned, None) == [3, 4, 5]
        client.put_object(Bucket="box", Key="a b/0.tar", Body=numbered(7, 1))
        assert labels("s3://box/a b/0.tar") == [7]
        for missing in ("s3://box/gone.tar", "s3://box/gone/*.tar"):
            with pytest.raises(FileNotFoundError, match="s3://box/gone"):
                labels(missing)
    finally:
        moto.stop()


def test_an_azure_signature_is_passed_on_from_a_list_or_a_glob(server):
    server.files["box/a.tar"] = numbered(0, 2)
    server.files["box/list.json"] = json.dumps({"shardlist": [{"url": "a.tar", "nsamples": 2}]}).encode()
    options = {"account_name": "me", "endpoint": server.url, "skip_signature": True}
    for name in ("list.json", "*.tar", ""):
        assert list(bl.Stream.shards(f"az://box/{name}?sig=x", storage_options=options)) == ["az://box/a.tar?sig=x"]


def test_the_environment_sets_the_endpoint_and_the_client(server, monkeypatch):
    server.files["box/a.tar"] = numbered(0, 2)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("AWS_USER_AGENT", "ours")
    options = {"access_key_id": "id", "secret_access_key": "word"}
    assert len(bl.Shards("s3://box/a.tar", storage_options=options)) == 2
    bl.Shards("s3://box/a.tar", storage_options=options | {"client_options": {"user_agent": "mine"}})
    assert server.agents == ["ours", "mine"]


def test_a_key_that_ends_in_a_line_break_is_an_ordinary_error(server):
    options = {"endpoint": server.url, "access_key_id": "name\n", "secret_access_key": "word"}
    with pytest.raises(ValueError, match="line break"):
        bl.Shards("s3://bucket/a.tar", storage_options=options)


def test_a_password_in_a_web_url_is_sent_and_only_for_that_url(server):
    publish(server, 2, 2)
    server.files["list.json"] = json.dumps({"shardlist": [{"url": "s0.tar", "nsamples": 2}]}).encode()
    shards = bl.Shards([server.url.replace("//", "//me:p%2Fw@") + "/list.json", f"{server.url}/s1.tar"], counts=2)
    assert [shards[i]["__url__"] for i in (0, 2)] == [f"{server.url}/s0.tar", f"{server.url}/s1.tar"]
    assert server.logins == ["Basic bWU6cC93", "Basic bWU6cC93", None]
