"""Workers as Ray actors, which are replaced when they die."""

import contextlib
import functools
import itertools
import math
import pickle
import queue
import time
import warnings
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Generic, NamedTuple

from batchline._errors import WorkerError
from batchline._workers.actor_child import ActorWorker, PackedResult, unpack
from batchline._workers.actor_cluster import connection, joined_ray
from batchline._workers.pickling import PickledJob
from batchline._workers.protocol import Job, PendingTask, ResultT, TaskT, WorkerConfig
from batchline._workers.recovery import InFlight, RestartingPool, WorkerDeath

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorClass, ActorHandle

# An actor for which the cluster has no CPU waits without end, and so would we. After this long, we say so.
_PATIENCE_SECONDS = 30.0
_ANSWER_SECONDS = 1.0


class _Call(NamedTuple):
    """A call of an actor's method. Ray keeps the result for as long as we hold the reference."""

    reference: "ObjectRef"
    answer: Future[PackedResult]


@dataclass(slots=True)
class _SentTask(Generic[TaskT, ResultT]):
    serial: int
    task: InFlight[TaskT, ResultT]
    call: _Call


@dataclass(slots=True)
class _Actor(Generic[TaskT, ResultT]):
    handle: "ActorHandle"
    starting: _Call | None
    sent: deque[_SentTask[TaskT, ResultT]] = field(default_factory=deque)


class ActorPool(RestartingPool[TaskT, ResultT]):
    """Invariant: an unfinished task is in one actor's `sent` or in one queue, so a death loses nothing.

    Tasks go only to actors that have started, so those for which the cluster has no room hold nothing up. Ray may lose
    the replies that an actor sent just before it died, so a task that is retried runs alone: only then is it surely
    the cause of a second death.
    """

    _start_advice = "Look at worker_init_fn, and check that every node has batchline installed"

    def __init__(self, config: WorkerConfig, job: Job[TaskT, ResultT]) -> None:
        super().__init__(config, job)
        pickled_job = pickle.dumps(PickledJob(job, near=False))
        self._ray = joined_ray()
        self._connection = connection(self._ray)
        self._pickled_job = self._ray.put(pickled_job)
        self._serials = itertools.count()
        self._anyone: deque[InFlight[TaskT, ResultT]] = deque()
        self._pinned: list[deque[InFlight[TaskT, ResultT]]] = [deque() for _ in range(config.count)]
        self._answered: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # the actors' numbers
        self._stalled_since: float | None = None
        self._warned = False
        self._actors: dict[int, _Actor[TaskT, ResultT]] = {}
        with self._closed_on_failure():
            for number in range(config.count):
                self._spawn(number)

    def _spawn(self, number: int) -> None:
        handle = _actor_class(self._ray).remote(self._config.info(number))
        self._actors[number] = _Actor(handle, self._watch(number, handle.start.remote(self._pickled_job)))

    def _watch(self, number: int, reference: "ObjectRef") -> _Call:
        """Have Ray bring a result to this node, and tell `collect` when it is here."""
        future, answered = reference.future(), self._answered
        future.add_done_callback(lambda _: answered.put(number))
        return _Call(reference, future)

    def _check_connection(self) -> None:
        if connection(self._ray) != self._connection:
            raise WorkerError("Ray was shut down under the loader's workers; close() the loader before ray.shutdown()")

    def submit(self, pending: PendingTask[TaskT, ResultT]) -> None:
        if (task := self._pickled(pending)) is not None:
            self._queue_of(task).append(task)
            self._check_connection()
            self._take_answers(0)

    def _queue_of(self, task: InFlight[TaskT, ResultT]) -> deque[InFlight[TaskT, ResultT]]:
        number = task.pending.task.worker
        return self._anyone if number is None else self._pinned[number]

    def _enqueue(self, number: int, tasks: list[InFlight[TaskT, ResultT]]) -> None:
        for task in reversed(tasks):
            self._queue_of(task).appendleft(task)

    def _send(self) -> None:
        """Level by level, so that no actor gets a second task while another has none."""
        for level in range(self._config.prefetch_factor):
            for number, actor in self._actors.items():
                if actor.starting is None and len(actor.sent) == level:
                    self._send_one(number, actor)

    def _send_one(self, number: int, actor: _Actor[TaskT, ResultT]) -> None:
        for waiting in (self._pinned[number], self._anyone):
            while waiting and not waiting[0].pending.wanted:
                waiting.popleft()
            if waiting:
                if not (actor.sent and (actor.sent[0].task.retried or waiting[0].retried)):
                    serial, task = next(self._serials), waiting.popleft()
                    call = self._watch(number, actor.handle.run.remote(serial, task.request))
                    actor.sent.append(_SentTask(serial, task, call))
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
        self._take_answers(timeout)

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

    def _take_answers(self, timeout: float | None) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                if (number := self._answered.get(timeout=timeout)) in self._actors:
                    self._receive(number)
                timeout = 0
        self._send()

    def _receive(self, number: int) -> None:
        actor = self._actors[number]
        if actor.starting is not None and actor.starting.answer.done():
            if cause := actor.starting.answer.exception():
                return self._replace(number, cause)
            actor.starting, self._failed_starts[number] = None, 0
        while actor.sent and (answer := actor.sent[0].call.answer).done():
            if cause := answer.exception():
                return self._replace(number, cause)
            if (task := actor.sent.popleft().task).pending.wanted:
                self._finish(number, task, functools.partial(unpack, answer.result()))

    def _replace(self, number: int, cause: BaseException) -> None:
        """An actor returns the job's errors as values, so whatever Ray raises is the loss of the actor or its node."""
        actor = self._actors.pop(number)
        self._ray.kill(actor.handle)
        tasks = [sent.task for sent in actor.sent]
        what = f"DataLoader worker {number} (a Ray actor) exited unexpectedly"
        reason = f"Ray says: {' '.join(str(cause).split())}"
        self._restart(WorkerDeath(number, what, actor.starting is not None, next(iter(tasks), None), -1, reason), tasks)

    def _statuses(self) -> dict[int, tuple[int | None, int, float]]:
        """What `ActorWorker.status` gives, for each actor that has tasks."""
        asked = {n: actor.handle.status.remote().future() for n, actor in self._actors.items() if actor.sent}
        deadline = time.monotonic() + _ANSWER_SECONDS
        found = {}
        for number, answer in asked.items():
            try:
                found[number] = answer.result(max(0.0, deadline - time.monotonic()))
            except Exception:  # it is stuck in code that holds the GIL, or its node is out of reach
                found[number] = self._actors[number].sent[0].serial, -1, math.inf
        return found

    def busy(self) -> Sequence[tuple[int, TaskT, int]]:
        return [
            (number, sent.task.pending.task, place)
            for number, (serial, place, _) in self._statuses().items()
            for sent in self._actors[number].sent
            if sent.serial == serial
        ]

    def last_heartbeat(self) -> float:
        ages = [age for _, _, age in self._statuses().values()]
        return max(self._last_restart, time.monotonic() - min(ages, default=math.inf))

    def wake(self) -> None:
        self._answered.put(None)

    def close(self) -> None:
        actors, self._actors, self._pickled_job = self._actors, {}, None
        if connection(self._ray) == self._connection:
            for actor in actors.values():
                self._ray.kill(actor.handle)


@functools.cache
def _actor_class(ray: ModuleType) -> "ActorClass":
    ray.method(concurrency_group="watch")(ActorWorker.status)
    return ray.remote(num_cpus=1, scheduling_strategy="SPREAD", concurrency_groups={"watch": 1})(ActorWorker)
