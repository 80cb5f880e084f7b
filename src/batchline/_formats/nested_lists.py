"""Lists of lists of numbers, in a table that is converted chunk by chunk.

They are arrays if all the inner lists of the whole column are equally long, and else lists. One chunk cannot tell that,
so the shapes are found when the table is opened.
"""

from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from batchline._formats import table_types as types
from batchline._formats.table_columns import InnerShapes
from batchline._formats.table_types import Values


def nested_types(name: str, kind: pa.DataType) -> dict[str, pa.DataType]:
    """Where a column has such lists, by the names that `InnerShapes` has."""
    if pa.types.is_struct(kind):
        return {path: found for each in kind for path, found in nested_types(f"{name}.{each.name}", each.type).items()}
    is_nested = types.is_list(kind) and types.is_list(kind.value_type) and types.is_number(types.innermost(kind))
    return {name: kind} if is_nested else {}


def has_fixed_shape(kind: pa.DataType) -> bool:
    inner = kind.value_type
    return not types.is_list(inner) or (pa.types.is_fixed_size_list(inner) and has_fixed_shape(inner))


def inner_shapes(table: pa.Table, fill: Callable[[str], object]) -> InnerShapes:
    """A column that has no inner list in these rows is left out."""
    return {path: shape for name in table.column_names for path, shape in _shapes(table[name], name, fill(name))}


def join_shapes(parts: Iterable[InnerShapes]) -> InnerShapes:
    joined: dict[str, list[int] | None] = {}
    for part in parts:
        joined |= {path: shape if joined.get(path, shape) == shape else None for path, shape in part.items()}
    return dict(sorted(joined.items()))


def _shapes(array: Values, name: str, fill: object) -> Iterator[tuple[str, list[int] | None]]:
    if not nested_types(name, array.type):
        return
    if pa.types.is_struct((array := _without_nulls(array, fill)).type):
        for key, member in zip(array.type.names, array.flatten(), strict=True):
            yield from _shapes(member, f"{name}.{key}", fill)
        return
    shape = []
    while types.is_list(array.type.value_type):
        array = _without_nulls(pc.list_flatten(array), fill)
        shape.append(pc.unique(pc.list_value_length(array)).drop_null().to_pylist())
    if shape[0]:
        yield name, [lengths[0] for lengths in shape] if all(len(lengths) == 1 for lengths in shape) else None


def _without_nulls(array: Values, fill: object) -> Values:
    """As they are converted. A null that stays is an error of its row."""
    array = types.filled(types.plain(array), fill)
    return array if fill is None else types.emptied(array)
