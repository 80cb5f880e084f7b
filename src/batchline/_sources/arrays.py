"""Rows of arrays, memory maps and tensors."""

import functools
import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence, Sized
from itertools import chain, compress
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from batchline._collate.default import collate_at
from batchline._collate.tensors import is_plain_tensor, one_kind, raw_view, to_tensor, torch_module
from batchline._collate.tree import copied, is_tensor
from batchline._context.user_code import is_a
from batchline._formats.mapped_array import MappedArray, guard_if_mapped, map_npy
from batchline._native.core import Gather
from batchline._sources.batch_column import BatchColumn
from batchline._sources.dataset import BuiltinDataset, DatasetSource, as_source, draws_at_random
from batchline._sources.layout import ChunkLayout
from batchline._sources.protocol import NativeBatch, Source
from batchline._types import Batch, Indices, Sample

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from batchline._sources.stored_array import StoredArray

# Anything of the user's with a length and rows.
Column: TypeAlias = Batch

_IN_MEMORY = ("pandas", "polars", "pyarrow", "jax", "jaxlib", "xarray")


class Arrays(BuiltinDataset):
    """A dataset of the rows of one or more arrays of equal length.

    A sample has a row of each array: a tuple, a dict if the arrays are named, or just the row if there is only one.

    Args:
        *arrays: Each is a NumPy array or memory map, a tensor, a CSR matrix (whose rows come out dense), or the path
            of a `.npy` file. It may also be the path or URL of an array in an HDF5 file or a Zarr store, such as
            `"signals.h5/iq"`, which is read chunk by chunk. Anything else with a length and rows, such as a list or
            an open HDF5 dataset, is read row by row.
        **named: The same, by name. Give all arrays by position or all by name.
    """

    def __init__(self, /, *arrays: Column, **named: Column) -> None:
        if bool(arrays) == bool(named):
            raise TypeError("Arrays takes one or more arrays, either all by position or all by name")
        self._set_up(arrays or tuple(named.values()), tuple(named) or None, bare=len(arrays) == 1)

    @classmethod
    def _like(cls, container: Batch) -> "Arrays":
        """Over a tuple or dict of arrays, with samples of the same structure."""
        self = cls.__new__(cls)
        if isinstance(container, tuple):
            self._set_up(container, None, False, getattr(container, "_make", None))
        else:
            self._set_up(tuple(container.values()), tuple(container), False)
        return self

    def _set_up(
        self,
        given: Sequence[Column],
        names: Sequence[object] | None,
        bare: bool,
        make: Callable[..., Sample] | None = None,
    ) -> None:
        self._names, self._bare, self._make = names, bare, make
        self._keys = names or range(len(given))
        self._columns = [_column(key, value) for key, value in zip(self._keys, given, strict=True)]
        lengths = [len(column) for column in self._columns]
        if len(set(lengths)) > 1:
            found = ", ".join(
                f"array {key!r}{f' ({_name(column)})' if _name(column) else ''} has {len(column)}"
                for key, column in zip(self._keys, self._columns, strict=True)
            )
            raise ValueError(f"the arrays must have the same number of rows, but {found}")
        self._length = lengths[0]
        if stored := self._stored():
            from batchline._sources.stored_array import fitted, lead_of

            lead = lead_of(stored)
            self._columns = [fitted(column, lead) if _is_stored(column) else column for column in self._columns]
        self._user_code = not all(
            isinstance(c, np.ndarray | MappedArray | BatchColumn | list | tuple | range)
            or is_tensor(c)
            or not as_source(c).runs_user_code
            for c in self._columns
        )
        self._tensors = any(map(is_tensor, self._columns))
        raw = [_raw(column) for column in self._columns]
        self._gathered = [array is not None for array in raw]
        guards = [column.guard if isinstance(column, MappedArray) else None for column in self._columns]
        self._gather = Gather([array for array in raw if array is not None], list(compress(guards, self._gathered)))
        self._finishes = [self._finish(column, array) for column, array in zip(self._columns, raw, strict=True)]
        self._direct = all(self._gathered) and not any(self._finishes)
        self._tuples = not (bare or names or make)

    def _finish(self, column: Column, raw: np.ndarray | None) -> Callable[[np.ndarray], Batch] | None:
        """What turns gathered rows into the batch's field, if they are not that already."""
        if raw is None:
            return None
        if is_tensor(column):
            from_numpy, dtype = torch_module().from_numpy, column.dtype
            return from_numpy if f"torch.{raw.dtype}" == str(dtype) else lambda rows: from_numpy(rows).view(dtype)
        if self._tensors:
            return to_tensor
        return None if raw.dtype.isnative else _in_native_order

    def _stored(self) -> list["StoredArray"]:
        """The arrays that are read chunk by chunk, also those in a dict among them."""
        nested = [column._stored() for column in self._columns if isinstance(column, Arrays)]
        return list(chain(filter(_is_stored, self._columns), *nested))

    def _layout(self) -> ChunkLayout | None:
        if not (stored := self._stored()):
            return None
        from batchline._sources.stored_array import AlignedLayout

        return AlignedLayout(stored)

    @functools.cached_property  # and not a property, since a subclass may have an attribute of this name
    def counts(self) -> Indices:
        """The number of rows in each chunk, as for `ShardSampler`. Arrays in memory or mapped are one chunk."""
        return np.array([len(self)]) if (layout := self._layout()) is None else layout.groups().counts

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Sample:
        return self._pack(tuple([_row(column, index) for column in self._columns]))

    @property
    def __getbatch__(self) -> "Callable[[ArrayLike], Batch] | None":
        # The user's code, like our own draws, expects a random key for each sample.
        return None if self._user_code or draws_at_random(self) else self._batch

    def _batch(self, indices: "ArrayLike") -> Batch:
        return self._batch_of(self._gather(indices), indices)

    def _as_source(self) -> Source:
        source = DatasetSource(self, self._describe, self._layout, self._user_code)
        if self.__getbatch__ and any(isinstance(column, BatchColumn) for column in self._columns):
            source.read_samples = self._samples
        if all(self._gathered):
            source.native_batch = NativeBatch(lambda indices: (self._gather, indices), self._batch_of)
        return source

    def _samples(self, indices: list[int]) -> list[Sample]:
        columns = [
            _rows(column.take(np.array(indices, np.int64)))
            if isinstance(column, BatchColumn)
            else [_row(column, index) for index in indices]
            for column in self._columns
        ]
        return list(map(self._pack, zip(*columns, strict=True)))

    def _describe(self, index: int) -> str:
        names = " and ".join(filter(None, map(_name, self._columns)))
        return names and f"row {index} of {names}"

    def _parts(self) -> list[object]:
        return self._columns

    def _batch_of(self, rows: tuple[np.ndarray, ...], indices: "ArrayLike" = ()) -> Batch:
        if self._direct:
            return rows if self._tuples else self._pack(rows)
        gathered = iter(rows)
        values = []
        for key, column, native, finish in zip(self._keys, self._columns, self._gathered, self._finishes, strict=True):
            if native:
                values.append(finish(next(gathered)) if finish else next(gathered))
            else:
                values.append(_pick(() if self._bare else (key,), column, np.asarray(indices)))
        batch = self._pack(tuple(values))
        return batch if all(self._gathered) else one_kind(batch)

    def _pack(self, values: tuple[Sample, ...]) -> Sample:
        if self._names:
            return dict(zip(self._names, values, strict=True))
        return values[0] if self._bare else self._make(values) if self._make else values

    def __getstate__(self) -> tuple[dict[str, object], list[Column]]:
        # A subclass's own attributes go along; what is derived is made again.
        rest = {name: value for name, value in vars(self).items() if name not in ("_gather", "_finishes", "_columns")}
        return rest, self._columns

    def __setstate__(self, state: tuple[dict[str, object], list[Column]]) -> None:
        vars(self).update(state[0])
        self._set_up(state[1], self._names, self._bare, self._make)


