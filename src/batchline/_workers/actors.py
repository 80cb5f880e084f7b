"""Workers as Ray actors, which are replaced when they die."""

import contextlib
import functools
import itertools
import pickle
import queue
import time
import warnings
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from batchline._errors import WorkerError
from batchline._workers.actor_child import Worker, unpack
from batchline._workers.actor_cluster import connection, joined_ray
from batchline._workers.failure import Failure
from batchline._workers.pickling import PickledJob, Pickler
from batchline._workers.protocol import Job, PendingTask, WorkerConfig

# An actor for which the cluster has no CPU waits without end, and so would we. After this long, we say so.
_PATIENCE_SECONDS = 30.0
_ANSWER_SECONDS = 1.0


@dataclass(slots=True)
class _Order:
    serial: int
    ticket: PendingTask
    request: bytes
    deaths: int = 0
    # Ray may lose the replies that an actor sent just before it died, so only a task that ran alone is surely guilty.
    alone: bool = False
    reference: Any = None
    answer: Future[Any] = field(default_factory=Future)


@dataclass(slots=True)
class _Actor:
    handle: Any
    reference: Any
    starting: Future[None] | None
    sent: deque[_Order] = field(default_factory=deque)


class ActorPool:
    """Invariant: an unfinished ticket is in one actor's `sent` or in one queue, so a death loses nothing.

    Tasks go only to actors that have started, so those for which the cluster has no room hold nothing up.
    """

    def __init__(self, config: WorkerConfig, job: Job) -> None:
        self.restarts = 0
        self._config, self._job = config, job
        parcel = pickle.dumps(PickledJob(job, near=False))
        self._ray = joined_ray()
        self._connection = connection(self._ray)
        self._parcel = self._ray.put(parcel)
        self._serials = itertools.count()
        self._dumps = Pickler()
        self._anyone: deque[_Order] = deque()
        self._pinned: list[deque[_Order]] = [deque() for _ in range(config.count)]
        self._news: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # the numbers of actors that have answered
        self._failed_starts = [0] * config.count
        self._stalled_since: float | None = None
        self._warned = False
        self._actors: dict[int, _Actor] = {}
        try:
            for number in range(config.count):
                self._hire(number)
        except BaseException:
            self.close()
            raise

    def _hire(self, number: int) -> None:
        handle = _actor_class(self._ray).remote(self._config.info(number))
        reference = handle.start.remote(self._parcel)
        self._actors[number] = _Actor(handle, reference, self._watch(number, reference))

    def _watch(self, number: int, reference: Any) -> Future[Any]:
        """Have Ray bring a result to this node, and tell `collect` when it is here."""
        future, news = reference.future(), self._news
        future.add_done_callback(lambda _: news.put(number))
        return future

    def _check_connection(self) -> None:
        if connection(self._ray) != self._connection:
            raise WorkerError("Ray was shut down under the loader's workers; close() the loader before ray.shutdown()")

    def submit(self, ticket: PendingTask) -> None:
        try:
            order = _Order(next(self._serials), ticket, self._dumps(ticket.task))
        except Exception as error:
            error.add_note(f"while pickling {self._job.describe(ticket.task, -1)} to send it to a worker")
            ticket.finish(Failure(error))
            return
        self._queue_of(order).append(order)
        self._check_connection()
        self._take_news(0)

    def _queue_of(self, order: _Order) -> deque[_Order]:
        number = getattr(order.ticket.task, "worker", None)
        return self._anyone if number is None else self._pinned[number]

    def _send(self) -> None:
        """Level by level, so that no actor gets a second task while another has none."""
        for level in range(self._config.prefetch_factor):
            for number, actor in self._actors.items():
                if actor.starting is None and len(actor.sent) == level:
                    self._send_one(number, actor)

    def _send_one(self, number: int, actor: _Actor) -> None:
        for waiting in (self._pinned[number], self._anyone):
            while waiting and not waiting[0].ticket.wanted:
                waiting.popleft()
            if waiting:
                if not (actor.sent and (actor.sent[0].alone or waiting[0].alone)):
                    order = waiting.popleft()
                    order.reference = actor.handle.run.remote(order.serial, order.request)
                    order.answer = self._watch(number, order.reference)
                    actor.sent.append(order)
                return

    def collect(self, timeout: float | None) -> None:
        self._check_connection()
        if self._warned or any(actor.sent for actor in self._actors.values()):
            self._stalled_since = None
        elif self._stalled_since is None:
            self._stalled_since = time.monotonic()
        if self._stalled_since is not None:
            left = self._stalled_since + _PATIENCE_SECONDS - time.monotonic()
            if left <= 0:
                self._warned = True
                self._warn_of_stall()
                return
            timeout = left if timeout is None else min(timeout, left)
        self._take_news(timeout)

    def _warn_of_stall(self) -> None:
        starting = sum(actor.starting is not None for actor in self._actors.values())
        free, total = (
            found.get("CPU", 0) for found in (self._ray.available_resources(), self._ray.cluster_resources())
        )
        warnings.warn(
            f"the loader has waited {_PATIENCE_SECONDS:g} seconds for {starting} of its {self._config.count} Ray "
            f"workers to start, and goes on waiting. Each needs a CPU, and {free:g} of the cluster's {total:g} "
            "are free",
            RuntimeWarning,
            stacklevel=2,
        )

    def _take_news(self, timeout: float | None) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                if (number := self._news.get(timeout=timeout)) in self._actors:
                    self._receive(number)
                timeout = 0
        self._send()

    def _receive(self, number: int) -> None:
        actor = self._actors[number]
        if actor.starting is not None and actor.starting.done():
            if cause := actor.starting.exception():
                return self._replace(number, cause)
            actor.starting, self._failed_starts[number] = None, 0
        while actor.sent and actor.sent[0].answer.done():
            if cause := actor.sent[0].answer.exception():
                return self._replace(number, cause)
            order = actor.sent.popleft()
            try:
                order.ticket.finish(unpack(order.answer.result()) if order.ticket.wanted else None)
            except Exception as error:
                error.add_note(f"while unpickling {self._job.describe(order.ticket.task, -1)} from worker {number}")
                order.ticket.finish(Failure(error))

    def _replace(self, number: int, cause: BaseException) -> None:
        """An actor returns the job's errors as values, so whatever Ray raises is the loss of the actor or its node."""
        actor = self._actors.pop(number)
        self._ray.kill(actor.handle)
        news = f"DataLoader worker {number} (a Ray actor) exited unexpectedly"
        reason = f"Ray says: {' '.join(str(cause).split())}"
        if actor.starting is not None:
            self._failed_starts[number] += 1
            if self._failed_starts[number] > 1:
                raise WorkerError(
                    f"{news} while starting, for the second time. Look at worker_init_fn, and check that every node "
                    f"has batchline installed. {reason}"
                )
        else:
            culprit = actor.sent[0]
            news += f" while loading {self._job.describe(culprit.ticket.task, -1)}"
            culprit.deaths += 1
            if culprit.deaths > 1:
                culprit.ticket.finish(
                    Failure(WorkerError(f"{news}. The same batch has now killed two workers. {reason}"))
                )
        for order in reversed(actor.sent):
            if not order.ticket.done:
                order.alone = True
                self._queue_of(order).appendleft(order)
        self._hire(number)
        self.restarts += 1
        if not any(order.ticket.done for order in actor.sent):
            warnings.warn(f"{news}. A new worker takes over its batches. {reason}", RuntimeWarning, stacklevel=2)

    def busy(self) -> Sequence[tuple[int, Any, int]]:
        asked = {n: actor.handle.where.remote().future() for n, actor in self._actors.items() if actor.sent}
        deadline = time.monotonic() + _ANSWER_SECONDS
        found = []
        for number, answer in asked.items():
            sent = self._actors[number].sent
            try:
                serial, place = answer.result(max(0.0, deadline - time.monotonic()))
            except Exception:  # it is stuck in code that holds the GIL, or its node is out of reach
                serial, place = sent[0].serial, -1
            found += [(number, order.ticket.task, place) for order in sent if order.serial == serial]
        return found

    def wake(self) -> None:
        self._news.put(None)

    def close(self) -> None:
        actors, self._actors, self._parcel = self._actors, {}, None
        if connection(self._ray) == self._connection:
            for actor in actors.values():
                self._ray.kill(actor.handle)


@functools.cache
def _actor_class(ray: Any) -> Any:
    ray.method(concurrency_group="watch")(Worker.where)
    return ray.remote(num_cpus=1, scheduling_strategy="SPREAD", concurrency_groups={"watch": 1})(Worker)
