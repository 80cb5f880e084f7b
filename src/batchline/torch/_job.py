"""What a worker does in PyTorch's stead."""

import contextlib
import enum
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe
from torch.utils.data._utils.worker import _generate_state
from torch.utils.data.graph_settings import apply_random_seed

from batchline._context.running import WorkerInfo, running
from batchline._native.core import mix, swap_allocator
from batchline._workers.torch_setup import introduce_worker
from batchline.torch._fetchers import MapFetcher, StreamFetcher
from batchline.torch._rows import Rows, rows_of


@dataclass(slots=True, eq=False)
class Request:
    """One batch. For indexed data `turn` is its number in the epoch; for an `IterableDataset`, among its worker's.

    `lap` counts the passes since the workers were started, and `shared_seed` is the pass's for a `DataPipe`.
    """

    worker: int | None
    turn: int
    indices: Any
    lap: int = 0
    shared_seed: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Request, (self.worker, self.turn, self.indices, self.lap, self.shared_seed)


class NoBatch(enum.Enum):
    STOPPED = enum.auto()  # the dataset raised StopIteration
    LOST = enum.auto()  # this worker replaces one whose place in its stream cannot be found again


@dataclass(eq=False)
class FetchJob:
    """Workers copy the job as they start. With a `salt` they draw other random numbers than the `base_seed` gives."""

    dataset: Any
    iterable: bool
    batched: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    base_seed: int
    worker_init_fn: Callable[[int], Any] | None = None
    salt: int | None = None
    shared_seed: int | None = None
    _fetcher: Any = field(default=None, init=False)
    _lap: int = field(default=-1, init=False)
    _turn: int = field(default=0, init=False)
    gathering = None

    def start(self, info: WorkerInfo, own_process: bool) -> None:
        if not own_process:
            return  # threads only gather rows, with the fetcher that the consumer has made
        base = self.base_seed if self.salt is None else mix(self.base_seed, self.salt) >> 2
        random.seed(base + info.id)
        torch.manual_seed(base + info.id)
        np.random.seed(_generate_state(base, info.id))
        self._seed_pipe(self.shared_seed)
        introduce_worker(info, self.dataset, base + info.id)
        if self.worker_init_fn is not None:
            self.worker_init_fn(info.id)
        if not self.iterable:
            self.open(self.rows())

    def rows(self) -> Rows | None:
        return rows_of(self.dataset, self.collate_fn) if self.batched else None

    def open(self, rows: Rows | None) -> Callable[[Any], Any]:
        """Begin a pass in this process, and return the function from indices to a batch."""
        if self.iterable:
            self._fetcher = StreamFetcher(self.dataset, self.batched, self.collate_fn, self.drop_last)
        else:
            self._fetcher = MapFetcher(self.dataset, self.batched, self.collate_fn, rows)
        return self._fetcher.fetch

    def _seed_pipe(self, seed: int | None) -> None:
        if isinstance(self.dataset, IterDataPipe):
            self.dataset = apply_random_seed(self.dataset, torch.Generator().manual_seed(seed))

    def __call__(self, task: Request) -> Any:
        try:
            return self._next(task) if self.iterable else self._fetcher.fetch(task.indices)
        except StopIteration:
            return NoBatch.STOPPED
        except Exception as error:
            # The first words are PyTorch's, which people search for.
            caught = f"Caught {type(error).__name__} in DataLoader worker process {running.worker.id}"  # type: ignore[union-attr]
            error.add_note(f"{caught}, while loading {self.describe(task, running.progress[0])}")
            raise

    def _next(self, request: Request) -> Any:
        if request.lap != self._lap:
            if request.lap and self._lap < 0:
                return NoBatch.LOST
            if request.lap:
                self._seed_pipe(request.shared_seed)
            self._lap, self._turn, self._fetcher = request.lap, 0, None
            self.open(None)
        if self._fetcher is None:
            return NoBatch.STOPPED  # `__iter__` raised, and the consumer has that exception
        if request.turn > self._turn:
            self.skip(request.indices, request.turn - self._turn)
        self._turn = request.turn + 1
        try:
            return self._fetcher.fetch(request.indices)
        except StopIteration:
            self._fetcher = None
            raise

    def skip(self, indices: Any, count: int) -> None:
        """Load an `IterableDataset`'s next batches and drop them. Their exceptions have been raised before."""
        allocator = swap_allocator(None)
        try:
            for _ in range(count):
                if running.progress[2]:
                    raise SystemExit
                with contextlib.suppress(Exception):
                    self._fetcher.fetch(indices)
                if self._fetcher.ended:
                    break
        finally:
            swap_allocator(allocator)

    def describe(self, task: Request, place: int) -> str:
        if self.iterable:
            return f"its batch {task.turn} of {type(self.dataset).__name__}"
        indices = task.indices.tolist() if hasattr(task.indices, "tolist") else task.indices
        if not self.batched:
            return f"the sample at index {indices!r:.200}"
        if isinstance(indices, list | tuple | range) and 0 <= place < len(indices):
            return f"the sample at index {indices[place]!r:.200}"
        return f"the batch of indices {indices!r:.200}"
