"""The feed of a stream that the consumer's process reads. The workers get its raw samples."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from batchline._errors import StateError
from batchline._loader.cursor import Mark, Progress
from batchline._loader.feed import Feed
from batchline._loader.job import Processing
from batchline._loader.options import Batching, Placement
from batchline._loader.state import State, check_order
from batchline._loader.stream_job import CutJob
from batchline._loader.stream_lane import Cut, Lane, Saved, snapshot
from batchline._loader.stream_reading import PAUSE, Reading, Supply
from batchline._loader.stream_spec import StreamSpec
from batchline._loader.stream_workers import LaneJob, LanesFeed
from batchline._order.partition import RankPartition
from batchline._order.plan import warn_of_repeats
from batchline._sources.dataset import is_torch_stream
from batchline._workers.manager import WorkerLease
from batchline._workers.protocol import Interrupted, WorkerConfig


def stream_feed(
    dataset: Any,
    processing: Processing,
    batching: Batching,
    ranks: Placement,
    config: WorkerConfig,
    worker_init_fn: Callable[[int], Any] | None,
) -> Feed:
    spec = StreamSpec(dataset, batching, ranks)
    if processing.on_error == "replace":
        raise ValueError("on_error='replace' needs indices to choose a stand-in by, so a stream takes only 'skip'")
    seeded = config.backend != "threads"
    if not (spec.splits_by_worker and config.count):
        return StreamFeed(spec, CutJob(None, processing, seeded, worker_init_fn), seeded)
    if is_torch_stream(dataset) and not seeded and config.count != 1:
        raise ValueError(
            "an IterableDataset cannot run in several threads, where PyTorch's get_worker_info() does not tell them "
            "apart: use processes, or batchline.Stream(dataset), which is read once"
        )
    return LanesFeed(spec, LaneJob(spec, processing, seeded, worker_init_fn), config)


class StreamFeed:
    """Invariant: a reading is closed, or else in `_readings` under a pass that goes on, or in `_peeked`."""

    sampler = None

    def __init__(self, spec: StreamSpec, job: CutJob, seeded: bool) -> None:
        self.dataset, self.job, self.user_code = spec.dataset, job, job.processing.user_code
        self._spec, self._seeded = spec, seeded
        self._readings: dict[Progress, Reading] = {}
        self._supplies: dict[Progress, Supply] = {}
        self._peeked: Reading | None = None
        # The stream's own state at the start of `_begun`, or, before that, as it was loaded.
        self._origin: tuple[Mark, Saved] | None = None
        self._begun: Progress | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readings": {}, "_supplies": {}, "_peeked": None}

    def extent(self) -> tuple[RankPartition, int]:
        share = self._spec.share()
        return share.partition, self._spec.length(share)

    def step_at(self, position: int) -> int:
        return -(-position // self._spec.share().partition.width)

    def save(self, mark: Mark, running: Progress | None) -> State:
        order = self._spec.order(self._spec.share(), 0)
        if self._spec.stateful is None:
            return State(mark, order)
        saved = self._saved(mark, running) or snapshot(self._spec.stateful, 0)
        if saved.position < mark.position:
            order["replay"] = mark.position - saved.position
        return State(mark, order, copy.deepcopy(saved.state))

    def _saved(self, mark: Mark, progress: Progress | None) -> Saved | None:
        """The stream's own state for `mark`, unless that is the one it has now."""
        if progress is not None and isinstance(progress.last, Cut) and progress.last.saved is not None:
            return progress.last.saved
        if self._origin is None:
            return None
        (_, epoch, position), saved = self._origin
        if progress is not None and progress is self._begun:
            return saved
        unspent = self._begun is None or self._begun.was_peek
        return saved if unspent and position == mark.position and (epoch == mark.epoch or not position) else None

    def restore(self, state: State) -> None:
        order = dict(state.order)
        replay = order.pop("replay", 0)
        check_order(order, self._spec.order(self._spec.share(), 0))
        if type(replay) is not int or not 0 <= replay <= state.mark.position:
            raise StateError(f"the state is damaged: its replay is {replay!r:.200}")
        if state.extra is not None and self._spec.stateful is None:
            raise StateError(f"the state does not fit: {type(self.dataset).__name__} has no state of its own")
        if self._spec.stateful is not None:
            self.close()
        self._origin = self._begun = None
        if state.extra is not None:
            self._origin = state.mark, Saved(state.mark.position - replay, copy.deepcopy(state.extra))

    def run(self, progress: Progress, lease: WorkerLease[Any, Any], loop: Any) -> Iterator[tuple[Any, Any]]:
        reading = self._reading(progress, lease.config, loop)
        supply = self._supplies[progress] = Supply(reading, lease.config)
        alone = self._spec.ranks().world_size == 1
        try:
            if progress.dropped:
                raise Interrupted("the loader was closed while its stream was opened")
            for cut, result in lease.run(supply.tasks(progress.position)):
                if cut is PAUSE:
                    continue
                supply.in_flight -= 1
                warn_of_repeats(cut.repeats)
                if alone and type(result) is tuple and not result[1]:
                    cut.samples = []  # the step is dropped, and would be again
                yield cut, result
                del cut, result
                if not (progress.first and progress.received <= 1):
                    while reading.unreceived and reading.unreceived[0].end <= progress.position:
                        reading.unreceived.popleft()
        except BaseException as error:
            reading.reported(error)
            raise
        finally:
            del self._supplies[progress]
            if progress.dropped:
                self.wake(progress)
                if reading is not self._peeked and reading not in self._readings.values():
                    reading.close()

    def _reading(self, progress: Progress, config: WorkerConfig, loop: Any) -> Reading:
        spec, mark = self._spec, Mark(progress.seed, progress.epoch, progress.position)
        reading = self._readings.get(progress)
        if reading is not None and (not reading.failed or spec.has_iterator):
            return reading
        saved = self._saved(mark, progress)
        if spec.stateful is not None and progress is not self._begun:
            self._origin, self._begun = (mark, saved or snapshot(spec.stateful, 0)), progress
        peeked, self._peeked = self._peeked, None
        if peeked is not None and peeked.mark == mark and (peeked.loop in (None, loop) or not spec.node.awaits):
            reading = peeked
        else:
            if peeked is not None:
                peeked.close()
            lane = Lane(spec.node, spec.share(), mark, saved, self._seeded)
            # The user's blocking code stays on the consumer's thread, unless waiting for it must be possible to end.
            free = not spec.node.user_code or spec.node.awaits
            reading = Reading(
                lane, mark, bool(config.count) and (free or bool(config.timeout) or loop is not None), loop
            )
        self._readings[progress] = reading
        return reading

    def wake(self, progress: Progress) -> None:
        if (supply := self._supplies.get(progress)) is not None:
            supply.interrupt()
        if progress.dropped and (reading := self._readings.pop(progress, None)) is not None:
            if progress.was_peek and self._worth_keeping(progress, reading):
                self._peeked = reading
            else:
                reading.close()

    def _worth_keeping(self, peek: Progress, reading: Reading) -> bool:
        """Whether the next pass should go on with a peek's reading, since a new one may not give the same items."""
        if self._spec.stateful is None:
            return self._spec.has_iterator
        return peek is self._begun and not reading.failed and not self._spec.node.awaits

    def close(self) -> None:
        peeked, self._peeked = self._peeked, None
        if peeked is not None:
            peeked.close()
