"""One pass over an epoch: the iterator, and what it counts."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from batchline._errors import EmptyError, Error
from batchline._loader.cursor import Cursor, Progress
from batchline._loader.feed import Feed
from batchline._loader.options import Destination, ErrorPolicy, Placement, settled
from batchline._loader.staging import Stage
from batchline._order.plan import epoch_seed
from batchline._workers.failure import Failure
from batchline._workers.manager import WorkerLease, WorkerManager
from batchline._workers.protocol import WorkerConfig

DROPPED, END = object(), object()


@dataclass(slots=True)
class Stats:
    """Totals since the loader was made, on this rank."""

    batches: int = 0
    samples: int = 0
    wait_seconds: float = 0.0
    errors: int = 0
    restarts: int = 0


@dataclass(frozen=True, slots=True)
class Setup:
    """What all of a loader's passes share."""

    feed: Feed
    cursor: Cursor
    ranks: Placement
    config: WorkerConfig
    errors: ErrorPolicy
    destination: Destination
    manager: WorkerManager = field(default_factory=WorkerManager)
    stats: Stats = field(default_factory=Stats)


class Pass:
    """After a sample's error, the next `next()` goes on with the following batch. After any other, such as a timeout
    or Ctrl-C, the workers are ended, and it starts new ones at the same batch. So no error looks like the end.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup, self._stats = setup, setup.stats
        self._progress: Progress | None = None
        self._results: Iterator[tuple[Any, Any]] | None = None
        self._lease: WorkerLease[Any, Any] | None = None
        self._stage: Stage | None = None
        self._errors = self._samples = 0
        self._closed = False
        self._fetching = threading.Lock()

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        started = perf_counter()
        if self._progress is None:
            self.begin()
        try:
            while (batch := self.deliver(self.fetch())) is DROPPED:
                pass
        finally:
            self._stats.wait_seconds += perf_counter() - started
        if batch is END:
            raise StopIteration
        return batch

    def begin(self) -> None:
        """On the consumer's thread: take the next epoch."""
        if self._progress is None and not self._closed:
            setup = self._setup
            setup.ranks()
            self._stage = None if setup.destination.output is None else Stage(setup.destination)
            self._progress = setup.cursor.begin()

    def fetch(self, loop: Any = None) -> tuple[Any, Any] | None:
        """On any one thread: wait for the next task and its result. Nothing counts as received yet."""
        with self._fetching:
            try:
                item = next(self._results or self._start(loop), None)
            except BaseException:
                self._stop(sound=False)
                raise
            if item is None or self._closed:
                self._stop(sound=True)
            return item

    def _start(self, loop: Any) -> Iterator[tuple[Any, Any]]:
        setup, progress = self._setup, self._progress
        if progress is not None and progress.ended:
            return iter(())
        if progress is None or self._closed:
            raise Error("this iterator was closed before its epoch's end; a new `for` loop begins the next pass")
        config = settled(setup.config, setup.ranks(), setup.feed.user_code, off_thread=loop is not None)
        setup.feed.job.pass_seed = epoch_seed(progress.seed, progress.epoch)
        self._lease = WorkerLease(setup.manager, config, setup.feed.job)
        try:
            results = setup.feed.run(progress, self._lease, loop)
        except (StopIteration, StopAsyncIteration) as error:  # from a set_epoch, where it would pass for the end
            raise Failure(error).take() from error
        self._results = results if self._stage is None else self._stage.run(results)
        return self._results

    def deliver(self, item: tuple[Any, Any] | None) -> Any:
        """On the consumer's thread: the batch of what was fetched, now counted, or `DROPPED`, or `END`."""
        progress: Progress = self._progress  # type: ignore[assignment]
        if item is None:
            progress.ended = True
            return END
        task, result = item
        if type(result) is Failure:
            raise result.take()
        batch, indices, errors = result
        count = len(indices)
        if errors:
            self._count_errors(errors, count, task.stride)
        if not count:
            if self._setup.ranks().world_size == 1:
                return DROPPED
            raise EmptyError(
                f"no sample is left of {self._setup.feed.job.describe(task, -1)}, and a rank cannot drop a step that "
                "the others take; on_error='replace' keeps batches full"
            )
        if self._stage is not None:
            batch = self._stage.finish(batch)
        progress.position = task.end
        progress.last, progress.indices = task, indices
        progress.received += 1
        self._samples += count
        stats = self._stats
        stats.batches += 1
        stats.samples += count
        return batch

    def _count_errors(self, failures: tuple[Failure, ...], samples: int, stride: int) -> None:
        import logging

        policy = self._setup.errors
        limit = policy.limit
        if isinstance(limit, float):
            # Of this rank's epoch; where that has no known length, of the samples so far, and of at least a thousand.
            size: float = max(1000, self._samples + self._errors + samples + len(failures))
            with contextlib.suppress(TypeError):
                partition, total = self._setup.feed.extent()
                # A batch sampler's positions count batches.
                mean = (self._samples + samples + len(failures)) / (self._progress.received + 1)  # type: ignore[union-attr]
                size = total / partition.world_size * (1 if stride else mean)
            limit *= size
        verb = "skipped" if policy.action == "skip" else "replaced"
        for failure in failures:
            self._errors += 1
            self._stats.errors += 1
            if limit is not None and self._errors > limit:
                failure.error.add_note(f"this is error {self._errors} of the epoch, past max_errors={policy.limit}")
                raise failure.take()
            logging.getLogger("batchline").warning("%s a sample after %s", verb, _line(failure.take()))

    @property
    def shares_dataset(self) -> bool:
        """Whether threads of this pass are reading the consumer's own dataset."""
        return (lease := self._lease) is not None and lease.config.backend == "threads" and lease.config.count > 0

    def count_restarts(self) -> None:
        if (lease := self._lease) is not None:
            self._stats.restarts += lease.take_restarts()

    def _stop(self, sound: bool) -> None:
        self.count_restarts()
        lease, results, self._lease, self._results = self._lease, self._results, None, None
        try:
            if hasattr(results, "close"):
                results.close()  # type: ignore[union-attr]
        finally:
            if self._stage is not None:
                self._stage.end()
            if lease is not None:
                lease.end(sound)

    def interrupt(self) -> None:
        """From any thread: end a wait in `fetch`."""
        if (lease := self._lease) is not None:
            lease.interrupt()
        if self._progress is not None:
            self._setup.feed.wake(self._progress)

    def rewind(self) -> None:
        """End the workers, and forget what was fetched but not delivered."""
        with self._fetching:
            self._stop(sound=False)

    def drop(self) -> None:
        """Tell the cursor that this pass goes no further."""
        self._closed = True
        if self._progress is not None:
            self._progress.dropped = True
            self._setup.feed.wake(self._progress)

    def close(self) -> None:
        """End this pass and its workers. It may be called twice, and from any thread."""
        self.drop()
        if self._fetching.acquire(blocking=False):
            try:
                self._stop(sound=True)
            finally:
                self._fetching.release()
        else:
            self.interrupt()  # and the thread that waits cleans up

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if not finalizing():
            self.close()


def _line(error: BaseException) -> str:
    return "; ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
