"""The public loader."""

import weakref
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Literal, Self, cast

from batchline._collate.fieldwise import Spec
from batchline._context.ranks import Ranks
from batchline._context.user_code import is_sharding
from batchline._errors import EmptyError, Error, integer
from batchline._loader.indexed import IndexedProducer
from batchline._loader.iterator import EpochIterator, LoaderContext
from batchline._loader.job import IndexedJob, WorkerInit
from batchline._loader.lightning import follow_lightning
from batchline._loader.options import (
    Batching,
    ErrorPolicy,
    Placement,
    ProcessGroup,
    StartMethod,
    checked_workers,
    flag,
    settled,
)
from batchline._loader.position import EpochTracker, Position
from batchline._loader.processing import Processing
from batchline._loader.producer import SavingProducer, is_empty
from batchline._loader.sampler_view import SamplerView
from batchline._loader.staging import checked_staging
from batchline._loader.state import parse
from batchline._loader.stats import Meter, Stats
from batchline._native.core import free_idle_memory
from batchline._order.adapter import AnySampler
from batchline._order.iterable import Keys, as_keys
from batchline._order.plan import Task
from batchline._sources.adapt import as_dataset
from batchline._sources.dataset import is_indexed
from batchline._types import Batch, StateDict
from batchline._workers.failure import Failure
from batchline._workers.manager import WorkerManager
from batchline._workers.numa import Numa
from batchline._workers.protocol import WorkerConfig


