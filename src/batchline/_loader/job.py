"""What a worker computes: from a task to a batch."""

import sys
from collections.abc import Callable
from time import perf_counter
from typing import TypeAlias

from batchline._collate.tree import copied
from batchline._context.running import WorkerInfo, running
from batchline._context.seeding import mark_globals, seed_globals
from batchline._context.timing import SLOW_SECONDS, Detail, Probe
from batchline._loader.assembly import DATASET, GLOBALS, AssemblingJob, Assembly, Readers
from batchline._loader.processing import Processing
from batchline._loader.producer import Loaded
from batchline._native.core import mix
from batchline._order.iterable import as_list
from batchline._order.plan import Task
from batchline._sources.dataset import Dataset, as_source, hooks
from batchline._sources.protocol import describe_index
from batchline._workers.protocol import TaskGathering

WorkerInit: TypeAlias = Callable[[int], object] | None


def plus(loaded: Loaded, read: float, details: tuple[Detail, ...]) -> Loaded:
    """A result with more in its timing."""
    batch, indices, errors, timing = loaded
    return batch, indices, errors, (timing[0] + read, timing[1], timing[2], timing[3] + details)


class BatchJob(AssemblingJob):
    """Seeds, transforms and collates. With `seeded`, the user's code finds the global generators seeded."""

    def __init__(self, dataset: object, processing: Processing, seeded: bool, worker_init_fn: WorkerInit) -> None:
        self.dataset, self.processing, self.seeded, self._worker_init_fn = dataset, processing, seeded, worker_init_fn
        self.pass_seed = 0  # the epoch's seed in the pass that starts the workers
        self._own_process = False
        self.cold, self._probe = 1, Probe(processing.step_times)
        self._seed_hooks: list[Callable[[int], object]] = []

    def start(self, info: WorkerInfo, own_process: bool) -> None:
        self.cold = 1 if own_process else info.num_workers
        if own_process:
            from batchline._workers.torch_setup import introduce_worker

            self._own_process = True
            seed_globals(key := mix(self.pass_seed, DATASET, info.rank, info.id))
            introduce_worker(info, self.dataset, key >> 1)
        if self._worker_init_fn is not None:
            self._worker_init_fn(info.id)

    def load(self, readers: Readers, task: Task) -> Loaded:
        outer = running.scope
        restore = mark_globals() if self.seeded and not self._own_process else None
        try:
            if perf_counter() < self._probe.due:
                return Assembly(self, readers, task).run()
            begun = self._probe.begin()
            loaded = Assembly(self, readers, task).run()
            return plus(loaded, 0.0, (self._probe.end(begun),))
        finally:
            running.scope = outer
            if restore is not None:
                restore()

    def seed(self, key: int) -> None:
        if self.seeded:
            seed_globals(mix(key, GLOBALS))
            for number, seed in enumerate(self._seed_hooks):
                seed(mix(key, DATASET, number) >> 32)


class IndexedJob(BatchJob):
    dataset: Dataset

    def __init__(self, dataset: Dataset, processing: Processing, seeded: bool, worker_init_fn: WorkerInit) -> None:
        super().__init__(dataset, processing, seeded, worker_init_fn)
        self._epoch: int | None = None
        self._adapt()
        self.seeded = seeded and self.runs_user_code

    def _adapt(self) -> None:
        """Again in each worker process, which has a copy of the dataset that `worker_init_fn` may have changed."""
        dataset, processing = self.dataset, self.processing
        self.source = source = as_source(dataset)
        self.runs_user_code = processing.user_code or source.runs_user_code
        self._seed_hooks, self.epoch_hooks = hooks(dataset, "seed"), hooks(dataset, "set_epoch")
        # These hand out the very objects that they hold, and the user's code may write to them.
        shares_samples = type(dataset) in (list, tuple, dict) and processing.user_code
        self._readers = Readers(
            (lambda index: copied(dataset[index])) if shares_samples else source.read,
            source.read_samples if processing.batched else None,
            source.read_batch if processing.plain else None,
        )
        # Where nothing can ask for a seed or the epoch, a batch is one call.
        needs_scope = self.runs_user_code or self.epoch_hooks or processing.batch_transform or processing.padded_size
        self._read_directly = None if needs_scope else self._readers.batch

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | dict.fromkeys(("source", "_seed_hooks", "epoch_hooks", "_readers", "_read_directly"))

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._adapt()

    @property
    def gathering(self) -> TaskGathering[Task, Loaded] | None:
        if not self._read_directly or self._worker_init_fn is not None or (native := self.source.native_batch) is None:
            return None
        prepare, finish = native
        return lambda task: prepare(task.indices), lambda task, rows, seconds: (
            finish(rows),
            task.indices,
            (),
            (seconds, 0.0, 0.0, ()),
        )

    def start(self, info: WorkerInfo, own_process: bool) -> None:
        super().start(info, own_process)
        if own_process:
            self._adapt()

    def enter_epoch(self, epoch: int | None, again: bool = False) -> int | None:
        """Tell this copy of the dataset its epoch, and return the one before."""
        before = self._epoch
        if epoch is not None and (again or epoch != before):
            for set_epoch in self.epoch_hooks:
                set_epoch(epoch)
            self._epoch = epoch
        return before

    def __call__(self, task: Task) -> Loaded:
        if self._read_directly is not None and (started := perf_counter()) < self._probe.due:
            try:
                batch = self._read_directly(task.indices)  # type: ignore[arg-type]
                if (seconds := perf_counter() - started) < 10 * SLOW_SECONDS:
                    return batch, task.indices, (), (seconds, 0.0, 0.0, ())
                return batch, task.indices, (), (seconds, 0.0, 0.0, (Detail((seconds, self.describe(task, -1))),))
            except Exception:
                pass  # the long way finds the sample, and names it
        self.enter_epoch(task.epoch)
        unseeded_torch = self.seeded and "torch" not in sys.modules
        loaded = self.load(self._readers, task)
        # If a sample was the first to import PyTorch, it found that unseeded.
        return self.load(self._readers, task) if unseeded_torch and "torch" in sys.modules else loaded

    def locate(self, task: Task, index: int) -> str:
        return describe_index(self.source, index)

    def describe(self, task: Task, place: int) -> str:
        indices = as_list(task.indices)
        if 0 <= place < len(indices):
            return f"the sample at {self.locate(task, indices[place])}"
        more = f" and {len(indices) - 16} more" if len(indices) > 16 else ""
        return f"the batch of indices {indices[:16]}{more}"
