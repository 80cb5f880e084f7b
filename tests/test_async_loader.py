import asyncio
import multiprocessing
import threading

import numpy as np
import pytest
from datasets_for_tests import Calls, Noisy, fails_at, flat
from support import run_script, same

import batchline as bl

pytestmark = pytest.mark.usefixtures("no_leftovers")


async def collect(batches):
    return [batch async for batch in batches]


async def settled():
    """Waits until no worker or helper thread is left."""
    async with asyncio.timeout(20):
        while multiprocessing.active_children() or any(t.name == "batchline-stream" for t in threading.enumerate()):
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("dataset", [Noisy(), np.arange(11)])
@pytest.mark.parametrize("workers", [0, 2])
def test_async_for_gives_the_same_batches(dataset, workers):
    loader, inline = (bl.DataLoader(dataset, 3, True, seed=0, num_workers=w) for w in (workers, 0))
    assert same([asyncio.run(collect(loader)) for _ in range(2)], [list(inline), list(inline)])
    assert loader.state_dict() == inline.state_dict()


@pytest.mark.parametrize("backend", ["threads", "processes"])
def test_the_loop_runs_while_a_sample_waits_for_it(backend):
    go = multiprocessing.Event()

    async def main():
        asyncio.get_running_loop().call_later(0.1, go.set)
        return await collect(bl.DataLoader(Calls(2, lambda _: go.wait(20)), backend=backend))

    assert flat(asyncio.run(main())) == [True, True]


def test_cancelling_ends_the_workers_and_loses_no_batch(tmp_path):
    def load(index):
        threading.Event().wait(999 * (index == 1 and not (tmp_path / "go").exists()))
        return index

    async def main():
        loader = bl.DataLoader(Calls(4, load), num_workers=2)
        batches = aiter(loader)
        first = await anext(batches)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(batches), 0.2)
        async with asyncio.timeout(20):
            while multiprocessing.active_children():
                await asyncio.sleep(0.01)
        assert loader.step == 1
        (tmp_path / "go").touch()
        assert flat([first, *await collect(batches)]) == [0, 1, 2, 3]
        await settled()

    asyncio.run(main())


def test_a_cancelled_task_and_a_break_leave_nothing_behind():
    async def main():
        task = asyncio.create_task(collect(bl.DataLoader(Calls(4, lambda _: threading.Event().wait()), num_workers=2)))
        await asyncio.sleep(0.2)
        task.cancel()
        await asyncio.wait([task])
        del task
        async for _ in bl.DataLoader(range(99), num_workers=2):
            break
        await settled()

    asyncio.run(main())


def test_a_samples_stop_is_an_error_here_too():
    with pytest.raises(bl.WorkerError, match="StopAsyncIteration"):
        asyncio.run(collect(bl.DataLoader(Calls(4, fails_at({2}, StopAsyncIteration)))))


def test_a_script_may_end_with_a_live_async_iterator():
    result = run_script("""
        import asyncio, batchline as bl
        batches = aiter(bl.DataLoader(range(99), num_workers=2))
        async def main(): await anext(batches)
        asyncio.run(main())
    """)
    assert result.stderr == ""
