"""The iterator that draws from PyTorch's generators what, and when, PyTorch's own would."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import torch
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind, _sharding_worker_init_fn
from torch.utils.data.graph_settings import apply_sharding

from batchline._errors import StateError
from batchline._loader.iterator import EpochIterator, LoaderContext
from batchline._loader.options import Placement
from batchline._loader.position import EpochTracker, Position
from batchline._loader.staging import Staging
from batchline._loader.stats import Meter
from batchline._types import Batch, Sample
from batchline._workers.failure import Failure
from batchline._workers.manager import WorkerManager
from batchline._workers.protocol import WorkerConfig
from batchline.torch._checkpoint import Snapshot, TorchCheckpoint, checksum, sampler_epoch
from batchline.torch._job import FetchJob, NoBatch
from batchline.torch._producer import Numbered, TorchProducer
from batchline.torch._rows import sliced

# A batch of a TensorDataset with fewer bytes is gathered sooner than it is passed from one thread to another.
_WORTH_A_THREAD = 1 << 20


class TorchIterator(_BaseDataLoaderIter):
    """PyTorch's base class makes the draws and gives the warnings; batchline's iterator does the rest."""

    _base_seed: int
    _epoch: EpochIterator | None = None
    _context: LoaderContext | None = None
    _before_first: Callable[[], None] | None = None

    def __init__(
        self, loader: DataLoader, base_seed: int | None, tracker: EpochTracker, manager: WorkerManager, meter: Meter
    ) -> None:
        # A resumed pass of persistent workers was not their first, so it drew nothing here.
        untouched = None if base_seed is None else Snapshot.take(loader)
        super().__init__(loader)
        if untouched is not None and base_seed is not None:
            untouched.restore(loader)
            self._base_seed = base_seed
        if self._num_workers == 0 and self._timeout != 0:
            raise AssertionError("a DataLoader without workers requires timeout == 0")
        if self._num_workers and loader.prefetch_factor is not None and loader.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        self._tracker, self._manager, self._meter, self._repetition = tracker, manager, meter, 0

    def _set_up(self, loader: DataLoader) -> LoaderContext:
        iterable, count = self._dataset_kind == _DatasetKind.Iterable, self._num_workers
        batched, probe = self._auto_collation, self._meter.probe
        job = FetchJob(self._dataset, iterable, batched, self._collate_fn, self._drop_last, self._base_seed, probe)
        job.worker_init_fn = loader.worker_init_fn if count else None
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            if count:
                job.worker_init_fn = partial(_sharding_worker_init_fn, job.worker_init_fn, self._world_size, self._rank)
            else:
                apply_sharding(self._dataset, self._world_size, self._rank)
        rows = job.rows() if job.worker_init_fn is None else None
        pin = (self._pin_memory_device or "cuda") if self._pin_memory else None
        config = (WorkerConfig if pin is None else _BehindPinning)(
            count,
            "processes" if rows is None else "threads",
            loader.prefetch_factor or 2,
            self._persistent_workers,
            self._timeout or None,
            loader.multiprocessing_context,
            rank=self._rank,
            in_order=loader.in_order,
        )
        self._job, self._rows, self._ahead = job, rows, count * config.prefetch_factor
        if rows is not None and pin is None and rows.row_bytes * (loader.batch_size or 1) < _WORTH_A_THREAD:
            config = replace(config, count=0, timeout=None)
        staging = None if pin is None else partial(_Pinning, pin, config.count > 0)
        ranks = Placement(True, self._rank, self._world_size)
        return LoaderContext(self._tracker, ranks, config, staging, manager=self._manager, meter=self._meter)

    def begin(self, loader: DataLoader, checkpoint: TorchCheckpoint) -> None:
        """Begin the tracker's next pass. Persistent workers keep this iterator for all of theirs."""
        first_seed, start = self._shared_seed, self._tracker.upcoming
        if self._num_workers:
            self._reset(loader)
        if self._epoch is not None:
            self._epoch.close()
        self._context = context = self._context or self._set_up(loader)
        job, config, self._num_yielded = self._job, context.workers, start.offset
        # New workers keep a DataPipe's seed from before the reset.
        job.pass_seed = first_seed if checkpoint.base_seed is None else self._shared_seed
        self._repetition = self._repetition + 1 if self._manager.has_workers else 0
        if not self._repetition:
            job.salt_new_workers(start, checkpoint, config.rank)
        if job.iterable and not checkpoint.turns:
            checkpoint.turns = [0] * config.count
        if not config.count or self._rows is not None:
            job.open(self._rows)
        numbered = self._numbered(loader, start, checkpoint)
        producer = TorchProducer(job, numbered, checkpoint, config, self._ahead, self._repetition)
        self._epoch = epoch = EpochIterator(producer, context)
        state = epoch.begin()
        state.record_start(checkpoint)
        # After `next(iter(loader))` PyTorch's order moves on, though the epoch's number does not.
        state.first, state.received = False, start.offset
        try:
            epoch.start(state)
        except BaseException:
            self._shutdown_workers()
            raise
        if not self._num_workers and not start.offset:
            self._before_first = partial(_note_first_next, loader, checkpoint)

    def _numbered(self, loader: DataLoader, start: Position, checkpoint: TorchCheckpoint) -> Numbered:
        """The batches of indices that are still to come."""
        resumed = start.offset > 0 or bool(checkpoint.beyond)
        if self._job.iterable:
            if resumed and not self._num_workers:
                (checkpoint.at_next or checkpoint.at_iter).restore(loader)
                self._job.skip(next(self._sampler_iter), start.offset)
            return enumerate(self._sampler_iter)
        if resumed and checkpoint.at_next is not None:
            checkpoint.at_next.restore(loader)
        order = (self._rows is not None and sliced(self._index_sampler)) or self._sampler_iter
        return _rest(order, start.offset, checkpoint) if resumed else enumerate(order)

    def __next__(self) -> Batch:
        if self._before_first is not None:
            before_first, self._before_first = self._before_first, None
            before_first()
        # The base class spends longer on a label for the profiler than a small batch takes to gather.
        if self._IterableDataset_len_called is not None or torch.autograd._profiler_enabled():
            return super().__next__()
        batch = self._next_data()
        self._num_yielded += 1
        return batch

    def _next_data(self) -> Batch:
        batch = self._epoch.__next__()  # type: ignore[union-attr]
        if type(batch) is Failure:
            raise batch.take()
        if type(batch) is NoBatch:
            raise StopIteration
        return batch

    def count_restarts(self) -> None:
        if self._epoch is not None:
            self._epoch.count_restarts()

    def _shutdown_workers(self) -> None:
        """PyTorch's name for this, which scripts use."""
        if self._epoch is not None:
            self._epoch.end_workers()
            if self._manager.has_workers:
                self._manager.close()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self._shutdown_workers()


