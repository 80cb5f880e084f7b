"""Whatever the user passed as `x`, read a piece at a time as finite floats."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import numpy as np
import scipy.sparse
import torch
from numpy.typing import NDArray

from batchline._errors import EmptyError
from batchline._formats.arrays import tensor_to_numpy
from batchline._formats.mapped_array import guard_if_mapped
from batchline._loader.loader import DataLoader
from batchline._sources.adapt import as_dataset
from batchline._sources.dataset import is_indexed
from batchline._sources.views import Subset
from batchline._types import Batch
from batchline._types import Indices as Indices

Floats: TypeAlias = NDArray[np.floating]
Float32s: TypeAlias = NDArray[np.float32]
Selection: TypeAlias = slice | Indices

_PIECE_VALUES = 2**20
_PIECE_ROWS = 2**13


class InputRows:
    """`rows[selection]` is a new 2-D array: `float64` where `float32` would lose digits, and each row flattened."""

    def __init__(self, data: Batch) -> None:
        self.names: list[str] | None = None  # of the fields, where each is one column
        self._length, self._read_raw, self.is_array = _reader(data)
        if not self._length:
            raise EmptyError("x has 0 samples, but at least 1 is required")
        self.shape: tuple[int, ...] = _numbers(self._read(slice(0, 1))).shape[1:]
        if not self.shape:
            raise ValueError(
                f"expected rows of numbers, but x is a 1-D array of {self._length}. Reshape your data: "
                "x.reshape(-1, 1) if it has a single feature, x.reshape(1, -1) if it is a single sample"
            )
        self.width = math.prod(self.shape)
        if not self.width:
            raise ValueError(
                f"x has 0 feature(s) (shape={(self._length, *self.shape)}) while a minimum of 1 is required."
            )
        self._piece_rows = max(1, min(_PIECE_ROWS, _PIECE_VALUES // self.width))
        self.is_frame = hasattr(data, "columns") and not self._is_field
        self._columns = list(data.columns) if self.is_frame else self.names

    def _read(self, selection: Selection) -> Batch:
        raw = self._read_raw(selection)
        batch, names = _inputs_of(raw)
        if isinstance(batch, list) and len(set(shapes := list(map(np.shape, batch)))) > 1:
            row = next(row for row, shape in enumerate(shapes) if shape != self.shape)
            raise self._unlike(self._number(selection, row), shapes[row])
        self._is_field = isinstance(raw, Mapping) and names is None
        if self.names not in (None, names):
            raise ValueError(f"row {self._number(selection, 0)} has the fields {names}, but row 0 has {self.names}")
        self.names = names
        return batch

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, selection: Selection) -> Floats:
        found = _numbers(self._read(selection))
        if found.shape[1:] != self.shape:
            raise self._unlike(self._number(selection, 0), found.shape[1:])
        narrow = np.can_cast(found.dtype, np.float32)
        dtype: np.dtype = np.dtype(np.float32 if narrow else np.float64)
        values = np.array(found, dtype, order="C").reshape(len(found), self.width)
        if found.dtype.kind == "f" and not np.isfinite(values).all():
            row, column = np.argwhere(~np.isfinite(values))[0].tolist()
            raise ValueError(
                f"x has {'NaN' if np.isnan(values[row, column]) else 'infinity'} in row "
                f"{self._number(selection, row)}, column {self._columns[column] if self._columns else column!r}: "
                "fill in or drop such values first"
            )
        return values

    def pieces(self, start: int = 0, stop: int | None = None, most: int = _PIECE_ROWS) -> Iterator[slice]:
        """Consecutive runs of rows, each of a few megabytes at most."""
        stop = self._length if stop is None else stop
        size = min(most, self._piece_rows)
        return (slice(first, min(first + size, stop)) for first in range(start, stop, size))

    def spread(self, numbers: Indices) -> Floats:
        """Rows from all over, in rising order. They are read in pieces, as one read holds all its chunks."""
        cuts = np.flatnonzero(np.diff(numbers // self._piece_rows)) + 1
        return self[numbers] if self.is_array else np.concatenate([self[part] for part in np.split(numbers, cuts)])

    def _unlike(self, row: int, shape: tuple[int, ...]) -> ValueError:
        return ValueError(f"row {row} has {f'shape {shape}' if shape else 'no array'}, but row 0 has {self.shape}")

    @staticmethod
    def _number(selection: Selection, row: int) -> int:
        return int(selection.start + row if isinstance(selection, slice) else selection[row])


def _reader(data: Batch) -> tuple[int, Callable[[Selection], Batch], bool]:
    """The number of rows, how to read some, and whether they are an array or a frame and not a source."""
    if scipy.sparse.issparse(data):
        matrix = data.tocsr()
        return matrix.shape[0], lambda selection: matrix[selection].toarray(), True
    if hasattr(data, "iloc"):
        first = data.iloc[:1].to_frame() if data.ndim == 1 else data.iloc[:1]
        arrays = [n for n, (_, cells) in enumerate(first.items()) if len(cells) and np.ndim(cells.iloc[0])]
        if not arrays:
            return len(data), lambda selection: _from_frame(data.iloc[selection]), True
        columns = {first.columns[n]: data if data.ndim == 1 else data.iloc[:, n] for n in arrays}
        return (
            len(data),
            lambda selection: {n: list(cells.iloc[selection].to_numpy()) for n, cells in columns.items()},
            True,
        )
    if isinstance(data, list | tuple) and not _holds_samples(data):
        try:
            data = np.asarray(data)
        except ValueError as error:
            raise ValueError(f"the rows of x must all have one shape: {error}") from None
    elif hasattr(data, "__array__") and not is_indexed(data, sized=False):
        data = np.asarray(data)
    if isinstance(data, np.ndarray | torch.Tensor):
        if not data.ndim:
            raise ValueError(f"expected rows of numbers, but x is the single value {data!r}")
        return len(data), (guard_if_mapped(data) if isinstance(data, np.ndarray) else data).__getitem__, True
    source = as_dataset(data)
    if not is_indexed(source):
        raise TypeError(
            "x is read several times, so it must be an array, a DataFrame, a tensor or a dataset with __len__ and "
            f"__getitem__, not {type(data).__name__}"
        )
    return len(source), lambda selection: _from_source(source, selection), False


def _holds_samples(items: list[Batch] | tuple[Batch, ...]) -> bool:
    """Whether this is (images, labels), or a list of tensors or of records like (image, label): not plain rows."""
    first = items[0] if items else None
    if isinstance(items, tuple):
        return _is_record(items, 2)
    return isinstance(first, Mapping | torch.Tensor) or (isinstance(first, tuple) and _is_record(first, 1))


def _is_record(fields: tuple[Batch, ...], least_rank: int) -> bool:
    shapes = [getattr(field, "shape", ()) for field in fields]
    return len(set(shapes)) > 1 and len(shapes[0]) >= least_rank


def _from_frame(frame: Batch) -> Batch:
    if frame.ndim == 1 or all(isinstance(dtype, np.dtype) and dtype.kind in "biufc" for dtype in frame.dtypes):
        return frame.to_numpy()
    values = np.empty(frame.shape)
    for place, (name, column) in enumerate(frame.items()):
        try:
            if column.dtype.kind in "mMc":
                raise TypeError(f"its type is {column.dtype}")
            values[:, place] = column.to_numpy(np.float64, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise ValueError(f"column {name!r} of x does not hold real numbers: {error}") from None
    return values


def _from_source(source: Batch, selection: Selection) -> Batch:
    indices = np.arange(selection.start, selection.stop) if isinstance(selection, slice) else selection
    with DataLoader(Subset(source, indices), len(indices), seed=0, distributed=False) as loader:
        batch = next(iter(loader), None)
        if batch is None or loader.stats().samples != len(indices):
            raise ValueError("x raised Skip for some rows, but every row needs a point: leave them out with a Subset")
    return batch


def _inputs_of(batch: Batch) -> tuple[Batch, list[str] | None]:
    """What to embed: a tuple's first field; a dict's array "x" or its only array, or else all its columns, by name."""
    if isinstance(batch, tuple):
        return _inputs_of(batch[0])
    if not isinstance(batch, Mapping):
        return batch, None
    fields = {key: value for key, value in batch.items() if not str(key).startswith("__")}
    arrays = {key: value for key, value in fields.items() if _holds_arrays(value)}
    if "x" in arrays or len(arrays) == 1:
        return arrays["x"] if "x" in arrays else arrays.popitem()[1], None
    if fields and not arrays:
        columns = [_numbers(value, f"field {key!r} of x") for key, value in fields.items()]
        return np.stack(columns, axis=1), list(map(str, fields))
    raise ValueError(
        f'the samples of x have the fields {list(fields)}: name the one to embed "x", or put it first in a tuple'
    )


def _holds_arrays(field: Batch) -> bool:
    """Whether a field of a batch has an array of numbers for each row."""
    if not isinstance(field, list):
        return np.ndim(field) > 1
    cell = next((cell for cell in field if np.iterable(cell) and not isinstance(cell, str | bytes | Mapping)), None)
    return cell is not None and (not isinstance(cell, list | np.ndarray) or _is_numeric(cell))


def _is_numeric(cell: Batch) -> bool:
    return np.asarray(cell[:1]).dtype.kind in "biufc" and len(cell) > 0


def _numbers(batch: Batch, name: str = "x") -> np.ndarray:
    if isinstance(batch, torch.Tensor):
        batch = tensor_to_numpy(batch)
    if isinstance(batch, np.ma.MaskedArray) and batch.dtype.kind in "biuf":
        batch = np.ma.filled(batch.astype(np.float64), np.nan)
    text = isinstance(batch, list) and batch and isinstance(batch[0], str | bytes)
    array = np.asarray(batch[:1] if text else batch)
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} must hold real numbers")
    if array.dtype.kind in "SUMm" or array.dtype.names:
        found = "text or undecoded bytes" if array.dtype.kind in "SU" else array.dtype
        raise ValueError(f"{name} must hold numbers, not {found}")
    if array.dtype.kind in "biuf":
        return array
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must hold numbers: {error}") from None
