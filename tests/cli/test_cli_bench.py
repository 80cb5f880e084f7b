import numpy as np
import pytest
from commanding import encoded, fails, photo_samples, run, write_files, write_shards

from batchline._cli.bench import choose
from batchline._cli.timing import Measurement

QUICK = ("--seconds", 0.001, "--json")
MINE = """
import time, numpy as np, batchline as bl
calls = set()
def slow(value):
    time.sleep(0.05)
    return value
class Slow:
    def __len__(self): return 9
    def __getitem__(self, i): return slow(i)
quick = list(range(9))
ragged = [np.zeros(n) for n in range(1, 9)]
pad = bl.Pad()
def noting(name):
    return lambda value: calls.add(name) or value
def ours():
    return bl.DataLoader(quick, 3, transform=noting("transform"), collate_fn=noting("collate"))
def torchs():
    import torch
    return torch.utils.data.DataLoader(quick, 4, shuffle=True, collate_fn=noting("torch"))
bucketed = bl.DataLoader(ragged, batch_sampler=bl.BucketSampler(range(1, 9), 2), collate_fn=pad)
forgiving = bl.DataLoader(quick, 3, transform=lambda i: 1 / i, on_error="skip")
single = bl.DataLoader(ragged, None)
crowded = bl.DataLoader(Slow(), 1, num_workers=8, backend="threads")
mapped = bl.DataLoader(bl.Stream(quick).map(slow), 1)
def torch_stream():
    import torch
    class Items(torch.utils.data.IterableDataset):
        def __iter__(self): return iter(quick)
    return torch.utils.data.DataLoader(Items(), 2, num_workers=1)
streamed = bl.DataLoader(bl.Stream(quick), 2, transform=float)
"""


@pytest.fixture(autouse=True)
def mine(here):
    (here / "mine.py").write_text(MINE)


def test_each_worker_count_and_backend_is_run():
    write_shards("s-%d.tar", photo_samples(20))
    found = run("bench", "s-index.json", "-j", "0,1,2", "-b", 4, "--crop", 16, *QUICK).json
    settings = [(each["workers"], each["backend"]) for each in found["runs"]]
    assert settings == [(0, None), (1, "threads"), (1, "processes"), (2, "threads"), (2, "processes")]
    assert (found["use"]["num_workers"], found["use"].get("backend")) in settings
    assert list(found["seconds_per_sample"]) == ["read", "transform", "collate", "hand_over"]
    assert [stage for stage, spent in found["seconds_per_sample"].items() if not spent] == ["collate"]  # in the crop
    assert "RandomResizedCrop(16" in found["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "stage"),
    [
        ("mine:Slow", "read"),
        ("mine:quick --transform mine:slow", "transform"),
        ("mine:quick --collate mine:slow", "collate"),
    ],
)
def test_a_wait_is_charged_to_its_stage(arguments, stage):
    found = run("bench", *arguments.split(), "-b", 1, "-j", 0, *QUICK).json
    assert found["seconds_per_sample"][stage] >= 0.05
    assert found["runs"][0]["samples_per_second"] <= 20


def test_the_fewest_workers_that_are_about_as_fast_are_chosen():
    runs = [
        Measurement(0, None, 50, 0),
        Measurement(2, "threads", 98, 0),
        Measurement(2, "processes", 96, 0),
        Measurement(4, "threads", 100, 0),
    ]
    assert choose(runs, "processes") is runs[2]
    assert choose(runs, "threads") is runs[1]


def test_the_advice_is_never_slower_than_the_users_own_settings():
    runs = [Measurement(2, "threads", 98, 0), Measurement(4, "threads", 99, 0, True), Measurement(8, "threads", 100, 0)]
    assert choose(runs, "threads") is runs[1]


def test_a_loaders_own_workers_are_timed_too():
    def timed(*arguments):
        return [
            (each["workers"], each["backend"], each["own"]) for each in run("bench", *arguments, *QUICK).json["runs"]
        ]

    assert timed("mine:crowded", "-j", 0) == [(0, None, False), (8, "threads", True)]
    assert timed("mine:torch_stream", "-j", 2) == [(2, "processes", False), (1, "processes", True)]


def test_a_stream_gets_the_advice_for_streams():
    out = run("bench", "mine:mapped", "-j", 0, "--seconds", 0.001).out
    assert "map(slow)" in out and "concurrency=" in out
    assert "__get" not in out


def test_samples_that_wait_are_timed_with_more_workers_than_cores(monkeypatch):
    monkeypatch.setattr("batchline._cli.bench.share_of_cores", lambda: 1)
    found = run("bench", "mine:Slow", "-b", 1, "--backend", "threads", *QUICK).json
    assert max(each["workers"] for each in found["runs"]) >= 8


def test_a_damaged_image_is_named(here):
    write_files(here / "in", {"a/good.jpg": encoded(), "a/broken.jpg": encoded()[:99]})
    assert "broken.jpg" in fails("bench", "in", "-j", 0, *QUICK)
    assert "broken.jpg" in run("show", "in", "--out", "sheet.png").err


def test_a_loader_brings_its_own_settings():
    assert run("bench", "mine:ours", "-j", 0, *QUICK).json["batch_size"] == 3
    assert run("bench", "mine:torchs", "-j", 0, *QUICK).json["batch_size"] == 4
    assert __import__("mine").calls == {"transform", "collate", "torch"}
    for name in ("bucketed", "forgiving", "single", "streamed"):
        assert len(run("bench", f"mine:{name}", "-j", "0,1", *QUICK).json["runs"]) == 3
    assert "batch_sampler" in fails("bench", "mine:bucketed", "-b", 2, status=2)


def test_samples_that_do_not_stack_are_timed_as_lists():
    assert "left as lists" in run("bench", "mine:ragged", "-j", 0, *QUICK).json["notes"][0]
    assert not run("bench", "mine:ragged", "--collate", "batchline:Pad", "-j", 0, *QUICK).json["notes"]


def test_the_report_ends_with_the_settings():
    np.save("x.npy", np.zeros((100, 4)))
    out = run("bench", "x.npy", "-j", 2, "--backend", "threads", "--seconds", 0.001).out
    assert out.endswith("Use: num_workers=2, backend='threads', persistent_workers=True\n")
    assert "reading includes collation" in out


def test_a_loaders_batch_transform_is_timed(here):
    (here / "mine.py").write_text("""
import time, numpy as np, batchline as bl
loader = bl.DataLoader(np.zeros((8, 2)), 4, batch_transform=lambda batch: time.sleep(0.02) or batch)
""")
    found = run("bench", "mine:loader", "-j", 0, "--seconds", 0.001, "--json").json
    assert found["seconds_per_sample"]["transform"] >= 0.005 and found["runs"][0]["samples_per_second"] <= 200
