"""The public loader."""

import copy
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, Literal, Self

from batchline._errors import EmptyError, Error, integer
from batchline._loader.cursor import Cursor, Mark
from batchline._loader.feed import Feed
from batchline._loader.indexed import IndexedFeed
from batchline._loader.job import BatchJob, Processing
from batchline._loader.options import Batching, Destination, ErrorPolicy, Placement, checked_workers
from batchline._loader.passes import Pass, Setup, Stats
from batchline._loader.sampler_view import SamplerView
from batchline._loader.staging import Stage
from batchline._loader.state import parse
from batchline._native.core import free_idle_memory
from batchline._order.iterable import as_indices
from batchline._order.plan import Task
from batchline._sources.adapt import as_dataset
from batchline._sources.dataset import is_indexed
from batchline._workers.failure import Failure
from batchline._workers.numa import Numa


class DataLoader:
    """Batches of a dataset: the same for any number of workers, split exactly over ranks, and resumable anywhere.

    Args:
        dataset: An array or tensor, a tuple or dict of them, a table, anything with `__len__` and `__getitem__`,
            or a stream.
        batch_size: Samples in each rank's batch. `None` hands samples over one by one.
        shuffle: A new order each epoch.
        sampler: The order, as a `Sampler` or any iterable of indices.
        batch_sampler: The batches, in place of `batch_size`, `shuffle` and `sampler`.
        drop_last: Drop the epoch's last step if it is incomplete.
        seed: Decides the order and all randomness in loading. `None` draws one, or on several ranks means 0.
        transform: A function of one sample; a list chains them; a tuple or dict applies them field by field.
        collate_fn: A function from a list of samples to a batch, or a tuple or dict of them.
        on_error: What a sample's exception leads to: "raise", "skip" or "replace".
        max_errors: How many may be skipped or replaced in an epoch: a count, a fraction, or `None` for any number.
        num_workers: 0 loads in the caller's thread. "auto" takes this rank's share of the cores.
        backend: "threads", "processes" or "ray". "auto" takes threads where none of the user's code runs.
        prefetch_factor: Batches loaded ahead for each worker.
        persistent_workers: Keep the workers between epochs, and load across an epoch's end.
        timeout: Seconds to wait for one batch before raising `LoaderTimeout`.
        worker_init_fn: Called in each new worker, with its number.
        multiprocessing_context: "fork", "forkserver", "spawn", or a context.
        numa: `True` or a `Numa`, to bind workers to NUMA nodes.
        distributed: `True` splits the data over the launcher's ranks, a process group over its own, `False` not at all.
        rank: This rank, with `world_size`, in place of asking the launcher.
        world_size: The number of ranks.
        presplit: Whether a foreign sampler or an `IterableDataset` already gives each rank its own share.
        even_steps: Give every rank the same number of steps.
        output: "numpy", "torch" or "jax". `None` means torch where samples hold tensors or there is a device.
        device: Where batches are copied to, one step ahead of their use.
        pin_memory: Hand over batches in pinned memory.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        *,
        sampler: Any = None,
        batch_sampler: Any = None,
        drop_last: bool = False,
        seed: int | None = None,
        transform: Any = None,
        collate_fn: Any = None,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        max_errors: int | float | None = 100,
        num_workers: int | Literal["auto"] = 0,
        backend: Literal["auto", "threads", "processes", "ray"] = "auto",
        prefetch_factor: int = 2,
        persistent_workers: bool = False,
        timeout: float | None = None,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        numa: bool | Numa | None = None,
        distributed: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        presplit: bool | None = None,
        even_steps: bool = True,
        output: Literal["numpy", "torch", "jax"] | None = None,
        device: Any = None,
        pin_memory: bool = False,
    ) -> None:
        batching = Batching.checked(batch_size, shuffle, sampler, batch_sampler, drop_last, even_steps, presplit)
        errors = ErrorPolicy.checked(on_error, max_errors)
        ranks = Placement(distributed, rank, world_size)
        if worker_init_fn is not None and not callable(worker_init_fn):
            raise TypeError(f"worker_init_fn must be a function, not {worker_init_fn!r}")
        if worker_init_fn is not None and backend == "auto":
            backend = "processes"  # such functions seed global generators, and ask PyTorch which worker this is
        config = checked_workers(
            num_workers, backend, prefetch_factor, persistent_workers, timeout, multiprocessing_context, numa
        )
        processing = Processing(
            transform, collate_fn, batching.batched or batching.batch_size is not None, errors.action
        )
        source = as_dataset(dataset)
        if is_indexed(source, sized=batching.sampler is None):
            feed: Feed = IndexedFeed(
                BatchJob(source, processing, backend != "threads", worker_init_fn), batching, ranks
            )
        else:
            from batchline._loader.stream_feed import stream_feed

            feed = stream_feed(source, processing, batching, ranks, config, worker_init_fn)
        cursor = Cursor(None if seed is None else _seed(seed), ranks)
        self._batching = batching
        self._setup = Setup(feed, cursor, ranks, config, errors, Destination.checked(output, device, pin_memory))
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()

    def __iter__(self) -> Iterator[Any]:
        return self._new_pass()

    def __aiter__(self) -> AsyncIterator[Any]:
        from batchline._loader.async_pass import AsyncPass

        return AsyncPass(self._new_pass(), self._setup.stats)

    def _new_pass(self) -> Pass:
        feed = self._setup.feed
        if isinstance(feed, IndexedFeed) and (epoch := feed.epoch_from_sampler()) is not None:
            self.set_epoch(epoch)
        self._passes.add(new := Pass(self._setup))
        return new

    def __len__(self) -> int:
        """This rank's steps in a whole epoch."""
        partition, total = self._setup.feed.extent()
        return partition.steps(total)

    def __bool__(self) -> bool:
        return True  # without this, `if loader:` would ask a stream for its length

    @property
    def dataset(self) -> Any:
        return self._setup.feed.dataset

    @property
    def batch_size(self) -> int | None:
        return self._batching.batch_size

    @property
    def batch_sampler(self) -> Any:
        """The one that was given, if any."""
        return self._batching.sampler if self._batching.batched else None

    @property
    def sampler(self) -> Any:
        """The sampler or batch sampler in use. Its `set_epoch` is the loader's."""
        return SamplerView(self._setup.feed, self._setup.cursor)

    @property
    def seed(self) -> int:
        """Assigning it counts from the next pass."""
        return self._setup.cursor.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._setup.cursor.seed = _seed(seed)

    @property
    def num_samples(self) -> int:
        """The positions in an epoch, over all ranks."""
        return self._setup.feed.extent()[1]

    @property
    def epoch(self) -> int:
        """The epoch that the state stands in."""
        return self._setup.cursor.epoch

    @property
    def step(self) -> int:
        """How many steps of an uninterrupted epoch, under this loader's settings, lie before the state."""
        return self._setup.feed.step_at(self._setup.cursor.mark.position)

    def set_epoch(self, epoch: int) -> None:
        """Pick the next pass's epoch. A loaded position in that epoch is kept."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """What the consumer has received, as a small JSON value that is equal on all ranks."""
        cursor = self._setup.cursor
        return self._setup.feed.save(cursor.mark, cursor.running).as_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from a state, whose seed is adopted."""
        parsed = parse(state)
        self._setup.feed.restore(parsed)
        self._setup.cursor.load(parsed.mark)

    def indices(self, step: int | None = None, epoch: int | None = None) -> Any:
        """The dataset's indices in this rank's batch at a step; with no arguments, in the batch last handed out."""
        task, progress = self._task(step, epoch), self._setup.cursor.progress
        return as_indices(task.indices if step is not None or progress is None else progress.indices)

    def batch(
        self, step: int | None = None, epoch: int | None = None, *, state: Mapping[str, Any] | None = None
    ) -> Any:
        """Rebuild one batch without those before it: that of a step, that after a state, or the one last handed out."""
        if state is not None and (step is not None or epoch is not None):
            raise TypeError("batch() takes a step and an epoch, or a state, not both")
        feed = self._indexed()
        task = self._task(step, epoch) if state is None else feed.task_after(parse(state))
        if feed.job.epoch_hooks and task.epoch != self.epoch and any(live.shares_dataset for live in self._passes):
            raise Error(f"cannot set the dataset to epoch {task.epoch} while worker threads read it in another")
        try:
            batch, indices, _ = feed.load(task)
        except Exception as error:
            raise Failure(error).error  # noqa: B904  # the same exception, unless it would end the caller's loop
        if not len(indices):
            raise EmptyError(f"no sample is left of {feed.job.describe(task, -1)}")
        return Stage(self._setup.destination).whole(batch)

    def _indexed(self) -> IndexedFeed:
        if not isinstance(feed := self._setup.feed, IndexedFeed):
            raise TypeError("a stream has no indices, so its batches cannot be had on demand")
        return feed

    def _task(self, step: int | None, epoch: int | None) -> Task:
        feed, cursor = self._indexed(), self._setup.cursor
        if step is None:
            if epoch is not None:
                raise TypeError("an epoch needs a step to go with it")
            if cursor.progress is None or not isinstance(cursor.progress.last, Task):
                raise IndexError("no batch has been handed out in this pass yet; name a step")
            return cursor.progress.last
        chosen = cursor.epoch if epoch is None else integer("epoch", epoch, 0, 2**63 - 1)
        return feed.task_at(Mark(cursor.mark.seed, chosen, feed.start_of(integer("step", step))))

    def stats(self) -> Stats:
        """Totals so far: `batches`, `samples`, `wait_seconds`, `errors` and `restarts`."""
        for live in list(self._passes):
            live.count_restarts()
        return copy.copy(self._setup.stats)

    def close(self) -> None:
        """End all workers and iterators, and free their memory. The state stays, and a new pass starts new workers."""
        for live in list(self._passes):
            live.close()
        self._setup.feed.close()
        self._setup.manager.close()
        free_idle_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_passes": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _passes=weakref.WeakSet())


def _seed(seed: int) -> int:
    return integer("seed", seed, 0, 2**64 - 1)
