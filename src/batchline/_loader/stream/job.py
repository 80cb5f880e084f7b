"""What a worker does with a stream's raw samples."""

from collections.abc import Mapping
from typing import cast

from batchline._collate.tree import copied
from batchline._context.running import running
from batchline._formats.codecs import describe_sample
from batchline._loader.assembly import Readers
from batchline._loader.job import BatchJob, WorkerInit, plus
from batchline._loader.processing import Processing
from batchline._loader.producer import Loaded
from batchline._loader.stream.reader import RawBatch
from batchline._order.plan import Task


class StreamJob(BatchJob):
    """Transforms and collates the samples that a task brings. `dataset` is given where the workers read the stream."""

    gathering = None

    def __init__(self, dataset: object, processing: Processing, seeded: bool, worker_init_fn: WorkerInit) -> None:
        super().__init__(dataset, processing, seeded and processing.user_code, worker_init_fn)

    def __call__(self, raw: RawBatch) -> Loaded:
        if not (samples := raw.samples):
            return self.describe(raw, -1), (), (), (raw.reading[0], 0.0, 0.0, raw.reading[1])
        # A sample cannot be read twice, but may be used twice: after a peek or a broken wait, unless this process
        # has a copy, and when planned work fails. So the user's code, which may write to it, gets a copy each time.
        copies = self.processing.user_code and (not self._own_process or self.processing.planner is not None)
        read = (lambda index: copied(samples[index])) if copies else samples.__getitem__
        return plus(self.load(Readers(read), raw), *raw.reading)

    def locate(self, task: Task, index: int) -> str:
        raw = cast(RawBatch, task)
        text, sample = f"position {raw.origin[index]} of the stream", raw.samples[index]
        if isinstance(sample, Mapping) and "__key__" in sample:
            text += f" ({describe_sample(sample)})"
        return text if self.dataset is None or running.worker is None else f"{text} in worker {running.worker.id}"

    def describe(self, task: Task, place: int) -> str:
        if 0 <= place < len(task.indices):
            return f"the sample at {self.locate(task, place)}"
        return f"the batch that starts at position {cast(RawBatch, task).origin.start} of the stream"
