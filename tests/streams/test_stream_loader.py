"""Streams that the consumer's process reads."""

import copy
import itertools
import random
import sqlite3
import threading
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from streaming import Awaited, Counting, Drawing, Resetting, Restarting, flat
from support import same, through_json

import batchline as bl
from batchline import Stream
from batchline._transforms.protocol import BatchTransform


def noisy(sample):
    return sample, random.random(), bl.rng().random()


WORKERS = [
    {},
    {"num_workers": 1, "prefetch_factor": 1},
    {"num_workers": 3, "persistent_workers": True},
    {"timeout": 60},
]
STREAMS = {
    "iterable": lambda: Drawing(11),
    "async": lambda: Awaited(range(11)),
    "stages": lambda: Stream(Drawing(8)).shuffle(4).map(noisy).with_epoch(11),
    "ours": lambda: Stream(range(11)).shuffle(5),
    "resetting": lambda: Resetting(11),
    "restarting": lambda: Restarting(12),
}


@pytest.mark.parametrize("make", STREAMS.values(), ids=STREAMS)
def test_the_same_batches_for_any_workers_and_after_any_resume(make):
    def loader(**changes):
        return bl.DataLoader(make(), 3, **{"seed": 5, "transform": noisy, **changes})

    def record(loader):
        batches, states = [], []
        with loader:
            for _ in range(2):
                for batch in loader:
                    batches.append(batch)
                    states.append((len(batches), through_json(loader.state_dict())))
                states.append((len(batches), through_json(loader.state_dict())))
        return batches, states

    batches, states = record(loader())
    assert len(batches) == 8 and not same(batches[:4], batches[4:])
    for workers in WORKERS[1:]:
        assert same(record(loader(**workers)), (batches, states)), workers
    for done, state in states:
        resumed = loader(seed=None)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert same([batch for _ in range(resumed.epoch, 2) for batch in resumed], batches[done:]), state


@given(st.integers(0, 40), st.integers(1, 5), st.integers(1, 4), st.booleans(), st.booleans())
def test_a_stream_is_dealt_to_ranks_as_a_list_is(n, size, world_size, drop_last, even_steps):
    for rank in range(world_size):
        found = []
        for data in (list(range(n)), iter(range(n)), Stream(range(n))):
            loader = bl.DataLoader(
                data,
                size,
                seed=1,
                transform=lambda x: (x, bl.rng().random()),
                backend="threads",
                rank=rank,
                world_size=world_size,
                drop_last=drop_last,
                even_steps=even_steps,
            )
            with warnings.catch_warnings(record=True, action="always") as warned:
                found.append(([(batch, loader.step) for batch in loader], len(warned)))
        assert same(*found[1:]) and len(loader) == len(found[0][0])
        assert same([batch for batch, _ in found[0][0]], [batch for batch, _ in found[1][0]])
        assert [step for _, step in found[1][0]] == list(range(1, len(loader) + 1))
        assert found[0][1] == found[1][1]


@pytest.mark.parametrize("kind", [Drawing, Resetting])
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_state_is_equal_on_all_ranks_and_loads_on_any_number(kind, steps):
    seen, states = [], []
    for rank in range(3):  # the second step lends to the third
        loader = bl.DataLoader(kind(13), 2, rank=rank, world_size=3)
        seen += flat(itertools.islice(loader, steps))
        states.append(through_json(loader.state_dict()))
    assert states[0] == states[1] == states[2]
    for rank in range(2):
        loader = bl.DataLoader(kind(13), 5, rank=rank, world_size=2, num_workers=rank)
        loader.load_state_dict(states[0])
        seen += flat(loader)
    assert sorted(seen) == list(range(13))


