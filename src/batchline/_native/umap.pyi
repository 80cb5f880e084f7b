from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

ALIGN: int

class Team:
    """The caller and `size - 1` helper threads, which end with it. For one call at a time."""

    def __init__(self, size: int) -> None: ...

def compare(
    queries: NDArray[np.float32],
    block: NDArray[np.float32],
    first: int,
    candidates: NDArray[np.int64],
    out: NDArray[np.float32],
    p: float,
    team: Team,
) -> None:
    """Write the Minkowski distance from each query to those of its candidates that `block`, from row `first`, holds."""

def sweep(
    points: NDArray[np.float32],
    starts: NDArray[np.int64],
    neighbors: NDArray[np.int32],
    weights: NDArray[np.float32],
    a: float,
    b: float,
    repulsion: float,
    rate: float,
    key: int,
    team: Team,
) -> None:
    """Move every point once, in place: toward its neighbours, and away from a few random points."""

class Regression:
    """AdamW on a ReLU network, under the loss log(1 + squared distance to the target). For one thread at a time."""

    def __init__(self, widths: Sequence[int], gain: float) -> None: ...
    @staticmethod
    def available() -> bool: ...
    def set_basis(self, layer: int, basis: NDArray[np.float32]) -> None:
        """Let Adam scale a layer's steps along these orthonormal rows, each as long as its inputs and the bias."""

    def step(
        self,
        parameters: NDArray[np.float32],
        inputs: NDArray[np.float32],
        targets: NDArray[np.float32],
        rate: float,
        beta1: float,
        beta2: float,
        decay: float,
        team: Team,
    ) -> float:
        """Update `parameters` (for each layer, a row for each input and then the biases) and return the mean loss."""
