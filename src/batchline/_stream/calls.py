"""The stages that call the user's functions."""

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from types import CoroutineType
from typing import Any

from batchline._context.running import Scope, running
from batchline._formats.codecs import describe_sample
from batchline._native.core import mix
from batchline._stream.bridge import outcome
from batchline._stream.node import Flow, Node, Stage, pass_over
from batchline._stream.run import Run

_CALL = 5


def note(stage: str, number: int, item: Any) -> str:
    known = isinstance(item, Mapping) and "__key__" in item
    return f"in {stage}(), at item {number} of the stream" + (f" ({describe_sample(item)})" if known else "")


class Call(Stage):
    """`map`, or with `selects`, `select`. In a loader, `rng()` is keyed by the item, whatever the concurrency."""

    def __init__(self, before: Node, function: Any, selects: bool, concurrency: int, on_error: str) -> None:
        self._name = "select" if selects else "map"
        if not callable(function):
            raise TypeError(f"{self._name}() takes a function, not {function!r:.200}")
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        ours = str(getattr(function, "__module__", "")).startswith("batchline.")
        super().__init__(before, not ours or getattr(function, "_user_code", True), self._is_async)
        self._function, self._selects, self._concurrency, self._on_error = function, selects, concurrency, on_error
        self.label = "select" if selects else ""

    def length_from(self, count: int, run: Run) -> int | None:
        return None if self._selects or self._on_error == "skip" else count

    def flow(self, run: Run) -> Flow:
        key = None
        if run.seed is not None:
            key = mix(self.key(run, run.seed, _CALL), run.rank if run.presplit and run.sharers == 1 else 0)
        with self.items(run) as items:
            if self._concurrency > 1 or self._is_async:
                yield from self._overlapped(items, run, key)
                return
            scope = None if key is None else Scope(run.epoch, key)
            for number, item in enumerate(items):
                if scope is not None:
                    scope.word = number
                try:
                    result = self._call(item, run, scope)
                    if self._selects and not result:
                        continue
                except Exception as error:
                    pass_over(error, self._on_error, note(self._name, number, item))
                else:
                    yield item if self._selects else result

    def _call(self, item: Any, run: Run, scope: Scope | None) -> Any:
        if scope is None:
            result = self._function(item)
        else:
            outer, running.scope = running.scope, scope
            try:
                result = self._function(item)
            finally:
                running.scope = outer
        if type(result) is CoroutineType:  # from a lambda that calls a coroutine function
            return outcome(run.bridge.start(lambda: result, scope))
        return result

    def _overlapped(self, items: Flow, run: Run, key: int | None) -> Flow:
        """Invariant: `pending` has the calls that were started and not yielded, in order; at most `concurrency`."""
        pending: deque[tuple[int, Any, Future[Any]]] = deque()
        with ExitStack() as stack:
            start = self._starter(run, stack)
            stack.callback(lambda: [future.cancel() for _, _, future in pending])
            numbered, failure = enumerate(items), None
            while True:
                try:
                    number, item = next(numbered)
                except StopIteration:
                    break
                except Exception as error:
                    failure = error  # it comes at its turn
                    break
                pending.append((number, item, start(item, None if key is None else Scope(run.epoch, key, number))))
                while pending and (len(pending) == self._concurrency or pending[0][2].done()):
                    yield from self._finish(*pending[0])
                    pending.popleft()
            while pending:
                yield from self._finish(*pending[0])
                pending.popleft()
            if failure is not None:
                raise failure

    def _starter(self, run: Run, stack: ExitStack) -> Callable[[Any, Scope | None], Future[Any]]:
        if self._is_async:
            return lambda item, scope: run.bridge.start(partial(self._function, item), scope)
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(
            self._concurrency, "batchline-map", partial(setattr, running, "worker", running.worker)
        )
        stack.callback(pool.shutdown, wait=False)
        return lambda item, scope: pool.submit(self._call, item, run, scope)

    def _finish(self, number: int, item: Any, future: Future[Any]) -> list[Any]:
        try:
            result = outcome(future)
            return [result] if not self._selects else [item] if result else []
        except Exception as error:
            pass_over(error, self._on_error, note(self._name, number, item))
            return []


class Compose(Stage):
    label = "compose"

    def __init__(self, before: Node, function: Callable[[Iterator[Any]], Iterable[Any]]) -> None:
        if not callable(function) or inspect.isasyncgenfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError(
                f"compose() takes an ordinary function from iterator to iterator, not {function!r:.200}; "
                "it serves `async for` as well"
            )
        super().__init__(before, user_code=True)
        self._function = function

    def length(self, run: Run) -> None:
        return None

    def flow(self, run: Run) -> Flow:
        with self.items(run) as items:
            result = self._function(items)
            if not isinstance(result, Iterable):
                raise TypeError(f"the function given to compose() must return an iterable, not {result!r:.200}")
            yield from result