def is_column(value: Column) -> bool:
    """Whether `Arrays` takes this as one of its arrays."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value).lower().endswith(".npy")  # a tuple of other paths is a dataset of paths
    return isinstance(value, list | range) or is_sparse(value) or bool(hasattr(value, "__array__") and np.ndim(value))


def is_sparse(value: object) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value)


def _is_stored(column: Column) -> bool:
    return is_a(column, "batchline._sources.stored_array", "StoredArray")


def _name(column: Column) -> str:
    return column.name if isinstance(column, MappedArray | BatchColumn) else ""


def _open(value: Column) -> Column:
    """Paths and what stands for one, as arrays. What reads them is imported only then."""
    if is_a(value, "anndata.abc", "CSRDataset") or is_a(value, "anndata.abc", "CSCDataset"):
        value = value.group
    if isinstance(value, str | os.PathLike):
        from batchline._formats.array_paths import is_stored_array, split_query

        path = os.fspath(value)
        if is_column(split_query(path)[0]) or not ("://" in path or is_stored_array(path)):
            return map_npy(path)
        from batchline._sources.stored_array import open_array

        return open_array(path)
    is_sparse_group = is_a(value, "h5py", "Group") and "_matrix" in str(value.attrs.get("encoding-type"))
    if is_sparse_group or is_a(value, "zarr", "Array") or is_a(value, "zarr", "Group"):
        from batchline._sources.stored_array import open_node

        return open_node(value)
    return value


def _column(key: object, value: Column) -> Column:
    if isinstance(value := _open(value), BatchColumn):
        return value
    if is_sparse(value):
        from batchline._sources.sparse_rows import SparseRows

        return SparseRows(f"array {key!r}", value)
    if isinstance(value, Mapping) and value:
        return Arrays._like(value)
    elif type(value).__module__.partition(".")[0] in _IN_MEMORY and hasattr(value, "__array__"):
        # A DataFrame of floats and booleans would come out as objects.
        kinds = [getattr(dtype, "kind", "O") for dtype in value.dtypes] if is_a(value, "pandas", "DataFrame") else ["O"]
        value = np.asarray(value, np.result_type(*value.dtypes) if set(kinds) <= set("biufc") else None)
    scalar = getattr(value, "ndim", None) == 0
    if isinstance(value, Sized) and hasattr(value, "__getitem__") and not scalar:
        if isinstance(value, np.ndarray):
            return guard_if_mapped(value)
        if not isinstance(value, bytes | Mapping) and not hasattr(value, "todense"):
            return value
    found = "a single number" if scalar else type(value).__name__
    raise TypeError(f"array {key!r} must be an array, a tensor, a list or the path of an array, not {found}")


def _raw(column: Column) -> np.ndarray | None:
    """The column's memory, if its rows can be copied as bytes."""
    if is_tensor(column):
        return raw_view(column) if is_plain_tensor(column) else None
    if isinstance(column, MappedArray):
        column = column.array
    # Text is left out because a batch holds strings in lists.
    if type(column) in (np.ndarray, np.memmap, np.recarray) and not column.dtype.hasobject:
        return None if column.ndim == 1 and column.dtype.kind in "SUT" else np.asarray(column)
    return None


