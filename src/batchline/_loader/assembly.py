"""One batch in the making: read, transform, leave out or replace what fails, and collate."""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from batchline._collate.tensors import one_kind
from batchline._collate.tree import copied
from batchline._context.bad_samples import may_leave_out
from batchline._context.running import PLACE, Scope, running
from batchline._context.timing import SLOW_SECONDS, Detail
from batchline._errors import Skip
from batchline._loader.processing import Processing
from batchline._loader.producer import Loaded
from batchline._native.core import SampleLoop, mix, swap_allocator
from batchline._order.iterable import Keys, as_list
from batchline._order.plan import Task
from batchline._sources.protocol import ReadBatch, ReadSamples
from batchline._transforms.protocol import Transform
from batchline._types import Batch, Sample
from batchline._workers.failure import Failure

# Words that part the keys derived from an epoch's seed. They are part of the stored order.
_SAMPLE, _BATCH = 0x73616D706C65, 0x6261746368
FETCH, COLLATE, GLOBALS, DATASET, BATCH_TRANSFORM = range(5)
_NOTHING = object()
_Collated: TypeAlias = tuple[Batch, Keys, tuple[Failure, ...]]


class Readers(NamedTuple):
    """The ways to read a task's samples, of which the last that is there is tried first."""

    one: Callable[[int], Sample]
    samples: ReadSamples | None = None
    batch: ReadBatch | None = None


class AssemblingJob(Protocol):
    processing: Processing
    cold: int  # how many workers have yet to load a batch, whose first sample pays for imports and open files

    def seed(self, key: int) -> None:
        """Seed the global generators and the dataset, where the user's code may draw from them."""

    def locate(self, task: Task, index: int) -> str:
        """Where the sample with this index comes from, for an error's note."""

    def describe(self, task: Task, place: int) -> str: ...


