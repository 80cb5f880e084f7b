"""What a worker computes: from a task to a batch."""

import errno
import sys
from collections.abc import Callable, Iterator, Sized
from typing import Any, TypeAlias

from batchline._collate.fieldwise import as_collate, as_transform, defers, functions_in
from batchline._collate.tensors import one_kind
from batchline._collate.tree import copied
from batchline._context.running import Scope, WorkerInfo, running
from batchline._context.seeding import mark_globals, seed_globals
from batchline._context.user_code import runs_user_code
from batchline._errors import Skip
from batchline._native.core import mix, swap_allocator
from batchline._order.plan import Task
from batchline._sources.dataset import as_source, hooks
from batchline._sources.protocol import describe_index
from batchline._workers.failure import Failure

# The batch, the indices of the samples that are in it, and the errors that were passed over.
Loaded: TypeAlias = tuple[Any, Sized, tuple[Failure, ...]]

# Words that part the keys derived from an epoch's seed. They are part of the stored order.
_SAMPLE, _BATCH = 0x73616D706C65, 0x6261746368
_FETCH, _COLLATE, _GLOBALS, _DATASET = range(4)
_NOTHING: Any = object()


class Processing:
    """What is done with samples once they are fetched."""

    def __init__(self, transform: Any, collate_fn: Any, batched: bool, on_error: str) -> None:
        transforms = list(functions_in("transform", transform))
        collates = [function for function in functions_in("collate_fn", collate_fn) if function is not list]
        self.user_code = any(map(runs_user_code, transforms + collates))
        self.on_error = on_error
        self.batched = batched
        self.plain = batched and transform is None and collate_fn is None
        self.transform = as_transform(transform)
        can_defer = batched and collate_fn is None and any(map(defers, transforms))
        self.deferring = as_transform(transform, defer=True) if can_defer else None
        # Without batches, collate_fn takes the one sample, as in PyTorch.
        self._collate = as_collate(collate_fn) if batched else as_transform(collate_fn)
        self._may_mix_kinds = not batched or callable(collate_fn)

    def collate(self, samples: list[Any]) -> Any:
        given = samples if self.batched else samples[0]
        batch = given if self._collate is None else self._collate(given)
        return one_kind(batch) if self._may_mix_kinds else batch


