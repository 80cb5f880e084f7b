"""The constructor's arguments, checked once, as the records that the layers take."""

import numbers
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias, runtime_checkable

from batchline._context.ranks import Ranks, detect
from batchline._errors import choice, integer
from batchline._order.adapter import AnySampler, is_random_access
from batchline._order.partition import RankPartition
from batchline._workers.numa import Numa
from batchline._workers.protocol import WorkerConfig

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext

StartMethod: TypeAlias = "str | BaseContext | None"

_FOREVER = 1e9  # seconds: a lock cannot wait much longer


@runtime_checkable
class ProcessGroup(Protocol):
    def rank(self) -> int: ...

    def size(self) -> int: ...


def flag(name: str, value: object) -> bool:
    if value not in (True, False, None):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


class Batching(NamedTuple):
    """How the order is made and cut. `batch_size` is `None` for single samples, and under a batch sampler."""

    batch_size: int | None
    shuffle: bool
    sampler: AnySampler | None
    batched: bool  # whether `sampler` is a batch sampler
    drop_last: bool
    even_steps: bool
    presplit: bool | None
    pad_last: bool = False

    @classmethod
    def checked(
        cls,
        batch_size: int | None,
        shuffle: bool,
        sampler: AnySampler | None,
        batch_sampler: AnySampler | None,
        drop_last: bool,
        even: bool,
        presplit: bool | None,
    ) -> "Batching":
        shuffle, drop_last = flag("shuffle", shuffle), flag("drop_last", drop_last)
        size = None if batch_size is None else integer("batch_size", batch_size, 1)
        batched = batch_sampler is not None
        if batched and (size not in (1, None) or shuffle or sampler is not None):
            raise ValueError("a batch_sampler decides the batches, so it cannot go with batch_size, shuffle or sampler")
        if sampler is not None and shuffle:
            raise ValueError("a sampler decides the order, so it cannot go with shuffle=True")
        name, given = ("batch_sampler", batch_sampler) if batched else ("sampler", sampler)
        if given is not None and not is_random_access(given, batched):
            if is_random_access(given, not batched):
                raise TypeError(f"pass {type(given).__name__} as {'sampler' if batched else 'batch_sampler'}=")
            if isinstance(given, str | bytes) or not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
                method = "batches_at" if batched else "indices_at"
                raise TypeError(f"{name} must have {method}() or be iterable, and {given!r:.200} is neither")
        split = None if presplit is None else flag("presplit", presplit)
        return cls(None if batched else size, shuffle, given, batched, drop_last, flag("even_steps", even), split)

    def padded(self) -> "Batching":
        """With `pad_last`."""
        conflicts = {
            "a batch_sampler, whose batches have no one size": self.batched,
            "batch_size=None": self.batch_size is None,
            "drop_last=True, which leaves no short batch to pad": self.drop_last,
            "even_steps=False, since it gives every rank the same number of steps": not self.even_steps,
            "presplit=True, under which no rank knows how many steps the others take": self.presplit,
        }
        if conflict := next((text for text, present in conflicts.items() if present), None):
            raise ValueError(f"pad_last=True cannot go with {conflict}")
        return self._replace(pad_last=True)

    def partition(self, ranks: Ranks) -> RankPartition:
        size = self.batch_size or 1
        return RankPartition(size, ranks.rank, ranks.world_size, self.drop_last, self.even_steps, self.pad_last)


class Placement:
    """Which rank this loader is. It asks late, and again until a launcher answers: Lightning starts ranks late."""

    def __init__(self, distributed: bool | ProcessGroup | None, rank: int | None, world_size: int | None) -> None:
        self._distributed = distributed
        self._known: Ranks | None = None
        # Checking for a protocol is slow, and the drop-in passes True in every epoch.
        group = distributed if not isinstance(distributed, bool) and isinstance(distributed, ProcessGroup) else None
        if group is None and distributed not in (None, True, False):
            raise TypeError(
                f"distributed must be True, False or a process group that has this rank, not {distributed!r}"
            )
        if (rank is None) != (world_size is None):
            raise ValueError("rank and world_size go together")
        if rank is not None:
            if group is not None or distributed is False:
                raise ValueError("rank and world_size cannot go with distributed=False or a process group")
            size = integer("world_size", world_size, 1)
            self._known = Ranks(integer("rank", rank, 0, size - 1), size)
        elif group is not None:
            self._known, self._distributed = Ranks(group.rank(), group.size()), True
        elif distributed is False:
            self._known = Ranks()
        self.given = self._known

    def __call__(self) -> Ranks:
        if self._known is not None:
            return self._known
        ranks = detect()
        if ranks.world_size > 1:
            if self._distributed is None:
                raise ValueError(
                    f"this is rank {ranks.rank} of {ranks.world_size} under {ranks.launcher}, and the loader was not "
                    "told what to do about that. Pass distributed=True to split the data over the ranks, "
                    "distributed=False to give every rank all of it, a process group, or rank= and world_size="
                )
            self._known = ranks
        return ranks


