"""Training an encoder on a graph: a warm start toward a direct layout, then UMAP's loss on batches of edges."""

from collections.abc import Callable

import numpy as np
import torch

from batchline._loader.loader import DataLoader
from batchline._order.basic import RandomSampler
from batchline._order.weighted import WeightedRandomSampler
from batchline._sources.dataset import BuiltinDataset
from batchline.umap._control import Control, Stop
from batchline.umap._graph import Graph
from batchline.umap._network import Mlp, run, set_training
from batchline.umap._rows import Float32s, Floats, Indices
from batchline.umap._settings import Settings
from batchline.umap._steps import EdgeLoss, NativeStepper, Stepper, TorchStepper, layout_loss

_EVALUATED_EDGES = 2048
_WARM_SHARE = 0.95  # of the steps
_RATE_AFTER_WARM_START = 0.02  # of the learning rate: edge batches are noisy, and more would undo the detail
_JITTER = 12.0


class _BatchFunction(BuiltinDataset):
    """A dataset that is only a function from indices to their batch."""

    def __init__(self, length: int, make: Callable[[Indices], tuple[np.ndarray, ...]]) -> None:
        self._length, self._make = length, make

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        return tuple(field[0] for field in self._make(np.array([index])))

    def __getbatch__(self, indices: Indices) -> tuple[np.ndarray, ...]:
        return self._make(indices)


class Trainer:
    """`inputs` gives the encoder's input for rows, by their numbers."""

    def __init__(
        self,
        encoder: torch.nn.Module,
        inputs: Callable[[Indices], Floats],
        graph: Graph,
        loss: EdgeLoss,
        settings: Settings,
        control: Control,
        rng: np.random.Generator,
    ) -> None:
        self._encoder, self._inputs, self._graph, self._loss = encoder, inputs, graph, loss
        self._settings, self._control, self._rng = settings, control, rng
        self._edges = WeightedRandomSampler(graph.weights, num_samples=2**62)
        self._fixed_ends = graph.ends(self._edges.indices_at(np.arange(_EVALUATED_EDGES), self._seed()))
        self._fixed_rows, self._fixed_places = np.unique(self._fixed_ends, return_inverse=True)

    def evaluate(self) -> None:
        """Record the loss on the fixed edges, unless this step's is known."""
        if self._control.evaluated_step == self._control.step:
            return
        self._encoder.eval()
        size = 2048 if isinstance(self._encoder, Mlp) else 2 * self._settings.batch_size
        with torch.no_grad():
            pieces = np.split(self._fixed_rows, range(size, len(self._fixed_rows), size))
            points = torch.cat([run(self._encoder, self._inputs(rows), self._settings.n_components) for rows in pieces])
            loss = self._loss(points[self._fixed_places]).item()
        set_training(self._encoder)
        self._control.record(loss, self._encoder)
        self._control.report()

    def learn_layout(self, layout: Float32s) -> None:
        settings, rows = self._settings, 2 * self._settings.batch_size
        jitter = self._jitter(rows)
        points = _BatchFunction(
            len(layout), lambda indices: (jitter(self._inputs(indices)), layout.take(indices, axis=0))
        )
        stepper: Stepper
        if settings.native:
            stepper = NativeStepper(self._encoder, settings.optimizer)
        else:
            stepper = TorchStepper(self._encoder, settings.n_components, layout_loss, settings.optimizer)
        loader = self._loader(points, RandomSampler(len(layout), num_samples=2**62), rows)
        if not self._run(stepper, loader, int(_WARM_SHARE * self._control.max_steps), settings.optimizer.rate):
            self._control.restore(self._encoder)

    def learn_edges(self) -> None:
        settings, control = self._settings, self._control
        edges = _BatchFunction(len(self._graph.weights), lambda indices: (self._inputs(self._graph.ends(indices)),))
        stepper = TorchStepper(self._encoder, settings.n_components, self._loss, settings.optimizer)
        rate = settings.optimizer.rate * (_RATE_AFTER_WARM_START if control.step else 1)
        loader = self._loader(edges, self._edges, settings.batch_size)
        if not self._run(stepper, loader, control.max_steps - control.step, rate):
            raise Stop("patience")

    def _run(self, stepper: Stepper, loader: DataLoader, steps: int, peak_rate: float) -> bool:
        """Take the steps, and say whether patience lasted."""
        control, rise = self._control, min(50, 1 + steps // 10)
        try:
            with loader:
                for number, batch in zip(range(steps), loader, strict=False):
                    control.before_step()
                    rate = peak_rate * min((number + 1) / rise, 1, (1 - number / steps) / 0.7)
                    if control.after_step(stepper.step(batch, rate)) or number + 1 == steps:
                        stepper.publish()
                        self.evaluate()
                        if control.out_of_patience() and number + 1 < steps:
                            return False
        finally:
            stepper.publish()
        return True

    def _jitter(self, rows: int) -> Callable[[Floats], Floats]:
        """Adds noise to the MLP's inputs, so that the space between neighbours, where new rows fall, is learned too."""
        if not isinstance(self._encoder, Mlp):
            return lambda inputs: inputs
        gain = self._encoder.input_gain.cpu().numpy()
        heads, tails = np.split(self._inputs(self._fixed_ends) * gain, 2)
        # As a share of a typical edge. A network can learn few rows by heart, so they need more.
        share = np.clip(_JITTER * (total := len(self._graph.starts) - 1) ** -0.3, 0.2, 1)
        if self._settings.target_weight:  # labels part rows that lie close together, which noise would mix again
            share /= 4
        # A given graph may join rows that lie far apart, and noise of that size would blur them all.
        some = torch.from_numpy(self._inputs(self._rng.choice(total, min(total, 8192), replace=False)) * gain)
        reach = (
            torch.cdist(some[:128], some).kthvalue(min(self._settings.n_neighbors, len(some))).values.median().item()
        )
        deviation = share * min(np.median(np.linalg.norm(heads - tails, axis=1)), reach) / np.sqrt(len(gain))
        # Drawing fresh noise would take a tenth of a step; a random stretch of one table does as well.
        noise = (self._rng.standard_normal((rows + 4096, len(gain))) * deviation / gain).astype(np.float32)
        return lambda inputs: np.add(inputs, noise[self._rng.integers(4096) :][: len(inputs)], out=inputs)

    def _loader(self, batches: _BatchFunction, sampler: RandomSampler | WeightedRandomSampler, size: int) -> DataLoader:
        return DataLoader(batches, size, sampler=sampler, seed=self._seed(), distributed=False)

    def _seed(self) -> int:
        return int(self._rng.integers(2**62))