class BatchJob:
    """Loads the batches of an indexed dataset. With `seeded`, user code finds the global generators seeded."""

    def __init__(
        self, dataset: Any, processing: Processing, seeded: bool, worker_init_fn: Callable[[int], Any] | None
    ) -> None:
        self.dataset, self.processing = dataset, processing
        self.user_code = processing.user_code or self._runs_user_code()
        self._seeded = seeded and self.user_code
        self._worker_init_fn = worker_init_fn
        self._own_process = False
        self.pass_seed = 0  # the epoch's seed in the pass that starts the workers
        self._epoch: int | None = None
        self._find_methods()

    def _runs_user_code(self) -> bool:
        return as_source(self.dataset).runs_user_code

    def _find_methods(self) -> None:
        self.source = as_source(self.dataset)
        self._getbatch = self.source.read_batch if self.processing.plain else None
        self._getitems = self.source.read_samples if self.processing.batched else None
        self._seed_hooks = hooks(self.dataset, "seed")
        self.epoch_hooks = hooks(self.dataset, "set_epoch")
        self._bare = self._getbatch is not None and not self.user_code and not self.epoch_hooks

    @property
    def gathering(self) -> Any:
        if not self._bare or self._worker_init_fn is not None or (found := self.source.native_batch) is None:
            return None
        before, after = found
        return lambda task: before(task.indices), lambda task, rows: (after(rows), task.indices, ())

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "source": None,
            "_getbatch": None,
            "_getitems": None,
            "_seed_hooks": [],
            "epoch_hooks": [],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._find_methods()

    def start(self, info: WorkerInfo, own_process: bool) -> None:
        key = mix(self.pass_seed, _DATASET, info.rank, info.id)
        if own_process:
            from batchline._workers.torch_setup import introduce_worker

            self._own_process = True
            seed_globals(key)
            introduce_worker(info, self.dataset, key >> 1)
        if self._worker_init_fn is not None:
            self._worker_init_fn(info.id)
        if own_process:
            self._find_methods()

    def enter_epoch(self, epoch: int | None, again: bool = False) -> int | None:
        """Tell this copy of the dataset its epoch, and return the one before."""
        before = self._epoch
        if epoch is not None and (again or epoch != before):
            for set_epoch in self.epoch_hooks:
                set_epoch(epoch)
            self._epoch = epoch
        return before

    def __call__(self, task: Task) -> Loaded:
        if self._bare:
            try:
                return self._getbatch(task.indices), task.indices, ()  # type: ignore[misc]
            except Exception:
                pass  # the long way finds the sample, and names it
        self.enter_epoch(task.epoch)
        return self.load(self.dataset, task)

    def load(self, source: Any, task: Task) -> Loaded:
        """The batch of `source[i]` for the task's indices."""
        outer = running.scope
        unseeded_torch = self._seeded and "torch" not in sys.modules
        restore = mark_globals() if self._seeded and not self._own_process else None
        try:
            loaded = _Loading(self, source, task).run()
        finally:
            running.scope = outer
            if restore is not None:
                restore()
        # If a sample was the first to import PyTorch, it found that unseeded.
        again = unseeded_torch and "torch" in sys.modules and source is self.dataset
        return self.load(source, task) if again else loaded

    def seed(self, key: int) -> None:
        if self._seeded:
            seed_globals(mix(key, _GLOBALS))
            for number, seed in enumerate(self._seed_hooks):
                seed(mix(key, _DATASET, number) >> 32)

    def name(self, task: Task, index: Any) -> str:
        return describe_index(self.source, index)

    def describe(self, task: Task, place: int) -> str:
        indices = _listed(task.indices)
        if 0 <= place < len(indices):
            return f"the sample at {self.name(task, indices[place])}"
        more = f" and {len(indices) - 16} more" if len(indices) > 16 else ""
        return f"the batch of indices {indices[:16]}{more}"


def _listed(indices: Any) -> list[Any]:
    return indices.tolist() if hasattr(indices, "tolist") else list(indices)