def _in_native_order(rows: np.ndarray) -> np.ndarray:
    return rows.astype(rows.dtype.newbyteorder("="))


def _row(column: Column, index: int) -> Sample:
    """A copy, so that a transform which works in place cannot change the dataset."""
    if isinstance(column, BatchColumn):
        return _rows(column.take(np.array([operator.index(index)])))[0]
    row = column[index]
    if isinstance(row, np.ndarray):
        if type(column) is MappedArray:  # a copy already
            return row if row.dtype.isnative else _in_native_order(row)
        return row.astype(row.dtype.newbyteorder("="), order="C", subok=not isinstance(row, np.memmap))
    if is_tensor(row):
        return row.clone()
    if isinstance(row, np.number | np.bool_):
        return row
    if isinstance(row, np.void):
        return np.array(row, row.dtype.newbyteorder("="))
    return row.item() if isinstance(row, np.str_ | np.bytes_) else copied(row)


def _rows(taken: np.ndarray | list[Sample]) -> list[Sample]:
    return [_row(taken, at) for at in range(len(taken))]


def _pick(path: tuple[object, ...], column: Column, indices: np.ndarray) -> Batch:
    if isinstance(column, BatchColumn):
        return column.take(indices.astype(np.int64, copy=False))
    if is_tensor(column):
        return column.index_select(0, torch_module().tensor(indices, device=column.device))
    if isinstance(column, np.ndarray) and (column.ndim > 1 or column.dtype.kind not in "OSUT"):
        return column[indices]
    return collate_at(path, [_row(column, index) for index in indices.tolist()])