class DataLoader:
    """Batches of a dataset, by `for` or `async for`. Each loop over the loader, called a pass, is the next epoch.

    The batches are the same for any number of workers, and a run resumes in mid-epoch from `state_dict()`. A rank is
    one process of a distributed run. `len(loader)` is this rank's steps in a whole epoch, and `with` calls `close()`.

    Args:
        dataset: An array or tensor, a tuple or dict of them, a table, anything with `__len__` and `__getitem__`,
            or any other iterable, which is read as a stream.
        batch_size: The samples in each rank's batch. `None` gives samples one by one.
        shuffle: Use a new random order in each epoch.
        sampler: The order, as a `Sampler` or any iterable of indices.
        batch_sampler: The indices of each batch, in place of `batch_size`, `shuffle` and `sampler`.
        drop_last: Drop the epoch's last step if it is incomplete.
        pad_last: Fill short batches with repeated samples, and give each batch as `Padded(batch, mask)`. The mask is
            true for the real samples.
        seed: Decides the order and all random numbers in loading. `None` draws a seed, or on several ranks means 0.
        transform: A function of one sample. A list of functions runs one after the other, and a tuple or dict has one
            for each field of the sample.
        collate_fn: A function from a list of samples to a batch, or a tuple or dict with one for each field.
        batch_transform: A function of the collated batch, in the same forms as `transform`. It runs in the worker.
        on_error: What to do when a sample raises: "raise" the error, "skip" the sample, or "replace" it by another.
        max_errors: How many samples each rank may skip or replace in an epoch: a count, a fraction of its epoch, or
            `None` for any number.
        num_workers: How many workers load in parallel. 0 loads in your own thread, "auto" takes this rank's share of
            the cores, and "adaptive" changes the number as it runs.
        backend: What the workers are: "threads", "processes" or "ray". "auto" takes threads if none of your code runs
            in them, and otherwise processes.
        prefetch_factor: How many batches each worker loads ahead.
        persistent_workers: Keep the workers between epochs, and load the next epoch's first batches early.
        timeout: Seconds to wait for one batch before raising `LoaderTimeout`.
        worker_init_fn: Called in each new worker, with its number.
        multiprocessing_context: How processes start: "fork", "forkserver", "spawn", or a context.
        numa: `True` or a `Numa`, to bind workers to NUMA nodes.
        distributed: `True` splits the data over the ranks that the launcher started, and a process group over its own
            ranks. `False` gives every rank all the data. Under a launcher of several ranks, you must choose.
        rank: This process's rank. Give it with `world_size`, in place of `distributed`.
        world_size: The number of ranks.
        presplit: Whether an iterable sampler or an `IterableDataset` already gives each rank its own share. On
            several ranks, you must say.
        even_steps: Give every rank the same number of steps. `False` never moves or repeats a sample to that end.
        output: The kind of array in a batch: "numpy", "torch" or "jax". `None` means JAX if `device` is JAX's, torch
            if samples hold tensors or `device` or `pin_memory` is set, and otherwise NumPy.
        device: Where to copy each batch, one step ahead of its use. A JAX sharding that spans processes gives global
            arrays, and decides the rank.
        pin_memory: Put batches in pinned memory, from which a GPU copies faster.
    """

    def __init__(
        self,
        dataset: object,
        batch_size: int | None = 1,
        shuffle: bool = False,
        *,
        sampler: AnySampler | None = None,
        batch_sampler: AnySampler | None = None,
        drop_last: bool = False,
        pad_last: bool = False,
        seed: int | None = None,
        transform: Spec = None,
        collate_fn: Spec = None,
        batch_transform: Spec = None,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        max_errors: int | float | None = 100,
        num_workers: int | Literal["auto", "adaptive"] = 0,
        backend: Literal["auto", "threads", "processes", "ray"] = "auto",
        prefetch_factor: int = 2,
        persistent_workers: bool = False,
        timeout: float | None = None,
        worker_init_fn: WorkerInit = None,
        multiprocessing_context: StartMethod = None,
        numa: bool | Numa | None = None,
        distributed: bool | ProcessGroup | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        presplit: bool | None = None,
        even_steps: bool = True,
        output: Literal["numpy", "torch", "jax"] | None = None,
        device: object = None,
        pin_memory: bool = False,
    ) -> None:
        batching = Batching.checked(batch_size, shuffle, sampler, batch_sampler, drop_last, even_steps, presplit)
        batching = batching.padded() if flag("pad_last", pad_last) else batching
        errors = ErrorPolicy.checked(on_error, max_errors)
        ranks = Placement(distributed, rank, world_size)
        rows = None
        if is_sharding(device) and not device.is_fully_addressable:
            from batchline._loader.global_batches import check_shapes, checked_rows

            if rows := checked_rows(device, ranks.given, batching.batch_size):
                ranks = Placement(None, rows.rank, rows.world_size)
            seed = 0 if seed is None else seed  # replicas must agree, also where they are the only rank
        if worker_init_fn is not None and not callable(worker_init_fn):
            raise TypeError(f"worker_init_fn must be a function, not {worker_init_fn!r}")
        if worker_init_fn is not None and backend == "auto":
            backend = "processes"  # such functions seed global generators, and ask PyTorch which worker this is
        workers = checked_workers(
            num_workers, backend, prefetch_factor, persistent_workers, timeout, multiprocessing_context, numa
        )
        batched = batching.batched or batching.batch_size is not None
        processing = Processing(transform, collate_fn, batched, on_error, batch_transform)
        processing.padded_size = batching.batch_size if batching.pad_last else None
        self._dataset = dataset = as_dataset(dataset)
        self._batching, self._processing = batching, processing
        self._producer: SavingProducer
        if is_indexed(dataset, sized=batching.sampler is None):
            job = IndexedJob(dataset, processing, backend != "threads", worker_init_fn)
            self._producer = IndexedProducer(job, batching, ranks)
        else:
            from batchline._loader.stream import stream_producer

            self._producer = stream_producer(dataset, processing, batching, ranks, workers, worker_init_fn)
        self._tracker = EpochTracker(None if seed is None else _seed(seed), ranks)
        if rows:
            check_shapes(rows, batching, processing, self._producer.length)
        staging = checked_staging(output, device, pin_memory, rows)
        self._context = LoaderContext(self._tracker, ranks, workers, staging, WorkerManager(), Meter(), errors)
        if workers.adaptive:
            from batchline._loader.adaptive import Tuner

            self._context = self._context._replace(tuner=Tuner(self._context.meter))
        self._just_loaded: StateDict | None = None
        self._iterators: weakref.WeakSet[EpochIterator] = weakref.WeakSet()

    def __iter__(self) -> Iterator[Batch]:
        follow_lightning(self, self._just_loaded)
        return self._new_iterator()

    def __aiter__(self) -> AsyncIterator[Batch]:
        from batchline._loader.async_iterator import AsyncEpochReader
        from batchline._stream.async_iterator import AsyncAdapter

        return AsyncAdapter(AsyncEpochReader(self._new_iterator()))

    def _new_iterator(self) -> EpochIterator:
        self._just_loaded = None
        if isinstance(self._producer, IndexedProducer) and (epoch := self._producer.epoch_from_sampler()) is not None:
            self.set_epoch(epoch)
        self._iterators.add(iterator := EpochIterator(self._producer, self._context))
        return iterator

    def __len__(self) -> int:
        """This rank's steps in a whole epoch."""
        return self._producer.length().steps

    def __bool__(self) -> bool:
        return True  # without this, `if loader:` would ask a stream for its length

    @property
    def dataset(self) -> object:
        """The dataset. Arrays that you passed are wrapped in `Arrays`."""
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        """The samples in each rank's batch."""
        return self._batching.batch_size

    @property
    def batch_sampler(self) -> AnySampler | None:
        """The batch sampler that you passed, or `None`."""
        return self._batching.sampler if self._batching.batched else None

    @property
    def sampler(self) -> SamplerView:
        """The sampler or batch sampler in use. Calling its `set_epoch` sets the loader's epoch."""
        return SamplerView(self._producer, self._tracker)

    @property
    def seed(self) -> int:
        """The seed. If you assign another, it counts from the next pass."""
        return self._tracker.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._tracker.seed = _seed(seed)

    @property
    def num_samples(self) -> int:
        """The length of an epoch over all ranks: in samples, or under a batch sampler in batches."""
        return self._producer.length().positions

    @property
    def epoch(self) -> int:
        """The epoch that is running or, between passes, the one that comes next."""
        return self._tracker.epoch

    @property
    def step(self) -> int:
        """The steps done in this epoch. After a resume, they are counted as if with this batch size and these ranks."""
        return self._producer.step_at(self._tracker.position.offset)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. If you have loaded a state from that epoch, its position is kept."""
        self._tracker.set_epoch(epoch)

    def state_dict(self) -> StateDict:
        """The seed, the epoch and the position after your last batch, as a small JSON value that all ranks share."""
        return self._producer.save(self._tracker.position).as_dict()

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Make the next pass continue from a saved state, with that state's seed.

        The workers, the batch size and the number of ranks may have changed. Another sampler or dataset length raises
        `StateError`.
        """
        self._tracker.load(self._producer.restore(parse(state)))
        self._just_loaded = dict(state)

    def indices(self, step: int | None = None, epoch: int | None = None) -> Keys:
        """The dataset's indices in this rank's batch at a step, or with no arguments in the batch that you last got.

        Only the second form shows which samples were skipped or replaced.
        """
        task, current = self._task(step, epoch), self._tracker.current
        planned = task.indices[:0] if task.filler else task.indices
        return as_keys(planned if step is not None or current is None else cast(Keys, current.indices))

    def batch(
        self, step: int | None = None, epoch: int | None = None, *, state: Mapping[str, object] | None = None
    ) -> Batch:
        """Rebuild one batch without loading those before it. With no arguments, it is the batch that you last got.

        Args:
            step: The batch's number in its epoch, from 0.
            epoch: Its epoch; by default the present one.
            state: A saved state, in place of `step` and `epoch`. You get the batch that follows it.
        """
        if state is not None and (step is not None or epoch is not None):
            raise TypeError("batch() takes a step and an epoch, or a state, not both")
        producer = self._indexed()
        task = self._task(step, epoch) if state is None else producer.task_after(parse(state))
        if producer.job.epoch_hooks and task.epoch != self.epoch and any(it.shares_dataset for it in self._iterators):
            raise Error(f"cannot set the dataset to epoch {task.epoch} while worker threads read it in another")
        try:
            batch, *_ = loaded = producer.load(task)
        except Exception as error:
            raise Failure(error).error  # noqa: B904  # the same exception, unless it would end the caller's loop
        if is_empty(loaded):
            raise EmptyError(f"no sample is left of {batch}")
        if self._context.staging is None:
            return batch
        staging = self._context.staging()
        return staging.finish(staging.begin(batch))

    def _indexed(self) -> IndexedProducer:
        if not isinstance(self._producer, IndexedProducer):
            raise TypeError("a stream has no indices, so its batches cannot be had on demand")
        return self._producer

    def _task(self, step: int | None, epoch: int | None) -> Task:
        producer, tracker = self._indexed(), self._tracker
        if step is None:
            if epoch is not None:
                raise TypeError("an epoch needs a step to go with it")
            if tracker.current is None or not isinstance(tracker.current.last, Task):
                raise IndexError("this pass over the loader has given no batch yet; name a step")
            return tracker.current.last
        chosen = tracker.epoch if epoch is None else integer("epoch", epoch, 0, 2**63 - 1)
        return producer.task_at(Position(tracker.position.seed, chosen, producer.offset_of(integer("step", step))))

    def stats(self) -> Stats:
        """Counts and timings so far. Printed, they say whether the loader holds the training back, and what to try."""
        return self._stats(may_adapt=True)

    def _stats(self, may_adapt: bool) -> Stats:
        from batchline._loader.verdict import report

        for iterator in list(self._iterators):
            iterator.count_restarts()
        return report(self._context.meter, self._workers(), self._producer.reading, may_adapt)

    def _workers(self) -> WorkerConfig:
        """Those of the latest pass, or else of the first."""
        context = self._context
        return context.meter.config or settled(context.workers, Ranks(), self._producer.needs_processes(), False)

    def __repr__(self) -> str:
        config = self._workers()
        workers = f"{config.count}{' (adaptive)' * config.adaptive}" + f", backend={config.backend!r}" * bool(
            config.count
        )
        return f"<DataLoader of {type(self._dataset).__name__}, batch_size={self.batch_size}, workers={workers}>"

    def close(self) -> None:
        """End all workers and passes, and free their memory. The state stays, and a new pass starts new workers."""
        for iterator in list(self._iterators):
            iterator.close()
        self._producer.close()
        self._context.manager.close()
        free_idle_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_iterators": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _iterators=weakref.WeakSet())


def _seed(seed: int) -> int:
    return integer("seed", seed, 0, 2**64 - 1)
