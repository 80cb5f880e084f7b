"""From Arrow columns to the forms that rows are read from: NumPy arrays where every row has one shape."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchline._errors import FormatError
from batchline._formats import table_types as types
from batchline._formats.list_cell import ListCell
from batchline._formats.table_types import Place, Values
from batchline._types import Indices, Sample


class Objects:
    """Strings, bytes and whatever else NumPy has no type for. They stay in Arrow until they are read."""

    def __init__(self, array: Values) -> None:
        self.array = array
        self.holds_lists = types.is_list(array.type) or pa.types.is_map(array.type)

    def take(self, rows: Indices) -> list[Sample]:
        values = self.values(rows)
        return list(map(ListCell, values)) if self.holds_lists else values

    def values(self, rows: Indices) -> list[Sample]:
        # Arrow's take would join the pieces. It also lacks string views inside lists, and stops at 2 GiB.
        if isinstance(self.array, pa.Array):
            try:
                return self.array.take(rows).to_pylist()
            except (pa.ArrowNotImplementedError, pa.ArrowInvalid, pa.ArrowCapacityError):
                pass
        return [self.array[row].as_py() for row in rows.tolist()]


class Encoded(Objects):
    """Bytes that stand for objects, which are made as the rows are read."""

    def __init__(self, array: Values, decoder: Callable[[bytes], Sample]) -> None:
        super().__init__(array)
        self._decoder = decoder

    def values(self, rows: Indices) -> list[Sample]:
        return list(map(self._decoder, super().values(rows)))


class Ragged:
    """Lists of numbers that differ in length."""

    def __init__(self, values: np.ndarray, offsets: Indices) -> None:
        self.values, self.offsets = values, offsets

    def take(self, rows: Indices) -> list[Sample]:
        bounds = zip(self.offsets[rows].tolist(), self.offsets[rows + 1].tolist(), strict=True)
        return [self.values[start:stop].copy() for start, stop in bounds]


class Struct:
    """A dict in each row."""

    def __init__(self, fields: Mapping[str, "Column"]) -> None:
        self.fields = fields

    def take(self, rows: Indices) -> list[Sample]:
        columns = [take(column, rows) for column in self.fields.values()]
        return [{name: column[i] for name, column in zip(self.fields, columns, strict=True)} for i in range(len(rows))]


Column = np.ndarray | Objects | Ragged | Struct
# For lists of lists of numbers, by "column" or "column.field": the shape of every inner list, or `None` if they differ.
InnerShapes = Mapping[str, list[int] | None]
NO_SHAPES: InnerShapes = {}


def take(column: Column, rows: Indices) -> list[Sample]:
    """The values in `rows`, which are in range, as the caller's own copies."""
    return list(column[rows]) if isinstance(column, np.ndarray) else column.take(rows)


def convert(
    array: Values, name: str, place: Place, fill: object, dtype: np.dtype | None, shapes: InnerShapes = NO_SHAPES
) -> Column:
    """One column. With no `fill`, a null is NaN among floats, None among strings, and else an error.

    If these are not all of the column's rows, `shapes` are those of the whole.
    """
    array = types.plain(array)
    array = types.filled(array if dtype is None else types.ready_for(dtype, array, name), fill)
    kind = array.type
    if pa.types.is_large_string(kind):
        return Objects(array)
    if fill is not None and not types.is_number(kind):
        array = types.emptied(array)
    elif not pa.types.is_floating(kind):
        types.refuse_nulls(array, name, place)
    if types.is_number(kind) or types.is_time(kind):
        return types.as_dtype(dtype, array.to_numpy(zero_copy_only=False), name, place)
    if pa.types.is_struct(kind):
        children = zip(kind.names, array.flatten(), strict=True)
        return Struct({key: _struct_field(child, f"{name}.{key}", place, fill, shapes) for key, child in children})
    column: Column | None = None
    if isinstance(kind, pa.FixedShapeTensorType):
        column = _tensors(array, name, place, fill, dtype)
    elif types.is_list(kind) and (dtype is not None or types.is_number(types.innermost(kind))):
        column = _lists(array, name, place, fill, dtype)
        if (shape := shapes.get(name, [])) is None:
            column = None
        elif shape and not len(pc.list_flatten(array)):
            numbers = np.asarray(convert(pa.array([], types.innermost(kind)), name, place, fill, dtype))
            column = Ragged(numbers.reshape(0, *shape), np.zeros(len(array) + 1, np.int64))
    if column is None and dtype is not None:
        raise FormatError(f"column {name!r} holds lists of lists of unequal length, which no {dtype} array holds")
    return Objects(array) if column is None else column


