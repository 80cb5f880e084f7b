"""The two ways from a pass's indices to its batches: in the consumer's thread, or through workers."""

from collections import deque
from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from batchline._context.running import WorkerInfo, running
from batchline._errors import WorkerError
from batchline._native.core import mix
from batchline._workers.failure import Failure
from batchline._workers.manager import WorkerLease, WorkerManager
from batchline._workers.protocol import AnyWorker, WorkerConfig
from batchline.torch._job import FetchJob, NoBatch, Request
from batchline.torch._place import Place
from batchline.torch._rows import Rows

# Batches of indices, each with its number in the epoch.
Numbered = Iterator[tuple[int, Any]]


class Inline:
    """Loads in the consumer's thread. The sampler is read `ahead` as far as PyTorch's workers would have it read."""

    def __init__(self, job: FetchJob, rows: Rows | None, ahead: int, pin: str | None) -> None:
        self._job, self._rows, self._ahead, self._pin = job, rows, ahead, pin

    def begin(self, numbered: Numbered, place: Place, shared_seed: int | None) -> None:
        self._fetch, self._place = self._job.open(self._rows), place
        self._numbered = _read_ahead(deque(islice(numbered, self._ahead)), numbered) if self._ahead else numbered

    def catch_up(self) -> None:
        """Pass over what a resumed `IterableDataset` has given before."""
        self._job.skip(next(self._numbered)[1], self._place.position)

    def __next__(self) -> Any:
        turn, indices = next(self._numbered)
        if self._job.iterable:
            turn = self._place.position
        running.progress[0] = -1
        try:
            batch = self._fetch(indices)
        except StopIteration:
            raise
        except Exception as error:
            self._place.receive(turn, indices)
            error.add_note(f"while loading {self._job.describe(Request(None, turn, indices), running.progress[0])}")
            raise
        self._place.receive(turn, indices)
        return batch if self._pin is None else pin_memory(batch, self._pin)

    def close(self) -> None:
        """There is nothing to end."""


def _read_ahead(ready: deque[Any], rest: Iterator[Any]) -> Iterator[Any]:
    for item in rest:
        ready.append(item)
        yield ready.popleft()
    yield from ready


class _Requests:
    """A pass's requests, dealt to the workers as PyTorch deals them. `open` has those not yet answered."""

    def __init__(
        self, numbered: Numbered, place: Place, config: WorkerConfig, job: FetchJob, lap: int, seed: int | None
    ) -> None:
        self.open: dict[Request, None] = {}  # a set, in order
        self.stopped: set[int | None] = set()
        self._numbered, self._config, self._job, self._lap, self._seed = numbered, config, job, lap, seed
        self._turns, self._next_worker = list(place.turns), place.next_worker

    def __iter__(self) -> "_Requests":
        return self

    def __next__(self) -> Request:
        turn, indices = next(self._numbered)
        config = self._config
        if self._job.iterable:
            worker = self._choose()
            request = Request(worker, self._turns[worker], indices, self._lap, self._seed)
            self._turns[worker] += 1
        else:
            own_stream = config.in_order and config.backend == "processes"
            request = Request(turn % config.count if own_stream else None, turn, indices)
        self.open[request] = None
        return request

    def _choose(self) -> int:
        size = self._config.count
        active = [n % size for n in range(self._next_worker, self._next_worker + size) if n % size not in self.stopped]
        if not active:
            raise StopIteration
        worker = active[0]
        if not self._config.in_order:
            busy = [request.worker for request in self.open]
            worker = min(active, key=busy.count)
        self._next_worker = worker + 1
        return worker


class _BehindPinning(WorkerConfig):
    """The pinning thread holds one batch of the `prefetch_factor × num_workers` that PyTorch has under way."""

    __slots__ = ()

    @property
    def depth(self) -> int:
        return max(1, super().depth - 1)


