"""Helpers that the tests share."""

import dataclasses
import json
import subprocess
import sys
import textwrap
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import batchline as bl


def same(a, b):
    """Whether two batches are equal in structure, types and bytes."""
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray):
        equal = a.tolist() == b.tolist() if a.dtype.hasobject else a.tobytes() == b.tobytes()
        return a.dtype == b.dtype and a.shape == b.shape and equal
    if type(a).__name__ == "Tensor":
        import torch

        raw = [t.detach().cpu().contiguous().view(-1).view(torch.uint8) for t in (a, b)]
        return a.dtype == b.dtype and a.shape == b.shape and torch.equal(*raw)
    if isinstance(a, Mapping):
        return list(a) == list(b) and all(same(a[key], b[key]) for key in a)
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(same, a, b))
    if dataclasses.is_dataclass(a):
        return same(vars(a), vars(b))
    return bool(a == b or (a != a and b != b))


def through_json(state):
    return json.loads(json.dumps(state))


def check_promises(dataset, **arguments):
    """Check the same batches for any worker count, exactly once over ranks, and a resume at every step.

    Returns the batches of two epochs.
    """
    arguments.setdefault("seed", 7)

    def make(**changes):
        return bl.DataLoader(dataset, **{**arguments, **changes})

    loader = make()
    epochs, states, indices = [], [], []
    for _ in range(2):
        epochs.append([])
        for batch in loader:
            epochs[-1].append(batch)
            states.append(through_json(loader.state_dict()))
            indices.append(list(loader.indices()))
    assert epochs[0], "the dataset gave no batch"

    for changes in (
        {"num_workers": 1, "prefetch_factor": 1},
        {"num_workers": 3, "persistent_workers": True},
        {"num_workers": 2, "backend": arguments.get("backend", "processes")},
    ):
        with make(**changes) as other:
            assert same([list(other), list(other)], epochs), changes

    everything = epochs[0] + epochs[1]
    for done, state in enumerate(states, 1):
        resumed = make(seed=None)
        resumed.load_state_dict(state)
        rest = [batch for _ in range(resumed.epoch, 2) for batch in resumed]
        assert same(rest, everything[done:]), f"resumed after {done} batches"

    if len(loader) == len(epochs[0]):
        assert same(loader.batch(len(loader) - 1, 0), epochs[0][-1])
        start = {**states[0], "position": 0}
        for world_size in (2, 3):
            seen = []
            for rank in range(world_size):
                part = make(
                    rank=rank, world_size=world_size, even_steps=bool(arguments.get("pad_last")), drop_last=False
                )
                part.load_state_dict(start)
                seen += [index for _ in part for index in part.indices()]
            if not arguments.get("drop_last"):
                assert sorted(seen) == sorted(index for batch in indices[: len(epochs[0])] for index in batch)
            with warnings.catch_warnings(action="ignore"):
                assert len({len(list(make(rank=r, world_size=world_size))) for r in range(world_size)}) == 1
    return epochs


def run_script(code, timeout=120, check=True, **options):
    """Run Python source in a child process, and return the `CompletedProcess` with its output as text."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert not check or result.returncode == 0, result.stderr
    return result


def manual_block(page, start):
    """The block of code in a page of the manual that starts so."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    return text[text.index(f"```python\n{start}") :].removeprefix("```python\n").partition("```")[0]
