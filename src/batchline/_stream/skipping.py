"""What a stage does with an item that raises."""

from batchline._context.bad_samples import log_bad_sample, may_leave_out
from batchline._errors import EmptyError, Skip, WorkerError
from batchline._stream.context import StreamContext
from batchline._stream.event_loop import Cancelled

# After a shuffle, a few failures in a row may be chance.
LEAST_IN_A_ROW = 32


class StageErrors:
    """One stage's `on_error`, for one pass."""

    def __init__(self, on_error: str, context: StreamContext) -> None:
        self._on_error, self._counts = on_error, context.counts
        # The run of items that gave nothing: its first and last number, and the repetition that it began in.
        self._first = self._last = self._repetition = -2

    def handle(self, error: Exception, number: int | None, note: str, lost: str = "an item") -> None:
        """Raise the exception of the stage's item of that number, or else log it. `None` is an item that gave some."""
        try:
            if may_leave_out(error, "raise" if isinstance(error, Cancelled) else self._on_error, note):
                if not isinstance(error, Skip):
                    log_bad_sample(error, f"skipped {lost}")
                    self._counts.skipped += 1
                    if number is not None:
                        self.gave_nothing(number, note, error)
            elif isinstance(error, StopIteration | StopAsyncIteration):
                raise WorkerError(f"{type(error).__name__} was raised {note}") from error
            else:
                raise error
        finally:
            del error  # its traceback holds this frame, and a cycle would keep the whole pass alive

    def gave_nothing(self, number: int, note: str, error: Exception | None, repeated: bool = False) -> None:
        """Raise once every item of two whole repetitions has given nothing, or the caller knows them `repeated`."""
        if number != self._last + 1:
            self._first, self._repetition = number, self._counts.repetitions
        self._last = number
        count = number - self._first + 1
        if count >= LEAST_IN_A_ROW and (repeated or self._counts.repetitions > self._repetition + 2):
            raise EmptyError(
                f"the stream repeats, but can read nothing: {count} items in a row gave no sample, the last {note}"
            ) from error
