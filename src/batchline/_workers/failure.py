"""An exception as a value, so that it can wait for its turn and cross between processes."""

import pickle
import traceback

from batchline._errors import WorkerError
from batchline._workers.pickling import Pickler


class WorkerTraceback(Exception):
    """The cause of a worker's exception, to show the frames that it had there."""


class Failure:
    __slots__ = ("error",)

    def __init__(self, error: BaseException) -> None:
        # These would pass for the end of the data, or of the program.
        disguised = isinstance(error, StopIteration | StopAsyncIteration) or not isinstance(error, Exception)
        self.error = _wrap(_summary(error), _notes(error), error) if disguised else error

    def take(self) -> BaseException:
        """The error, to raise it. Left here, it would be held by its own traceback, and with it the workers."""
        error = self.error
        del self.error
        return error

    def __reduce__(self) -> tuple[object, ...]:
        error = self.error
        try:
            pickled = Pickler()((error, error.args))
        except Exception:
            pickled = b""
        return _arrive, (pickled, _summary(error), _notes(error), "".join(traceback.format_exception(error)))


def failed_start(error: BaseException, worker: int) -> Failure:
    error.add_note(f"while starting worker {worker}")
    return Failure(error)


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {traceback.TracebackException(type(error), error, None)}".removesuffix(": ")


def _notes(error: BaseException) -> list[str]:
    return [str(note) for note in getattr(error, "__notes__", ())]


def _wrap(summary: str, notes: list[str], cause: BaseException | None) -> WorkerError:
    error = WorkerError(f"loading raised {summary}")
    error.__cause__ = cause
    for note in notes:
        error.add_note(note)
    return error


def _arrive(pickled: bytes, summary: str, notes: list[str], frames: str) -> Failure:
    try:
        error, args = pickle.loads(pickled)
        error.args = args  # a constructor that formats its message has now done so twice
        if notes:
            error.__notes__ = notes
    except Exception:
        error = _wrap(f"an exception that cannot be pickled, {summary}", notes, None)
    error.__cause__ = WorkerTraceback(f"in the worker:\n{frames.rstrip()}")
    return Failure(error)
