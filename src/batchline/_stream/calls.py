"""The stages that call the user's functions."""

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from types import CoroutineType

from batchline._context.running import Scope, running
from batchline._context.timing import name_of
from batchline._context.user_code import runs_user_code
from batchline._formats.codecs import describe_sample
from batchline._native.core import mix, run_steps
from batchline._stream.context import StreamContext
from batchline._stream.event_loop import outcome
from batchline._stream.node import Items, Node, Stage
from batchline._stream.skipping import StageErrors
from batchline._types import Sample

_CALL = 5


def note(stage: str, number: int, item: Sample) -> str:
    known = isinstance(item, Mapping) and "__key__" in item
    return f"in {stage}(), at item {number} of the stream" + (f" ({describe_sample(item)})" if known else "")


def _call(function: Callable[[Sample], Sample], item: Sample, context: StreamContext, scope: Scope | None) -> Sample:
    if scope is None:
        result = function(item)
    else:
        outer, running.scope = running.scope, scope
        try:
            result = function(item)
        finally:
            running.scope = outer
    if type(result) is CoroutineType:  # from a lambda that calls a coroutine function
        return outcome(context.runner.start(lambda: result, scope))
    return result


class MapStage(Stage):
    """`map`, or with `selects`, `select`. In a loader, `rng()` is keyed by the item, whatever the concurrency."""

    def __init__(
        self, before: Node, function: Callable[[Sample], Sample], selects: bool, concurrency: int, on_error: str
    ) -> None:
        self._name = "select" if selects else "map"
        if not callable(function):
            raise TypeError(f"{self._name}() takes a function, not {function!r:.200}")
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        super().__init__(before, runs_user_code(function), self._is_async)
        self._function, self._selects, self._concurrency, self._on_error = function, selects, concurrency, on_error
        self._shown = f"the stage {self._name}({name_of(function)})"
        self.label = "select" if selects else ""

    def length_from(self, count: int, context: StreamContext) -> int | None:
        return None if self._selects or self._on_error == "skip" else count

    def iterate(self, context: StreamContext) -> Items:
        key, errors = None, StageErrors(self._on_error, context)
        call = partial(run_steps, (self._function,), context.counts.times.cells([self._shown]))
        if context.seed is not None:
            key = mix(
                self.key(context, context.seed, _CALL),
                context.rank if context.presplit and context.dividing_ranks == 1 else 0,
            )
        with self.items(context) as items:
            if self._concurrency > 1 or self._is_async:
                yield from self._overlapped(call, items, context, key, errors)
                return
            scope = None if key is None else Scope(context.epoch, key)
            for number, item in enumerate(items):
                if scope is not None:
                    scope.word = number
                try:
                    result = _call(call, item, context, scope)
                    if self._selects and not result:
                        continue
                except Exception as error:
                    errors.handle(error, number, note(self._name, number, item))
                else:
                    yield item if self._selects else result

    def _overlapped(
        self,
        call: Callable[[Sample], Sample],
        items: Items,
        context: StreamContext,
        key: int | None,
        errors: StageErrors,
    ) -> Items:
        """Invariant: `pending` has the calls that were started and not yielded, in order; at most `concurrency`."""
        pending: deque[tuple[int, Sample, Future[Sample]]] = deque()
        with ExitStack() as stack:
            start = self._starter(call, context, stack)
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
                pending.append((number, item, start(item, None if key is None else Scope(context.epoch, key, number))))
                while pending and (len(pending) == self._concurrency or pending[0][2].done()):
                    yield from self._finish(errors, *pending[0])
                    pending.popleft()
            while pending:
                yield from self._finish(errors, *pending[0])
                pending.popleft()
            if failure is not None:
                raise failure

    def _starter(
        self, call: Callable[[Sample], Sample], context: StreamContext, stack: ExitStack
    ) -> Callable[[Sample, Scope | None], Future[Sample]]:
        if self._is_async:
            return lambda item, scope: context.runner.start(partial(self._function, item), scope)
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(
            self._concurrency, "batchline-map", partial(setattr, running, "worker", running.worker)
        )
        stack.callback(pool.shutdown, wait=False)
        return lambda item, scope: pool.submit(_call, call, item, context, scope)

    def _finish(self, errors: StageErrors, number: int, item: Sample, future: Future[Sample]) -> list[Sample]:
        try:
            result = outcome(future)
            return [result] if not self._selects else [item] if result else []
        except Exception as error:
            errors.handle(error, number, note(self._name, number, item))
            return []


class ComposeStage(Stage):
    label = "compose"

    def __init__(self, before: Node, function: Callable[[Iterator[Sample]], Iterable[Sample]]) -> None:
        if not callable(function) or inspect.isasyncgenfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError(
                f"compose() takes an ordinary function from iterator to iterator, not {function!r:.200}; "
                "it serves `async for` as well"
            )
        super().__init__(before, user_code=True)
        self._function = function

    def length(self, context: StreamContext) -> None:
        return None

    def iterate(self, context: StreamContext) -> Items:
        with self.items(context) as items:
            result = self._function(items)
            if not isinstance(result, Iterable):
                raise TypeError(f"the function given to compose() must return an iterable, not {result!r:.200}")
            yield from result
