"""Runs requests in a helper process, for a forked process in which obstore's runtime is dead.

A helper serves one request at a time over its standard streams, and ends when they close, so with its owner.
"""

import atexit
import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Generator
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_START = "import sys; sys.path[:] = sys.argv[1:]; from batchline._io.fork_safe_client import serve; serve()"
_MOST_IDLE = 4
_idle: list["subprocess.Popen[bytes]"] = []
_inherited: list["subprocess.Popen[bytes]"] = []
# If this module is first imported in a worker, there is no telling what the parent did with obstore.
_runtime_may_be_dead = "obstore" in sys.modules and multiprocessing.parent_process() is not None


def run(
    request: Callable[P, Generator[T, None, None]], *arguments: P.args, **named: P.kwargs
) -> Generator[T, None, None]:
    """What `request(*arguments)` gives, from this process if that is safe."""
    call = functools.partial(request, *arguments, **named)
    return _in_helper(call) if _runtime_may_be_dead else call()


def _in_helper(call: Callable[[], Generator[T, None, None]]) -> Generator[T, None, None]:
    import cloudpickle

    message = cloudpickle.dumps(call)
    try:
        helper = _idle.pop()
    except IndexError:
        command = [sys.executable, "-c", _START, *sys.path]
        helper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert helper.stdin is not None
    assert helper.stdout is not None
    owner, kind = os.getpid(), "item"
    try:
        while kind == "item":
            try:
                if message:
                    helper.stdin.write(message)
                    helper.stdin.flush()
                    message = b""
                kind, value = pickle.load(helper.stdout)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                raise ConnectionError(f"the download helper process ended with status {helper.wait()}") from None
            if kind == "item":
                yield value
    finally:
        if owner != os.getpid():
            _inherited.append(helper)
        elif kind == "item" or len(_idle) >= _MOST_IDLE:
            _end(helper)
        else:
            _idle.append(helper)
    if kind == "error":
        raise value


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a credential provider may print

    def answer(kind: str, value: object) -> None:
        try:
            pickle.dump((kind, bytes(value) if isinstance(value, memoryview) else value), answers)
            answers.flush()
        except BrokenPipeError:
            os._exit(0)

    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        try:
            for item in pickle.load(sys.stdin.buffer)():
                answer("item", item)
        except Exception as error:
            answer("error", error)
        else:
            answer("end", None)


def _end(helper: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(BrokenPipeError), helper:
        helper.kill()


@atexit.register
def _end_idle() -> None:
    while _idle:
        _end(_idle.pop())


def _after_fork() -> None:
    global _runtime_may_be_dead
    _runtime_may_be_dead = "obstore" in sys.modules
    _inherited.extend(_idle)  # kept, as their finalizers would warn of running processes
    _idle.clear()


os.register_at_fork(after_in_child=_after_fork)