class _Pinning:
    """The job of the thread that pins batches. It is made on the consumer's thread, whose device it takes."""

    gathering = None

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._module = getattr(torch, kind, torch.cpu)
        self._device = self._module.current_device() if hasattr(self._module, "set_device") else None

    def start(self, info: WorkerInfo, own_process: bool) -> None:
        torch.set_num_threads(1)  # for this thread
        if self._device is not None:
            self._module.set_device(self._device)

    def __call__(self, task: AnyWorker[tuple[Request, Any]]) -> Any:
        return pin_memory(task.value[1], self._kind)

    def describe(self, task: Any, place: int) -> str:
        return "the copy to pinned memory"


class Workers:
    """Loads through a `WorkerLease`. After a broken wait, new workers take over the open requests."""

    def __init__(self, manager: WorkerManager, config: WorkerConfig, job: FetchJob, pin: str | None) -> None:
        # To the shift, workers are always persistent: only those take work before the consumer asks for a batch.
        self._persistent, config = config.persistent, replace(config, persistent=True)
        self._config = config if pin is None else _BehindPinning(*(getattr(config, f.name) for f in fields(config)))
        self._manager, self._job, self._pin, self._ahead = manager, job, pin, config.depth
        self._leases: list[WorkerLease[Any, Any]] = []
        self._results: Iterator[tuple[Request, Any]] | None = None
        self._lap = -1

    def begin(self, numbered: Numbered, place: Place, shared_seed: int | None) -> None:
        job = self._job
        if not self._leases:
            # Workers that do not start where PyTorch's would must not repeat the random numbers of those that did.
            if place.base_seed is not None:
                job.salt = mix(place.epoch)
            if place.position and not job.iterable:
                job.salt = mix(place.epoch, place.position, self._config.rank)
            self._lap, job.shared_seed = -1, shared_seed
        self._lap += 1
        if job.iterable and not place.turns:
            place.turns = [0] * self._config.count
        self._place = place
        self._requests = _Requests(numbered, place, self._config, job, self._lap, shared_seed)
        try:
            for _ in islice(self._requests, self._ahead):
                pass
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> Iterator[tuple[Request, Any]]:
        if not self._leases:
            self._leases.append(WorkerLease(self._manager, self._config, self._job))
        lease, first = self._leases[0], list(self._requests.open)
        for _ in lease.run((), first):
            pass
        self._salt()
        results = lease.run(chain(first, self._requests))
        if self._pin is not None:
            if len(self._leases) == 1:
                self._leases.append(
                    WorkerLease(WorkerManager(), WorkerConfig(1, "threads", prefetch_factor=1), _Pinning(self._pin))
                )
            results = ((item.value[0], pinned) for item, pinned in self._leases[1].run(map(AnyWorker, results)))
        self._results = results
        return results

    def _salt(self) -> None:
        """For a worker that replaces a dead one. That of an `IterableDataset` needs the same seed, to catch up."""
        if not self._job.iterable:
            self._job.salt = mix(self._place.epoch, self._place.position, self._config.rank, 1)

    def __next__(self) -> Any:
        requests, place = self._requests, self._place
        while True:
            request, result = self._wait()
            del requests.open[request]
            if not self._job.iterable:
                place.receive(request.turn, request.indices)
                self._salt()
                break
            if result is not NoBatch.STOPPED:
                place.receive_from(request.worker)  # type: ignore[arg-type]
                break
            requests.stopped.add(request.worker)
        if result is NoBatch.STOPPED:
            raise StopIteration
        if type(result) is Failure:
            raise result.take()
        return result

    def _wait(self) -> tuple[Request, Any]:
        if self._place.ended:
            raise StopIteration
        try:
            item = next(self._results or self._start(), None)
            if item is not None and item[1] is NoBatch.LOST:
                raise WorkerError(
                    f"DataLoader worker {item[0].worker} exited unexpectedly, and a new one cannot find its place in "
                    "the IterableDataset, because a persistent worker carries its random numbers over from earlier "
                    "epochs. With seed=, or without persistent_workers, it could"
                )
        except BaseException:
            self.close()
            raise
        if item is None:
            self._place.ended = True
            if not self._persistent:
                self.close()
            raise StopIteration
        return item

    def close(self) -> None:
        self._results = None
        while self._leases:
            self._leases.pop().end(sound=False)
