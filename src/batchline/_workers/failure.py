"""An exception as a value, so that it can wait for its turn and cross between processes."""

import contextlib
import inspect
import pickle
import traceback

from batchline._errors import WorkerError
from batchline._workers.limits import ulimits_behind

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class WorkerTraceback(Exception):
    """The cause of a worker's exception, to show the frames that it had there."""


class Failure:
    __slots__ = ("error",)

    def __init__(self, error: BaseException) -> None:
        # These would pass for the end of the data, or of the program.
        disguised = isinstance(error, StopIteration | StopAsyncIteration) or not isinstance(error, Exception)
        if (limits := ulimits_behind(error)) and "ulimit" not in f"{_summary(error)}{_notes(error)}":
            vars(error).setdefault("__notes__", []).append(limits)
        self.error = _wrap(_summary(error), _notes(error), error) if disguised else error

    def take(self) -> BaseException:
        """The error, to raise it. Left here, it would be held by its own traceback, and with it the workers."""
        error = self.error
        del self.error
        _clear_our_frames(error)
        return error

    def shortened(self, length: int) -> "Failure":
        """For where the whole error has no room."""
        return Failure(_wrap(_summary(self.error)[:length], [], None))

    def __reduce__(self) -> tuple[object, ...]:
        from batchline._workers.pickling import Pickler

        error = self.error
        try:
            pickled = Pickler()((error, error.args))
        except Exception:
            pickled = b""
        return _arrive, (pickled, _summary(error), _notes(error), "".join(traceback.format_exception(error)))


def _clear_our_frames(error: BaseException) -> None:
    """A frame that has the error in a variable makes a cycle with it, in which the consumer's frames, and so the
    workers, would wait for the garbage collector. The user's frames keep their variables, for a debugger.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        # Clearing a generator's frame would close it.
        if frame.f_globals.get("__name__", "").startswith("batchline.") and not frame.f_code.co_flags & _RESUMABLE:
            with contextlib.suppress(RuntimeError):  # it is still running
                frame.clear()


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
