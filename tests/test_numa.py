import os
from pathlib import Path

import pytest
from datasets_for_tests import Calls

import batchline as bl
from batchline._workers.numa import place, read_topology

UNEVEN = {0: frozenset({0, 1}), 1: frozenset({2, 3, 4, 5}), 3: frozenset({6})}
real = pytest.mark.skipif(not read_topology(), reason="this system shows no NUMA nodes")


@pytest.mark.parametrize(
    ("numa", "expected"),
    [
        (bl.Numa(), [0, 1, 3, 0, 1, 3, 0, 1]),
        (bl.Numa(nodes=[3, 0]), [3, 0, 3]),
        (bl.Numa("fill_first"), [0, 0, 1, 1, 1, 1, 3, 0]),
        (bl.Numa("load_balanced"), [1, 0, 3, 1, 1, 0, 1]),
        (bl.Numa([3, 3, 1]), [3, 3, 1]),
    ],
)
def test_policies(numa, expected):
    assert place(numa, UNEVEN, len(expected)) == [(UNEVEN[node], (node,), False) for node in expected]


def test_interleave_spreads_the_pages():
    assert place(bl.Numa("interleave"), UNEVEN, 2) == [(UNEVEN[node], (0, 1, 3), True) for node in (0, 1)]


def test_the_topology_keeps_within_the_affinity(tmp_path, monkeypatch):
    for node, cores in {0: "0-2,8", 1: "4-7", 2: ""}.items():
        (tmp_path / f"node{node}").mkdir()
        (tmp_path / f"node{node}" / "cpulist").write_text(cores + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 2, 8}, raising=False)
    assert read_topology(tmp_path) == {0: {1, 2, 8}}


def binding(_=None):
    policy = Path("/proc/thread-self/numa_maps").read_text().split()[1]
    return frozenset(os.sched_getaffinity(0)), policy


@real
@pytest.mark.parametrize("backend", ["threads", "processes"])
@pytest.mark.parametrize("policy", ["round_robin", "fill_first", "load_balanced", "interleave", "list"])
def test_workers_are_really_bound_and_the_consumer_is_not(monkeypatch, backend, policy):
    node, cores = min(read_topology().items())
    # A made-up node of one core shows that the cores are bound, even on a machine with a single node.
    monkeypatch.setattr("batchline._workers.numa.read_topology", lambda: {node: frozenset({max(cores)})})
    before = binding()
    numa = bl.Numa([node, node] if policy == "list" else policy, strict=True)
    found = set(bl.DataLoader(Calls(4, binding), None, num_workers=2, backend=backend, numa=numa))
    assert found == {(frozenset({max(cores)}), f"{'interleave' if policy == 'interleave' else 'bind'}:{node}")}
    assert binding() == before


@real
def test_a_binding_that_fails_warns_or_is_an_error(monkeypatch):
    with pytest.warns(RuntimeWarning, match="node 999 has no core"):
        assert len(list(bl.DataLoader([1], num_workers=1, numa=bl.Numa(nodes=[999])))) == 1
    monkeypatch.setattr("batchline._workers.numa.read_topology", lambda: {999: frozenset(os.sched_getaffinity(0))})
    with pytest.raises(bl.WorkerError, match="cannot bind"):
        list(bl.DataLoader([1], num_workers=1, numa=bl.Numa(strict=True)))


@pytest.mark.parametrize(
    "arguments", [{"policy": "best"}, {"policy": []}, {"nodes": [-1]}, {"policy": [0], "nodes": [0]}]
)
def test_bad_settings_are_refused(arguments):
    with pytest.raises(ValueError, match=r"policy|nodes"):
        bl.Numa(**arguments)
