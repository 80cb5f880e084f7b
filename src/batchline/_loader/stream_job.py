"""What a worker does with a stream's raw samples."""

from collections.abc import Callable, Mapping
from typing import Any

from batchline._collate.tree import copied
from batchline._formats.codecs import describe_sample
from batchline._loader.job import BatchJob, Loaded, Processing
from batchline._loader.stream_lane import Cut


class CutJob(BatchJob):
    """Transforms and collates the samples that a task brings. `dataset` is only what `get_worker_info()` shows."""

    def __init__(
        self, dataset: Any, processing: Processing, seeded: bool, worker_init_fn: Callable[[int], Any] | None
    ) -> None:
        super().__init__(dataset, processing, seeded and processing.user_code, worker_init_fn)

    def _runs_user_code(self) -> bool:
        return True

    def _find_methods(self) -> None:
        # A stream's hooks are called where it is read.
        self._getbatch = self._getitems = None
        self._seed_hooks, self.epoch_hooks = [], []
        self._bare = False

    def __call__(self, task: Any) -> Any:
        return self.assemble(task)

    def assemble(self, cut: Cut) -> Loaded:
        if not cut.samples:
            return None, (), ()
        # A sample cannot be fetched twice, but may be used twice: after a peek or a broken wait, unless this process
        # has a copy, and when deferred work fails. So the user's code, which may write to it, gets a copy each time.
        reused = not self._own_process or self.processing.deferring is not None
        return self.load(_Copies(cut.samples) if reused and self.processing.user_code else cut.samples, cut)

    def name(self, task: Any, index: Any) -> str:
        sample = task.samples[index]
        known = isinstance(sample, Mapping) and "__key__" in sample
        return f"position {task.origin[index]} of the stream" + (f" ({describe_sample(sample)})" if known else "")

    def describe(self, task: Any, place: int) -> str:
        if 0 <= place < len(task.samples):
            return f"the sample at {self.name(task, place)}"
        return f"the batch that starts at position {task.origin.start} of the stream"


class _Copies:
    def __init__(self, samples: list[Any]) -> None:
        self._samples = samples

    def __getitem__(self, index: int) -> Any:
        return copied(self._samples[index])
