"""The edge between samplers, which users write, and the plan: what a sampler offers is looked up here."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TypeAlias

from batchline._context.user_code import is_stateful
from batchline._order.protocol import BatchSampler, Sampler, SamplerHooks

# A random-access sampler computes the indices at any position. An iterable one can only be read from its start.
AnySampler: TypeAlias = Sampler | BatchSampler | Iterable[int] | Iterable[Iterable[int]]


def nested(sampler: object) -> list[object]:
    """A sampler, and those that it wraps as PyTorch's `BatchSampler` does."""
    parts: list[object] = []
    while sampler is not None and not any(sampler is other for other in parts):
        parts.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return parts


def chain_name(sampler: object) -> str:
    return " of ".join(type(part).__name__ for part in nested(sampler))


def is_random_access(sampler: object, batched: bool) -> bool:
    return hasattr(sampler, "batches_at" if batched else "indices_at")


class SamplerAdapter:
    """`batched` says that it is a batch sampler."""

    def __init__(self, sampler: AnySampler, batched: bool) -> None:
        self.sampler, self.batched, self.name = sampler, batched, type(sampler).__name__
        self.random_access = is_random_access(sampler, batched)
        self.hooks = sampler if isinstance(sampler, SamplerHooks) else SamplerHooks()
        self.stateful = sampler if is_stateful(sampler) else None
        # A class of the user's with __next__ may well start afresh in __iter__.
        self.one_shot = isinstance(sampler, Iterator) and type(sampler).__module__ in ("builtins", "itertools")

    def length(self) -> int | None:
        return len(self.sampler) if isinstance(self.sampler, Sized) else None

    def warn_if_made_for_fewer(self, length: int) -> None:
        """A sampler for more samples is found out by its first index that is out of range."""
        count = self.hooks._made_for
        if type(inner := nested(self.sampler)[-1]).__module__.startswith("torch.utils.data"):
            sized = (getattr(inner, name, None) for name in ("data_source", "dataset", "weights"))
            count = next((len(data) for data in sized if isinstance(data, Sized)), None)
        if count is not None and count < length:
            warnings.warn(
                f"{self.name} was made for {count} samples, but the dataset has {length}, so the rest are never read. "
                f"Make the sampler from this dataset, or to read only some, pass Subset(dataset, range({count}))",
                RuntimeWarning,
                stacklevel=2,
            )

    def state(self) -> object:
        """A copy of the sampler's own state, or `None` if it keeps none."""
        return None if self.stateful is None else copy.deepcopy(self.stateful.state_dict())

    def load(self, state: object) -> None:
        if self.stateful is not None and state is not None:
            self.stateful.load_state_dict(copy.deepcopy(state))

    def set_epoch(self, epoch: int) -> None:
        if (method := self.epoch_setter()) is not None:
            method(epoch)

    def epoch_setter(self) -> Callable[[int], object] | None:
        methods = (getattr(part, "set_epoch", None) for part in nested(self.sampler))
        return next(filter(callable, methods), None)

    def shown_epoch(self) -> int | None:
        """The epoch of a sampler that is told it and shows it, as a `DistributedSampler` does."""
        told = next((part for part in nested(self.sampler) if hasattr(part, "set_epoch")), None)
        return epoch if type(epoch := getattr(told, "epoch", None)) is int else None

    def fingerprint(self) -> object:
        if (method := getattr(self.sampler, "fingerprint", None)) is not None:
            return method()
        # A batch sampler's positions count batches, so they mean something else under another size.
        if self.batched and isinstance(size := getattr(self.sampler, "batch_size", None), int):
            return {"kind": chain_name(self.sampler), "batch_size": size}
        return {"kind": chain_name(self.sampler)}

    def is_distributed(self) -> bool:
        """Whether it is, or wraps, a `DistributedSampler`."""
        return any(
            kind.__name__ == "DistributedSampler" for part in nested(self.sampler) for kind in type(part).__mro__
        )

    def replicas(self) -> int:
        """Over how many ranks it says that it splits the data."""
        counts = (getattr(part, "num_replicas", None) for part in nested(self.sampler))
        return max((count for count in counts if type(count) is int), default=1)
