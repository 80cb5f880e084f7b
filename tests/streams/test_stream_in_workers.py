"""Streams that split themselves, and so run in every worker."""

import itertools
import os
import random
import signal

import pytest
from streaming import Awaited, Counting, Resetting, by_async_for, flat
from support import same, through_json

import batchline as bl
from batchline import Stream


def noisy(sample):
    return sample, random.random(), bl.rng().random()


@pytest.fixture(scope="module")
def torch_streams():
    data = pytest.importorskip("torch.utils.data")

    def share(n):
        info = data.get_worker_info()
        # The first worker's share is the shortest.
        return range(n) if info is None else [i for i in range(n) if i.bit_length() % info.num_workers == info.id]

    class Plain(Counting, data.IterableDataset):
        def __iter__(self):
            return ((i, random.random()) for i in share(self.n))

        def __len__(self):
            return self.n

    class Stateful(Resetting, data.IterableDataset):
        def mine(self):
            return share(self.n)

    return {"plain": Plain, "stateful": Stateful}


def test_batches_alternate_between_the_workers():
    stream = Stream(range(11)).split_by_worker()
    expected = [[0, 3], [1, 4], [2, 5], [6, 9], [7, 10], [8]]
    for options in ({}, {"backend": "threads", "prefetch_factor": 1}, {"persistent_workers": True}):
        with bl.DataLoader(stream, 2, num_workers=3, **options) as loader:
            assert (
                [batch.tolist() for batch in loader] == [batch.tolist() for batch in by_async_for(loader)] == expected
            )
            assert len(loader) == 6
    assert flat(bl.DataLoader(stream, 2)) == list(range(11))


@pytest.mark.parametrize("source", [Counting(6), Awaited(range(6))])
def test_the_stages_run_in_the_workers(source):
    stream = Stream(source).split_by_worker().map(lambda x: (x, os.getpid(), bl.worker_info().id))
    found = list(bl.DataLoader(stream, None, num_workers=2))
    assert [(x, worker) for x, _, worker in found] == [(x, x % 2) for x in range(6)]
    assert len({pid for _, pid, _ in found} - {os.getpid()}) == 2


def test_a_one_shot_iterator_is_read_once_whatever_its_stages(tmp_path):
    (tmp_path / "lines").write_text("".join(f"{i}\n" for i in range(5000)))
    with open(tmp_path / "lines") as file:
        assert flat(bl.DataLoader(Stream(file).split_by_worker().map(int), 500, num_workers=2)) == list(range(5000))


@pytest.mark.parametrize("by_node", [False, True])
def test_ranks_and_workers_share_the_items_and_no_random_numbers(by_node):
    stream = Stream(range(48)).shuffle(48)
    stream = (stream.split_by_node() if by_node else stream).split_by_worker().shuffle(5).map(noisy)
    loaders = [bl.DataLoader(stream, 5, transform=noisy, num_workers=2, rank=r, world_size=2) for r in range(2)]
    ranks = [list(loader) for loader in loaders]
    assert len(ranks[0]) == len(ranks[1]) == len(loaders[0])
    batches = ranks[0] + ranks[1]
    assert sorted(flat(batch[0] for batch in batches)) == list(range(48))
    assert len(set(flat(draws for batch in batches for draws in (*batch[0][1:], *batch[1:])))) == 4 * 48


def test_with_epoch_evens_out_ranks_that_split_by_node():
    stream = Stream(range(9)).split_by_node().split_by_worker().with_epoch(7)
    states = []
    for rank in range(2):
        loader = bl.DataLoader(stream, 2, num_workers=2, rank=rank, world_size=2)
        states.append([(len(batch), loader.state_dict()) for batch in loader])
        assert [size for size, _ in states[-1]] == [2, 2, 2, 1] and len(loader) == 4
    assert states[0] == states[1]


def test_a_ranks_workers_are_judged_together():
    assert flat(bl.DataLoader(Stream([7]).split_by_worker().check_empty(), num_workers=3)) == [7]
    with pytest.raises(bl.EmptyError, match="nothing here"):
        list(bl.DataLoader(Stream([]).split_by_worker().check_empty("nothing here"), num_workers=2))
    with pytest.raises(bl.EmptyError, match="worker 1 of 2"):
        list(bl.DataLoader(Stream([7]).split_by_worker().with_epoch(4), num_workers=2))


@pytest.mark.parametrize("kind", ["stream", "plain", "stateful"])
def test_it_resumes_at_every_step_under_the_same_counts(kind, request):
    if kind == "stream":
        dataset = Stream(Counting(11)).split_by_worker().shuffle(3).map(noisy)
    else:
        dataset = request.getfixturevalue("torch_streams")[kind](14)

    def make(size=2, **changes):
        return bl.DataLoader(dataset, size, **{"transform": noisy, "num_workers": 2, **changes})

    loader = make(seed=4)
    batches, states = zip(*((batch, through_json(loader.state_dict())) for batch in loader), strict=True)
    assert ("extra" in states[0]) == (kind == "stateful")
    for done, state in enumerate(states, 1):
        resumed = make(prefetch_factor=3)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state and resumed.step == done
        assert same(tuple(resumed), batches[done:])
    assert same(list(resumed), list(loader))
    for other in (make(num_workers=3), make(num_workers=0), make(3), make(rank=0, world_size=2, presplit=True)):
        with pytest.raises(bl.StateError):
            other.load_state_dict(states[1])


