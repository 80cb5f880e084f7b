"""Awaiting and cancelling, for a stream alone and in a loader."""

import asyncio
import gc
import threading

import pytest
from streaming import Awaited, Counting, Drawing, by_async_for, eventually, flat, gathered, stream_threads
from support import run_script, same

import batchline as bl
from batchline import Stream

WRAPPERS = {
    "stream": lambda source: Stream(source).map(int),
    "loader": lambda source: bl.DataLoader(source, None),
    "processes": lambda source: bl.DataLoader(Stream(source).map(int), None, transform=int, num_workers=2),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = stream_threads()
    yield
    if stream_threads() - before:
        gc.collect()
    eventually(lambda: not stream_threads() - before)


class Inbox:
    """Items that the test hands in, one by one. `None` ends them."""

    def __init__(self):
        self.queue, self.waiting, self.closed = asyncio.Queue(), asyncio.Event(), asyncio.Event()

    async def __aiter__(self):
        try:
            while True:
                if self.queue.empty():
                    self.waiting.set()
                if (item := await self.queue.get()) is None:
                    return
                yield item
        finally:
            self.closed.set()


def run(main):
    return asyncio.run(asyncio.wait_for(main, 30))


@each_wrapper
def test_a_source_is_awaited_in_one_task_on_the_consumers_loop(wrap):
    places = set()

    async def source():
        for i in range(5):
            await asyncio.sleep(0)
            places.add((asyncio.get_running_loop(), asyncio.current_task()))
            yield i

    async def main():
        assert await gathered(wrap(source())) == list(range(5))
        assert [loop for loop, _ in places] == [asyncio.get_running_loop()]

    run(main())


@each_wrapper
def test_an_item_is_handed_over_without_waiting_for_the_next(wrap):
    async def main():
        inbox, seen = Inbox(), []
        inbox.queue.put_nowait(0)
        async for item in wrap(inbox):
            seen.append(item)
            inbox.queue.put_nowait(item + 1 if item < 4 else None)
        return seen

    assert run(main()) == list(range(5))


@each_wrapper
def test_a_blocking_source_does_not_block_the_loop(wrap):
    reading, answered = threading.Event(), threading.Event()

    def source():
        reading.set()
        yield answered.wait(20)

    async def main():
        task = asyncio.create_task(gathered(wrap(source())))
        await asyncio.to_thread(reading.wait)
        answered.set()
        return await task

    assert run(main()) == [True]


@each_wrapper
def test_a_cancelled_wait_loses_nothing(wrap):
    async def main():
        inbox, seen = Inbox(), []
        items = aiter(wrap(aiter(inbox)))
        for i in range(4):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(items), 0.02)
            inbox.queue.put_nowait(i)
            seen.append(await anext(items))
        inbox.queue.put_nowait(None)
        return seen + await gathered(items)

    assert run(main()) == list(range(4))


@each_wrapper
@pytest.mark.parametrize("before", [0, 3])
def test_cancelling_the_consumer_ends_the_source(wrap, before):
    async def main():
        inbox = Inbox()
        for i in range(before):
            inbox.queue.put_nowait(i)
        task = asyncio.create_task(gathered(kept := wrap(inbox)))
        await inbox.waiting.wait()
        task.cancel()
        await asyncio.wait([task])
        await inbox.closed.wait()
        return kept, task.cancelled()

    assert run(main())[1]


@each_wrapper
def test_break_and_aclose_end_the_source(wrap):
    async def main():
        for leave in ("break", "aclose"):
            inbox = Inbox()
            inbox.queue.put_nowait(1)
            kept = wrap(inbox)
            if leave == "break":
                async for _ in kept:
                    break
            else:
                items = aiter(kept)
                await anext(items)
                await items.aclose()
                with pytest.raises(bl.Error):
                    await anext(items)
            await inbox.closed.wait()

    run(main())


@each_wrapper
@pytest.mark.parametrize("drive", [list, by_async_for])
def test_a_sources_error_keeps_its_type(wrap, drive):
    async def source():
        yield 1
        raise KeyError("gone")

    with pytest.raises(KeyError, match="gone"):
        drive(wrap(source()))


@pytest.mark.parametrize("drive", [list, by_async_for])
def test_coroutines_overlap_up_to_the_concurrency(drive):
    barrier, under_way, most = asyncio.Barrier(8), set(), []

    async def meet(x):
        under_way.add(x)
        most.append(len(under_way))
        await asyncio.wait_for(barrier.wait(), 20)
        under_way.remove(x)
        return x

    assert drive(Stream(range(24)).map(meet, concurrency=8)) == list(range(24))
    assert max(most) == 8


def test_closing_cancels_the_calls_under_way_even_where_errors_are_skipped():
    async def main():
        started, ended = asyncio.Semaphore(0), []

        async def hang(x):
            started.release()
            try:
                await asyncio.Event().wait()
            finally:
                ended.append(x)

        items = aiter(Stream(range(99)).map(hang, concurrency=3, on_error="skip"))
        task = asyncio.ensure_future(anext(items))
        for _ in range(3):
            await started.acquire()
        task.cancel()
        await items.aclose()
        return sorted(ended)

    assert run(main()) == [0, 1, 2]


def test_a_blocking_loop_works_inside_a_running_event_loop():
    async def main():
        return list(Stream(Awaited([1, 2])))

    assert run(main()) == [1, 2]


def test_an_iterator_whose_loop_has_ended_does_not_pass_for_finished():
    async def peek(loader):
        return await anext(aiter(loader))

    loader = bl.DataLoader(aiter(Awaited(range(100))), 2)
    assert run(peek(loader)).tolist() == [0, 1]
    with pytest.raises(bl.Error):
        by_async_for(loader)


def test_an_async_peek_loses_nothing():
    async def main():
        loader = bl.DataLoader(aiter(Awaited(range(20))), 3)
        async for _ in loader:
            break
        return await gathered(loader)

    assert flat(run(main())) == list(range(20))


def test_a_loader_gives_the_same_batches_to_both_loops():
    async def noisy(x):
        first = bl.rng().random()
        await asyncio.sleep(0)
        return x, first, bl.rng().random(), bl.epoch()

    def plain(x):
        return x, bl.rng().random(), bl.rng().random(), bl.epoch()

    expected = list(bl.DataLoader(Stream(Counting(20)).map(plain), 3, seed=1))
    for stream in (Stream(Counting(20)).map(noisy, concurrency=5), Stream(Counting(20)).map(plain, concurrency=2)):
        assert same(list(bl.DataLoader(stream, 3, seed=1)), expected)
        assert same(by_async_for(bl.DataLoader(stream, 3, seed=1)), expected)
    assert same(by_async_for(bl.DataLoader(Drawing(20), 3, seed=1)), list(bl.DataLoader(Drawing(20), 3, seed=1)))


def test_a_program_ends_quietly_while_its_sources_wait():
    result = run_script(
        """
        import asyncio, threading
        import batchline as bl

        async def awaiting():
            yield 1
            await asyncio.Event().wait()

        def blocking():
            yield 1
            threading.Event().wait()

        async def main():
            for source in (bl.Stream(awaiting()), bl.DataLoader(awaiting()), bl.Stream(blocking())):
                try:
                    async with asyncio.timeout(0.1):
                        async for item in source:
                            pass
                except TimeoutError:
                    print("timed out")

        asyncio.run(main())
        left = iter(bl.Stream(awaiting()))
        next(left)
        """
    )
    assert (result.stdout, result.stderr) == ("timed out\n" * 3, "")
