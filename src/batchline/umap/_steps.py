"""The two losses, and the ways to take an optimizer step on them."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch.optim.adamw import adamw

from batchline._native import umap as native
from batchline.umap._network import Mlp, run
from batchline.umap._rows import Float32s
from batchline.umap._settings import Optimizer, new_team

_GENTLE_FROM = 0.5  # the error in a point beyond which `layout_loss` pulls less and less
_FIRST_BASES, _MOST_BETWEEN_BASES = 16, 400  # steps


@dataclass(frozen=True)
class EdgeLoss:
    """UMAP's cross-entropy, for points that are the first ends of some edges followed by their second ends.

    The edges are drawn independently, so the ends of different edges are random pairs. They serve as the negative
    samples, which then need no pass through the network of their own.
    """

    a: float
    b: float
    negatives: int
    repulsion_strength: float

    def __call__(self, points: torch.Tensor) -> torch.Tensor:
        heads, tails = points.chunk(2)
        count = min(self.negatives, len(heads) - 1)
        negatives = torch.cat([tails[1:], tails[:count]]).unfold(0, len(heads), 1)  # (count, dims, edges)
        # The small terms bound the forces between points that coincide, as duplicates do.
        attraction = self._odds((heads - tails).square().sum(1) + 1e-3).log1p().mean()
        repulsion = self._odds((heads.T - negatives).square().sum(1) + 2e-2).reciprocal().log1p().mean()
        return attraction + self.negatives * self.repulsion_strength * repulsion

    def _odds(self, squared_distances: torch.Tensor) -> torch.Tensor:
        return self.a * squared_distances**self.b


def layout_loss(points: torch.Tensor, targets: Float32s) -> torch.Tensor:
    """Gentle on large errors, so that a row between two clusters joins one and does not settle in the gap."""
    return ((points - torch.from_numpy(targets).to(points.device)) / _GENTLE_FROM).square().sum(1).log1p().mean()


class Stepper(Protocol):
    def step(self, batch: tuple[np.ndarray, ...], rate: float) -> float:
        """Learn from a batch, whose first field is the encoder's input, and return its loss."""

    def publish(self) -> None:
        """Bring the encoder's weights up to date."""


class TorchStepper:
    """AdamW in its functional form: the class imports PyTorch's compiler, which takes longer than a small fit."""

    def __init__(self, encoder: torch.nn.Module, dims: int, loss: Callable[..., torch.Tensor], how: Optimizer) -> None:
        self._encoder, self._dims, self._loss = encoder, dims, loss
        (beta1, beta2), decay = how.betas, how.weight_decay
        weights = [weights for weights in encoder.parameters() if weights.requires_grad]
        fused = all(w.device.type in ("cpu", "cuda") and w.is_floating_point() and w.is_contiguous() for w in weights)
        self._adamw = functools.partial(
            adamw,
            fused=fused or None,
            beta1=beta1,
            beta2=beta2,
            weight_decay=decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
        self._states = [
            (
                w,
                torch.zeros_like(w),
                torch.zeros_like(w),
                torch.zeros((), dtype=torch.float32, device=w.device if fused else "cpu"),
            )
            for w in weights
        ]

    def step(self, batch: tuple[np.ndarray, ...], rate: float) -> float:
        for weights, *_ in self._states:
            weights.grad = None
        loss = self._loss(run(self._encoder, batch[0], self._dims), *batch[1:])
        loss.backward()
        used = (state for state in self._states if state[0].grad is not None)
        weights, means, squares, counts = map(list, zip(*used, strict=True))
        with torch.no_grad():
            self._adamw(weights, [w.grad for w in weights], means, squares, [], counts, lr=rate)
        return loss.item()

    def publish(self) -> None:
        pass


class NativeStepper:
    """`layout_loss` for a small `Mlp` on the CPU, where PyTorch uses threads poorly.

    A layer's inputs are strongly correlated, which slows AdamW down. So it works along their principal axes, which are
    found anew from time to time.
    """

    def __init__(self, encoder: Mlp, how: Optimizer) -> None:
        self._how, self._gain = how, encoder.input_gain.numpy()
        # The units that pad a layer have no weights, so they get no gradient and never gain any.
        widths = [-(-width // native.ALIGN) * native.ALIGN for width in encoder.widths]
        self._regression = native.Regression(widths, encoder.OUTPUT_GAIN / _GENTLE_FROM)
        self._team, self._pools = new_team(), ThreadpoolController()
        sizes = [(inputs + 1) * outputs for inputs, outputs in itertools.pairwise(widths)]
        parameters = torch.zeros(sum(sizes), dtype=torch.float32)  # PyTorch aligns it to a cache line
        self._parameters, self._pairs = parameters.numpy(), []
        self._matrices = [part.view(-1, width) for part, width in zip(parameters.split(sizes), widths[1:], strict=True)]
        self._steps, self._next_bases = 0, _FIRST_BASES
        for layer, padded in zip(encoder.layers, self._matrices, strict=True):
            matrix = padded[:, : layer.out_features]
            self._pairs += [(layer.weight.detach(), matrix[: layer.in_features].T), (layer.bias.detach(), matrix[-1])]
        for theirs, ours in self._pairs:
            ours.copy_(theirs)

    def step(self, batch: tuple[np.ndarray, ...], rate: float) -> float:
        how, inputs, targets = self._how, batch[0] * self._gain, batch[1] / np.float32(_GENTLE_FROM)
        if self._steps == self._next_bases:
            self._find_bases(inputs)
            self._next_bases += min(_FIRST_BASES + self._steps // 2, _MOST_BETWEEN_BASES)
        self._steps += 1
        return self._regression.step(self._parameters, inputs, targets, rate, *how.betas, how.weight_decay, self._team)

    def _find_bases(self, inputs: Float32s) -> None:
        values = torch.nn.functional.pad(torch.from_numpy(inputs), (0, len(self._matrices[0]) - 1 - inputs.shape[1]))
        for layer, matrix in enumerate(self._matrices):
            values = torch.nn.functional.pad(values, (0, 1), value=1.0)
            products = (values.T @ values).double().numpy()
            if not np.isfinite(products).all():  # the step will report the divergence
                return
            with self._pools.limit(limits=1, user_api="blas"):  # too small to share
                self._regression.set_basis(layer, np.linalg.eigh(products)[1].T.astype(np.float32, order="C"))
            values = (values @ matrix).relu_()

    def publish(self) -> None:
        for theirs, ours in self._pairs:
            theirs.copy_(ours)