class Assembly:
    """Each attempt starts from the same seeds, so a retry changes no sample."""

    def __init__(self, job: AssemblingJob, readers: Readers, task: Task) -> None:
        self._job, self._readers, self._task = job, readers, task
        self._key = mix(task.seed, _BATCH, task.first)
        self._errors: list[Failure] = []
        self._transform = self._collate = 0.0  # seconds
        self._details: tuple[Detail, ...] = ()
        self._cold = job.cold > 0
        job.cold -= self._cold

    def _begin(self) -> None:
        self._job.seed(self._key)
        self._errors.clear()
        running.scope = Scope(self._task.epoch, self._key, FETCH)

    def run(self) -> Loaded:
        job, started = self._job, perf_counter()
        try:
            batch, indices, errors = self._collated()
        finally:
            self._errors.clear()  # their tracebacks hold this object
        read = perf_counter() - started - self._transform - self._collate
        if len(indices):
            if (transform := job.processing.batch_transform) is not None:
                batch = self._transformed(transform, batch)
            if (size := job.processing.padded_size) is not None:
                from batchline._collate.pad import Padded

                indices = indices[:0] if self._task.filler else indices
                batch = one_kind(Padded(batch, np.arange(size) < len(indices)))
        return batch, indices, errors, (read, self._transform, self._collate, self._details)

    def _transformed(self, transform: Transform, batch: Batch) -> Batch:
        started = perf_counter()
        self._job.seed(mix(self._key, BATCH_TRANSFORM))
        running.scope = Scope(self._task.epoch, self._key, BATCH_TRANSFORM)
        try:
            return one_kind(transform(batch))
        except Exception as error:
            error.add_note(f"in batch_transform, on {self._job.describe(self._task, -1)}")
            raise
        finally:
            self._transform += perf_counter() - started

    def _note_whole_read(self, started: float) -> None:
        if (seconds := perf_counter() - started) > 10 * SLOW_SECONDS and not self._cold:
            self._details += (Detail((seconds, self._job.describe(self._task, -1))),)

    def _collated(self) -> _Collated:
        processing, indices = self._job.processing, self._task.indices
        if not len(indices):
            return self._job.describe(self._task, -1), [], ()
        failed_read = None
        if self._readers.batch is not None:
            self._begin()
            try:
                started, size = perf_counter(), processing.padded_size
                batch = one_kind(self._readers.batch(indices.copy() if size is None else np.resize(indices, size)))  # type: ignore[arg-type]
                self._note_whole_read(started)
                return batch, indices, ()
            except Exception as error:
                failed_read = f"{error!r}"
        if processing.planner is not None:
            try:
                return self._assemble(processing.planner)
            except Exception:
                pass  # the plain way finds the sample, and names it
        loaded = self._assemble(processing.transform)
        if failed_read and len(loaded[1]) == len(indices) and not loaded[2] and processing.on_error == "raise":
            import logging

            logging.getLogger("batchline").warning("__getbatch__ raised %s, but each sample loads", failed_read)
        return loaded

    def _assemble(self, transform: Transform | None) -> _Collated:
        job, task = self._job, self._task
        self._begin()
        allocator = swap_allocator(None)  # only the batch belongs in the batch's memory
        try:
            indices, samples = self._samples(transform)
        finally:
            swap_allocator(allocator)
        running.progress[PLACE] = -1
        if not samples:
            return job.describe(task, -1), [], tuple(self._errors)
        running.scope = Scope(task.epoch, self._key, COLLATE)
        if (size := job.processing.padded_size) is not None:
            samples += [copied(samples[place % len(indices)]) for place in range(len(samples), size)]
        started = perf_counter()
        try:
            batch = job.processing.collate(samples)
            if transform is not None and transform is job.processing.planner:  # which has left its work to collation
                self._transform += perf_counter() - started
            else:
                self._collate = perf_counter() - started
            return batch, indices, tuple(self._errors)
        except Exception as error:
            culprits = [place for place in getattr(error, "samples", ()) if type(place) is int and place < len(indices)]
            notes = [f"sample {place} is at {job.locate(task, indices[place])}" for place in culprits]
            error.add_note("; ".join(notes) or f"while collating {job.describe(task, -1)}")
            raise

    def _read_together(self, indices: list[int]) -> list[Sample] | None:
        if self._readers.samples is None:
            return None
        try:
            started = perf_counter()
            samples = self._readers.samples(list(indices))
            self._note_whole_read(started)
        except Exception:
            self._begin()
            return None
        if samples is not None and (not isinstance(samples, list | tuple) or len(samples) != len(indices)):
            found = f"{len(samples)} samples" if isinstance(samples, list | tuple) else type(samples).__name__
            raise TypeError(
                f"__getitems__ must return a list with a sample for each of the {len(indices)} indices, not {found}; "
                "a method that returns a finished batch is called __getbatch__"
            )
        return samples

    def _samples(self, transform: Transform | None) -> tuple[list[int], list[Sample]]:
        task, progress, (read, many, _) = self._task, running.progress, self._readers
        if many is not None:
            read = lambda index: many([index])[0]  # noqa: E731
        indices = as_list(task.indices)
        together = self._read_together(indices)
        key, first, stride = mix(task.seed, _SAMPLE), task.first, task.stride
        if not stride:
            key, first, stride = mix(key, first), 0, 1
        scope = running.scope = Scope(task.epoch, key)
        samples: list[Sample] = []
        loop, keys = SampleLoop(self._cold), indices if together is None else together
        while True:
            try:
                loop.run(keys, read if together is None else None, transform, samples, progress, scope, first, stride)
                break
            except Exception as error:
                if not self._may_go_on(error, indices[place := loop.place]):
                    raise
                indices[place] = _NOTHING
                if task.replacements is not None:
                    if (found := self._replace(place, read, transform, mix(key, scope.word), error)) is None:
                        raise
                    indices[place], sample = found
                    samples.append(sample)
                running.scope = scope
        self._transform += loop.transform_seconds
        if loop.slowest_seconds > SLOW_SECONDS:
            self._details += (Detail((loop.slowest_seconds, self._job.describe(task, loop.slowest))),)
        return indices if len(samples) == len(indices) else [i for i in indices if i is not _NOTHING], samples

    def _may_go_on(self, error: Exception, index: int) -> bool:
        if isinstance(error, Skip):
            return True
        note = f"while loading the sample at {self._job.locate(self._task, index)} in epoch {self._task.epoch}"
        if allowed := may_leave_out(error, self._job.processing.on_error, note):
            self._errors.append(Failure(error))
        return allowed

    def _replace(
        self, place: int, read: Callable[[int], Sample], transform: Transform | None, key: int, error: Exception
    ) -> tuple[int, Sample] | None:
        attempts = 0
        for attempts, index in enumerate(self._candidates(place), 1):
            running.scope = Scope(self._task.epoch, key, attempts)
            try:
                sample = read(index)
                return index, sample if transform is None else transform(sample)
            except Exception as another:
                if not self._may_go_on(another, index):
                    raise
        error.add_note(f"on_error='replace' tried {attempts} other samples in its place, and none of them loaded")
        return None

    def _candidates(self, place: int) -> Iterator[int]:
        """This sample's own replacements, and then its neighbours'."""
        rows = [] if self._task.replacements is None else list(map(as_list, self._task.replacements))
        size = len(self._task.indices)
        return (row[(place + shift) % size] for shift in range(min(size, 8)) for row in rows)
