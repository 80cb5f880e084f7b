"""What a pass in PyTorch's order needs to resume: the randomness that it began with, and who has given what."""

import base64
import copy
import random
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler

from batchline._context.seeding import GlobalState, get_globals
from batchline._context.user_code import Stateful, is_stateful
from batchline._errors import StateError, integer
from batchline._loader.options import flag
from batchline._loader.state import plain
from batchline._order.adapter import nested
from batchline._order.iterable import as_keys
from batchline._types import Sample, StateDict


def generators_of(loader: DataLoader) -> list[torch.Generator]:
    """The generators that the loader and its samplers were given, other than the global one."""
    found = [getattr(owner, "generator", None) for owner in (loader, *nested(loader._index_sampler))]
    own = [g for g in found if isinstance(g, torch.Generator) and g is not torch.default_generator]
    return list({id(generator): generator for generator in own}.values())


def _stateful_sampler(loader: DataLoader) -> Stateful | None:
    return next(filter(is_stateful, nested(loader._index_sampler)), None)


def epoch_sampler(loader: DataLoader) -> DistributedSampler | None:
    """The sampler that is told its epoch and shows it, as a `DistributedSampler` does."""
    parts = nested(loader._index_sampler)
    return next((p for p in parts if hasattr(p, "set_epoch") and type(getattr(p, "epoch", None)) is int), None)


def sampler_epoch(loader: DataLoader) -> int | None:
    return None if (sampler := epoch_sampler(loader)) is None else sampler.epoch


def checksum(indices: Sample) -> int | None:
    """Of a batch's indices, if they are integers."""
    if indices is None:
        return None
    listed = isinstance(indices, list | tuple | range) or getattr(indices, "ndim", 0) == 1
    found = as_keys(indices if listed else [indices])
    return None if isinstance(found, list) else zlib.crc32(found.astype("<i8").tobytes())


def _only_pytorch_draws(loader: DataLoader) -> bool:
    """Whether the order is made by PyTorch's own samplers, which leave `random` and NumPy alone."""
    modules = {type(part).__module__ for part in nested(loader._index_sampler)}
    return modules <= {"torch.utils.data.sampler", "torch.utils.data.distributed"}


class Snapshot(NamedTuple):
    """All that a sampler is known to draw from. Of the global generators, `None` stands for one that is left out."""

    globals: GlobalState
    generators: list[torch.Tensor]
    sampler: object

    @classmethod
    def take(cls, loader: DataLoader, with_globals: bool = True) -> "Snapshot":
        found: GlobalState = None, None, None
        if with_globals:
            found = (None, None, torch.get_rng_state()) if _only_pytorch_draws(loader) else get_globals()
        sampler = _stateful_sampler(loader)
        return cls(
            found,
            [generator.get_state() for generator in generators_of(loader)],
            None if sampler is None else copy.deepcopy(sampler.state_dict()),
        )

    def restore(self, loader: DataLoader) -> None:
        setters: tuple[Callable[..., object], ...] = random.setstate, np.random.set_state, torch.set_rng_state
        for setter, state in zip(setters, self.globals, strict=True):
            if state is not None:
                setter(state)
        for generator, state in zip(generators_of(loader), self.generators, strict=True):
            generator.set_state(state)
        if self.sampler is not None and (sampler := _stateful_sampler(loader)) is not None:
            sampler.load_state_dict(copy.deepcopy(self.sampler))

    @classmethod
    def check(cls, loader: DataLoader, snapshots: "Iterable[Snapshot | None]") -> None:
        """Try each one out, so that a damaged state fails as it is loaded, and changes nothing."""
        before = cls.take(loader)
        try:
            for snapshot in filter(None, snapshots):
                if (snapshot.sampler is None) != (_stateful_sampler(loader) is None):
                    raise ValueError("only one of its sampler and this loader's has a state of its own")
                snapshot.restore(loader)
        except Exception as error:
            raise StateError(f"the state is damaged, or does not fit: {type(error).__name__}: {error}") from None
        finally:
            before.restore(loader)

    def as_dict(self) -> StateDict:
        python, numpy, pytorch = self.globals
        return {
            "random": plain(python),
            "numpy": plain(numpy),
            "torch": None if pytorch is None else _as_text(pytorch),
            "generators": list(map(_as_text, self.generators)),
            "sampler": copy.deepcopy(self.sampler),
        }

    @classmethod
    def parse(cls, saved: StateDict) -> "Snapshot":
        python, pytorch = saved["random"], saved["torch"]
        if python is not None:
            version, words, gauss = python
            python = version, tuple(words), gauss
        found = python, saved["numpy"], None if pytorch is None else _as_tensor(pytorch)
        return cls(found, list(map(_as_tensor, saved["generators"])), saved["sampler"])


def _as_text(state: torch.Tensor) -> str:
    return base64.b64encode(state.numpy().tobytes()).decode()


def _as_tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text, validate=True)), dtype=torch.uint8)


@dataclass(slots=True)
class TorchCheckpoint:
    at_iter: Snapshot
    at_next: Snapshot | None = None  # without workers, samplers draw only at the first next()
    sampler_epoch: int | None = None
    base_seed: int | None = None  # of persistent workers that an earlier pass began with
    beyond: frozenset[int] = frozenset()  # the batches that were received out of order
    turns: list[int] = field(default_factory=list)  # for an IterableDataset, those received from each worker
    next_worker: int = 0
    checksum: int | None = None  # of the indices of the batch before a loaded position

    def as_dict(self) -> StateDict:
        return {
            "new_workers": self.base_seed is None,
            "at_iter": self.at_iter.as_dict(),
            "at_next": self.at_next and self.at_next.as_dict(),
            "beyond": sorted(self.beyond),
            "turns": list(self.turns),
            "next_worker": self.next_worker,
            "checksum": self.checksum,
        }

    @classmethod
    def parse(cls, saved: StateDict, base_seed: int | None, shown_epoch: int | None) -> "TorchCheckpoint":
        return cls(
            Snapshot.parse(saved["at_iter"]),
            saved["at_next"] and Snapshot.parse(saved["at_next"]),
            shown_epoch,
            None if flag("its new_workers", saved["new_workers"]) else base_seed,  # new workers draw it again
            frozenset(integer("a batch's number", turn) for turn in saved["beyond"]),
            [integer("a worker's count", turn) for turn in saved["turns"]],
            integer("its next_worker", saved["next_worker"]),
            None if saved["checksum"] is None else integer("its checksum", saved["checksum"]),
        )
