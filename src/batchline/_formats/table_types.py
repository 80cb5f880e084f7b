"""The type of one Arrow column: its plain form, its nulls, and the type that the user asks for."""

import datetime
import numbers
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchline._errors import FormatError

Place = Callable[[int], str]  # a row's number, in words for an error
Values: TypeAlias = pa.Array | pa.ChunkedArray


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def is_time(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_duration(kind)


def is_list(kind: pa.DataType) -> bool:
    lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
    return isinstance(kind, lists) and not pa.types.is_map(kind)


def innermost(kind: pa.DataType) -> pa.DataType:
    return innermost(kind.value_type) if is_list(kind) else kind


def type_name(kind: pa.DataType) -> str:
    return str(kind).removeprefix("large_")


def plain(array: Values) -> Values:
    """In one piece if it fits in one, and with Arrow's many ways to store one kind of value brought down to one."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        # Not a cast, which Arrow lacks for the string views that Polars gives.
        chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
        decoded = [plain(chunk.dictionary).take(chunk.indices) for chunk in chunks]
        return _joined(pa.chunked_array(decoded)) if decoded else plain(pa.array([], kind.value_type))
    if pa.types.is_string(kind) or pa.types.is_string_view(kind):
        array = array.cast(pa.large_string())
    elif pa.types.is_binary(kind) or pa.types.is_binary_view(kind):
        array = array.cast(pa.large_binary())
    elif pa.types.is_list(kind):
        array = array.cast(pa.large_list(kind.value_field))
    elif pa.types.is_null(kind):
        array = array.cast(pa.float64())
    elif pa.types.is_decimal(kind) and kind.scale:
        array = array.cast(pa.large_string()).cast(pa.float64())  # Arrow's direct cast misses the nearest float
    elif pa.types.is_decimal(kind):
        try:
            array = array.cast(pa.int64())
        except pa.ArrowInvalid:  # whole numbers past 64 bits stay exact, as Decimal
            return _joined(array)
    array = _joined(array)
    wrapped = isinstance(kind, pa.BaseExtensionType) and not isinstance(kind, pa.FixedShapeTensorType)
    return plain(array.storage) if wrapped and is_list(kind.storage_type) else array


def _joined(array: Values) -> Values:
    if not isinstance(array, pa.ChunkedArray):
        return array
    try:
        return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    except (pa.ArrowInvalid, pa.ArrowCapacityError):  # text or bytes inside it have 32-bit offsets, and pass 2 GiB
        return array


def suits(fill: object, kind: pa.DataType) -> bool:
    """Whether `fill` is the sort of value that a plain type holds."""
    if is_number(kind) or pa.types.is_decimal(kind):
        return isinstance(fill, numbers.Real)
    if is_time(kind):
        return isinstance(fill, datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64)
    if is_list(kind):
        return isinstance(fill, list)
    if pa.types.is_struct(kind):
        return isinstance(fill, dict)
    return isinstance(fill, str if pa.types.is_large_string(kind) or pa.types.is_string(kind) else bytes)


def filled(array: Values, fill: object) -> Values:
    """With `fill` in place of the nulls (and NaN), if the type holds it."""
    kind = array.type
    if fill is None or not suits(fill, kind):
        return array
    if pa.types.is_floating(kind):
        values = array.to_numpy(zero_copy_only=False)
        return pa.array(np.where(np.isnan(values), values.dtype.type(fill), values))
    if not array.null_count or (pa.types.is_boolean(kind) and fill not in (0, 1)):
        return array
    try:
        if isinstance(fill, np.datetime64 | np.timedelta64):
            return array.fill_null(pa.array(np.array([fill])).cast(kind)[0])
        return array.fill_null(pa.scalar(fill, kind) if pa.types.is_nested(kind) else pa.scalar(fill).cast(kind))
    except (pa.ArrowException, OverflowError):
        return array


def emptied(array: Values) -> Values:
    """With an empty list for each null one, or a list of nulls if the length is fixed. Other nulls stay."""
    kind = array.type
    if not array.null_count or not (is_list(kind) or pa.types.is_map(kind)):
        return array
    if isinstance(kind, pa.ListViewType | pa.LargeListViewType):  # which Arrow cannot fill
        return pa.array([row or [] for row in array.to_pylist()], kind)
    return array.fill_null(pa.scalar([None] * kind.list_size if pa.types.is_fixed_size_list(kind) else [], kind))


def ready_for(dtype: np.dtype, array: Values, name: str) -> Values:
    """In an Arrow type from which NumPy can make `dtype`, and which has room for what will fill the nulls."""
    kind = array.type
    try:
        if dtype.kind == "U":
            return array.cast(pa.large_string())
        if is_list(kind) or is_time(kind) or isinstance(kind, pa.FixedShapeTensorType):
            return array
        if not is_number(kind):
            target = {"f": np.float64, "c": np.float64, "M": "M8[ns]" if dtype == "M8[ns]" else "M8[us]"}
            return array.cast(pa.large_string()).cast(pa.from_numpy_dtype(np.dtype(target.get(dtype.kind, dtype))))
        if array.null_count and not pa.types.is_floating(kind) and dtype.kind in "iuf":
            return array.cast(pa.from_numpy_dtype(np.dtype(f"{dtype.kind}8")), safe=dtype.kind != "f")
    except pa.ArrowException as error:
        raise FormatError(
            f"column {name!r} holds {type_name(kind)}, which cannot become {dtype.name}: {error}"
        ) from None
    return array


def as_dtype(dtype: np.dtype | None, values: np.ndarray, name: str, place: Place) -> np.ndarray:
    """Floats may be rounded. Any other change to a value is an error."""
    if dtype is None or values.dtype == dtype:
        return values
    try:
        with np.errstate(invalid="ignore", over="ignore"):
            result = values.astype(dtype)
            if dtype.kind in "fc":
                changed = np.isinf(result) & np.isfinite(values)
            else:
                times = dtype.kind in "mM" or values.dtype.kind in "mM"
                changed = (result.astype(values.dtype) if times else result) != values
    except OverflowError:  # a recent NumPy refuses a time that is out of range, and does not say which
        if half := len(values) // 2:
            as_dtype(dtype, values[:half], name, place)
            as_dtype(dtype, values[half:], name, lambda row: place(half + row))
        changed = np.ones(1, bool)
    if changed.any():
        row = int(changed.argmax())
        advice = "give a value for it in nulls=" if values[row] != values[row] else "give another type in dtypes="
        raise FormatError(f"column {name!r} has {values[row]} in {place(row)}, which {dtype} cannot hold: {advice}")
    return result


def refuse_nulls(array: Values, name: str, place: Place) -> None:
    if array.null_count:
        floats = " a float type in dtypes= so that it becomes NaN," if is_number(array.type) else ""
        raise FormatError(
            f"column {name!r} has no value in {place(pc.index(array.is_null(), True).as_py())}, and "
            f"{type_name(array.type)} has no mark for that: give a value for it in nulls=,{floats} or leave the "
            "column out with columns="
        )
