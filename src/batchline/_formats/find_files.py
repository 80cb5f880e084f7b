"""From a path, folder, glob or list of them to local files."""

import errno
import glob
import itertools
import os
import warnings
from collections.abc import Iterable

from batchline._errors import EmptyError
from batchline._io.locations import local_only, natural_order

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_MOST_SEARCHED = 100  # folders, for the sake of a warning


def find_files(paths: Paths, suffixes: tuple[str, ...]) -> list[str]:
    """Absolute paths. A list keeps its order; a glob's matches, and a folder's files with `suffixes`, are sorted."""
    return [os.path.abspath(path) for given in local_paths(paths) for path in _expand(given, suffixes)]


def local_paths(paths: Paths) -> list[str]:
    """One path or several, as a list."""
    found = []
    for given in [paths] if isinstance(paths, str | bytes | os.PathLike) else paths:
        if not isinstance(given, str | bytes | os.PathLike):
            raise TypeError(f"expected the path of a file, not {type(given).__name__}")
        found.append(local_only(given))
    if not found:
        raise EmptyError("the list of files is empty")
    return found


def is_hidden(name: str) -> bool:
    """Writers keep their bookkeeping and unfinished files under such names."""
    return name.startswith((".", "_"))


def _expand(path: str, suffixes: tuple[str, ...]) -> list[str]:
    if os.path.isdir(path):
        names = [name for name in os.listdir(path) if _is_data(name, suffixes)]
        deeper = _first_in_subfolders(path, suffixes)
        advice = f"subfolders are not read, so for files such as {deeper} give a glob with **"
        if not names:
            others = sorted(name for name in os.listdir(path) if "." in name and not is_hidden(name))
            hint = f"; {advice}" if deeper else ""
            if others and not deeper:
                hint = f"; convert files such as {others[0]}, or give a glob for them if only their names differ"
            raise EmptyError(f"the folder {path} has no file that ends in {', '.join(suffixes)}{hint}")
        if deeper:
            warnings.warn(f"only the files directly in {path} are taken: {advice}", stacklevel=4)
        return [os.path.join(path, name) for name in sorted(names, key=natural_order)]
    if os.path.exists(path):
        return [path]
    if matches := [match for match in glob.glob(path, recursive=True) if not os.path.isdir(match)]:
        return sorted(matches, key=natural_order)
    raise FileNotFoundError(errno.ENOENT, "No file has this name or fits this pattern", path)


def _is_data(name: str, suffixes: tuple[str, ...]) -> bool:
    return name.lower().endswith(suffixes) and not is_hidden(name)


def _first_in_subfolders(path: str, suffixes: tuple[str, ...]) -> str | None:
    for folder, below, names in itertools.islice(os.walk(path), _MOST_SEARCHED):
        below[:] = sorted(name for name in below if not is_hidden(name) and not _is_data(name, suffixes))
        if folder != path and (found := [name for name in names if _is_data(name, suffixes)]):
            return os.path.join(folder, min(found))
    return None
