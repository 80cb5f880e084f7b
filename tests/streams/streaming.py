"""Sources and drivers that the stream tests share."""

import asyncio
import random
import threading
import time

import numpy as np

import batchline as bl


class Counting:
    """An iterable with no length, which starts afresh."""

    def __init__(self, n):
        self.n = n

    def __iter__(self):
        yield from range(self.n)


class Awaited:
    def __init__(self, items):
        self.items = items

    async def __aiter__(self):
        for item in self.items:
            await asyncio.sleep(0)
            yield item


class Drawing(Counting):
    def __iter__(self):
        for i in range(self.n):
            yield i, random.random(), np.random.rand(), bl.rng().random()


class Resetting(Counting):
    """Has a state of its own, which it resets at its end."""

    at = reads = 0

    def mine(self):
        return range(self.n)

    def __iter__(self):
        while self.at < len(self.mine()):
            self.at, self.reads = self.at + 1, self.reads + 1
            yield self.mine()[self.at - 1], random.random(), bl.rng().random()
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Restarting(Resetting):
    """Starts afresh in `__iter__`, unless a state has just been loaded."""

    loaded = 0

    def __iter__(self):
        start, self.loaded = self.loaded, 0
        for at in range(start + 1, self.n + 1):
            self.at, self.reads = at, self.reads + 1
            yield self.at - 1, random.random(), bl.rng().random()

    def load_state_dict(self, state):
        self.at = self.loaded = state["at"]


async def gathered(items):
    return [item async for item in items]


def by_async_for(items):
    return asyncio.run(gathered(items))


def flat(batches):
    return [value for batch in batches for value in np.ravel(batch[0] if type(batch) is tuple else batch).tolist()]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def stream_threads():
    return {thread for thread in threading.enumerate() if thread.name in ("batchline-stream", "batchline-loop")}


def write_shards(folder, shards=4, each=6):
    with bl.ShardWriter(folder / "part-%d.tar", max_count=each) as writer:
        for i in range(shards * each):
            writer.write({"__key__": f"s{i:03}", "cls": i, "npy": np.full(3, i, np.float32)})
    return sorted(map(str, folder.glob("*.tar")))