def _struct_field(array: Values, name: str, place: Place, fill: object, shapes: InnerShapes) -> Column:
    if pa.types.is_binary(array.type) or pa.types.is_large_binary(array.type):
        # Hugging Face's Image and Audio cells have bytes or a path, and the other is null.
        return Objects(types.filled(types.plain(array), fill))
    return convert(array, name, place, fill, None, shapes)


def _lists(array: Values, name: str, place: Place, fill: object, dtype: np.dtype | None) -> Column | None:
    lengths = pc.list_value_length(array).to_numpy()
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    flat = pc.list_flatten(array)
    values = convert(flat, name, lambda at: place(int(np.searchsorted(offsets, at, "right")) - 1), fill, dtype)
    if not isinstance(values, np.ndarray):
        return None
    if len(lengths) and lengths.min() == lengths.max():
        return values.reshape(len(lengths), lengths[0], *values.shape[1:])
    return Ragged(values, offsets)


def _tensors(array: pa.Array, name: str, place: Place, fill: object, dtype: np.dtype | None) -> Column | None:
    shape, order = array.type.shape, array.type.permutation
    values = convert(
        types.emptied(array.storage).flatten(), name, lambda at: place(at // math.prod(shape)), fill, dtype
    )
    if not isinstance(values, np.ndarray):
        return None
    values = values.reshape(len(array), *shape)
    return np.ascontiguousarray(values.transpose(0, *(axis + 1 for axis in order))) if order else values


def stack(
    table: pa.Table, names: list[str], place: Place, fills: Sequence[object], dtype: np.dtype | None
) -> np.ndarray:
    """Columns of numbers side by side, in `dtype` or the type that holds them all. A list adds all its values."""
    among_floats = dtype is None and any(pa.types.is_floating(types.plain(table[name][:0]).type) for name in names)
    parts, holes = [], []
    for name, fill in zip(names, fills, strict=True):
        array = types.plain(table[name])
        missing = among_floats and array.null_count and types.is_number(array.type)
        holes.append(array.is_null().to_numpy(zero_copy_only=False) if missing else None)
        part = convert(array.fill_null(pa.scalar(0).cast(array.type)) if missing else array, name, place, fill, dtype)
        if not isinstance(part, np.ndarray) or part.dtype.kind not in "biufc":
            found = "lists of unequal length" if isinstance(part, Ragged) else types.type_name(array.type)
            raise ValueError(f"column {name!r} holds {found}, and only numbers can be stacked")
        parts.append(part.reshape(len(part), math.prod(part.shape[1:])))
    common = np.result_type(*{part.dtype for part in parts})
    for name, part in zip(names, parts, strict=True):
        rounds = common.kind == "f" and part.dtype.kind in "iu" and part.size
        if rounds and max(int(part.max()), -int(part.min())) > 2**53:
            raise ValueError(f"column {name!r} has integers past 2**53, which stacking as {common} would round")
    result = np.empty((len(table), sum(part.shape[1] for part in parts)), common)
    step = max(64, 2**18 // max(1, result.shape[1] * common.itemsize))  # rows that stay in the cache between columns
    for start in range(0, len(result), step):
        np.concatenate([part[start : start + step] for part in parts], axis=1, out=result[start : start + step])
    for hole, fill, end in zip(holes, fills, np.cumsum([part.shape[1] for part in parts]), strict=True):
        if hole is not None:
            result[hole, end - 1] = fill if types.suits(fill, pa.float64()) else np.nan
    return result
