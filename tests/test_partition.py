"""Ranks and resuming, exhaustively on small cases."""

import itertools
import warnings

import numpy as np
import pytest
from support import through_json

import batchline as bl
from batchline._order.partition import RankPartition

PAIRS = list(itertools.product(range(1, 6), repeat=2))


def steps_from(start, total, size, ranks, **options):
    """For each step: every rank's positions, and the position after it."""
    partitions = [RankPartition(size, rank, ranks, **options) for rank in range(ranks)]
    steps = []
    while partitions[0].runs(start, total):
        steps.append(
            (
                [list(partition.share(start, total)) for partition in partitions],
                start := partitions[0].after(start, total),
            )
        )
    return steps


@pytest.mark.parametrize(("size", "ranks"), PAIRS)
def test_from_any_position_the_rest_is_dealt_once_in_even_steps(size, ranks):
    for total in range(41):
        for start in range(total + 1):
            steps = steps_from(start, total, size, ranks)
            seen = [p for shares, _ in steps for share in shares for p in share]
            assert set(seen) == set(range(start, total))
            assert all(1 <= len(share) <= size for shares, _ in steps for share in shares)
            left = total - start
            unavoidable = -left % ranks if size == 1 or left < ranks else 0
            assert len(seen) == left + unavoidable
            for number, (shares, _) in enumerate(steps[:-2]):
                first = start + number * size * ranks
                assert shares == [list(range(first + r, first + size * ranks, ranks)) for r in range(ranks)]


@pytest.mark.parametrize(("size", "ranks"), PAIRS)
def test_uneven_steps_never_repeat_and_drop_last_keeps_whole_runs(size, ranks):
    for total in range(41):
        steps = steps_from(0, total, size, ranks, even_steps=False)
        assert sorted(p for shares, _ in steps for share in shares for p in share) == list(range(total))
        for rank in range(ranks):
            assert RankPartition(size, rank, ranks, even_steps=False).steps(total) == sum(
                bool(s[rank]) for s, _ in steps
            )
        steps = steps_from(0, total, size, ranks, drop_last=True)
        assert len(steps) == total // (size * ranks) and all(len(s) == size for shares, _ in steps for s in shares)
        assert not steps or steps[-1][1] == total


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"even_steps": False}])
def test_steps_and_positions_convert_both_ways(options):
    for (size, ranks), total in itertools.product(PAIRS, range(41)):
        partition = RankPartition(size, 0, ranks, **options)
        ends = [0] + [end for _, end in steps_from(0, total, size, ranks, **options)]
        assert partition.steps(total) == len(ends) - 1
        assert [partition.start_of(step, total) for step in range(len(ends))] == ends
        for position in ends if partition.drop_last else range(total + 1):
            assert partition.step_at(position, total) == sum(end <= position for end in ends[1:])


@pytest.mark.parametrize("total", range(41))
def test_loaders_stopped_at_every_step_resume_under_every_other_pair(total):
    data = np.arange(total)
    order = [int(x) for x in bl.DataLoader(data, None, True, seed=total)]
    teams = {
        (size, ranks): [bl.DataLoader(data, size, True, seed=total, rank=r, world_size=ranks) for r in range(ranks)]
        for size, ranks in PAIRS
    }
    warnings.simplefilter("ignore", UserWarning)
    states = {}
    for team in teams.values():
        seen = set()
        for batches in zip(*team, strict=True):
            seen.update(np.concatenate(batches).tolist())
            state = through_json(team[0].state_dict())
            assert all(loader.state_dict() == state for loader in team)
            assert seen == set(order[: state["position"]])
            assert states.setdefault(state["position"], state) == state
        assert len(seen) == total
    assert len(states) == total
    for (position, state), ((size, ranks), team) in itertools.product(states.items(), teams.items()):
        for loader in team:
            loader.load_state_dict(state)
        found = [[batch.tolist() for batch in batches] for batches in zip(*team, strict=True)]
        expected = steps_from(position, total, size, ranks)
        assert found == [[[order[p] for p in share] for share in shares] for shares, _ in expected]


def test_repeating_positions_warns():
    with pytest.warns(UserWarning, match="repeats 1 of its positions"):
        assert [int(b[0]) for b in bl.DataLoader(np.arange(5), 1, rank=2, world_size=3)] == [2, 3]
