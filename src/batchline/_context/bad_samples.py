"""The one policy for a sample that raises, in a loader or in a stream's stage."""

import errno

from batchline._errors import Skip

_MACHINE_CODES = frozenset(
    (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOLCK, errno.ENOTCONN, errno.ESTALE)
)
# Python and PyTorch report these as a plain RuntimeError.
_MACHINE_MESSAGES = ("can't start new thread", "can't allocate memory", "out of memory")


def may_leave_out(error: Exception, on_error: str, note: str) -> bool:
    """Add the note to a sample's error, and tell whether loading may go on without that sample."""
    if isinstance(error, Skip):
        return True
    vars(error).setdefault("__notes__", [])  # a frozen dataclass would refuse that to add_note
    error.add_note(note)
    if on_error == "raise":
        return False
    if machine := _is_machine_fault(error):
        error.add_note(f"on_error={on_error!r} is for bad samples, and this is a fault of the machine or installation")
    return not machine


def log_bad_sample(error: BaseException, action: str) -> None:
    import logging

    notes = "".join(f"; {note}" for note in getattr(error, "__notes__", ()))
    logging.getLogger("batchline").warning("%s after %s: %s%s", action, type(error).__name__, error, notes)


def _is_machine_fault(error: BaseException, depth: int = 0) -> bool:
    """Such a fault says nothing about the sample, and leaving the sample out would change the batches."""
    return (
        isinstance(error, ImportError | MemoryError)
        or (isinstance(error, OSError) and error.errno in _MACHINE_CODES)
        or (isinstance(error, RuntimeError) and any(text in str(error) for text in _MACHINE_MESSAGES))
        or (error.__cause__ is not None and depth < 8 and _is_machine_fault(error.__cause__, depth + 1))
    )
