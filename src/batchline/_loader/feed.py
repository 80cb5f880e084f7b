"""What the loader asks of its data, whether that is indexed or a stream."""

from collections.abc import Iterator
from typing import Any, Protocol

from batchline._loader.cursor import Mark, Progress
from batchline._loader.job import BatchJob
from batchline._loader.state import State
from batchline._order.partition import RankPartition
from batchline._workers.manager import WorkerLease


class Feed(Protocol):
    dataset: Any

    @property
    def job(self) -> BatchJob: ...

    @property
    def user_code(self) -> bool:
        """Whether the workers run code that is not ours."""

    @property
    def sampler(self) -> Any: ...

    def extent(self) -> tuple[RankPartition, int]:
        """How positions are dealt, and how many an epoch has; `TypeError` if that cannot be known."""

    def step_at(self, position: int) -> int: ...

    def save(self, mark: Mark, running: Progress | None) -> State:
        """The state at `mark`, which lies in the pass `running` if there is one."""

    def restore(self, state: State) -> None:
        """Check the state, raising `StateError` with nothing changed, and take over its `extra`."""

    def run(self, progress: Progress, lease: WorkerLease[Any, Any], loop: Any) -> Iterator[tuple[Any, Any]]:
        """From `progress.position` on: each task, which has an `end`, with its `Loaded` or its `Failure`.

        It is called again for the same pass after a wait was broken off. `loop` is the event loop of an `async for`.
        """

    def wake(self, progress: Progress) -> None:
        """From any thread: this pass was interrupted or dropped, so end any wait that is not for the workers."""

    def close(self) -> None:
        """Let go of what was kept for the next pass."""
