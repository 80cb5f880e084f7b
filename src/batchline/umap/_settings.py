"""The estimator's parameters, checked."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from batchline._errors import choice, integer
from batchline._native.umap import Regression, Team

_ORDERS = {"euclidean": 2.0, "cosine": 2.0, "manhattan": 1.0, "minkowski": 2.0}
_WIDEST_NATIVE = 256  # beyond this a layer leaves the cache, and PyTorch is as fast
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Optimizer:
    rate: float
    betas: tuple[float, float]
    weight_decay: float


@dataclass(frozen=True)
class StopRules:
    patience: int | None
    target_loss: float | None
    timeout: float | None
    cooldown: float


@dataclass(frozen=True)
class Settings:
    n_components: int
    n_neighbors: int
    min_dist: float
    spread: float
    cosine: bool
    p: float
    normalize: bool
    target_weight: float
    hidden_sizes: tuple[int, ...]
    encoder: torch.nn.Module | None
    warm_start: bool
    native: bool  # whether `NativeStepper` takes the warm start, which needs fewer steps and bears a higher rate
    negatives: int
    repulsion_strength: float
    optimizer: Optimizer
    batch_size: int
    max_steps: int | None
    limits: StopRules
    device: torch.device

    @classmethod
    def of(cls, given: Mapping[str, object]) -> "Settings":
        def optional(check: Callable[..., _Value], name: str, *bounds: float, **options: bool) -> _Value | None:
            return None if given[name] is None else check(name, given[name], *bounds, **options)

        spread = _number("spread", given["spread"], positive=True)
        min_dist = _number("min_dist", given["min_dist"])
        if min_dist > spread:
            raise ValueError(f"min_dist must be at most spread, which is {spread}, not {min_dist}")
        if (target_weight := _number("target_weight", given["target_weight"])) > 1:
            raise ValueError(f"target_weight must be at most 1, not {target_weight}")
        encoder = checked_encoder(given["encoder"])
        dims, device = integer("n_components", given["n_components"], 1), checked_device(given["device"])
        hidden_sizes = tuple(integer("each of hidden_sizes", size, 1) for size in _items(given, "hidden_sizes"))
        warm_start = bool(choice("pca_warmstart", given["pca_warmstart"], True, False))
        small = encoder is None and max((dims, *hidden_sizes)) <= _WIDEST_NATIVE
        native = warm_start and small and device.type == "cpu" and Regression.available()
        usual_rate = 1e-2 if native else 5e-3 if encoder is None else 3e-3
        rate = optional(_number, "learning_rate", positive=True) or usual_rate
        metric = str(choice("metric", given["metric"], *_ORDERS))
        return cls(
            n_components=dims,
            n_neighbors=integer("n_neighbors", given["n_neighbors"], 2),
            min_dist=min_dist,
            spread=spread,
            cosine=metric == "cosine",
            p=_order(metric, given["metric_kwds"]),
            normalize=bool(choice("normalize", given["normalize"], True, False)),
            target_weight=target_weight,
            hidden_sizes=hidden_sizes,
            encoder=encoder,
            warm_start=warm_start,
            native=native,
            negatives=integer("negative_sample_rate", given["negative_sample_rate"], 1),
            repulsion_strength=_number("repulsion_strength", given["repulsion_strength"]),
            optimizer=Optimizer(rate, _betas(_items(given, "betas")), _number("weight_decay", given["weight_decay"])),
            batch_size=integer("batch_size", given["batch_size"], 2),
            max_steps=optional(integer, "max_steps", 1, 10**12),
            limits=StopRules(
                optional(integer, "patience", 1),
                optional(_number, "target_loss"),
                optional(_number, "timeout"),
                _number("cooldown", given["cooldown"]),
            ),
            device=device,
        )

    def steps_for(self, rows: int) -> int:
        usual = 200 + 10 * math.sqrt(rows) if self.native else max(16 * math.sqrt(rows), 200)
        return self.max_steps or min(int(usual), 20_000)


def checked_encoder(encoder: object) -> torch.nn.Module | None:
    if encoder is not None and not isinstance(encoder, torch.nn.Module):
        raise TypeError(f"encoder must be a torch.nn.Module or None, not {encoder!r:.200}")
    return encoder


def checked_device(name: object) -> torch.device:
    try:
        return torch.empty(0, device="cpu" if name is None else name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:  # PyTorch raises each for some device
        raise ValueError(f"device={name!r} cannot be used: {str(error).splitlines()[0]}") from None


def new_team() -> Team:
    """Threads for the native loops, which follow `torch.set_num_threads`. They end when the team is dropped."""
    return Team(min(torch.get_num_threads(), 16))


def generator(random_state: object) -> np.random.Generator:
    if isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(random_state.randint(2**31, size=4))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return np.random.default_rng(random_state)
    return np.random.default_rng(integer("random_state", random_state))


def _number(name: str, value: object, positive: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not 0 <= number < math.inf or (positive and not number):
        raise ValueError(f"{name} must be finite and {'above' if positive else 'at least'} 0, not {value}")
    return number


def _items(given: Mapping[str, object], name: str) -> list[object]:
    if not isinstance(items := given[name], tuple | list | np.ndarray):
        raise TypeError(f"{name} must be a tuple of numbers, not {items!r}")
    return list(items)


def _betas(items: list[object]) -> tuple[float, float]:
    betas = [_number("each of betas", beta) for beta in items]
    if len(betas) != 2 or max(betas) >= 1:
        raise ValueError(f"betas must be two numbers below 1, not {tuple(items)}")
    return betas[0], betas[1]


def _order(metric: str, options: object) -> float:
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"metric_kwds must be a dict or None, not {options!r}")
    if unknown := [key for key in options or () if (metric, key) != ("minkowski", "p")]:
        raise ValueError(f"metric {metric!r} takes no {unknown[0]!r} in metric_kwds; only 'minkowski' takes one, 'p'")
    p = (options or {}).get("p", _ORDERS[metric])
    if isinstance(p, bool) or not isinstance(p, numbers.Real) or not float(p) >= 1:
        raise ValueError(f"metric_kwds['p'] must be a number from 1 to infinity, not {p!r}")
    return float(p)
