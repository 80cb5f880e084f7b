"""The default encoder, and the running of any encoder."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

from batchline.umap._layout import START_DEVIATION
from batchline.umap._rows import Float32s, Floats

_WHITENING = 0.6


class _Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Draws nothing from the global generator, which other threads may be using."""


class Mlp(nn.Module):
    """A ReLU network on principal components. Its weights are yet to be drawn or loaded."""

    OUTPUT_GAIN = 8.0  # the size of a picture, so that the last layer's weights can stay near the others'

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.widths = tuple(widths)
        self.register_buffer("input_gain", torch.ones(widths[0], dtype=torch.float32))
        self.layers = nn.ModuleList(_Linear(*pair, dtype=torch.float32) for pair in itertools.pairwise(widths))

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        values = scores * self.input_gain
        *hidden, last = self.layers
        for layer in hidden:
            values = layer(values).relu_()
        return last(values) * self.OUTPUT_GAIN

    def draw(self, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        for layer in self.layers:
            bound = 1 / math.sqrt(layer.in_features)
            for values in (layer.weight, layer.bias):
                values.detach().uniform_(-bound, bound, generator=generator)

    def whiten(self, deviations: Float32s) -> None:
        """Even out the components, in part: the lesser ones are learned much sooner, and their noise stays small."""
        if deviations[0]:
            gain = np.maximum(deviations / deviations[0], 0.05) ** -_WHITENING
            self.input_gain.copy_(torch.from_numpy(gain / np.sqrt(np.mean((gain * deviations) ** 2))))

    def start_as_pca(self, first_deviation: float) -> None:
        """Make the output the leading components, carried through each layer by a pair of units for each sign."""
        *hidden, last = [(layer.weight.detach(), layer.bias.detach()) for layer in self.layers]
        dims = min(self.widths[0], self.widths[-1], *(width // 2 for width in self.widths[1:-1]))
        if not dims or not first_deviation:
            return
        carried = torch.eye(dims)  # how to read the components from the leading values of the layer before
        for weight, bias in hidden:
            weight[: 2 * dims] = bias[: 2 * dims] = 0
            weight[: 2 * dims, : carried.shape[1]] = torch.cat([carried, -carried])
            carried = torch.cat([torch.eye(dims), -torch.eye(dims)], dim=1)
        scale = START_DEVIATION / (first_deviation * self.OUTPUT_GAIN * self.input_gain[:dims, None])
        weight, bias = last
        weight[:dims] = bias[:dims] = 0
        weight[:dims, : carried.shape[1]] = carried * scale


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turns off the caller's autocast: half precision is too coarse for distances between points."""
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.amp.is_autocast_available, {"cpu", device.type}):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def set_training(encoder: nn.Module) -> None:
    """A frozen part stays in evaluation mode, so that it keeps its running statistics too."""
    encoder.train()
    for part in encoder.modules():
        if {weights.requires_grad for weights in part.parameters()} == {False}:
            part.eval()


def run(encoder: nn.Module, inputs: Floats, dims: int) -> torch.Tensor:
    """The encoder's points for `inputs`, as `float32` on its device."""
    weights = next(weights for weights in encoder.parameters() if weights.is_floating_point())
    points = encoder(torch.from_numpy(inputs).to(weights.device, weights.dtype))
    if not isinstance(points, torch.Tensor) or points.shape != (len(inputs), dims):
        found = f"shape {tuple(points.shape)}" if isinstance(points, torch.Tensor) else f"a {type(points).__name__}"
        raise ValueError(
            f"for inputs of shape {inputs.shape} and n_components={dims}, the encoder must give a tensor of shape "
            f"{(len(inputs), dims)}, but it gave {found}"
        )
    return points.float()
