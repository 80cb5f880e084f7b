"""The producer for a pass in PyTorch's order: in the consumer's thread, or through workers as PyTorch uses them."""

from collections import deque
from collections.abc import Iterator, Sized
from dataclasses import replace
from functools import partial
from itertools import chain, islice, starmap
from typing import TypeAlias

import numpy as np

from batchline._context.running import PLACE, running
from batchline._context.timing import UNTIMED
from batchline._errors import WorkerError
from batchline._loader.position import IteratorState
from batchline._loader.producer import BatchProducer, EpochLength, Loop, Result
from batchline._native.core import mix
from batchline._order.round_robin import RoundRobin
from batchline._types import Sample
from batchline._workers.failure import Failure
from batchline._workers.manager import WorkerLease
from batchline._workers.protocol import WorkerConfig
from batchline.torch._checkpoint import TorchCheckpoint
from batchline.torch._job import Fetched, FetchJob, FetchRequest, NoBatch

# Batches of indices, each with its number in the epoch.
Numbered: TypeAlias = Iterator[tuple[int, Sample]]
_COUNTABLE = list, np.ndarray


def _counted(indices: Sample, batched: bool) -> Sized:
    """Something as long as the batch, and never empty. PyTorch lets a batch's indices be anything."""
    return indices if batched and isinstance(indices, _COUNTABLE) and len(indices) else (None,)


class TorchProducer(BatchProducer):
    """Serves one pass. An exception counts as received, as in PyTorch, so it comes as a `Failure` in the batch's place.

    `ahead` is how far PyTorch would read the sampler ahead. `repetition` counts the passes of the same workers.
    """

    runs_user_code = True

    def __init__(
        self,
        job: FetchJob,
        numbered: Numbered,
        checkpoint: TorchCheckpoint,
        config: WorkerConfig,
        ahead: int,
        repetition: int,
    ) -> None:
        self._job, self._numbered, self._config = job, numbered, config
        self._ahead, self._repetition = ahead, repetition
        self._turns = RoundRobin(checkpoint.turns or [0], checkpoint.next_worker)
        self._open: dict[FetchRequest, None] = {}  # asked for and not yet answered: a set, in order
        self._answered: deque[FetchRequest] = deque(maxlen=4)  # the pinning thread may hold the last of them
        self._last = self._before_first = FetchRequest(None, -1, None, checkpoint=checkpoint)
        if ahead and not config.count:
            self._numbered = _read_ahead(deque(islice(numbered, ahead)), numbered)

    def length(self) -> EpochLength:
        raise TypeError("PyTorch's loader knows its length itself")

    def run(self, state: IteratorState, lease: WorkerLease, loop: Loop) -> Iterator[Result]:
        # After a broken wait, new workers take over whatever has not been received.
        while self._answered and self._answered[-1] is not state.last:
            self._open = {self._answered.pop(): None, **self._open}
        self._before_first.end = state.start.offset
        self._last = state.last if isinstance(state.last, FetchRequest) else self._before_first
        if not self._config.count:
            return starmap(self._fetch_here, self._numbered)
        requests = iter(self._request, None)
        deque(islice(requests, max(0, self._ahead - len(self._open))), 0)
        first = list(self._open)
        deque(lease.run(self._job, (), first), 0)  # the workers begin now, and not at the first `next()`
        self._salt(epoch := state.start.epoch)
        return filter(None, starmap(partial(self._answer, epoch), lease.run(self._job, chain(first, requests))))

    def _fetch_here(self, turn: int, indices: Sample) -> Result:
        job = self._job
        request = FetchRequest(None, self._last.end if job.iterable else turn, indices)
        running.progress[PLACE] = -1
        try:
            batch, timing = job.fetch(request)
        except StopIteration:
            raise
        except Exception as error:
            error.add_note(f"while loading {job.describe(request, running.progress[PLACE])}")
            batch, timing = Failure(error), UNTIMED
        self._follow(request)
        return request, (batch, _counted(indices, job.batched), (), timing)

    def _request(self) -> FetchRequest | None:
        """The next one, for the worker that PyTorch would give it to."""
        config, (turn, indices) = self._config, next(self._numbered)
        if not self._job.iterable:
            own_stream = config.in_order and config.backend == "processes"
            request = FetchRequest(turn % config.count if own_stream else None, turn, indices)
        elif self._turns:
            load = None if config.in_order else [request.worker for request in self._open].count
            request = FetchRequest(*self._turns.take(load), indices, self._repetition, self._job.pass_seed)
        else:
            return None
        self._open[request] = None
        return request

    def _answer(self, epoch: int, request: FetchRequest, fetched: Fetched | Failure) -> Result | None:
        if fetched is NoBatch.LOST:
            raise WorkerError(
                f"DataLoader worker {request.worker} exited unexpectedly, and a new one cannot find its place in "
                "the IterableDataset, because a persistent worker carries its random numbers over from earlier "
                "epochs. With seed=, or without persistent_workers, it could"
            )
        del self._open[request]
        if fetched is NoBatch.STOPPED and self._job.iterable:
            self._turns.end(request.worker or 0)
            return None
        self._answered.append(request)
        self._follow(request)
        self._salt(epoch)
        batch, timing = fetched if isinstance(fetched, tuple) else (fetched, UNTIMED)
        return request, (batch, _counted(request.indices, self._job.batched), (), timing)

    def _salt(self, epoch: int) -> None:
        """For a worker that replaces a dead one. That of an `IterableDataset` needs the same seed, to catch up."""
        if not self._job.iterable:
            self._job.salt = mix(epoch, self._last.end, self._config.rank, 1)

    def _follow(self, request: FetchRequest) -> None:
        """Write into the request where the pass stands once its batch has been received."""
        last, self._last = self._last, request
        end, checkpoint, preceding = last.end + 1, last.checkpoint, request.indices
        assert checkpoint is not None
        if checkpoint.turns and request.worker is not None:
            turns = [count + (worker == request.worker) for worker, count in enumerate(checkpoint.turns)]
            checkpoint = replace(checkpoint, turns=turns, next_worker=(request.worker + 1) % len(turns))
        elif request.turn != last.end or checkpoint.beyond:
            beyond, end = checkpoint.beyond | {request.turn}, last.end
            while end in beyond:
                end += 1
            checkpoint = replace(checkpoint, beyond=frozenset(turn for turn in beyond if turn > end))
            preceding = last.preceding if end == last.end else preceding if end == request.turn + 1 else None
        request.end, request.checkpoint, request.preceding = end, checkpoint, preceding


def _read_ahead(ready: deque[tuple[int, Sample]], rest: Numbered) -> Numbered:
    for item in rest:
        ready.append(item)
        yield ready.popleft()
    yield from ready
