"""When a fit stops, which weights it keeps, and what it tells the user on the way."""

import math
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from tqdm import tqdm

from batchline.umap._settings import StopRules


class Progress(NamedTuple):
    """What `callback` gets. The losses are UMAP's, on a fixed set of edges."""

    step: int
    max_steps: int
    loss: float
    best_loss: float
    elapsed: float


@runtime_checkable
class _Event(Protocol):
    """Of `threading` or of `multiprocessing`."""

    def is_set(self) -> bool: ...
    def wait(self, timeout: float) -> bool: ...


class Stop(Exception):
    """Unwinds a fit. Its argument becomes `stop_reason_`."""


class Control:
    """One fit's clock, step count, losses and best weights."""

    def __init__(
        self,
        limits: StopRules,
        max_steps: int,
        callback: Callable[[Progress], object] | None,
        cancel: threading.Event | None,
        verbose: bool,
    ) -> None:
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function, not {callback!r}")
        if cancel is not None and not isinstance(cancel, _Event):
            raise TypeError(f"cancel must be a threading.Event, not {cancel!r}")
        self.step, self.max_steps = 0, max_steps
        self.losses: list[float] = []
        self.best_loss = math.inf
        self.evaluated_step = -1
        self._limits, self._callback, self._cancel = limits, callback, cancel or threading.Event()
        self._interval = max(1, min(max_steps // 20, 100, limits.patience or 100))
        self._best_weights: dict[str, torch.Tensor] | None = None
        self._waiting_since = 0
        self._started = time.monotonic()
        self._deadline = math.inf if limits.timeout is None else self._started + limits.timeout
        self._bar = tqdm(total=max_steps, unit="step", file=sys.stderr) if verbose else None

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def begin(self, stage: str) -> None:
        self._waiting_since = self.step
        if self._bar is not None:
            self._bar.set_description(stage)

    def check(self) -> None:
        if self._cancel.is_set():
            raise Stop("cancelled")
        if time.monotonic() >= self._deadline:
            raise Stop("timeout")

    def before_step(self) -> None:
        if self._limits.cooldown and self.step:
            self._cancel.wait(max(0, min(self._limits.cooldown, self._deadline - time.monotonic())))
        self.check()

    def after_step(self, loss: float) -> bool:
        """Count a step, and say whether it is time to evaluate the weights."""
        self.step += 1
        if self._bar is not None:
            self._bar.update()
        if not math.isfinite(loss):
            raise Stop("diverged")
        return self.step % self._interval == 0 or self.step == self.max_steps

    def record(self, loss: float, encoder: torch.nn.Module) -> None:
        """Take note of the loss on the fixed edges, and keep the weights if it is the best so far."""
        if not math.isfinite(loss):
            raise Stop("diverged")
        if loss < self.best_loss:
            weights = {name: value.clone() for name, value in encoder.state_dict().items()}
            self._best_weights, self.best_loss, self._waiting_since = weights, loss, self.step
        self.evaluated_step = self.step
        self.losses.append(loss)
        if self._bar is not None:
            self._bar.set_postfix(loss=f"{loss:.4f}", best=f"{self.best_loss:.4f}", refresh=False)

    def report(self) -> None:
        if self._callback is not None:
            elapsed = time.monotonic() - self._started
            self._callback(Progress(self.step, self.max_steps, self.losses[-1], self.best_loss, elapsed))
        if self._limits.target_loss is not None and self.best_loss <= self._limits.target_loss:
            raise Stop("target_loss")

    def out_of_patience(self) -> bool:
        return self._limits.patience is not None and self.step - self._waiting_since >= self._limits.patience

    def restore(self, encoder: torch.nn.Module) -> None:
        """Put back the best weights, if any were evaluated."""
        if self._best_weights is not None:
            encoder.load_state_dict(self._best_weights)
