"""Names the `ulimit` behind an error, which the system's own message does not."""

import errno
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager

_LIMITS = {
    "-f": (resource.RLIMIT_FSIZE, "bytes in a file"),
    "-n": (resource.RLIMIT_NOFILE, "open files"),
    "-u": (resource.RLIMIT_NPROC, "processes and threads"),
    "-v": (resource.RLIMIT_AS, "bytes of address space"),
    "-d": (resource.RLIMIT_DATA, "bytes of data"),
    "-t": (resource.RLIMIT_CPU, "seconds of CPU time"),
}
_BY_ERRNO = {errno.EFBIG: ["-f"], errno.EMFILE: ["-n"], errno.EAGAIN: ["-u"], errno.ENOMEM: ["-v", "-d"]}
# What Python and C++ say when a thread cannot start.
_NO_THREAD = ("can't start new thread", os.strerror(errno.EAGAIN))


def ulimits(*options: str) -> str:
    """Words for those of the limits that are set."""
    found = [(option, resource.getrlimit(_LIMITS[option][0])[0], _LIMITS[option][1]) for option in options]
    return " and ".join(
        f"`ulimit {option}` allows {soft:,} {unit}" for option, soft, unit in found if soft != resource.RLIM_INFINITY
    )


def ulimits_behind(error: BaseException) -> str:
    """Words for the limits that are set and may have caused this error."""
    if isinstance(error, OSError):
        return ulimits(*_BY_ERRNO.get(error.errno or 0, ()))
    if isinstance(error, RuntimeError) and any(type(text) is str and text in _NO_THREAD for text in error.args):
        return ulimits("-u", "-v")
    return ulimits("-v", "-d") if isinstance(error, MemoryError) else ""


@contextmanager
def naming_ulimits(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, MemoryError) as error:
        if (limits := ulimits_behind(error)) and "ulimit" not in str(error):
            advice = f"while {action}; {limits}. Raise that, or use fewer workers"
            if isinstance(error, OSError):
                error.strerror = f"{error.strerror} {advice}"
            else:
                raise (MemoryError if isinstance(error, MemoryError) else RuntimeError)(f"{error} {advice}") from error
        raise
