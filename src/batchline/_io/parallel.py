"""Work on many files, or parts of one thing, at once."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn, TypeVar

if TYPE_CHECKING:
    from tqdm import tqdm

T = TypeVar("T")

_PATIENCE_SECONDS = 2.0


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def in_parallel(
    work: Callable[[int], T], numbers: Sequence[int], threads: int, title: str | None = None, unit: str = "file"
) -> list[T]:
    """The results in order, or the error of the first that fails. With a `title`, long work shows its progress."""
    if not title and min(threads, len(numbers)) <= 1:
        return [work(number) for number in numbers]
    results: dict[int, T] = {}
    errors: dict[int, BaseException] = {}
    places, taking = iter(range(len(numbers))), threading.Lock()

    def take() -> int | None:
        with taking:  # without the GIL, an iterator may give two threads the same value
            return next(places, None)

    def serve() -> None:
        while not errors and (place := take()) is not None:
            try:
                results[place] = work(numbers[place])
            except BaseException as error:
                errors[place] = error

    helpers = [threading.Thread(target=serve, daemon=True) for _ in range(min(threads, len(numbers)))]
    bar = None
    try:
        for helper in helpers:
            helper.start()
        for helper in helpers:
            while helper.is_alive():
                helper.join(_PATIENCE_SECONDS if title else None)
                if helper.is_alive():
                    bar = progress_bar(title, len(results), len(numbers), unit) if bar is None else bar
                    bar.update(len(results) - bar.n)
    except BaseException as interruption:
        errors[-1] = interruption  # which stops the helpers too
    finally:
        if bar is not None:
            bar.update(len(results) - bar.n)
            bar.close()
    if errors:
        raise errors[min(errors)]
    return [results[place] for place in range(len(numbers))]


def progress_bar(title: str | None, done: int, total: int, unit: str = "file") -> "tqdm[NoReturn]":
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg,unused-ignore]
        monitor_interval = 0  # tqdm's monitor is a thread that never ends

    return Bar(desc=title, initial=done, total=total, unit=unit)
