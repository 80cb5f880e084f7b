"""The project's exceptions, and the checks that raise the usual ones."""

import importlib
import operator
from types import ModuleType
from typing import TypeVar

T = TypeVar("T")


class Error(Exception):
    """The base of batchline's own exceptions."""

    __module__ = "batchline"


class FormatError(Error, ValueError):
    """A file is damaged, or is not what it should be."""

    __module__ = "batchline"


class StateError(Error, ValueError):
    """A saved state does not fit this loader."""

    __module__ = "batchline"


class EmptyError(Error, ValueError):
    """There is no data where there must be some."""

    __module__ = "batchline"


class WorkerError(Error, RuntimeError):
    """A worker died, or raised an exception that cannot be raised again in your process."""

    __module__ = "batchline"


class LoaderTimeout(Error, TimeoutError, RuntimeError):
    """A batch took longer than the loader's `timeout`."""

    __module__ = "batchline"


class Skip(Error):
    """Raise it in a dataset or transform to leave the sample out without counting an error."""

    __module__ = "batchline"


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ModuleNotFoundError(
            f"this needs {module}, which is not installed: install batchline with its '{extra}' extra, "
            f"as batchline[{extra}]",
            name=error.name,
        ) from None


def integer(name: str, value: object, least: int = 0, most: int | None = None) -> int:
    """Check an integer argument and return it as a plain `int`."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most}, not {number}")
    return number


def checked_index(index: int, length: int) -> int:
    """Check a dataset's index, which may count from the end, and return it as counted from the start."""
    if not -length <= (index := operator.index(index)) < length:
        raise IndexError(f"index {index} is out of range for a length of {length}")
    return index % length


def choice(name: str, value: T, *allowed: object) -> T:
    """Check an argument that is one of a few values."""
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return value