def test_replay_runs_no_transform_and_an_own_state_needs_no_replay():
    for kind, reads in ((Resetting, 4), (lambda n: Stream(Resetting(n)), 4), (lambda n: iter(Resetting(n)), None)):
        loader = bl.DataLoader(kind(10), 3)
        list(itertools.islice(loader, 2))
        state, transformed = loader.state_dict(), []
        assert state.get("extra") == (reads and {"at": 6})
        resumed = bl.DataLoader(kind(10), 3, transform=lambda s: transformed.append(s[0]) or s)  # noqa: B023
        resumed.load_state_dict(state)
        assert flat(resumed) == transformed == [6, 7, 8, 9]
    resumed = bl.DataLoader(source := Resetting(10), 3)
    resumed.load_state_dict({**state, "extra": {"at": 6}})
    assert flat(resumed) == [6, 7, 8, 9] and source.reads == 4


def test_a_state_that_does_not_fit_is_refused():
    loader = bl.DataLoader(Stream(Counting(9)).shuffle(4), 3)
    list(itertools.islice(loader, 2))
    state = loader.state_dict()
    for other in (Stream(Counting(9)).shuffle(5), Counting(9), list(range(9))):
        with pytest.raises(bl.StateError, match=r"shuffle\(4"):
            bl.DataLoader(other, 3).load_state_dict(state)
    with pytest.raises(bl.StateError, match="no state of its own"):
        loader.load_state_dict({**state, "extra": 1})
    shorter = bl.DataLoader(Stream(Counting(5)).shuffle(4).map(abs), 3)
    shorter.load_state_dict(state)
    with pytest.raises(bl.StateError, match="position 6, but the stream ends after 5"):
        list(shorter)


def test_the_consumers_generators_are_not_disturbed():
    random.seed(3)
    np.random.seed(3)
    expected = [(random.random(), np.random.rand()) for _ in range(4)]
    for workers in WORKERS:
        random.seed(3)
        np.random.seed(3)
        with bl.DataLoader(Drawing(8), 2, transform=noisy, **workers) as loader:
            assert [(random.random(), np.random.rand()) for _ in loader] == expected


def add_one_in_place(sample):
    sample["x"] += 1
    return sample


def arrays(n):
    return ({"x": np.array([i])} for i in range(n))


@pytest.mark.parametrize("workers", [*WORKERS, {"num_workers": 2, "backend": "threads"}], ids=str)
def test_a_peek_loses_nothing_and_transforms_nothing_twice(workers):
    with bl.DataLoader(arrays(20), 2, transform=add_one_in_place, **workers) as loader:
        for _ in range(2):
            assert flat([next(iter(loader))["x"]]) == [1, 2]
            loader.set_epoch(0)
        assert flat(batch["x"] for batch in loader) == list(range(1, 21))
        with pytest.raises(bl.EmptyError, match="already been read"):
            list(loader)


@pytest.mark.parametrize("kind", [Drawing, Resetting, Restarting])
def test_a_peek_at_a_stream_that_restarts_changes_nothing(kind):
    loader = bl.DataLoader(kind(20), 2, seed=0, num_workers=2)
    next(iter(loader))
    assert same(list(loader), list(bl.DataLoader(kind(20), 2, seed=0)))


def test_a_stream_with_a_state_is_rewound_only_where_a_peek_cannot_be_continued():
    loader = bl.DataLoader(source := Resetting(6), 2)
    next(iter(loader))
    assert flat(loader) == list(range(6)) and source.reads == 6
    for move in (loader.close, lambda: loader.set_epoch(9)):
        loader.set_epoch(0)
        next(iter(loader))
        move()
        assert flat(loader) == list(range(6))


def test_an_iterator_that_was_left_midway_is_not_continued_with_a_gap():
    loader = bl.DataLoader(iter(range(50)), 2, num_workers=2)
    list(itertools.islice(loader, 3))
    with pytest.raises(bl.EmptyError, match="already been read"):
        list(loader)


class FailsWhenPlanned(BatchTransform):
    def __call__(self, sample):
        return sample["x"]

    def _plan(self, sample):
        return sample

    def _run(self, plans):
        raise RuntimeError("not this way")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_that_is_assembled_twice_is_transformed_once(workers):
    loader = bl.DataLoader(arrays(6), 3, transform=[add_one_in_place, FailsWhenPlanned()], num_workers=workers)
    assert flat(loader) == list(range(1, 7))