def test_replay_runs_no_transform(tmp_path):
    def transform(x):
        (tmp_path / str(x)).touch()
        return x

    stream = Stream(range(12)).split_by_worker()
    loader = bl.DataLoader(stream, 2, num_workers=2)
    list(itertools.islice(loader, 3))
    resumed = bl.DataLoader(stream, 2, num_workers=2, transform=transform)
    resumed.load_state_dict(loader.state_dict())
    assert sorted(flat(resumed)) == sorted(int(path.name) for path in tmp_path.iterdir()) == [5, 7, 8, 9, 10, 11]
    resumed.load_state_dict({**loader.state_dict(), "position": 7})
    with pytest.raises(bl.StateError, match="step 7, but the stream ends after 6"):
        list(resumed)


@pytest.mark.parametrize("kind", ["plain", "stateful"])
def test_a_killed_workers_batches_are_made_again(kind, torch_streams, tmp_path):
    def deadly(sample):
        if sample[0] == 25 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return noisy(sample)

    loaders = [bl.DataLoader(torch_streams[kind](40), 2, seed=1, transform=f, num_workers=2) for f in (noisy, deadly)]
    with pytest.warns(RuntimeWarning, match="worker 1's share of the stream"):
        assert same(*map(list, loaders))
    assert loaders[1].stats().restarts == 1


def test_persistent_workers_start_each_pass_afresh():
    stream = Stream(Counting(30)).split_by_worker().shuffle(9)
    with bl.DataLoader(stream, 2, seed=1, num_workers=2, persistent_workers=True) as kept:
        next(iter(kept))
        fresh = bl.DataLoader(stream, 2, seed=1, num_workers=2)
        assert same(list(itertools.islice(kept, 3)), list(itertools.islice(fresh, 3)))
        assert same(list(kept), list(fresh))


def test_a_samples_error_is_passed_and_the_streams_is_not():
    stream = Stream(range(8)).split_by_worker()
    batches = iter(bl.DataLoader(stream, 2, transform=lambda x: 1 // (x - 2), num_workers=2))
    with pytest.raises(ZeroDivisionError) as caught:
        next(batches)
    assert "position 1 of the stream in worker 0" in caught.value.__notes__[0]
    assert len(list(batches)) == 3
    batches = iter(bl.DataLoader(stream.map(lambda x: 1 // (x - 5)), 2, num_workers=2, on_error="skip"))
    assert len(list(itertools.islice(batches, 3))) == 3
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            next(batches)


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("drop_last", [False, True])
def test_an_iterable_dataset_gives_pytorchs_batches(torch_streams, workers, drop_last, recwarn):
    from torch.utils.data import DataLoader

    options = {"num_workers": workers, "drop_last": drop_last, "multiprocessing_context": "fork" if workers else None}
    loaders = [kind(torch_streams["plain"](21), 2, **options) for kind in (bl.DataLoader, DataLoader)]
    ours, theirs = ([batch[0].tolist() for batch in loader] for loader in loaders)
    assert ours == theirs and len(loaders[0]) == len(loaders[1])


def test_an_iterable_dataset_on_several_ranks_needs_presplit(torch_streams):
    def ranks(dataset, **options):
        return [flat(bl.DataLoader(dataset, 2, rank=rank, world_size=2, **options)) for rank in range(2)]

    dataset = torch_streams["plain"](16)
    for data in (dataset, Stream(dataset).shuffle(2)):
        with pytest.raises(ValueError, match="presplit=True if it does"):
            ranks(data)
    assert ranks(dataset, presplit=True) == [list(range(16))] * 2
    first, second = ranks(dataset, presplit=False, num_workers=2, even_steps=False)
    assert sorted(first + second) == list(range(16))


def test_worker_init_fn_can_split_an_iterable_dataset():
    data = pytest.importorskip("torch.utils.data")

    class Span(data.IterableDataset):
        span = range(8)

        def __iter__(self):
            return iter(self.span)

    def narrow(worker):
        dataset = data.get_worker_info().dataset
        dataset.span = dataset.span[worker::2]

    assert flat(bl.DataLoader(Span(), None, num_workers=2, worker_init_fn=narrow)) == list(range(8))
    with pytest.raises(ValueError, match="several threads"):
        bl.DataLoader(Span(), num_workers=2, backend="threads")


def test_a_stream_splits_by_pytorchs_own_workers_too():
    data = pytest.importorskip("torch.utils.data")

    class Wrapper(data.IterableDataset):
        stream = Stream(range(20)).shuffle(20).split_by_worker()

        def __iter__(self):
            return iter(self.stream)

    for kind in (data.DataLoader, bl.DataLoader):
        assert sorted(kind(Wrapper(), None, num_workers=2, multiprocessing_context="fork")) == list(range(20))


def test_spawned_workers_give_the_same_batches():
    stream = Stream(range(9)).shuffle(9).split_by_worker().map(lambda x: (x, random.random()))
    forked, spawned = (
        bl.DataLoader(stream, 2, seed=2, num_workers=2, multiprocessing_context=c) for c in ("fork", "spawn")
    )
    assert same(list(forked), list(spawned))
