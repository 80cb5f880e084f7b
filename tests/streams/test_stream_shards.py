import functools
import http.server
import os
import shlex
import threading
from pathlib import Path

import pytest
from streaming import by_async_for, eventually, flat, stream_threads, write_shards
from support import same

import batchline as bl
from batchline import Stream


@pytest.fixture
def paths(tmp_path):
    return write_shards(tmp_path)


def labels(shards, **options):
    return shards.read_tars(**options).decode().to_tuple("cls", "npy")


def test_samples_equal_those_of_shards(paths, tmp_path):
    stream = Stream.shards(tmp_path / "part-{0..3}.tar").read_tars().decode()
    shards = bl.Shards(paths)
    expected = [shards[i] for i in range(24)]
    for found in (list(stream), by_async_for(stream)):
        assert same([dict(sorted(s.items())) for s in found], [dict(sorted(s.items())) for s in expected])


@pytest.mark.parametrize("name", ["sample.tgz", "compressed.tar", "mpdata.tar", "tendata.tar", "testgz.tar"])
def test_samples_equal_webdatasets(name, shared, recwarn):
    webdataset = pytest.importorskip("webdataset")
    path = str(shared / "data" / "webdataset" / name)
    theirs = list(webdataset.WebDataset(path, shardshuffle=False).decode("rgb8"))
    ours = list(Stream.shards(path).read_tars().decode("rgb8"))
    assert len(ours) == len(theirs) > 0
    for one, other in zip(ours, theirs, strict=True):
        assert set(one) == set(other) - {"__local_path__"}
        assert same(one, {field: other[field] for field in one})


def test_damage_is_an_error_or_costs_only_the_rest_of_its_shard(paths, caplog):
    os.truncate(paths[1], 5000)
    for options in ({}, {"num_workers": 2}):
        with pytest.raises(bl.FormatError, match=r"part-1\.tar, offset \d+"):
            list(bl.DataLoader(labels(Stream.shards(paths).split_by_worker()), 4, **options))
    found = [label for label, _ in labels(Stream.shards(paths), on_error="skip")]
    assert found[:7] == list(range(7)) and found[-12:] == list(range(12, 24)) and len(found) < 24
    assert "skipped the rest of a shard" in caplog.text and "part-1.tar" in caplog.text


def test_pickles_need_to_be_allowed(tmp_path):
    with bl.ShardWriter(tmp_path / "p-%d.tar") as writer:
        writer.write({"pkl": {1, 2}})
    samples = Stream.shards(tmp_path).read_tars()
    with pytest.raises(bl.FormatError, match="allow_pickle=True"):
        list(samples.decode())
    assert list(samples.decode(allow_pickle=True).to_tuple("pkl")) == [({1, 2},)]


def test_a_command_is_read_and_its_failure_is_an_error(paths):
    command = f"pipe:cat {shlex.quote(paths[0])}"
    assert len(list(Stream.shards(command).shuffle(2).read_tars())) == 6
    with pytest.raises(OSError, match="status 3"):
        list(Stream.shards(f"{command}; exit 3").read_tars())


def test_only_the_callers_own_commands_run(paths, tmp_path):
    command = f"pipe:touch {shlex.quote(str(tmp_path / 'ran'))}"
    for urls in (Stream([command]), Stream([Path(command)]), Stream.shards(paths).map(lambda url: command)):
        with pytest.raises(ValueError, match=r"given to Stream\.shards"):
            list(urls.read_tars(on_error="skip"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("workers", [None, 0, 1])
def test_leaving_a_pass_ends_its_command(paths, tmp_path, workers):
    pid_file = tmp_path / "pid"
    endless = f"pipe:echo $$ > {shlex.quote(str(pid_file))}; while cat {shlex.quote(paths[0])}; do :; done"
    stream = Stream.shards(endless).read_tars().shuffle(3)
    kept = stream if workers is None else bl.DataLoader(stream, 2, num_workers=workers)
    next(iter(kept))

    def ended():
        try:
            os.kill(int(pid_file.read_text()), 0)
        except ProcessLookupError:
            return True

    eventually(ended)


@pytest.fixture
def server(paths, tmp_path):
    """The shards' folder over HTTP, and the headers of the requests for it."""
    pytest.importorskip("obstore")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requests.append(self.headers)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}", requests
        httpd.shutdown()


def test_shards_over_http_in_the_consumer_and_in_forked_workers(server):
    url, requests = server
    options = {"client_options": {"default_headers": {"x-team": "blue"}}}
    shards = Stream.shards(f"{url}/part-index.json", storage_options=options).shuffle(4)
    once, split = labels(shards), labels(shards.split_by_worker())
    assert sorted(label for label, _ in once) == list(range(24))
    for stream in (once, split):
        loader = bl.DataLoader(stream, 5, num_workers=2, backend="processes")
        assert sorted(flat(loader)) == sorted(flat(by_async_for(loader))) == list(range(24))
    assert {headers["x-team"] for headers in requests} == {"blue"}
    with pytest.raises(FileNotFoundError, match=r"absent\.tar") as caught:
        list(Stream.shards(f"{url}/absent.tar?token=hush").read_tars())
    assert "hush" not in f"{caught.value} {caught.value.__notes__}"


def test_a_field_that_lies_far_from_its_sample_gets_advice_to_repack(tmp_path):
    with bl.ShardWriter(tmp_path / "x-%d.tar") as writer:
        writer.write({"jpg": b""})
    with pytest.raises(bl.FormatError, match="has no field 'cls'") as info:
        list(bl.Stream.shards(tmp_path / "x-0.tar").read_tars().to_tuple("jpg", "cls"))
    assert "--sort=name" in info.value.__notes__[0]


def test_running_out_of_memory_is_not_skipped_as_a_damaged_field(monkeypatch):
    def exhausted(data):
        raise MemoryError

    monkeypatch.setattr("batchline._formats.codecs._codec", lambda *arguments: exhausted)
    with pytest.raises(MemoryError):
        list(bl.Stream([{"npy": b""}]).decode(on_error="skip"))


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_closing_a_loader_ends_a_command_that_gives_nothing(tmp_path, caplog, on_error):
    note, before = tmp_path / "pid", stream_threads()
    stream = bl.Stream.shards([f"pipe:echo $$ >> '{note}'; exec sleep 60"] * 2).read_tars(on_error=on_error)
    with bl.DataLoader(stream, 2, num_workers=1, timeout=0.1) as loader:
        batches = iter(loader)
        with pytest.raises(bl.LoaderTimeout):
            next(batches)
        eventually(lambda: note.exists() and note.read_text())
    eventually(lambda: stream_threads() <= before)
    with pytest.raises(ProcessLookupError):
        os.kill(int(note.read_text()), 0)
    assert not caplog.records


def test_a_dataset_may_keep_one_pass_over_commands_for_many_epochs(tmp_path):
    labels = bl.Stream.shards([f"pipe:cat '{path}'" for path in write_shards(tmp_path)]).read_tars().decode()

    class Continued:
        items = None

        def __iter__(self):
            self.items = self.items or iter(labels)
            return (next(self.items)["cls"] for _ in range(8))

    with bl.DataLoader(Continued(), 8) as loader:
        assert [label for _ in range(3) for batch in loader for label in batch] == list(range(24))
