"""The producer for an indexed dataset: a sampler's plan, computed by the workers."""

import contextlib
import copy
from collections.abc import Iterator, Sized
from typing import TYPE_CHECKING

from batchline._context.ranks import Ranks
from batchline._errors import EmptyError, Error, StateError
from batchline._loader.job import IndexedJob
from batchline._loader.options import Batching, Placement
from batchline._loader.position import IteratorState, Position
from batchline._loader.producer import EpochLength, Loaded, Loop, Result, SavingProducer
from batchline._loader.state import SavedState, brief, check_order
from batchline._order.adapter import SamplerAdapter
from batchline._order.basic import SequentialSampler
from batchline._order.iterable import as_list
from batchline._order.plan import Plan, Task, epoch_seed
from batchline._order.protocol import SamplerHooks
from batchline._sources.layout import shuffler
from batchline._types import StateDict
from batchline._workers.manager import WorkerLease
from batchline._workers.protocol import Job, WorkerConfig, is_free_threaded

if TYPE_CHECKING:
    from batchline._sources.look_ahead import LookAhead


class IndexedProducer(SavingProducer):
    """A position's checkpoint is an iterable sampler's own state at the epoch's start, from where it is replayed."""

    def __init__(self, job: IndexedJob, batching: Batching, ranks: Placement) -> None:
        self.job, self.runs_user_code = job, job.runs_user_code
        self._batching, self._ranks = batching, ranks
        given = None if batching.sampler is None else SamplerAdapter(batching.sampler, batching.batched)
        self._iterable = None if given is None or given.random_access else given
        self.may_run_ahead = self._iterable is None
        self._presplit_by_sampler = given is not None and given.is_distributed()
        if batching.pad_last and self._presplit_by_sampler:
            raise ValueError("pad_last=True cannot go with a DistributedSampler, which repeats samples with no mask")
        self._saved: object = None  # the sampler's fingerprint in a loaded state
        self._planned: tuple[tuple[int | None, Ranks], Plan] | None = None
        self._begun: IteratorState | None = None  # the last pass, to whose epoch the sampler is set
        self._epoch_before: int | None = None  # of a sampler to which it matters whether an epoch has begun
        self._spent = False
        self._left_at = 0  # an iterable sampler's own `epoch`, when the loader last touched it

    def needs_processes(self) -> bool:
        if not self.runs_user_code or not is_free_threaded():
            return self.runs_user_code
        from batchline._loader.free_threads import can_isolate

        return not can_isolate(self.job)

    def _job_for(self, config: WorkerConfig) -> Job[Task, Loaded]:
        """A job that seeds the global generators gets threads only from "auto", where `can_isolate` allows it."""
        if config.backend != "threads" or not self.job.seeded or not (config.count or config.adaptive):
            return self.job
        from batchline._loader.free_threads import IsolatedJob

        return IsolatedJob(self.job)

    @property
    def plan(self) -> Plan:
        """Made anew when the dataset's length or the ranks have changed."""
        facts = len(self.job.source) if isinstance(self.job.dataset, Sized) else None, self._ranks()
        if self._planned is None or self._planned[0] != facts:
            self._planned = facts, self._make_plan(*facts, self._saved)
        return self._planned[1]

    def _make_plan(self, length: int | None, ranks: Ranks, saved: object) -> Plan:
        batching, fingerprint = self._batching, saved if isinstance(saved, dict) else None
        sampler = batching.sampler
        if batching.shuffle:
            sampler = shuffler(self.job.source.layout(), length or 0, fingerprint)
        elif sampler is None:
            sampler = SequentialSampler(length or 0)
        own_share = (0, 1)
        if ranks.world_size > 1 and self._presplit():
            own_share, ranks = (ranks.rank, ranks.world_size), Ranks()
        if isinstance(sampler, SamplerHooks):
            sampler = sampler._adapt(ranks.world_size, fingerprint)
        replaces = self.job.processing.on_error == "replace"
        return Plan(SamplerAdapter(sampler, batching.batched), batching.partition(ranks), length, replaces, own_share)

    def _presplit(self) -> bool:
        presplit = self._batching.presplit
        if self._presplit_by_sampler:
            if presplit is False:
                raise ValueError("presplit=False cannot go with a DistributedSampler, which splits by rank itself")
            return True
        if presplit is None and self._iterable is not None:
            raise ValueError(
                f"on several ranks the loader must be told whether {self._iterable.name} already gives each rank "
                "its own share: pass presplit=True if it does, or presplit=False to have the loader split it"
            )
        return bool(presplit)

    def epoch_from_sampler(self) -> int | None:
        """The epoch that the user has set on an iterable sampler, as scripts do with a `DistributedSampler`."""
        before = self._left_at
        self._note_sampler_epoch()
        return None if self._left_at == before else self._left_at

    def _note_sampler_epoch(self) -> None:
        self._left_at = max(0, (self._iterable and self._iterable.shown_epoch()) or 0)

    def length(self) -> EpochLength:
        plan = self.plan
        if (total := plan.sampler.length()) is None:
            raise TypeError(f"the loader has no length, because its {plan.sampler.name} has none")
        samples = None if plan.sampler.batched else total / plan.partition.world_size
        return EpochLength(plan.partition.steps(total), total, samples)

    def step_at(self, offset: int) -> int:
        plan = self.plan
        total = plan.sampler.length()
        return -(-offset // plan.partition.width) if total is None else plan.partition.step_at(offset, total)

    def offset_of(self, step: int) -> int:
        plan = self.plan
        if (total := plan.sampler.length()) is None:
            return step * plan.partition.width
        if step >= (steps := plan.partition.steps(total)):
            raise IndexError(f"there is no step {step}: an epoch has {steps} steps")
        return plan.partition.start_of(step, total)

    def save(self, position: Position) -> SavedState:
        plan = self.plan
        extra = plan.sampler.state() if position.checkpoint is None else copy.deepcopy(position.checkpoint)
        return SavedState(position, _order(plan, position), extra)

    def restore(self, state: SavedState) -> Position:
        plan = self._plan_for(state)
        plan.sampler.load(state.extra)
        self._saved, self._planned = state.order.get("sampler"), ((plan.length, self._ranks()), plan)
        self._begun = None
        self._note_sampler_epoch()
        return state.position

    def _plan_for(self, state: SavedState) -> Plan:
        plan = self._make_plan(self.plan.length, self._ranks(), state.order.get("sampler"))
        sampler, offset = plan.sampler, state.position.offset
        sampler.hooks._check_stages(state.order, state.position.epoch, offset)
        check_order(state.order, _order(plan, state.position))
        if sampler.random_access and offset > (total := sampler.length() or 0):
            raise StateError(f"the state is at position {offset}, but an epoch has {total}")
        if (state.extra is None) != (sampler.stateful is None):
            has = "has no state of its own" if state.extra is not None else "needs its own state, under 'extra'"
            raise StateError(f"the state does not fit: {sampler.name} {has}")
        return plan

    def run(self, state: IteratorState, lease: WorkerLease, loop: Loop) -> Iterator[Result]:
        job, here, config = self.job, state.position, lease.config
        job.pass_seed = epoch_seed(here.seed, here.epoch)
        job.enter_epoch(here.epoch, again=True)
        plan = self.plan
        if self._begun is None and plan.length is not None:
            plan.sampler.warn_if_made_for_fewer(plan.length)
        if self._iterable is not None:
            self._rewind(self._iterable, state)
        if state is not self._begun:
            self._epoch_before = plan.sampler.hooks._swap_epoch(here.epoch)
        plan.sampler.set_epoch(here.epoch)
        self._begun = state
        self._note_sampler_epoch()
        # Running an iterable sampler early could change it, and threads have one dataset, in one epoch at a time.
        can_guess = config.persistent and not self._iterable and not (config.backend == "threads" and job.epoch_hooks)
        following = self._tasks(plan, Position(here.seed, here.epoch + 1)) if can_guess else ()
        results = lease.run(self._job_for(config), self._tasks(plan, here), following)
        if self._iterable or config.backend == "ray" or (layout := job.source.layout()) is None or not layout.cached:
            return results
        from batchline._sources.look_ahead import LookAhead

        return _fetching_ahead(results, LookAhead(layout, (task.indices for task in self._tasks(plan, here))))

    def _rewind(self, sampler: SamplerAdapter, state: IteratorState) -> None:
        """Bring an iterable sampler to the epoch's start, where a peek or a broken wait has moved it on."""
        sampler.load(state.start.checkpoint)
        state.record_start(sampler.state())
        if self._spent:
            raise EmptyError("the sampler is an iterator, and has been used: pass a list, or a class with __iter__")
        self._spent = sampler.one_shot

    def wake(self, state: IteratorState) -> None:
        """All waiting is for the workers. A peek leaves the sampler as if its epoch had not begun."""
        if self._planned and state is self._begun and state.was_peek and self._epoch_before is not None:
            self._planned[1].sampler.hooks._swap_epoch(self._epoch_before)
            self._epoch_before = None

    def _sampler_epoch(self) -> int | None:
        return None if self._begun is None else self._begun.start.epoch

    def _tasks(self, plan: Plan, start: Position) -> Iterator[Task]:
        return plan.tasks(start.seed, start.epoch, start.offset, self._sampler_epoch)

    def order(self, start: Position) -> Iterator[object]:
        """This rank's indices from `start` on, or under a batch sampler its lists of them."""
        for task in self._tasks(self.plan, start):
            listed = as_list(task.indices)
            yield from [listed] if self._batching.batched else listed

    def task_at(self, where: Position | SavedState) -> Task:
        """The task that follows a position. The loader stays where it is."""
        at, plan = (where.position, self._plan_for(where)) if isinstance(where, SavedState) else (where, self.plan)
        told = self._sampler_epoch()
        if plan.sampler.stateful is not None:
            extra = where.extra if isinstance(where, SavedState) else self._state_for(plan.sampler, at.epoch)
            plan, told = copy.deepcopy(plan), None  # a state may bring an epoch of its own
            plan.sampler.load(extra)
        elif plan.sampler.one_shot:
            raise TypeError(
                "the sampler is an iterator, which cannot be replayed: pass a list, or a class with __iter__"
            )
        for task in plan.tasks(at.seed, at.epoch, at.offset, lambda: told, single=True):
            if self._begun is None:
                self._note_sampler_epoch()
            return task
        raise IndexError(f"this rank has no batch at position {at.offset} of epoch {at.epoch}")

    def _state_for(self, sampler: SamplerAdapter, epoch: int) -> object:
        """A stateful sampler's state at an epoch's start, or `None` if its present one serves."""
        begun = self._begun
        if sampler.random_access:
            known = sampler.hooks._remembers(epoch)
        elif begun is None or (epoch == begun.start.epoch + 1 and begun.ended):
            return None
        else:
            known = epoch == begun.start.epoch or sampler.epoch_setter() is not None
        if not known:
            raise Error(
                f"{sampler.name} does not hold what it needs to rebuild epoch {epoch}: "
                "pass batch() a state that was saved in that epoch"
            )
        return begun and begun.start.checkpoint

    def task_after(self, state: SavedState) -> Task:
        """The next task of a run that resumed from the state: at an epoch's end, that is the next epoch's first."""
        seed, epoch, offset, _ = state.position
        try:
            return self.task_at(state)
        except IndexError:
            if (total := self.plan.sampler.length()) is None or self.plan.partition.runs(offset, total):
                raise
        return self.task_at(state._replace(position=Position(seed, epoch + 1)))

    def load(self, task: Task) -> Loaded:
        """The task's result, computed here."""
        before = self.job.enter_epoch(task.epoch)
        try:
            return self.job(task)
        finally:
            self.job.enter_epoch(before)


def _order(plan: Plan, position: Position) -> StateDict:
    order = {"length": plan.length, "sampler": brief(plan.sampler.fingerprint())}
    if stages := plan.sampler.hooks._begun_stages(position.epoch, position.offset):
        order["stages"] = stages
    shares = plan.own_share[1] if plan.own_share[1] > 1 else plan.sampler.replicas()
    return order if shares == 1 else {**order, "presplit": shares}


def _fetching_ahead(results: Iterator[Result], ahead: "LookAhead") -> Iterator[Result]:
    with contextlib.closing(ahead):
        ahead.advance()
        for result in results:
            yield result
            ahead.advance()
