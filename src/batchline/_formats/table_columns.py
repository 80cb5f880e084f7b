"""From Arrow columns to the forms that rows are read from: NumPy arrays where every row has one shape."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from batchline._errors import FormatError, require

pa = require("pyarrow", "table")
pc = require("pyarrow.compute", "table")

Place = Callable[[int], str]  # a row's number, in words for an error


class Objects:
    """Strings, bytes and whatever else NumPy has no type for. They stay in Arrow until they are read."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def take(self, rows: NDArray[np.int64]) -> list[Any]:
        try:
            return self.array.take(rows).to_pylist()
        except pa.ArrowNotImplementedError:  # string views inside lists, for one
            return [self.array[row].as_py() for row in rows.tolist()]


class Ragged:
    """Lists of numbers that differ in length."""

    def __init__(self, values: NDArray[Any], offsets: NDArray[np.int64]) -> None:
        self.values, self.offsets = values, offsets

    def take(self, rows: NDArray[np.int64]) -> list[Any]:
        bounds = zip(self.offsets[rows].tolist(), self.offsets[rows + 1].tolist(), strict=True)
        return [self.values[start:stop].copy() for start, stop in bounds]


class Struct:
    """A dict in each row."""

    def __init__(self, fields: Mapping[str, "Column"]) -> None:
        self.fields = fields

    def take(self, rows: NDArray[np.int64]) -> list[Any]:
        columns = [take(column, rows) for column in self.fields.values()]
        return [{name: column[i] for name, column in zip(self.fields, columns, strict=True)} for i in range(len(rows))]


Column = NDArray[Any] | Objects | Ragged | Struct


def take(column: Column, rows: NDArray[np.int64]) -> list[Any]:
    """The values in `rows`, which are in range, as the caller's own copies."""
    return list(column[rows]) if isinstance(column, np.ndarray) else column.take(rows)


def convert(chunks: Any, name: str, place: Place) -> Column:
    """One column. A null is NaN among floats, None among strings, and otherwise an error."""
    array = _plain(chunks)
    kind = array.type
    if pa.types.is_floating(kind):
        return array.to_numpy(zero_copy_only=False)
    if pa.types.is_large_string(kind):
        return Objects(array)
    if array.null_count:
        _refuse_null(array, name, place)
    if _is_number(kind) or pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_duration(kind):
        return array.to_numpy(zero_copy_only=False)
    if isinstance(kind, pa.FixedShapeTensorType):
        return _tensors(array, name, place)
    if pa.types.is_struct(kind):
        pairs = zip(kind, array.flatten(), strict=True)
        return Struct({field.name: convert(child, f"{name}.{field.name}", place) for field, child in pairs})
    if _is_list(kind) and _is_number(_innermost(kind)):
        lengths = pc.list_value_length(array).to_numpy()
        offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        values = convert(array.flatten(), name, lambda at: place(int(np.searchsorted(offsets, at, "right")) - 1))
        if isinstance(values, np.ndarray):
            if len(lengths) and lengths.min() == lengths.max():
                return values.reshape(len(lengths), lengths[0], *values.shape[1:])
            return Ragged(values, offsets)
    return Objects(array)


def stack(table: Any, names: list[str], place: Place) -> NDArray[Any]:
    """Columns of numbers side by side, in the type that holds them all. A list column adds all its values."""
    among_floats = any(pa.types.is_floating(_plain(table[name][:0]).type) for name in names)
    parts, holes = [], []
    for name in names:
        array = _plain(table[name])
        missing = among_floats and array.null_count and _is_number(array.type)
        holes.append(array.is_null().to_numpy(zero_copy_only=False) if missing else None)
        part = convert(array.fill_null(pa.scalar(0).cast(array.type)) if missing else array, name, place)
        if not isinstance(part, np.ndarray) or part.dtype.kind not in "biuf":
            found = "lists of unequal length" if isinstance(part, Ragged) else _type_name(array.type)
            raise ValueError(f"column {name!r} holds {found}, and only numbers can be stacked")
        parts.append(part.reshape(len(part), math.prod(part.shape[1:])))
    dtype = np.result_type(*{part.dtype for part in parts})
    for name, part in zip(names, parts, strict=True):
        if (
            dtype.kind == "f"
            and part.dtype.kind in "iu"
            and part.size
            and max(int(part.max()), -int(part.min())) > 2**53
        ):
            raise ValueError(f"column {name!r} has integers past 2**53, which stacking as {dtype} would round")
    result = np.empty((len(table), sum(part.shape[1] for part in parts)), dtype)
    step = max(64, 2**18 // max(1, result.shape[1] * dtype.itemsize))  # rows that stay in the cache between columns
    for start in range(0, len(result), step):
        np.concatenate([part[start : start + step] for part in parts], axis=1, out=result[start : start + step])
    for hole, end in zip(holes, np.cumsum([part.shape[1] for part in parts]), strict=True):
        if hole is not None:
            result[hole, end - 1] = np.nan
    return result


def _plain(array: Any) -> Any:
    """In one piece, and with Arrow's many ways to store one kind of value brought down to one."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        # Not a cast, which Arrow lacks for the string views that Polars gives.
        chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
        decoded = [_plain(chunk.dictionary).take(chunk.indices) for chunk in chunks]
        return _joined(pa.chunked_array(decoded)) if decoded else _plain(pa.array([], kind.value_type))
    if pa.types.is_string(kind) or pa.types.is_string_view(kind):
        array = array.cast(pa.large_string())
    elif pa.types.is_binary(kind) or pa.types.is_binary_view(kind):
        array = array.cast(pa.large_binary())
    elif pa.types.is_list(kind):
        array = array.cast(pa.large_list(kind.value_field))
    elif pa.types.is_null(kind):
        array = array.cast(pa.float64())
    elif pa.types.is_decimal(kind):
        try:
            array = array.cast(pa.float64() if kind.scale else pa.int64())
        except pa.ArrowInvalid:  # whole numbers past 64 bits stay exact, as Decimal
            return _joined(array)
    array = _joined(array)
    wrapped = isinstance(kind, pa.BaseExtensionType) and not isinstance(kind, pa.FixedShapeTensorType)
    return _plain(array.storage) if wrapped and _is_list(kind.storage_type) else array


def _joined(array: Any) -> Any:
    if not isinstance(array, pa.ChunkedArray):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def _tensors(array: Any, name: str, place: Place) -> Column:
    shape, order = array.type.shape, array.type.permutation
    values = convert(array.storage.flatten(), name, lambda at: place(at // math.prod(shape)))
    if not isinstance(values, np.ndarray):
        return Objects(array)
    values = values.reshape(len(array), *shape)
    return np.ascontiguousarray(values.transpose(0, *(axis + 1 for axis in order))) if order else values


def _is_number(kind: Any) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _is_list(kind: Any) -> bool:
    lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
    return isinstance(kind, lists) and not pa.types.is_map(kind)


def _innermost(kind: Any) -> Any:
    return _innermost(kind.value_type) if _is_list(kind) else kind


def _type_name(kind: Any) -> str:
    return str(kind).removeprefix("large_")


def _refuse_null(array: Any, name: str, place: Place) -> NoReturn:
    advice = "fill it, make the column float so that it becomes NaN," if _is_number(array.type) else "fill it"
    raise FormatError(
        f"column {name!r} has no value in {place(pc.index(array.is_null(), True).as_py())}, and "
        f"{_type_name(array.type)} has no mark for that: {advice} or leave the column out with columns="
    )
