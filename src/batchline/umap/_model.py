"""A fitted mapping from rows to points."""

from dataclasses import dataclass

import numpy as np
import torch

from batchline.umap._features import Projection, Scaling, scaled
from batchline.umap._network import run
from batchline.umap._rows import Float32s, Floats, InputRows, Selection

_ROWS_FOR_USER_ENCODER = 512


@dataclass(frozen=True)
class Model:
    row_shape: tuple[int, ...]
    dims: int
    spread: float
    scaling: Scaling | None
    projection: Projection | None  # None for a user's encoder, which takes the rows themselves
    encoder: torch.nn.Module

    def shaped(self, rows: InputRows, selection: Selection) -> Floats:
        """The input of a user's encoder."""
        return scaled(rows[selection], self.scaling).reshape(-1, *self.row_shape)

    def embed(self, rows: InputRows, scores: Float32s | None = None) -> Float32s:
        """`scores` are the rows' principal components, where they are already known."""
        points = np.empty((len(rows), self.dims), np.float32)
        for piece in rows.pieces() if self.projection else rows.pieces(most=_ROWS_FOR_USER_ENCODER):
            if self.projection is None:
                inputs = self.shaped(rows, piece)
            else:
                inputs = self.projection.scores(rows, piece, self.scaling) if scores is None else scores[piece]
            with torch.no_grad():
                points[piece] = (run(self.encoder, inputs, self.dims) * self.spread).cpu().numpy()
        if not np.isfinite(points).all():
            row = int(np.argmin(np.isfinite(points).all(axis=1)))
            raise FloatingPointError(f"the encoder gives NaN or infinity for row {row} of x")
        return points


@dataclass(frozen=True)
class Fitted:
    """A model, with the results of the fit that made it."""

    model: Model
    embedding: Float32s
    losses: list[float]
    stop_reason: str