def test_ctrl_c_in_a_transform_loses_nothing():
    interrupts = [KeyboardInterrupt]

    def transform(sample):
        if add_one_in_place(sample)["x"] == 5 and interrupts:
            raise interrupts.pop()
        return sample["x"]

    batches = iter(bl.DataLoader(arrays(9), 3, transform=transform))
    first = next(batches)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert flat([first, *batches]) == list(range(1, 10))


@pytest.mark.parametrize("slow", ["stream", "transform"])
def test_a_timeout_loses_nothing(slow):
    stuck, go_on = threading.Event(), threading.Event()

    def held(x):
        if x == 5:
            stuck.set()
            assert go_on.wait(20)
        return x

    source, transform = (map(held, range(12)), None) if slow == "stream" else (iter(range(12)), held)
    batches, seen = iter(bl.DataLoader(source, 2, transform=transform, timeout=0.1, backend="threads")), []
    while True:  # on a busy machine, other waits may time out too
        try:
            seen.extend(batches)
            break
        except bl.LoaderTimeout as error:
            if stuck.is_set() and ("the stream has not" if slow == "stream" else "position 5 of") in str(error):
                go_on.set()
    assert go_on.is_set() and flat(seen) == list(range(12))


def failing(n):
    yield from range(n)
    raise OSError("the line went dead")


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_streams_error_comes_at_its_turn_and_is_never_the_end(workers):
    batches, seen = iter(bl.DataLoader(failing(7), 2, on_error="skip", **workers)), []
    with pytest.raises(OSError, match="went dead"):
        seen.extend(batches)
    assert flat(seen) == list(range(6))
    for _ in range(2):
        with pytest.raises(bl.Error, match="cannot go on after its OSError"):
            next(batches)


def test_a_stream_that_restarts_goes_on_after_its_error():
    class Flaky:
        tries = 0

        def __iter__(self):
            self.tries += 1
            return failing(5) if self.tries == 1 else iter(range(9))

    batches, seen = iter(bl.DataLoader(Flaky(), 2)), []
    with pytest.raises(OSError, match="went dead"):
        seen.extend(batches)
    assert flat([*seen, *batches]) == list(range(9))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_transforms_error_is_named_or_skipped(workers):
    def transform(sample):
        if sample["x"] in (0, 1):
            raise bl.Skip
        return 12 // (sample["x"] - 3)

    samples = Stream([{"__key__": f"k{i}", "x": i} for i in range(6)])
    with pytest.raises(ZeroDivisionError) as caught:
        list(bl.DataLoader(samples, 2, transform=transform, num_workers=workers))
    assert "position 3 of the stream (sample 'k3')" in caught.value.__notes__[0]
    loader = bl.DataLoader(samples, 2, transform=transform, num_workers=workers, on_error="skip")
    assert [batch.tolist() for batch in loader] == [[-12], [12, 6]]
    assert loader.stats().errors == 1


def test_only_a_window_of_samples_is_held():
    alive = set()

    class Sample:
        def __init__(self):
            alive.add(id(self))

        def __del__(self):
            alive.discard(id(self))

    loader = bl.DataLoader((Sample() for _ in range(400)), 4, collate_fn=list, num_workers=2)
    assert max(len(alive) for _ in loader) <= 32


def test_a_source_stays_on_the_consumers_thread():
    with sqlite3.connect(":memory:") as database:
        rows = database.execute("values (1), (2), (3)")
        assert flat(bl.DataLoader(rows, 2, num_workers=2)) == [1, 2, 3]
    database.close()


def test_a_generator_works_with_spawned_workers():
    loader = bl.DataLoader(iter(Counting(5)), 2, transform=lambda x: -x, num_workers=1, multiprocessing_context="spawn")
    assert flat(loader) == [0, -1, -2, -3, -4]


def test_a_source_is_told_its_epoch_and_seed():
    class Hooked:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def seed(self, n):
            self.n = n

        def __iter__(self):
            yield self.epoch, bl.epoch(), self.n

    loader = bl.DataLoader(Stream(Hooked()).map(tuple), None, seed=0)
    loader.set_epoch(4)
    (first,), (second,) = loader, loader
    assert (first[:2], second[:2]) == ((4, 4), (5, 5)) and first[2] != second[2]


