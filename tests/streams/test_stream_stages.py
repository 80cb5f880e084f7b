import asyncio
import io
import itertools
import pickle
import threading
from collections import Counter, namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from streaming import Awaited, Counting, by_async_for
from support import same

import batchline as bl
from batchline import Stream


async def doubled(x):
    await asyncio.sleep(0)
    return 2 * x


async def is_even(x):
    return x % 2 == 0


def cycled(items, n):
    return list(itertools.islice(itertools.cycle(items), n))


# Each stage, and what it does to a list; `None` for a shuffle.
STAGES = [
    (lambda s: s.map(lambda x: x + 1), lambda v: [x + 1 for x in v]),
    (lambda s: s.map(lambda x: x + 1, concurrency=3), lambda v: [x + 1 for x in v]),
    (lambda s: s.map(doubled), lambda v: [2 * x for x in v]),
    (lambda s: s.map(doubled, concurrency=4), lambda v: [2 * x for x in v]),
    (lambda s: s.map(lambda x: doubled(x), concurrency=2), lambda v: [2 * x for x in v]),
    (lambda s: s.select(lambda x: x % 3), lambda v: [x for x in v if x % 3]),
    (lambda s: s.select(is_even), lambda v: [x for x in v if x % 2 == 0]),
    (lambda s: s.batched(3).unbatched().map(int), lambda v: v),
    (lambda s: s.batched(4, list, drop_last=True).unbatched(), lambda v: v[: len(v) // 4 * 4]),
    (lambda s: s.slice(1, 20, 2), lambda v: v[1:20:2]),
    (lambda s: s.slice(5), lambda v: v[:5]),
    (lambda s: s.repeat(2), lambda v: v + v),
    (lambda s: s.repeat().slice(11), lambda v: cycled(v, 11)),
    (lambda s: s.compose(itertools.accumulate), lambda v: list(itertools.accumulate(v))),
    (lambda s: s.map(lambda x: {"a": x}).rename(b="z;a").to_tuple("b").map(sum), lambda v: v),
    (lambda s: s.single_node_only(), lambda v: v),
    (lambda s: Stream.mix([s, [7]], [1, 0]), lambda v: v),
    (lambda s: s.shuffle(4, seed=1), None),
    (lambda s: Stream.mix([s, Awaited([5, 6])], [2, 1], seed=3).with_epoch(9), None),
]


@given(st.lists(st.integers(0, 99), max_size=16), st.lists(st.sampled_from(STAGES), max_size=4))
def test_for_and_async_for_give_the_same_items(items, stages):
    def build(source):
        stream = Stream(source)
        for stage, _ in stages:
            stream = stage(stream)
        return stream

    blocking, awaited = build(items), build(Awaited(items))
    epochs = [list(blocking), list(blocking)]
    assert [by_async_for(awaited), list(awaited)] == epochs
    assert by_async_for(build(items)) == epochs[0]
    if all(model for _, model in stages):
        expected = items
        for _, model in stages:
            expected = model(expected)
        assert epochs[0] == expected
        try:
            length = len(bl.DataLoader(build(items), None))
        except TypeError:
            length = len(expected)
        assert length == len(expected)


@given(st.integers(0, 80), st.integers(1, 100), st.integers(0, 2**64 - 1))
def test_a_shuffle_is_a_permutation_within_its_buffer(n, buffer, seed):
    found = list(Stream(range(n)).shuffle(buffer, seed))
    assert sorted(found) == list(range(n))
    assert all(item < place + buffer for place, item in enumerate(found))


def test_a_full_buffer_gives_each_order_alike():
    for buffer in (3, 9):
        stream = Stream(["a", "b", "c"]).shuffle(buffer, seed=0)
        counts = Counter("".join(stream) for _ in range(1200))
        assert len(counts) == 6 and min(counts.values()) > 150


def test_what_a_shuffle_depends_on():
    numbers = Stream(range(50))
    varied, fixed = numbers.shuffle(20, seed=1), numbers.shuffle(20, vary=False)
    first = list(varied)
    assert first != list(varied)
    assert first == list(numbers.shuffle(20, seed=1)) != list(numbers.shuffle(20, seed=2))
    assert list(numbers.shuffle(20)) != list(numbers.shuffle(20))
    assert list(fixed) == list(fixed) != list(numbers)
    laps = list(numbers.shuffle(20, seed=1).repeat(2))
    assert laps[:50] == first != laps[50:]
    assert list(numbers) == list(range(50))


def on_ranks(monkeypatch, world_size, build):
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    found = []
    for rank in range(world_size):
        monkeypatch.setenv("RANK", str(rank))
        found.append(list(build()))
    return found


def test_ranks_agree_before_the_split_and_differ_after_it(monkeypatch):
    parts = on_ranks(monkeypatch, 3, lambda: Stream(range(60)).shuffle(60).split_by_node())
    assert sorted(itertools.chain(*parts)) == list(range(60))
    parts = on_ranks(monkeypatch, 2, lambda: Stream(range(60)).split_by_node().shuffle(30, seed=1))
    assert [x // 2 for x in parts[0]] != [x // 2 for x in parts[1]]


def test_with_epoch_counts_for_each_rank_on_either_side_of_the_split(monkeypatch):
    assert on_ranks(monkeypatch, 2, lambda: Stream(range(3)).split_by_node().with_epoch(3)) == [[0, 2, 0], [1, 1, 1]]
    assert on_ranks(monkeypatch, 2, lambda: Stream(range(3)).with_epoch(3).split_by_node()) == [[0, 2, 1], [1, 0, 2]]


def test_ranks_that_would_have_nothing_or_everything_fail(monkeypatch):
    with pytest.raises(bl.EmptyError, match="rank 1 of 2"):
        on_ranks(monkeypatch, 2, lambda: Stream([0]).split_by_node().with_epoch(3))
    with pytest.raises(bl.EmptyError, match="fewer shards than ranks"):
        on_ranks(monkeypatch, 2, lambda: Stream([0]).split_by_node().check_empty())
    with pytest.raises(ValueError, match=r"split_by_node\(\)"):
        on_ranks(monkeypatch, 2, lambda: Stream([0]).single_node_only())


def test_a_mixture_has_its_shares_and_ends_with_its_last_part():
    found = list(Stream.mix([Stream(["a"]).repeat(), Stream(["b"]).repeat()], [3, 1], seed=0).slice(4000))
    assert 2900 < found.count("a") < 3100
    found = list(Stream.mix([range(5), range(100, 140)], [9, 1]))
    assert [x for x in found if x < 100] == list(range(5)) and [x for x in found if x > 99] == list(range(100, 140))


def test_a_mixture_splits_the_parts_that_are_not_split(monkeypatch):
    parts = on_ranks(monkeypatch, 2, lambda: Stream.mix([Stream(range(6)).split_by_node(), range(6, 12)], [1, 1]))
    assert sorted(parts[0] + parts[1]) == list(range(12))


class OnlyOnce:
    def __init__(self):
        self.left = [2, 1]

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


class Rewinding(OnlyOnce):
    def __iter__(self):
        self.left = [2, 1]
        return self


class ClaimsToRewind(OnlyOnce):
    def __iter__(self):
        self.started = True
        return self


@pytest.mark.parametrize(
    "make",
    [lambda: iter([1, 2]), lambda: io.StringIO("a\nb"), lambda: aiter(Awaited([1, 2])), OnlyOnce, ClaimsToRewind],
)
def test_a_second_pass_over_an_iterator_is_an_error(make):
    stream = Stream(make())
    assert len(list(stream)) == 2
    for again in (stream, stream.map(str)):
        with pytest.raises(bl.EmptyError, match="already been read"):
            list(again)
    with pytest.raises(bl.EmptyError, match="already been read"):
        list(Stream(make()).repeat(2))


def test_an_iterator_that_rewinds_is_read_again():
    assert list(Stream(Rewinding()).repeat(2)) == [1, 2, 1, 2]


def test_nothing_is_read_early_and_the_users_file_stays_open():
    file = io.StringIO("a\nb\nc\n")
    assert list(Stream(file).map(str.strip).slice(2)) == ["a", "b"]
    assert file.read() == "c\n"


def test_check_empty():
    assert list(Stream([None]).check_empty()) == [None]
    with pytest.raises(bl.EmptyError, match="no cats"):
        list(Stream([1]).select(lambda x: False).check_empty("no cats"))


def picky(x):
    if x == 1:
        raise bl.Skip
    return 6 // (x - 3)


async def picky_later(x):
    return picky(x)


@pytest.mark.parametrize("function", [picky, picky_later])
@pytest.mark.parametrize("concurrency", [1, 3])
def test_an_error_comes_at_its_turn_or_is_logged(function, concurrency, caplog):
    items = iter(Stream(range(6)).map(function, concurrency=concurrency))
    assert [next(items), next(items)] == [-2, -6]
    with pytest.raises(ZeroDivisionError) as caught:
        next(items)
    assert caught.value.__notes__ == ["in map(), at item 3 of the stream"]
    with pytest.raises(bl.Error, match="cannot go on after its ZeroDivisionError"):
        next(items)
    assert list(Stream(range(6)).map(function, concurrency=concurrency, on_error="skip")) == [-2, -6, 6, 3]
    assert [("ZeroDivisionError" in r.message and "item 3" in r.message) for r in caplog.records] == [True]


@pytest.mark.parametrize("concurrency", [1, 3])
def test_a_stage_skips_only_its_own_errors(concurrency):
    found = []
    with pytest.raises(ZeroDivisionError):
        found.extend(Stream(range(2, 6)).map(picky).map(abs, concurrency=concurrency, on_error="skip"))
    assert found == [6]


def test_stop_iteration_from_a_function_is_not_the_end():
    with pytest.raises(bl.WorkerError, match="StopIteration"):
        list(Stream([1]).map(lambda x: next(iter(()))))


def test_blocking_calls_overlap_up_to_the_concurrency():
    barrier, threads = threading.Barrier(4, timeout=20), set()

    def meet(x):
        threads.add(threading.get_ident())
        barrier.wait()
        return x

    assert list(Stream(range(12)).map(meet, concurrency=4)) == list(range(12))
    assert len(threads) == 4


def test_fields_are_chosen_and_renamed(caplog):
    samples = Stream([{"__key__": "a", "png": 1, "cls": 2}, {"__key__": "b", "cls": 3}])
    assert list(samples.to_tuple("jpg;png cls", on_error="skip")) == [(1, 2)]
    assert list(samples.rename(image="jpg;png", on_error="skip")) == [{"__key__": "a", "cls": 2, "image": 1}]
    assert list(samples.slice(1).rename(png="cls", cls="png")) == [{"__key__": "a", "png": 2, "cls": 1}]
    with pytest.raises(bl.FormatError, match="sample 'b' has no field 'jpg' or 'png'"):
        list(samples.to_tuple("jpg;png", "cls"))
    with pytest.raises(TypeError, match="read_tars"):
        list(Stream(["a.tar"]).decode(on_error="skip"))


def test_unbatched_undoes_batched():
    Pair = namedtuple("Pair", "x name")
    samples = [{"pair": Pair(np.full(2, i), str(i)), "y": np.int64(i)} for i in range(5)]
    assert same(list(Stream(samples).batched(2).unbatched()), samples)
    padded = next(iter(Stream([([1], 0), ([1, 2], 1)]).batched(2, (bl.Pad(), None))))
    assert padded[0].tolist() == [[1, 0], [1, 2]]
    with pytest.raises(ValueError, match="differ in length"):
        list(Stream([([1, 2], [3])]).unbatched())
    with pytest.raises(TypeError, match="a value for each sample"):
        list(Stream([("text", [3])]).unbatched())


@pytest.mark.parametrize("size", [1, 2, 3])
def test_lists_in_samples_survive_batching(size):
    samples = [{"tags": [f"a{i}", f"b{i}"], "views": ([np.full(2, i), [str(i)]],)} for i in range(4)]
    assert same(list(Stream(samples).batched(size).map(dict).unbatched()), samples)
    assert list(Stream([["a", "b"], ["c", "d"]]).batched(size).unbatched()) == [["a", "b"], ["c", "d"]]


@pytest.mark.parametrize(("module", "name"), [("pandas", "DataFrame"), ("pyarrow", "table")])
def test_a_table_is_not_read_by_its_columns(module, name):
    table = getattr(pytest.importorskip(module), name)({"a": [1, 2]})
    with pytest.raises(TypeError, match="would give its columns"):
        Stream(table)
    assert list(Stream(bl.Table(table))) == [{"a": 1}, {"a": 2}]


def test_an_indexed_dataset_is_read_in_order():
    assert list(Stream(bl.Subset(list(range(9)), [4, 2]))) == [4, 2]


def test_a_stream_can_be_pickled():
    stream = Stream(Counting(9)).shuffle(4).map(doubled).batched(2, list)
    assert list(pickle.loads(pickle.dumps(stream))) == list(stream)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: Stream("a.tar"), "Stream.shards"),
        (lambda s: Stream(cycled), "call it"),
        (lambda s: s.shuffle(0), "buffer must be at least 1"),
        (lambda s: s.shuffle(5, seed=-1), "seed"),
        (lambda s: s.map(3), "takes a function"),
        (lambda s: s.map(abs, concurrency=0), "concurrency"),
        (lambda s: s.map(abs, on_error="replace"), "'raise', 'skip'"),
        (lambda s: s.decode("rgb9"), "rgb9"),
        (lambda s: s.to_tuple(), "one or more"),
        (lambda s: s.batched(2, "pad"), "collate_fn"),
        (lambda s: s.slice(), "slice"),
        (lambda s: s.slice(-1), "stop"),
        (lambda s: s.repeat(1.5), "integer"),
        (lambda s: s.compose(Awaited.__aiter__), "ordinary function"),
        (lambda s: s.split_by_node().split_by_node(), "already split"),
        (lambda s: s.split_by_worker().map(abs).split_by_worker(), "already split"),
        (lambda s: Stream.mix([s], [1, 2]), "a weight for each"),
        (lambda s: Stream.mix([s, s], [1, float("nan")]), "finite"),
        (lambda s: Stream.mix([s], [0]), "not all zero"),
    ],
)
def test_a_bad_argument_fails_at_once(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(Stream([1]))


def test_a_set_has_one_order_in_every_process():
    assert list(bl.Stream(set("streaming"))) == sorted("streaming")
    assert list(bl.Stream({"b", 1, "a"})) == ["a", "b", 1]
