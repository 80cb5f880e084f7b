"""What a worker does in PyTorch's stead."""

import contextlib
import enum
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import TypeAlias

import numpy as np
import torch
from torch.utils.data import Dataset, IterDataPipe
from torch.utils.data._utils.worker import _generate_state
from torch.utils.data.graph_settings import apply_random_seed

from batchline._context.running import PLACE, STOP, WorkerInfo, heartbeat, running
from batchline._context.timing import SLOW_SECONDS, Detail, Probe, Timing
from batchline._loader.position import Position
from batchline._native.core import mix, swap_allocator
from batchline._types import Batch, Sample
from batchline._workers.torch_setup import introduce_worker
from batchline.torch._checkpoint import TorchCheckpoint
from batchline.torch._fetchers import MapFetcher, StreamFetcher
from batchline.torch._rows import TensorRows, rows_of


@dataclass(slots=True, eq=False)
class FetchRequest:
    """One batch. For indexed data `turn` is its number in the epoch; for an `IterableDataset`, among its worker's.

    `repetition` counts the passes since the workers were started, and `shared_seed` is the pass's for a `DataPipe`.
    """

    worker: int | None
    turn: int
    indices: Sample
    repetition: int = 0
    shared_seed: int | None = None
    # Where the pass stands once this batch has been received, and the indices of the batch before that position.
    end: int = 0
    checkpoint: TorchCheckpoint | None = None
    preceding: Sample = None

    def __reduce__(self) -> tuple[object, ...]:
        return FetchRequest, (self.worker, self.turn, self.indices, self.repetition, self.shared_seed)


class NoBatch(enum.Enum):
    STOPPED = enum.auto()  # the dataset raised StopIteration
    LOST = enum.auto()  # this worker replaces one whose place in its stream cannot be found again


Fetched: TypeAlias = tuple[Batch, Timing] | NoBatch


@dataclass(eq=False)
class FetchJob:
    """Workers copy the job as they start. With a `salt` they draw other random numbers than the `base_seed` gives."""

    dataset: Dataset
    iterable: bool
    batched: bool
    collate_fn: Callable[[Sample], Batch]
    drop_last: bool
    base_seed: int
    probe: Probe
    worker_init_fn: Callable[[int], object] | None = None
    salt: int | None = None
    pass_seed: int | None = None  # a DataPipe's
    _fetcher: MapFetcher | StreamFetcher | None = field(default=None, init=False)
    _repetition: int = field(default=-1, init=False)
    _turn: int = field(default=0, init=False)
    gathering = None

    def salt_new_workers(self, start: Position, checkpoint: TorchCheckpoint, rank: int) -> None:
        """Workers that do not start where PyTorch's would must not repeat the random numbers of those that did."""
        if start.offset and not self.iterable:
            self.salt = mix(start.epoch, start.offset, rank)
        elif checkpoint.base_seed is not None:
            self.salt = mix(start.epoch)

    def start(self, info: WorkerInfo, own_process: bool) -> None:
        if not own_process:
            return  # threads only gather rows, with the fetcher that the consumer has made
        base = self.base_seed if self.salt is None else mix(self.base_seed, self.salt) >> 2
        random.seed(base + info.id)
        torch.manual_seed(base + info.id)
        np.random.seed(_generate_state(base, info.id))
        self._seed_pipe(self.pass_seed)
        introduce_worker(info, self.dataset, base + info.id)
        if self.worker_init_fn is not None:
            self.worker_init_fn(info.id)
        if not self.iterable:
            self.open(self.rows())

    def rows(self) -> TensorRows | None:
        return rows_of(self.dataset, self.collate_fn) if self.batched else None

    def open(self, rows: TensorRows | None) -> None:
        """Begin a pass in this process."""
        if self.iterable:
            self._fetcher = StreamFetcher(self.dataset, self.batched, self.collate_fn, self.drop_last)
        else:
            self._fetcher = MapFetcher(self.dataset, self.batched, self.collate_fn, rows)

    def fetch(self, request: FetchRequest) -> tuple[Batch, Timing]:
        fetcher, probe = self._fetcher, self.probe
        assert fetcher is not None
        begun = probe.begin() if (started := perf_counter()) >= probe.due else None
        batch = fetcher.fetch(request.indices)
        read = perf_counter() - started - fetcher.collate_seconds
        details: tuple[Detail, ...] = () if begun is None else (probe.end(begun),)
        if read > SLOW_SECONDS and (loop := fetcher.loop) is not None and loop.slowest_seconds > SLOW_SECONDS:
            details += (Detail((loop.slowest_seconds, self.describe(request, loop.slowest))),)
        return batch, (read, 0.0, fetcher.collate_seconds, details)

    def _seed_pipe(self, seed: int | None) -> None:
        if isinstance(self.dataset, IterDataPipe):
            self.dataset = apply_random_seed(self.dataset, torch.Generator().manual_seed(seed))

    def __call__(self, task: FetchRequest) -> Fetched:
        try:
            return self._next(task) if self.iterable else self.fetch(task)
        except StopIteration:
            return NoBatch.STOPPED
        except Exception as error:
            # The first words are PyTorch's, which people search for.
            caught = f"Caught {type(error).__name__} in DataLoader worker process {running.worker.id}"  # type: ignore[union-attr]
            error.add_note(f"{caught}, while loading {self.describe(task, running.progress[PLACE])}")
            raise

    def _next(self, request: FetchRequest) -> Fetched:
        if request.repetition != self._repetition:
            if request.repetition and self._repetition < 0:
                return NoBatch.LOST
            if request.repetition:
                self._seed_pipe(request.shared_seed)
            self._repetition, self._turn, self._fetcher = request.repetition, 0, None
            self.open(None)
        if self._fetcher is None:
            return NoBatch.STOPPED  # `__iter__` raised, and the consumer has that exception
        if request.turn > self._turn:
            self.skip(request.indices, request.turn - self._turn)
        self._turn = request.turn + 1
        try:
            return self.fetch(request)
        except StopIteration:
            self._fetcher = None
            raise

    def skip(self, indices: Sample, count: int) -> None:
        """Load an `IterableDataset`'s next batches and drop them. Their exceptions have been raised before."""
        allocator = swap_allocator(None)
        try:
            for _ in range(count):
                if running.progress[STOP]:
                    raise SystemExit
                with contextlib.suppress(Exception):
                    self.fetch(FetchRequest(None, 0, indices))
                heartbeat()
                if isinstance(self._fetcher, StreamFetcher) and self._fetcher.ended:
                    break
        finally:
            swap_allocator(allocator)

    def describe(self, task: FetchRequest, place: int) -> str:
        if self.iterable:
            return f"its batch {task.turn} of {type(self.dataset).__name__}"
        indices = (
            task.indices.tolist() if isinstance(task.indices, np.ndarray | np.generic | torch.Tensor) else task.indices
        )
        if not self.batched:
            return f"the sample at index {indices!r:.200}"
        if isinstance(indices, list | tuple | range) and 0 <= place < len(indices):
            return f"the sample at index {indices[place]!r:.200}"
        return f"the batch of indices {indices!r:.200}"