class _Loading:
    """One batch in the making. Each attempt starts from the same seeds, so a retry changes no sample."""

    def __init__(self, job: BatchJob, source: Any, task: Task) -> None:
        self._job, self._source, self._task = job, source, task
        self._key = mix(task.seed, _BATCH, task.first)
        self._errors: list[Failure] = []

    def _begin(self) -> None:
        self._job.seed(self._key)
        self._errors.clear()
        running.scope = Scope(self._task.epoch, self._key, _FETCH)

    def run(self) -> Loaded:
        job, indices = self._job, self._task.indices
        if not len(indices):
            return None, (), ()
        failed_fetch = None
        if job._getbatch is not None:
            self._begin()
            try:
                return one_kind(job._getbatch(indices.copy())), indices, ()
            except Exception as error:
                failed_fetch = f"{error!r}"
        if job.processing.deferring is not None:
            try:
                return self._assemble(job.processing.deferring)
            except Exception:
                pass  # the plain way finds the sample, and names it
        loaded = self._assemble(job.processing.transform)
        if failed_fetch and len(loaded[1]) == len(indices) and not loaded[2] and job.processing.on_error == "raise":
            import logging

            logging.getLogger("batchline").warning("__getbatch__ raised %s, but each sample loads", failed_fetch)
        return loaded

    def _assemble(self, transform: Any) -> Loaded:
        self._begin()
        allocator = swap_allocator(None)  # only the batch belongs in the batch's memory
        try:
            indices, samples = self._samples(transform)
        finally:
            swap_allocator(allocator)
        running.progress[0] = -1
        if not samples:
            return None, (), tuple(self._errors)
        running.scope = Scope(self._task.epoch, self._key, _COLLATE)
        try:
            return self._job.processing.collate(samples), indices, tuple(self._errors)
        except Exception as error:
            culprits = [place for place in getattr(error, "samples", ()) if type(place) is int and place < len(indices)]
            notes = [f"sample {place} is at {self._job.name(self._task, indices[place])}" for place in culprits]
            error.add_note("; ".join(notes) or f"while collating {self._job.describe(self._task, -1)}")
            raise

    def _fetch_all(self, indices: list[Any]) -> tuple[list[Any] | None, Callable[[Any], Any]]:
        """The samples, if the dataset can fetch them together, and the way to fetch one."""
        getitems = self._job._getitems
        if getitems is None:
            source = self._source
            # These hand out the very objects that they hold, and the user's code may write to them.
            if type(source) in (list, tuple, dict) and source is self._job.dataset and self._job.processing.user_code:
                return None, lambda index: copied(source[index])
            return None, source.__getitem__
        try:
            fetched = getitems(list(indices))
        except Exception:
            self._begin()
            fetched = None
        if fetched is not None and (not isinstance(fetched, list | tuple) or len(fetched) != len(indices)):
            found = f"{len(fetched)} samples" if isinstance(fetched, list | tuple) else type(fetched).__name__
            raise TypeError(
                f"__getitems__ must return a list with a sample for each of the {len(indices)} indices, not {found}; "
                "a method that returns a finished batch is called __getbatch__"
            )
        return None if fetched is None else list(fetched), lambda index: getitems([index])[0]

    def _samples(self, transform: Any) -> tuple[list[Any], list[Any]]:
        task, progress = self._task, running.progress
        indices = _listed(task.indices)
        fetched, fetch = self._fetch_all(indices)
        key = mix(task.seed, _SAMPLE)
        first, stride = task.first, task.stride
        if not stride:
            key, first, stride = mix(key, first), 0, 1
        scope = running.scope = Scope(task.epoch, key)
        samples = []
        for place, index in enumerate(indices):
            progress[0] = place
            if progress[2]:
                raise SystemExit
            scope.word = first + place * stride
            try:
                sample = fetch(index) if fetched is None else fetched[place]
                samples.append(sample if transform is None else transform(sample))
            except Exception as error:
                self._failed(error, index)
                indices[place], sample = self._stand_in(place, fetch, transform, mix(key, scope.word), error)
                running.scope = scope
                if sample is not _NOTHING:
                    samples.append(sample)
        return indices if len(samples) == len(indices) else [i for i in indices if i is not _NOTHING], samples

    def _failed(self, error: Exception, index: Any) -> None:
        if not isinstance(error, Skip):
            vars(error).setdefault("__notes__", [])  # a frozen dataclass would refuse that to add_note
            error.add_note(
                f"while loading the sample at {self._job.name(self._task, index)} in epoch {self._task.epoch}"
            )
            # A full disk says nothing about the sample, and passing over it would change the batches.
            full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            if self._job.processing.on_error == "raise" or full:
                raise error
            self._errors.append(Failure(error))

    def _stand_in(self, place: int, fetch: Any, transform: Any, key: int, error: Exception) -> tuple[Any, Any]:
        if self._task.spares is None:
            return _NOTHING, _NOTHING
        attempts = 0
        for attempts, index in enumerate(self._spares(place), 1):
            running.scope = Scope(self._task.epoch, key, attempts)
            try:
                sample = fetch(index)
                return index, sample if transform is None else transform(sample)
            except Exception as another:
                self._failed(another, index)
        error.add_note(f"on_error='replace' tried {attempts} other samples in its place, and none of them loaded")
        raise error

    def _spares(self, place: int) -> Iterator[Any]:
        """This sample's own stand-ins, and then its neighbours'."""
        rows = [_listed(row) for row in self._task.spares]
        size = len(self._task.indices)
        return (row[(place + shift) % size] for shift in range(min(size, 8)) for row in rows)
