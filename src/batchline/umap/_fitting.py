"""The stages of a fit, in order."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch

from batchline._types import Batch
from batchline.umap._control import Control, Stop
from batchline.umap._features import Projection, Scaling
from batchline.umap._given import checked_neighbors, class_codes
from batchline.umap._graph import Graph, fuzzy_graph, kernel, supervised
from batchline.umap._layout import SWEEPS, direct_layout
from batchline.umap._model import Fitted, Model
from batchline.umap._neighbors import Space, nearest
from batchline.umap._network import Mlp, run
from batchline.umap._rows import Float32s, Floats, Indices, InputRows
from batchline.umap._settings import Settings
from batchline.umap._steps import EdgeLoss
from batchline.umap._training import Trainer

_MOST_ROWS = 2**31 - 1


def fit(
    rows: InputRows, y: Batch, neighbors: Batch, settings: Settings, control: Control, rng: np.random.Generator
) -> Fitted:
    if len(rows) < settings.n_neighbors:
        raise ValueError(
            f"n_neighbors={settings.n_neighbors} needs at least that many rows, but x has {len(rows)} "
            f"sample{'s' * (len(rows) > 1)}: lower n_neighbors, or give more rows"
        )
    if len(rows) > _MOST_ROWS:
        raise ValueError(f"x has {len(rows):,} rows, but the most is {_MOST_ROWS:,}: fit on a Subset")
    classes = class_codes(y, len(rows)) if settings.target_weight else None
    given = None if neighbors is None else checked_neighbors(neighbors, len(rows), settings.n_neighbors - 1)
    seed, built_in = int(rng.integers(2**63)), settings.encoder is None
    own_draws = contextlib.nullcontext() if built_in else _own_generators(seed, settings.device)
    with own_draws, torch.inference_mode(False), torch.enable_grad():
        control.begin("reading")
        scaling = Scaling.learn(rows) if settings.normalize else None
        projection, deviations = Projection.learn(rows, scaling, settings.cosine, rng)
        encoder = _new_encoder(settings, deviations, seed)
        model = Model(
            rows.shape, settings.n_components, settings.spread, scaling, projection if built_in else None, encoder
        )
        if not built_in:
            with torch.no_grad():  # an encoder that does not suit the rows fails now, and not after the graph is built
                run(encoder.eval(), model.shaped(rows, slice(0, 2)), model.dims)
        scores = np.empty((len(rows), len(deviations)), np.float32)
        for piece in rows.pieces():
            scores[piece] = projection.scores(rows, piece, scaling)

        def inputs(indices: Indices) -> Floats:
            return scores.take(indices, axis=0) if built_in else model.shaped(rows, indices)

        def make_graph() -> Graph:
            space, key = Space(rows, scaling, projection, settings.p), int(rng.integers(2**62))
            found = given or nearest(space, scores, settings.n_neighbors - 1, key, control.check)
            graph = fuzzy_graph(*found, control.check)
            return graph if classes is None else supervised(graph, classes, settings.target_weight, control.check)

        reason = _train(encoder, inputs, make_graph, scores, float(deviations[0]) or 1.0, settings, control, rng)
        if reason == "diverged":
            _report_divergence(control)
        control.restore(encoder)
        encoder.eval().zero_grad()
        return Fitted(model, model.embed(rows, scores), control.losses, reason)


@contextlib.contextmanager
def _own_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds what a user's encoder draws from, as for dropout, and puts the caller's generators back."""
    on_cuda = device.type == "cuda"
    with torch.random.fork_rng([device] if on_cuda else [], device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if on_cuda:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


def _new_encoder(settings: Settings, deviations: Float32s, seed: int) -> torch.nn.Module:
    if settings.encoder is not None:
        if not any(weights.requires_grad for weights in settings.encoder.parameters()):
            raise ValueError("the encoder has no parameters that require gradients, so there is nothing to train")
        encoder = copy.deepcopy(settings.encoder)
        for weights in encoder.parameters():
            if not weights.is_leaf:  # as in the copy of a scripted module
                weights.detach_().requires_grad_()
        return encoder.to(settings.device)
    mlp = Mlp((len(deviations), *settings.hidden_sizes, settings.n_components))
    mlp.draw(seed)
    mlp.whiten(deviations)
    if settings.warm_start:
        mlp.start_as_pca(float(deviations[0]))
    return mlp.to(settings.device)


def _train(
    encoder: torch.nn.Module,
    inputs: Callable[[Indices], Floats],
    make_graph: Callable[[], Graph],
    scores: Float32s,
    first_deviation: float,
    settings: Settings,
    control: Control,
    rng: np.random.Generator,
) -> str:
    """Returns why it stopped."""
    a, b = kernel(settings.min_dist / settings.spread)
    loss = EdgeLoss(a, b, settings.negatives, settings.repulsion_strength)
    trainer = None
    try:
        control.begin("neighbours")
        graph = make_graph()
        trainer = Trainer(encoder, inputs, graph, loss, settings, control, rng)
        trainer.evaluate()
        if settings.warm_start:
            control.begin("warm start")
            dims, repulsion = settings.n_components, settings.negatives * settings.repulsion_strength
            start, sweeps = scores[:, :dims] / first_deviation, min(SWEEPS, 2 * control.max_steps)
            trainer.learn_layout(direct_layout(graph, start, dims, (a, b), repulsion, sweeps, rng, control.check))
        control.begin("edges")
        trainer.learn_edges()
        return "max_steps"
    except Stop as stop:
        reason = str(stop)
    except KeyboardInterrupt:
        reason = "cancelled"
    if trainer is not None and reason != "diverged":
        with contextlib.suppress(Stop, KeyboardInterrupt):
            trainer.evaluate()  # the steps since the last evaluation may have been the best
    return reason


def _report_divergence(control: Control) -> None:
    if not control.losses:
        raise FloatingPointError(
            "the loss is not finite before any training, so there are no weights to keep: "
            "check the encoder, or pass normalize=True if the values are very large"
        )
    warnings.warn(
        f"the loss stopped being finite at step {control.step}; keeping the best weights so far, whose loss is "
        f"{control.best_loss:.4g}. A lower learning_rate may help",
        RuntimeWarning,
        stacklevel=4,
    )