class ErrorPolicy(NamedTuple):
    action: str = "raise"
    limit: int | float | None = None  # a count, or as a float a fraction of the epoch

    @classmethod
    def checked(cls, on_error: str, max_errors: object) -> "ErrorPolicy":
        choice("on_error", on_error, "raise", "skip", "replace")
        if max_errors is None:
            return cls(on_error, None)
        if isinstance(max_errors, numbers.Integral) or not isinstance(max_errors, numbers.Real):
            return cls(on_error, integer("max_errors", max_errors))
        if not 0 <= float(max_errors) <= 1:
            raise ValueError(f"max_errors must be a count, a fraction from 0 to 1, or None, not {max_errors}")
        return cls(on_error, float(max_errors))


def checked_workers(
    num_workers: int | str,
    backend: str,
    prefetch_factor: int | None,
    persistent: bool,
    timeout: float | None,
    context: StartMethod,
    numa: bool | Numa | None,
) -> WorkerConfig:
    """With a count of -1 for "auto", and perhaps a backend of "auto": see `settled`."""
    choice("backend", backend, "auto", "threads", "processes", "ray")
    if isinstance(num_workers, str) and num_workers not in ("auto", "adaptive"):
        raise ValueError(f"num_workers must be a count, 'auto' or 'adaptive', not {num_workers!r}")
    if (adaptive := num_workers == "adaptive") and backend == "ray":
        raise ValueError("num_workers='adaptive' goes by this machine's cores and memory, so not with backend='ray'")
    count = -1 if isinstance(num_workers, str) else integer("num_workers", num_workers)
    if timeout is not None and (not isinstance(timeout, numbers.Real) or not float(timeout) >= 0):
        raise ValueError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if context is not None:
        if backend in ("threads", "ray"):
            raise ValueError(f"multiprocessing_context cannot go with backend={backend!r}")
        if not hasattr(context, "get_start_method"):
            choice("multiprocessing_context", context, "fork", "forkserver", "spawn")
        backend = "processes"
    if not isinstance(numa, Numa):
        if numa not in (None, True, False):
            raise TypeError(f"numa must be True or a batchline.Numa, not {numa!r}")
        numa = Numa() if numa else None
    if numa is not None and backend == "ray":
        raise ValueError("numa cannot go with backend='ray', which places its workers itself")
    if numa is not None and not isinstance(numa.policy, str) and count != len(numa.policy):
        raise ValueError(f"the NUMA policy lists {len(numa.policy)} nodes, but num_workers is {num_workers!r}")
    return WorkerConfig(
        count,
        backend,
        2 if prefetch_factor is None else integer("prefetch_factor", prefetch_factor, 1),
        flag("persistent_workers", persistent),
        float(timeout) if timeout and timeout < _FOREVER else None,  # 0 means none, as in PyTorch
        context,
        numa,
        adaptive=adaptive,
    )


def settled(
    config: WorkerConfig, ranks: Ranks, user_code: bool, off_thread: bool, groups: bool = False
) -> WorkerConfig:
    """The workers for one pass. `off_thread` says that loading must not run in the caller's thread."""
    count = config.count
    if config.adaptive:  # the fewest that may run. The user's code stays out of the consumer, which forks later ones.
        count = int(user_code or config.backend == "processes" or config.numa is not None)
    elif count < 0 and config.backend == "ray":
        from batchline._workers.actor_cluster import share_of_cluster

        count = share_of_cluster(ranks.world_size)
    elif count < 0:
        from batchline._workers.cores import share_of_cores

        count = share_of_cores()
    if off_thread or config.timeout is not None:  # nothing can time out the thread that it runs in
        count = max(count, 1)
    backend = config.backend if config.backend != "auto" else "processes" if user_code else "threads"
    return replace(config, count=count, backend=backend, rank=ranks.rank, world_size=ranks.world_size, groups=groups)
