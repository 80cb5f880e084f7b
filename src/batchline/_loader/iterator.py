"""The one iterator: a pass over an epoch, and what it counts."""

import contextlib
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

from batchline._context.bad_samples import log_bad_sample
from batchline._errors import EmptyError, Error
from batchline._loader.lightning import in_training_loop
from batchline._loader.options import ErrorPolicy, Placement, settled
from batchline._loader.position import EpochTracker, IteratorState
from batchline._loader.producer import BatchProducer, Loop, Result, is_empty
from batchline._loader.staging import Staging, staged
from batchline._loader.stats import Meter
from batchline._types import Batch
from batchline._workers.failure import Failure
from batchline._workers.manager import WorkerLease, WorkerManager
from batchline._workers.protocol import WorkerConfig

if TYPE_CHECKING:
    from batchline._loader.adaptive import Tuner

_MOST_PENDING = 512
DROPPED, END = object(), object()


class LoaderContext(NamedTuple):
    """What all of a loader's passes share."""

    tracker: EpochTracker
    ranks: Placement
    workers: WorkerConfig
    staging: Callable[[], Staging] | None
    manager: WorkerManager
    meter: Meter
    errors: ErrorPolicy = ErrorPolicy()
    tuner: "Tuner | None" = None

    def settled(self, producer: BatchProducer, off_thread: bool = False) -> WorkerConfig:
        """The workers for a pass; under "adaptive", the fewest that may run."""
        groups = producer.may_run_ahead and self.workers.prefetch_factor > 1
        return settled(self.workers, self.ranks(), producer.needs_processes(), off_thread, groups)