class _BehindPinning(WorkerConfig):
    """The pinning thread holds one batch of the `prefetch_factor × num_workers` that PyTorch has under way."""

    __slots__ = ()

    @property
    def depth(self) -> int:
        return max(1, super().depth - 1)


class _Pinning(Staging):
    """By PyTorch's rules for what is pinned."""

    def __init__(self, kind: str, threaded: bool) -> None:
        self._kind, self.threaded = kind, threaded
        self._module = getattr(torch, kind, torch.cpu)
        self._device = self._module.current_device() if threaded and hasattr(self._module, "set_device") else None
        self._thread_ready = 0

    def begin(self, batch: Batch, /) -> Batch:
        if self.threaded and self._thread_ready != (thread := threading.get_ident()):
            self._thread_ready = thread
            torch.set_num_threads(1)  # for this thread
            if self._device is not None:
                self._module.set_device(self._device)
        try:
            return pin_memory(batch, self._kind)
        except Exception as error:
            return Failure(error)

    def finish(self, begun: Batch, /) -> Batch:
        return begun


def _note_first_next(loader: DataLoader, checkpoint: TorchCheckpoint) -> None:
    checkpoint.at_next, checkpoint.sampler_epoch = Snapshot.take(loader), sampler_epoch(loader)


def _rest(order: Iterator[Sample], received: int, checkpoint: TorchCheckpoint) -> Numbered:
    """Read the sampler up to a loaded position, and return the batches that are still to come."""
    numbered = enumerate(order)
    turn, last = next(islice(numbered, received - 1, None), (None, None)) if received else (-1, None)
    if turn is None:
        raise StateError(f"the state is after batch {received}, but the sampler ends before that")
    if checkpoint.checksum is not None and checkpoint.checksum != checksum(last):
        warnings.warn(
            "the sampler does not repeat the order in which the state was saved, so this epoch may repeat or miss "
            "samples. Give the sampler state_dict() and load_state_dict(), or the loader a seed=",
            RuntimeWarning,
            stacklevel=2,
        )
    checkpoint.checksum = checksum(last)
    return (item for item in numbered if item[0] not in checkpoint.beyond)
