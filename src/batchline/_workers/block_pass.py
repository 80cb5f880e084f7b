"""One pass over a corpus, in blocks, on the loader's own workers."""

import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Generic, TypeVar

from batchline._context.running import WorkerInfo
from batchline._io.parallel import cores, progress_bar
from batchline._sources.look_ahead import LookAhead
from batchline._workers.cores import cgroup_quota
from batchline._workers.failure import Failure
from batchline._workers.manager import WorkerLease, WorkerManager
from batchline._workers.protocol import AnyWorker, WorkerConfig

T = TypeVar("T")

_BAR_AFTER_SECONDS = 1.0


@dataclass(frozen=True)
class BlockPass(Generic[T]):
    """`work(n)` gives block n. `backend` is "threads", "processes" for work that holds the GIL, or `None`.

    `look_ahead(n)` fetches the chunks that the blocks from n on will read, if any must be fetched.
    """

    title: str
    blocks: int
    work: Callable[[int], T]
    backend: str | None = "threads"
    least_workers: int = 1
    look_ahead: Callable[[int], LookAhead | None] = lambda first: None
    gathering = None

    def start(self, info: WorkerInfo, own_process: bool) -> None:
        if own_process:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads do not survive a fork

    def __call__(self, task: AnyWorker[int]) -> T:
        return self.work(task.value)

    def describe(self, task: AnyWorker[int], place: int) -> str:
        return f"block {task.value} of {self.blocks} ({self.title.lower()})"

    def results(self, first: int = 0) -> Generator[T, None, None]:
        """The blocks from `first` on, in order. A long pass shows its progress."""
        lease, started, bar = WorkerLease(WorkerManager(), self._workers(self.blocks - first)), time.monotonic(), None
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(lease.end, sound=False)
            results = lease.run(self, map(AnyWorker, range(first, self.blocks)))
            if ahead := self.look_ahead(first):
                cleanup.callback(ahead.close)
                ahead.advance()
            for task, result in results:
                if isinstance(result, Failure):
                    raise result.take()
                yield result
                if ahead:
                    ahead.advance()
                if bar is not None:
                    bar.update()
                elif time.monotonic() - started > _BAR_AFTER_SECONDS:
                    bar = cleanup.enter_context(progress_bar(self.title, task.value + 1, self.blocks, "block"))
                    bar.mininterval = 0.1 if sys.stderr.isatty() else 10  # a pass of hours must not flood a log

    def _workers(self, blocks: int) -> WorkerConfig:
        count = min(max(int(min(cores(), cgroup_quota())), self.least_workers), blocks)
        if self.backend is None or count < 2:
            return WorkerConfig(0)
        # Any other kind of process would import the user's script, and so begin this same pass.
        if self.backend == "processes" and sys.platform == "linux" and not multiprocessing.current_process().daemon:
            return WorkerConfig(count, "processes", prefetch_factor=4, context="fork")
        return WorkerConfig(count, "threads")