@pytest.mark.parametrize("hook", ["seed", "set_epoch"])
def test_an_iterator_with_a_hook_serves_many_epochs(hook):
    class Endless:
        def __iter__(self):
            return self

        def __next__(self):
            return self.generator.random()

    setattr(Endless, hook, lambda self, n: setattr(self, "generator", random.Random(n)))
    loader = bl.DataLoader(Stream(Endless()).with_epoch(4), 2, seed=0)
    epochs = [flat(loader), flat(loader)]
    loader.set_epoch(1)
    assert len(set(epochs[0] + epochs[1])) == 8 and flat(loader) == epochs[1]


def test_two_passes_run_side_by_side_and_a_loader_can_be_copied():
    loader = bl.DataLoader(Counting(8), 2, num_workers=1)
    one, two = iter(loader), iter(loader)
    assert [(a.tolist(), b.tolist()) for a, b in zip(one, two, strict=True)][-1] == ([6, 7], [6, 7])
    assert flat(copy.deepcopy(loader)) == list(range(8))


def test_with_epoch_gives_each_rank_its_count_and_the_loader_a_length():
    loaders = [bl.DataLoader(Stream(Counting(99)).with_epoch(5), 2, rank=rank, world_size=2) for rank in range(2)]
    assert [flat(loader) for loader in loaders] == [[0, 2, 4, 6, 8], [1, 3, 5, 7, 9]]
    assert (len(loaders[0]), loaders[0].num_samples) == (3, 10)


def test_ranks_that_split_a_stream_agree_on_it_whatever_they_draw_later():
    class Shuffled:
        def __iter__(self):
            for start in range(0, 600, 10):
                yield from random.sample(range(start, start + 10), 10)

    stream = Stream(Shuffled()).split_by_node().map(lambda x: (x, random.random(), [random.random() for _ in range(x)]))
    ranks = [list(bl.DataLoader(stream.map(lambda s: s[:2]), None, rank=rank, world_size=2)) for rank in range(2)]
    assert sorted(x for x, _ in ranks[0] + ranks[1]) == list(range(600))
    assert len({draw for _, draw in ranks[0] + ranks[1]}) == 600


def test_a_presplit_stream_is_not_dealt_and_resumes_only_on_as_many_ranks():
    loaders = [bl.DataLoader(Drawing(4), 2, transform=noisy, rank=r, world_size=2, presplit=True) for r in range(2)]
    first, second = (next(iter(loader)) for loader in loaders)
    assert first[0][0].tolist() == second[0][0].tolist() == [0, 1]
    assert not set(flat([*first[0][1:], *first[1:]])) & set(flat([*second[0][1:], *second[1:]]))
    with pytest.raises(bl.StateError, match="presplit"):
        bl.DataLoader(Drawing(4), 2, rank=0, world_size=3, presplit=True).load_state_dict(loaders[0].state_dict())


def test_a_stream_inside_another_iterable_follows_the_loader():
    class Wrapper:
        def __iter__(self):
            return iter(Stream(range(20)).shuffle(20).split_by_node())

    parts = [flat(bl.DataLoader(Wrapper(), 4, seed=3, rank=r, world_size=2, presplit=True)) for r in range(2)]
    assert sorted(parts[0] + parts[1]) == list(range(20))
    with pytest.raises(ValueError, match="presplit=True"):
        list(bl.DataLoader(Wrapper(), 4, rank=0, world_size=2))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: bl.DataLoader(Counting(3), shuffle=True), r"\.shuffle\(buffer\)"),
        (lambda: bl.DataLoader(Counting(3), sampler=[0]), "needs indices"),
        (lambda: bl.DataLoader(Counting(3), on_error="replace"), "only 'skip'"),
        (lambda: bl.DataLoader(arrays), "call it"),
        (lambda: bl.DataLoader(Stream([1]).split_by_node(), presplit=False), "presplit=False"),
        (lambda: bl.DataLoader(Counting(3)).batch(0), "no indices"),
        (lambda: len(bl.DataLoader(Stream([1]).select(bool))), "with_epoch"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use()
