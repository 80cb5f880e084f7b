"""An endless stream that can read nothing raises: it neither ends like finished data nor spins."""

import functools
import itertools
import os
import tarfile

import pytest
from streaming import by_async_for, write_shards
from support import run_script

import batchline as bl
from batchline import Stream

ENDLESS = {
    "repeat_last": lambda paths: Stream.shards(paths).read_tars(on_error="skip").repeat(),
    "repeat_first": lambda paths: Stream.shards(paths).repeat().read_tars(on_error="skip").with_epoch(10**6),
    "shuffled": lambda paths: Stream.shards(paths).repeat().shuffle(50).read_tars(on_error="skip"),
    "cycle": lambda paths: Stream(itertools.cycle(paths)).read_tars(on_error="skip"),
    "map": lambda paths: Stream(paths).repeat().map(os.path.getsize, on_error="skip"),
    "concurrent_map": lambda paths: Stream(paths).repeat().map(os.path.getsize, concurrency=2, on_error="skip"),
}


@pytest.mark.parametrize("make", ENDLESS.values(), ids=ENDLESS)
def test_when_every_shard_is_lost(tmp_path, make):
    paths = write_shards(tmp_path)
    items = iter(make(paths))
    next(items)
    for path in paths:
        os.unlink(path)
    with pytest.raises(bl.EmptyError, match="repeat"):
        list(items)
    with pytest.raises(bl.EmptyError, match="repeat"):
        list(bl.DataLoader(make(paths), None, num_workers=1))


@pytest.mark.parametrize("make", ENDLESS.values(), ids=ENDLESS)
def test_one_sound_shard_keeps_it_going(tmp_path, make):
    paths = [*write_shards(tmp_path)[:1], *(f"{tmp_path}/lost-{number}.tar" for number in range(2))]
    assert len(list(itertools.islice(make(paths), 500))) == 500


def test_shards_with_no_samples(tmp_path):
    tarfile.open(tmp_path / "empty.tar", "w").close()
    with pytest.raises(bl.EmptyError, match=r"empty\.tar \(it has no samples"):
        list(Stream.shards(tmp_path / "empty.tar").repeat().read_tars())


def test_a_long_run_of_bad_items_is_not_the_whole_stream():
    stream = Stream(range(200)).repeat().map(lambda number: 1 // (number == 199), on_error="skip")
    assert list(stream.slice(3)) == [1, 1, 1]


def test_a_generator_function_is_called_for_each_pass():
    def numbers(count):
        yield from range(count)

    async def awaited():
        yield 7

    loader = bl.DataLoader(Stream(functools.partial(numbers, 3)), 2)
    assert [batch.tolist() for _ in range(2) for batch in loader] == [[0, 1], [2]] * 2
    assert list(Stream(awaited).repeat(2)) == by_async_for(Stream(awaited).repeat(2)) == [7, 7]
    assert [batch.tolist() for batch in bl.DataLoader(awaited)] == [[7]]
    with pytest.raises(TypeError, match=r"'count'.*functools\.partial"):
        Stream(numbers)


def test_an_unfinished_pass_prints_nothing_at_exit(tmp_path):
    code = f"""
        import asyncio
        import batchline as bl
        import torch
        async def awaited():
            while True:
                yield await asyncio.sleep(0, 1)
        shards = bl.Stream.shards({list(map(str, write_shards(tmp_path)))!r})
        piped = bl.Stream.shards("pipe:cat {write_shards(tmp_path)[0]}")
        streams = [bl.Stream(range(1000)).repeat(), bl.Stream(awaited), bl.Stream(range(99)).map(abs, concurrency=2)]
        streams += [urls.repeat().read_tars().decode().to_tuple("cls").shuffle(3) for urls in (shards, piped)]
        passes = [iter(one) for s in streams for one in (s, bl.DataLoader(s, 2), bl.DataLoader(s, 2, num_workers=1))]
        [next(one) for one in passes for step in range(3)]
    """
    assert run_script(code).stderr == ""
