"""Ending an async iterator along with the task that loops over it."""

import asyncio
import weakref
from collections.abc import Callable


class Owner:
    """The task that made an async iterator. Once cancelled, its traceback may keep that iterator alive for long."""

    def __init__(self) -> None:
        try:
            task = asyncio.current_task()
        except RuntimeError:  # no loop runs
            task = None
        self._task = None if task is None else weakref.ref(task)

    def cancelled(self, method: Callable[[], object]) -> None:
        """A wait was cancelled. If it was the owner's, call `method` should that task end as cancelled."""
        task = asyncio.current_task()
        if task is not None and self._task is not None and self._task() is task:
            self._task, end = None, weakref.WeakMethod(method)
            task.add_done_callback(lambda done: done.cancelled() and (alive := end()) and alive())