class EpochIterator:
    """After a sample's error, the next `next()` goes on with the following batch. After any other, such as a timeout
    or Ctrl-C, the workers are ended, and it starts new ones at the same batch. So no error looks like the end.
    """

    def __init__(self, producer: BatchProducer, context: LoaderContext) -> None:
        self._producer, self._context = producer, context
        self._meter, self._totals = context.meter, context.meter.totals
        self._last_seen = 0.0  # when the consumer last left this iterator
        self._least = 0
        self._state: IteratorState | None = None
        self._results: Iterator[Result] | None = None
        self._lease: WorkerLease | None = None
        self._staging: Staging | None = None
        self._errors = self._samples = 0
        self._fetching = threading.Lock()
        self.closed = False

    def __iter__(self) -> "EpochIterator":
        return self

    def __next__(self) -> Batch:
        started = perf_counter()
        state = self._state or self.begin()
        try:
            while (batch := self.deliver(state, self.fetch(state))) is DROPPED:
                pass
        finally:
            self.count_wait(started)
        if batch is END:
            raise StopIteration
        return batch

    def count_wait(self, started: float) -> None:
        totals, now = self._totals, perf_counter()
        totals.wait_seconds += now - started
        if self._last_seen:
            totals.elapsed_seconds += now - self._last_seen
        else:
            self._meter.passes += 1
            totals.elapsed_seconds += now - started
            totals.startup_seconds += now - started
        self._last_seen = now

    def begin(self) -> IteratorState:
        """On the consumer's thread: take the next epoch, unless this pass has one."""
        if self._state is None:
            self._refuse_if_closed()
            context = self._context
            context.ranks()
            self._staging = None if context.staging is None else context.staging()
            resumed = context.tracker.loaded is not None
            self._state = context.tracker.begin()
            if resumed and in_training_loop():
                self._state.first = False  # one last batch of an epoch is no peek
        return self._state

    def start(self, state: IteratorState, loop: Loop = None) -> Iterator[Result]:
        """Start the producer and its workers. `fetch` does this when it first needs them."""
        if state.ended:
            return iter(())
        self._refuse_if_closed()
        context = self._context
        config = context.settled(self._producer, off_thread=loop is not None)
        if context.tuner is not None:
            self._least, config = config.count, replace(config, count=context.tuner.count(config.count))
        self._meter.config = config
        self._lease = WorkerLease(context.manager, config)
        try:
            results = self._producer.run(state, self._lease, loop)
        except (StopIteration, StopAsyncIteration) as error:  # from a set_epoch, where it would pass for the end
            raise Failure(error).take() from error
        self._results = (
            staged(results, self._staging, self._totals) if self._staging and self._staging.threaded else results
        )
        return self._results

    def _refuse_if_closed(self) -> None:
        if self.closed:
            raise Error("this iterator was closed before its epoch's end; a new `for` loop begins the next pass")

    def fetch(self, state: IteratorState, loop: Loop = None) -> Result | None:
        """On any one thread: wait for the next step and its batch. Nothing counts as received yet."""
        with self._fetching:
            try:
                result = next(self._results or self.start(state, loop), None)
            except BaseException:
                self._stop(sound=False)
                raise
            if result is None or self.closed:
                self._stop(sound=True)
            return result

    def deliver(self, state: IteratorState, result: Result | None) -> Batch:
        """On the consumer's thread: the batch of what was fetched, now counted, or `DROPPED`, or `END`."""
        if result is None:
            state.ended = True
            return END
        step, loaded = result
        if isinstance(loaded, Failure):
            raise loaded.take()
        batch, indices, errors, timing = loaded
        (pending := self._meter.pending).append(timing)
        if len(pending) > _MOST_PENDING:
            self._meter.add_up()
        count = len(indices)
        if errors:
            self._count_errors(errors, count, state.received)
        if not count and is_empty(loaded):
            if self._context.ranks().world_size == 1:
                return DROPPED
            raise EmptyError(
                f"no sample is left of {batch}, and a rank cannot drop a step that the others take; "
                "on_error='replace' keeps batches full"
            )
        if (staging := self._staging) is not None:
            if not staging.threaded:
                started, batch = perf_counter(), staging.begin(batch)
                self._totals.device_seconds += perf_counter() - started
            batch = staging.finish(batch)
        state.last, state.indices = step, indices
        state.received += 1
        self._samples += count
        totals = self._totals
        totals.batches += 1
        totals.samples += count
        if (tuner := self._context.tuner) is not None and totals.batches >= tuner.due and (lease := self._lease):
            self._meter.config = lease.config
            lease.wanted = tuner.observe(lease.config, self._least, batch)
        return batch

    def _count_errors(self, failures: tuple[Failure, ...], samples: int, received: int) -> None:
        policy = self._context.errors
        limit = policy.limit
        if isinstance(limit, float):
            # Of this rank's epoch; where that has no known length, of the samples so far, and of at least a thousand.
            seen = self._samples + samples + len(failures)
            size: float = max(1000, seen + self._errors)
            with contextlib.suppress(TypeError):
                length = self._producer.length()
                size = length.steps * seen / (received + 1) if length.samples is None else length.samples
            limit *= size
        for failure in failures:
            self._errors += 1
            self._totals.errors += 1
            if limit is not None and self._errors > limit:
                failure.error.add_note(f"this is error {self._errors} of the epoch, past max_errors={policy.limit}")
                raise failure.take()
            log_bad_sample(failure.take(), "skipped a sample" if policy.action == "skip" else "replaced a sample")

    @property
    def shares_dataset(self) -> bool:
        """Whether threads of this pass are reading the consumer's own dataset."""
        return (lease := self._lease) is not None and lease.config.backend == "threads" and lease.config.count > 0

    def count_restarts(self) -> None:
        if (lease := self._lease) is not None:
            self._totals.restarts += lease.take_restarts()

    def _stop(self, sound: bool) -> None:
        self.count_restarts()
        lease, results, self._lease, self._results = self._lease, self._results, None, None
        try:
            if isinstance(results, Generator):
                results.close()
        finally:
            if lease is not None:
                lease.end(sound)

    def end_workers(self) -> None:
        """The pass can go on after this: new workers start from the last batch that was delivered."""
        with self._fetching:
            self._stop(sound=False)

    def interrupt(self) -> None:
        """From any thread: end a wait in `fetch`."""
        if (lease := self._lease) is not None:
            lease.interrupt()
        if self._state is not None:
            self._producer.wake(self._state)

    def drop(self) -> None:
        """From any thread, without waiting: this pass goes no further. A thread in `fetch` is woken, and cleans up."""
        self.closed = True
        if self._state is not None:
            self._state.dropped = True
            self._producer.wake(self._state)
        if self._fetching.locked():
            self.interrupt()

    def close(self) -> None:
        """End this pass and its workers. It may be called twice, and from any thread."""
        self.drop()
        if self._fetching.acquire(blocking=False):
            try:
                self._stop(sound=True)
            finally:
                self._fetching.release()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self.close()
