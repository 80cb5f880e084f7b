"""Reading a file, a command's output or a remote object from start to end."""

import contextlib
import io
import os
import signal
import subprocess
from typing import TYPE_CHECKING, BinaryIO

from batchline._io.exchange import PieceReader
from batchline._io.locations import is_pipe, is_remote, local_path, redact
from batchline._io.remote import download
from batchline._io.storage_options import Options

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


def open_stream(url: str, storage_options: Options = None, *, allow_pipe: bool = False) -> BinaryIO:
    """A reader to be closed by the caller. Pass `allow_pipe` only for a URL that the user wrote.

    A command that fails, or a download that breaks for good, raises `OSError` in place of the end of the data.
    """
    if is_pipe(url):
        if not allow_pipe:
            raise ValueError(f"a command can be read only by Stream.shards, and not here: {redact(url)}")
        return io.BufferedReader(_Command(url))
    if is_remote(url):
        found = download(url, storage_options)
        assert found is not None
        return io.BufferedReader(PieceReader(found.pieces))
    return open(local_path(url), "rb")


def interrupt(reader: BinaryIO) -> None:
    """From any thread: end the command behind a reader, if there is one, so that a read stops waiting for it."""
    if isinstance(reader, io.BufferedReader) and isinstance(reader.raw, _Command):
        reader.raw.kill()


class _Command(io.RawIOBase):
    """A shell command's output. It runs in a process group of its own, so that closing ends a whole pipeline."""

    _output: io.FileIO | None = None  # until the command has started

    def __init__(self, url: str) -> None:
        self._url = url
        self._owner = os.getpid()
        # Without pipefail, `curl … | zstd -d` would hide curl's failure.
        shell = ["/bin/bash", "-o", "pipefail"] if os.path.exists("/bin/bash") else ["/bin/sh"]
        self._process = subprocess.Popen(
            [*shell, "-c", url.removeprefix("pipe:")],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            bufsize=0,
            process_group=0,
        )
        assert isinstance(self._process.stdout, io.FileIO)
        self._output = self._process.stdout

    def readable(self) -> bool:
        return True

    def readinto(self, into: "WriteableBuffer") -> int:
        count = self._output.readinto(into) if self._output else 0
        if not count and (status := self._process.wait()):
            ending = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
            raise OSError(f"the command {redact(self._url)} {ending}")
        return count

    def kill(self) -> None:
        if self._owner == os.getpid() and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        if not self.closed and self._output:
            self.kill()
            self._output.close()
            self._process.wait()
        super().close()
