"""What the iterator asks of its data. Indexed data, streams and the drop-in differ only in their producer."""

from collections.abc import Iterator, Sized
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from batchline._context.timing import Timing
from batchline._loader.position import IteratorState, Position, StepEnd
from batchline._loader.state import SavedState
from batchline._types import Batch
from batchline._workers.failure import Failure
from batchline._workers.manager import WorkerLease

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

# A batch, the indices of the samples that are in it, the errors of those that were left out, and how long it took.
# Where no sample is left, a description of the step stands in the batch's place.
Loaded: TypeAlias = tuple[Batch, Sized, tuple[Failure, ...], Timing]
Result: TypeAlias = tuple[StepEnd, Loaded | Failure]
Loop: TypeAlias = "AbstractEventLoop | None"

# How the data is read: by index; as one stream, in the consumer; or as a stream in every worker.
INDEXED, ONE_READER, MANY_READERS = "indexed", "one reader", "many readers"


def is_empty(loaded: Loaded) -> bool:
    """Whether no sample is left, and no batch of padding either."""
    return not len(loaded[1]) and isinstance(loaded[0], str)


class EpochLength(NamedTuple):
    steps: int  # of this rank
    positions: int  # of all ranks
    samples: float | None  # of this rank, unless positions count batches


class BatchProducer(Protocol):
    runs_user_code: bool  # in the workers
    reading: str = INDEXED
    may_run_ahead: bool = False  # whether making tasks further ahead than `prefetch_factor` says changes nothing

    def needs_processes(self) -> bool:
        """Whether the backend "auto" means processes."""
        return self.runs_user_code

    def run(self, state: IteratorState, lease: WorkerLease, loop: Loop) -> Iterator[Result]:
        """Each step from `state.position` on, with its batch. `loop` is the event loop of an `async for`.

        It is called again for the same pass after a wait was broken off.
        """

    def length(self) -> EpochLength:
        """`TypeError` if that cannot be known."""

    def wake(self, state: IteratorState) -> None:
        """From any thread: this pass was interrupted or dropped, so end any wait that is not for the workers."""
        return None


class SavingProducer(BatchProducer, Protocol):
    """Also turns positions into saved states, and back."""

    def step_at(self, offset: int) -> int:
        """How many steps of an uninterrupted epoch lie before an offset."""

    def save(self, position: Position) -> SavedState: ...

    def restore(self, state: SavedState) -> Position:
        """Raises `StateError`, with nothing changed, if the state does not fit."""

    def close(self) -> None:
        """Let go of what was kept for the next pass."""
        return None
