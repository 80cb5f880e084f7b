"""Binding workers to NUMA nodes."""

import os
import sys
import warnings
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import NamedTuple

from batchline._errors import WorkerError, choice, integer

Topology = Mapping[int, frozenset[int]]


@dataclass(frozen=True)
class Numa:
    """How workers are bound to NUMA nodes.

    Args:
        policy: `"round_robin"` takes the nodes in turn. `"fill_first"` uses all of one node's cores before the next.
            `"load_balanced"` gives each node workers in proportion to its cores. `"interleave"` takes the nodes in
            turn, and spreads each worker's memory over all of them. A list names the node of each worker.
        nodes: The nodes to use. By default, all.
        strict: Raise an error if a binding fails, in place of a warning.
    """

    policy: str | Sequence[int] = "round_robin"
    nodes: Sequence[int] | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.policy, str):
            choice("policy", self.policy, "round_robin", "fill_first", "interleave", "load_balanced")
        else:
            object.__setattr__(self, "policy", _nodes("policy", self.policy))
            if self.nodes is not None:
                raise ValueError("a policy that lists a node for each worker cannot go with nodes=")
        if self.nodes is not None:
            object.__setattr__(self, "nodes", tuple(dict.fromkeys(_nodes("nodes", self.nodes))))


def _nodes(name: str, values: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(values, Sized) or not len(values):
        raise ValueError(f"{name} must list at least one node, not {values!r}")
    return tuple(integer(f"a node in {name}", value) for value in values)


class Binding(NamedTuple):
    cores: frozenset[int]
    nodes: tuple[int, ...]
    interleave: bool = False

    def apply(self) -> None:
        """Bind the calling thread, and the threads that it starts."""
        from batchline._native.process import bind_memory

        os.sched_setaffinity(0, self.cores)
        bind_memory(self.nodes, self.interleave)


def read_topology(root: str = "/sys/devices/system/node") -> Topology:
    """Each node's cores, of those that this process may use."""
    from pathlib import Path

    allowed = os.sched_getaffinity(0) if sys.platform == "linux" else set()
    found = {}
    for folder in Path(root).glob("node[0-9]*"):
        spans = [part.partition("-") for part in (folder / "cpulist").read_text().strip().split(",") if part]
        cores = frozenset(core for a, _, b in spans for core in range(int(a), int(b or a) + 1) if core in allowed)
        if cores:
            found[int(folder.name[4:])] = cores
    return found


def place(numa: Numa, topology: Topology, count: int) -> list[Binding]:
    """A binding for each of `count` workers."""
    listed = not isinstance(numa.policy, str)
    nodes: list[int] = list(numa.policy if listed else numa.nodes or sorted(topology))  # type: ignore[arg-type]
    if not topology:
        raise OSError("this system shows no NUMA nodes")
    if missing := [node for node in nodes if node not in topology]:
        raise OSError(
            f"node {missing[0]} has no core that this process may use; the nodes that have: {sorted(topology)}"
        )
    if listed and len(nodes) != count:
        raise ValueError(f"the NUMA policy lists {len(nodes)} nodes, but there are {count} workers")
    if numa.policy == "fill_first":
        turns = [node for node in nodes for _ in topology[node]]
    elif numa.policy == "load_balanced":
        turns = []
        for _ in range(count):
            turns.append(min(nodes, key=lambda node: (turns.count(node) / len(topology[node]), -len(topology[node]))))
    else:
        turns = nodes
    chosen = [turns[worker % len(turns)] for worker in range(count)]
    if numa.policy == "interleave":
        return [Binding(topology[node], tuple(nodes), True) for node in chosen]
    return [Binding(topology[node], (node,)) for node in chosen]


def bindings(numa: Numa | None, count: int) -> Sequence[Binding | None]:
    """Where each worker goes on this machine. Each binding is tried here, where the user sees it fail."""
    if numa is None:
        return [None] * count
    from concurrent.futures import ThreadPoolExecutor

    try:
        placed = place(numa, read_topology(), count)
        with ThreadPoolExecutor(1) as trial:  # a thread of its own leaves the consumer's binding alone
            list(trial.map(Binding.apply, set(placed)))
    except OSError as error:
        if numa.strict:
            raise WorkerError(f"cannot bind the workers to NUMA nodes: {error}") from error
        warnings.warn(f"the workers are not bound to NUMA nodes: {error}", RuntimeWarning, stacklevel=2)
        return [None] * count
    return placed
