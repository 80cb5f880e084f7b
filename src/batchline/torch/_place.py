"""How far a pass in PyTorch's order has come, and the randomness that it began with."""

import base64
import copy
import random
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from batchline._context.seeding import GlobalState, get_globals
from batchline._loader.state import plain
from batchline._order.iterable import nested


def generators_of(loader: Any) -> list[Any]:
    """The generators that the loader and its samplers were given, other than the global one."""
    found = [getattr(owner, "generator", None) for owner in (loader, *nested(loader._index_sampler))]
    own = [g for g in found if isinstance(g, torch.Generator) and g is not torch.default_generator]
    return list({id(generator): generator for generator in own}.values())


def stateful_sampler(loader: Any) -> Any:
    parts = nested(loader._index_sampler)
    return next((part for part in parts if hasattr(part, "state_dict") and hasattr(part, "load_state_dict")), None)


def epoch_sampler(loader: Any) -> Any:
    """The sampler that is told its epoch and shows it, as a `DistributedSampler` does."""
    parts = nested(loader._index_sampler)
    return next((p for p in parts if hasattr(p, "set_epoch") and type(getattr(p, "epoch", None)) is int), None)


def sampler_epoch(loader: Any) -> int | None:
    return getattr(epoch_sampler(loader), "epoch", None)


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _only_pytorch_draws(loader: Any) -> bool:
    """Whether the order is made by PyTorch's own samplers, which leave `random` and NumPy alone."""
    modules = {type(part).__module__ for part in nested(loader._index_sampler)}
    return modules <= {"torch.utils.data.sampler", "torch.utils.data.distributed"}


class Snapshot(NamedTuple):
    """All that a sampler is known to draw from. Of the global generators, `None` stands for one that is left out."""

    globals: GlobalState
    generators: list[Any]
    sampler: Any

    @classmethod
    def take(cls, loader: Any, with_globals: bool = True) -> "Snapshot":
        found: GlobalState = None, None, None
        if with_globals:
            found = (None, None, torch.get_rng_state()) if _only_pytorch_draws(loader) else get_globals()
        sampler = stateful_sampler(loader)
        return cls(
            found,
            [generator.get_state() for generator in generators_of(loader)],
            None if sampler is None else copy.deepcopy(sampler.state_dict()),
        )

    def restore(self, loader: Any) -> None:
        setters: tuple[Any, ...] = random.setstate, np.random.set_state, torch.set_rng_state
        for setter, state in zip(setters, self.globals, strict=True):
            if state is not None:
                setter(state)
        for generator, state in zip(generators_of(loader), self.generators, strict=True):
            generator.set_state(state)
        if self.sampler is not None:
            stateful_sampler(loader).load_state_dict(copy.deepcopy(self.sampler))

    def as_dict(self) -> dict[str, Any]:
        python, numpy, pytorch = self.globals
        return {
            "random": plain(python),
            "numpy": plain(numpy),
            "torch": None if pytorch is None else _as_text(pytorch),
            "generators": list(map(_as_text, self.generators)),
            "sampler": copy.deepcopy(self.sampler),
        }

    @classmethod
    def parse(cls, saved: Any) -> "Snapshot":
        python, pytorch = saved["random"], saved["torch"]
        if python is not None:
            version, words, gauss = python
            python = version, tuple(words), gauss
        found = python, saved["numpy"], None if pytorch is None else _as_tensor(pytorch)
        return cls(found, list(map(_as_tensor, saved["generators"])), saved["sampler"])


def _as_text(state: Any) -> str:
    return base64.b64encode(state.numpy().tobytes()).decode()


def _as_tensor(text: str) -> Any:
    return torch.frombuffer(bytearray(base64.b64decode(text, validate=True)), dtype=torch.uint8)


@dataclass(slots=True)
class Place:
    """The iterator writes it, and a state is made from it. An exception in a batch's stead counts as received."""

    epoch: int
    at_iter: Snapshot | None = None  # None between passes
    at_next: Snapshot | None = None  # without workers, samplers draw only at the first next()
    sampler_epoch: int | None = None
    base_seed: int | None = None  # of persistent workers that an earlier pass began with
    position: int = 0  # how many batches were received, from the first on
    beyond: set[int] = field(default_factory=set)  # those received out of order
    turns: list[int] = field(default_factory=list)  # for an IterableDataset, those received from each worker
    next_worker: int = 0
    last: Any = None  # the indices of the batch before `position`
    checksum: int | None = None  # of those, in a loaded state
    ended: bool = False

    def receive(self, turn: int, indices: Any) -> None:
        if turn != self.position:
            self.beyond.add(turn)
            return
        self.position, self.last = turn + 1, indices
        while self.position in self.beyond:
            self.beyond.remove(self.position)
            self.position, self.last = self.position + 1, None

    def receive_from(self, worker: int) -> None:
        self.position += 1
        self.turns[worker] += 1
        self.next_worker = (worker + 1) % len(self.turns)
