"""The feed of an indexed dataset: a sampler's plan, computed by the workers."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from batchline._context.ranks import Ranks
from batchline._errors import EmptyError, Error, StateError
from batchline._loader.cursor import Mark, Progress
from batchline._loader.job import BatchJob
from batchline._loader.options import Batching, Placement
from batchline._loader.state import State, brief, check_order
from batchline._order.basic import SequentialSampler
from batchline._order.iterable import nested
from batchline._order.partition import RankPartition
from batchline._order.plan import Plan, Task, is_computed, set_sampler_epoch
from batchline._sources.layout import shuffler
from batchline._workers.manager import WorkerLease


class IndexedFeed:
    def __init__(self, job: BatchJob, batching: Batching, ranks: Placement) -> None:
        self.job, self.dataset, self.user_code = job, job.dataset, job.user_code
        self._batching, self._ranks = batching, ranks
        self._foreign = batching.sampler is not None and not is_computed(batching.sampler, batching.batched)
        self._saved: Any = None  # the sampler's fingerprint in a loaded state
        self._planned: tuple[Any, Plan] | None = None
        self._epoch: int | None = None  # the one that the sampler was last set to
        self._begun: Progress | None = None
        self._extra_at_start: Any = None
        self._epoch_before: int | None = None  # of a sampler to which it matters whether an epoch has begun
        self._spent = False
        self._left_at = 0  # a foreign sampler's own `epoch`, when the loader last touched it

    @property
    def sampler(self) -> Any:
        return self._plan().sampler

    def epoch_from_sampler(self) -> int | None:
        """The epoch that the user has set on a foreign sampler, as scripts do with a `DistributedSampler`."""
        before, self._left_at = self._left_at, self._samplers_epoch()
        return None if self._left_at == before else self._left_at

    def _samplers_epoch(self) -> int:
        told = [part for part in nested(self._batching.sampler) if self._foreign and hasattr(part, "set_epoch")]
        return epoch if told and type(epoch := getattr(told[0], "epoch", 0)) is int and epoch >= 0 else 0

    def order(self, mark: Mark) -> Iterator[Any]:
        """This rank's indices from `mark` on, or under a batch sampler its lists of them."""
        for task in self._tasks(self._plan(), mark):
            listed = task.indices.tolist() if hasattr(task.indices, "tolist") else task.indices
            yield from [listed] if self._batching.batched else listed

    def _plan(self) -> Plan:
        """Made anew when the dataset's length or the ranks have changed."""
        facts = (len(self.dataset) if hasattr(type(self.dataset), "__len__") else None, self._ranks())
        if self._planned is None or self._planned[0] != facts:
            self._planned = facts, self._make_plan(*facts, self._saved)
        return self._planned[1]

    def _make_plan(self, length: int | None, ranks: Ranks, saved: Any) -> Plan:
        batching = self._batching
        saved = saved if isinstance(saved, dict) else None
        sampler = batching.sampler
        if batching.shuffle:
            sampler = shuffler(self.job.source.layout(), length or 0, saved)
        elif sampler is None:
            sampler = SequentialSampler(length or 0)
        own_share = (0, 1)
        if ranks.world_size > 1 and self._presplit():
            own_share, ranks = (ranks.rank, ranks.world_size), Ranks()
        if hasattr(sampler, "_adapt"):
            sampler = sampler._adapt(ranks.world_size, saved)
        spares = self.job.processing.on_error == "replace"
        return Plan(sampler, batching.batched, batching.partition(ranks), length, spares, own_share)

    def _presplit(self) -> bool:
        presplit, sampler = self._batching.presplit, self._batching.sampler
        kinds = {kind.__name__ for part in nested(sampler) for kind in type(part).__mro__}
        if "DistributedSampler" in kinds:
            if presplit is False:
                raise ValueError("presplit=False cannot go with a DistributedSampler, which splits by rank itself")
            return True
        if presplit is None and self._foreign:
            raise ValueError(
                f"on several ranks the loader must be told whether {type(sampler).__name__} already gives each rank "
                "its own share: pass presplit=True if it does, or presplit=False to have the loader split it"
            )
        return bool(presplit)

    def extent(self) -> tuple[RankPartition, int]:
        plan = self._plan()
        if not hasattr(plan.sampler, "__len__"):
            raise TypeError(f"the loader has no length, because its {type(plan.sampler).__name__} has none")
        return plan.partition, len(plan.sampler)

    def step_at(self, position: int) -> int:
        plan = self._plan()
        if hasattr(plan.sampler, "__len__"):
            return plan.partition.step_at(position, len(plan.sampler))
        return -(-position // plan.partition.width)

    def start_of(self, step: int) -> int:
        plan = self._plan()
        if not hasattr(plan.sampler, "__len__"):
            return step * plan.partition.width
        if step >= (steps := plan.partition.steps(len(plan.sampler))):
            raise IndexError(f"there is no step {step}: an epoch has {steps} steps")
        return plan.partition.start_of(step, len(plan.sampler))

    @staticmethod
    def _order(plan: Plan) -> dict[str, Any]:
        sampler = plan.sampler
        if hasattr(sampler, "fingerprint"):
            fingerprint = sampler.fingerprint()
        else:
            fingerprint = {"kind": " of ".join(type(part).__name__ for part in nested(sampler))}
            # Its positions count batches, so they mean something else under another size.
            if plan.batched and isinstance(size := getattr(sampler, "batch_size", None), int):
                fingerprint["batch_size"] = size
        order = {"length": plan.length, "sampler": brief(fingerprint)}
        replicas = [count for part in nested(sampler) if type(count := getattr(part, "num_replicas", None)) is int]
        shares = plan.own_share[1] if plan.own_share[1] > 1 else max(replicas, default=1)
        return order if shares == 1 else {**order, "presplit": shares}

    def save(self, mark: Mark, running: Progress | None) -> State:
        plan = self._plan()
        # A foreign sampler has been read ahead, and is replayed from the epoch's start, so its state is taken there.
        replayed = self._foreign and running is not None and running is self._begun
        return State(mark, self._order(plan), self._extra_at_start if replayed else _extra(plan.sampler))

    def _plan_for(self, state: State) -> Plan:
        plan = self._make_plan(self._plan().length, self._ranks(), state.order.get("sampler"))
        check_order(state.order, self._order(plan))
        if not self._foreign and state.mark.position > len(plan.sampler):
            raise StateError(f"the state is at position {state.mark.position}, but an epoch has {len(plan.sampler)}")
        if (state.extra is None) == _is_stateful(plan.sampler):
            has = "has no state of its own" if state.extra is not None else "needs its own state, under 'extra'"
            raise StateError(f"the state does not fit: {type(plan.sampler).__name__} {has}")
        return plan

    def restore(self, state: State) -> None:
        plan = self._plan_for(state)
        if state.extra is not None:
            plan.sampler.load_state_dict(copy.deepcopy(state.extra))
        self._saved, self._planned = state.order.get("sampler"), ((plan.length, self._ranks()), plan)
        self._epoch = self._begun = None
        self._left_at = self._samplers_epoch()

    def run(self, progress: Progress, lease: WorkerLease[Any, Any], loop: Any) -> Iterator[tuple[Any, Any]]:
        self.job.enter_epoch(progress.epoch, again=True)
        plan = self._plan()
        if self._foreign:
            self._rewind(plan.sampler, progress)
        if hasattr(plan.sampler, "_swap_epoch") and progress is not self._begun:
            self._epoch_before = plan.sampler._swap_epoch(progress.epoch)
        set_sampler_epoch(plan.sampler, progress.epoch)
        self._epoch, self._begun, self._left_at = progress.epoch, progress, self._samplers_epoch()
        here, next_epoch = (
            Mark(progress.seed, progress.epoch, progress.position),
            Mark(progress.seed, progress.epoch + 1, 0),
        )
        # Running a foreign sampler early could change it, and threads have one dataset, in one epoch at a time.
        can_guess = not self._foreign and not (lease.config.backend == "threads" and self.job.epoch_hooks)
        results = lease.run(self._tasks(plan, here), self._tasks(plan, next_epoch) if can_guess else ())
        layout = self.job.source.layout()
        if self._foreign or layout is None or not layout.cached or lease.config.backend == "ray":
            return results
        from batchline._sources.shard_ahead import LookAhead

        ahead = LookAhead(layout, (task.indices for task in self._tasks(plan, here)))
        return _fetching_ahead(results, ahead)

    def wake(self, progress: Progress) -> None:
        """All waiting is for the workers. A peek leaves the sampler as if its epoch had not begun."""
        if self._planned and progress is self._begun and progress.was_peek and self._epoch_before is not None:
            self._planned[1].sampler._swap_epoch(self._epoch_before)
            self._epoch_before = None

    def close(self) -> None:
        """Nothing is kept between passes."""

    def _rewind(self, sampler: Any, progress: Progress) -> None:
        """Bring a foreign sampler to the epoch's start, where a peek or a broken wait has moved it on."""
        again = self._begun is not None and (self._begun is progress or self._begun.was_peek)
        if again and self._extra_at_start is not None:
            sampler.load_state_dict(copy.deepcopy(self._extra_at_start))
        self._extra_at_start = _extra(sampler)
        if self._spent:
            raise EmptyError("the sampler is an iterator, and has been used: pass a list, or a class with __iter__")
        self._spent = _is_one_shot(sampler)

    def _tasks(self, plan: Plan, mark: Mark) -> Iterator[Task]:
        return plan.tasks(*mark, current=lambda: self._epoch)

    def task_at(self, where: Mark | State) -> Task:
        """The task that follows a place. The loader stays where it is."""
        mark, plan = (where.mark, self._plan_for(where)) if isinstance(where, State) else (where, self._plan())
        told = self._epoch
        if _is_stateful(plan.sampler):
            extra = where.extra if isinstance(where, State) else self._extra_for(plan.sampler, mark.epoch)
            plan, told = copy.deepcopy(plan), None  # a state may bring an epoch of its own
            if extra is not None:
                plan.sampler.load_state_dict(copy.deepcopy(extra))
        elif _is_one_shot(plan.sampler):
            raise TypeError(
                "the sampler is an iterator, which cannot be replayed: pass a list, or a class with __iter__"
            )
        for task in plan.tasks(*mark, current=lambda: told, single=True):
            self._left_at = self._samplers_epoch() if self._epoch is None else self._left_at
            return task
        raise IndexError(f"this rank has no batch at position {mark.position} of epoch {mark.epoch}")

    def _extra_for(self, sampler: Any, epoch: int) -> Any:
        """A stateful sampler's state at an epoch's start, or `None` if its present one serves."""
        begun = self._begun
        if not self._foreign:
            known = not hasattr(sampler, "_remembers") or sampler._remembers(epoch)
        elif begun is None or (epoch == begun.epoch + 1 and begun.ended):
            return None
        else:
            known = epoch == begun.epoch or any(hasattr(part, "set_epoch") for part in nested(sampler))
        if not known:
            raise Error(
                f"{type(sampler).__name__} does not hold what it needs to rebuild epoch {epoch}: "
                "pass batch() a state that was saved in that epoch"
            )
        return self._extra_at_start

    def task_after(self, state: State) -> Task:
        """The next task of a run that resumed from the state: at an epoch's end, that is the next epoch's first."""
        try:
            return self.task_at(state)
        except IndexError:
            plan = self._plan()
            if not hasattr(plan.sampler, "__len__") or plan.partition.runs(state.mark.position, len(plan.sampler)):
                raise
        return self.task_at(state._replace(mark=Mark(state.mark.seed, state.mark.epoch + 1, 0)))

    def load(self, task: Task) -> Any:
        """The task's result, computed here."""
        before = self.job.enter_epoch(task.epoch)
        try:
            return self.job(task)
        finally:
            self.job.enter_epoch(before)


def _fetching_ahead(results: Iterator[Any], ahead: Any) -> Iterator[Any]:
    with contextlib.closing(ahead):
        ahead.advance()
        for result in results:
            yield result
            ahead.advance()


def _is_one_shot(sampler: Any) -> bool:
    # A class of the user's with __next__ may well start afresh in __iter__.
    return isinstance(sampler, Iterator) and type(sampler).__module__ in ("builtins", "itertools")


def _is_stateful(sampler: Any) -> bool:
    return hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict")


def _extra(sampler: Any) -> Any:
    return copy.deepcopy(sampler.state_dict()) if _is_stateful(sampler) else None
