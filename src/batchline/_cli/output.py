"""What the commands print and write: reports, progress bars, errors and files."""

import contextlib
import ctypes
import functools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

import click
from tqdm import tqdm

from batchline._errors import Error
from batchline._formats.canvas import printable
from batchline._io.locations import local_only

_LONGEST_MESSAGE = 2000
# The library's advice, in the command's words.
_ADVICE = {
    "(pass|give) allow_pickle=True": "pass --allow-pickle",
    "give in_memory=False": "pass --chunked",
    "give eos,": "give --eos,",
    "out with columns=": "out with --fields",
    r"header=\[\.\.\.\]": "header=A,B",
    r"(?<= )(?=(eos|dtype|format|nulls|encoding|delimiter|decimal|header|quotechar)=)": "--",
}


class _ProgressBar(tqdm):  # type: ignore[type-arg,unused-ignore]
    monitor_interval = 0  # tqdm's monitor is a thread, and workers are forked


def progress(title: str, total: int | None, unit: str) -> _ProgressBar:
    """A bar on standard error, if that is a terminal."""
    return _ProgressBar(
        desc=title, total=total, unit=f" {unit}", file=sys.stderr, leave=False, disable=not sys.stderr.isatty()
    )


def _write(line: str, file: TextIO) -> None:
    encoding = file.encoding or "utf-8"
    with _ProgressBar.external_write_mode(sys.stderr, nolock=True):
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


def tell(message: str) -> None:
    _write(f"batchline: {message}", sys.stderr)


def explain(error: BaseException) -> str:
    """An exception and its notes, in one line."""
    if isinstance(error, OSError) and error.strerror and error.filename:
        text = f"{error.filename}: {error.strerror}"
    elif str(error) and (isinstance(error, Error | OSError | ImportError) or type(error) is ValueError):
        text = str(error)
    else:
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
    text = text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]} ..."
    return reworded("; ".join([text, *getattr(error, "__notes__", ())]))


def reworded(message: str) -> str:
    text = " ".join(line.strip() for line in message.splitlines())
    for theirs, ours in _ADVICE.items():
        text = re.sub(theirs, ours, text)
    return text


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def some(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


class Report:
    """Standard output: lines for a person, or under `--json` one object."""

    def __init__(self, as_json: bool, file: TextIO) -> None:
        self._as_json, self._file = as_json, file

    def line(self, text: str = "") -> None:
        if not self._as_json:
            _write(text, self._file)

    def table(self, rows: Sequence[Sequence[str]], align: str) -> None:
        """`align` has a < or a > for each column."""
        cells = [[printable(cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        self.line()
        for row in cells:
            self.line("  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, align, widths, strict=True)).rstrip())

    def result(self, **found: object) -> None:
        if self._as_json:
            print(json.dumps(found, indent=1, allow_nan=False), file=self._file, flush=True)


@contextlib.contextmanager
def _standard_output() -> Iterator[TextIO]:
    """Keeps it for the report. What child processes and C libraries write there goes to standard error."""
    given = sys.stdout
    if sys.stdout is not sys.__stdout__:
        yield given
        return
    given.flush()
    with open(os.dup(1), "w", encoding=given.encoding) as file:
        os.dup2(2, 1)
        try:
            yield file
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(file.fileno(), 1)


def reports(command: Callable[..., int | None]) -> Callable[..., int | None]:
    """Gives a command `--json` and a `report`. Whatever the user's own code prints goes to standard error."""

    @click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
    @functools.wraps(command)
    def run(as_json: bool, **options: object) -> int | None:
        try:
            with _standard_output() as file, contextlib.redirect_stdout(sys.stderr):
                return command(report=Report(as_json, file), **options)
        except (EOFError, SystemExit) as error:  # these would pass for Ctrl-C, or for success
            raise Error(explain(error)) from error

    return run


def local_argument(path: str) -> str:
    try:
        return local_only(path)
    except FileNotFoundError as error:
        raise click.UsageError(explain(error)) from None


class LocalPath(click.Path):
    def convert(self, value: str | os.PathLike[str], param: click.Parameter | None, ctx: click.Context | None) -> str:
        return os.fsdecode(super().convert(local_argument(os.fspath(value)), param, ctx))


def check_destination(option: str, path: str, suffixes: tuple[str, ...], inputs: Sequence[str] = ()) -> None:
    """Fail before the work, and not after it."""
    local_argument(path)
    if suffixes and not path.lower().endswith(suffixes):
        raise click.UsageError(f"{option} must end in {' or '.join(suffixes)}, not {path}")
    if os.path.realpath(path) in map(os.path.realpath, inputs):
        raise click.UsageError(f"{option} would overwrite {path}, which this command also uses")
    above = os.path.dirname(os.path.abspath(path))
    while not os.path.exists(above):
        above = os.path.dirname(above)
    if os.path.isdir(path) or not os.path.isdir(above) or not os.access(above, os.W_OK):
        raise click.UsageError(f"{option} must be a file that can be written, and {path} is not")
