"""What the user may give beside the rows: their neighbours, and their labels."""

import numpy as np

from batchline._collate.tree import is_tensor
from batchline._formats.arrays import tensor_to_numpy
from batchline._types import Batch, Indices, Sample
from batchline.umap._rows import Float32s

_ROUNDING = 1e-4  # of the largest distance: 1 - cosine can come out just below zero


def checked_neighbors(given: Batch, rows: int, most: int) -> tuple[Indices, Float32s]:
    """Each row's `most` nearest other rows, or as many as were given, and their distances on any one scale."""
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError(f"neighbors must be a pair (indices, distances), not {given!r:.60}")
    indices, distances = _matrix("indices", given[0], rows), _matrix("distances", given[1], rows)
    if indices.dtype.kind not in "iu":
        hint = "; scikit-learn and faiss give the distances first" if distances.dtype.kind in "iu" else ""
        raise ValueError(f"the neighbours' indices must be integers, not {indices.dtype}{hint}")
    if indices.shape != distances.shape:
        raise ValueError(f"the neighbours' indices have shape {indices.shape}, but their distances {distances.shape}")
    _refuse(indices, (indices < 0) | (indices >= rows), f"x has the rows 0 to {rows - 1}", "index")
    _refuse(distances, ~np.isfinite(distances), "a distance must be finite", "distance")
    largest = float(distances.max(initial=0)) or 1.0
    _refuse(distances, distances < -_ROUNDING * largest, "a distance cannot be negative", "distance")
    indices = indices.astype(np.int64, copy=False)
    ordered = np.sort(indices, axis=1)
    _refuse(ordered, ordered[:, 1:] == ordered[:, :-1], "it is there twice", "index")

    itself = indices == np.arange(rows)[:, None]
    if not (count := min(most, indices.shape[1] - int(itself.any()))):
        raise ValueError("neighbors must give each row at least one neighbour other than itself")
    lengths = np.where(itself, np.inf, distances.clip(0) / np.float64(largest)).astype(np.float32)
    order = np.argsort(lengths, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(indices, order, axis=1), np.take_along_axis(lengths, order, axis=1)


def _matrix(name: str, given: Batch, rows: int) -> np.ndarray:
    if isinstance(given, list | tuple) and len(set(sizes := list(map(np.size, given)))) > 1:
        row = next(row for row, size in enumerate(sizes) if size != sizes[0])
        raise ValueError(f"row {row} of the neighbours' {name} has {sizes[row]} values, but row 0 has {sizes[0]}")
    array = _array(given)
    if array.ndim != 2 or len(array) != rows or array.dtype.kind not in "iuf":
        raise ValueError(
            f"the neighbours' {name} must be numbers of shape ({rows}, k), a row for each row of x, not "
            f"{array.dtype} of shape {array.shape}"
        )
    return array


def _refuse(values: np.ndarray, wrong: np.ndarray, why: str, noun: str) -> None:
    if wrong.any():
        row, column = np.unravel_index(wrong.argmax(), wrong.shape)
        value = values[row, column]
        raise ValueError(f"row {row} of neighbors has the {noun} {value if value == value else 'NaN'}, but {why}")


def _array(given: Batch) -> np.ndarray:
    return tensor_to_numpy(given) if is_tensor(given) else np.asarray(given)


def checked_labels(name: str, given: Batch, rows: int) -> list[Sample]:
    """A text, a number or `None` for each row."""
    is_mixed = isinstance(given, list | tuple) and any(isinstance(label, str) for label in given)
    array = np.array(given, object) if is_mixed else _array(given)
    if array.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} must have one label for each of the {rows} rows, but has shape {array.shape}")
    labels = (label.item() if isinstance(label, np.generic) else label for label in array.ravel().tolist())
    return [None if _is_missing(label) else label if isinstance(label, int | float) else str(label) for label in labels]


def _is_missing(label: object) -> bool:
    return label is None or (label != label) is not False  # pandas' NA is neither equal nor unequal to itself


def class_codes(y: Batch, rows: int) -> Indices:
    """Each row's class as a number from 0, or -1 where it is unlabelled."""
    if y is None:
        raise ValueError("target_weight is above 0, which requires y to be passed, but the target y is None")
    labels = checked_labels("y", y, rows)
    for row, label in enumerate(labels):
        if isinstance(label, float) and not label.is_integer():
            raise ValueError(f"y must hold classes, but row {row} has {label}: put continuous values into bins first")
    codes: dict[object, int] = {}
    return np.array([-1 if label in (None, -1) else codes.setdefault(label, len(codes)) for label in labels], np.int64)
