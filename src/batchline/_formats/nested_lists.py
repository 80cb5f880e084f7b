"""Lists of lists of numbers, in a table that is converted chunk by chunk.

They are arrays if the inner lists are equally long, and else lists. One chunk cannot tell that for the whole table, so
the first rows decide.
"""

import contextlib
from collections.abc import Hashable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchline._errors import FormatError
from batchline._formats import table_types as types
from batchline._formats.table_columns import Column, Objects, Ragged
from batchline._formats.table_fields import Categories, Fields, Keys

# By key: what an empty cell is if cells are arrays, or `None` if they are lists.
EmptyCells = Mapping[Hashable, np.ndarray | None]


def nested_keys(keys: Keys, schema: pa.Schema) -> dict[Hashable, str]:
    kinds = {key: (name, schema.field(name).type) for key, name in keys.items() if isinstance(name, str)}
    return {
        key: name
        for key, (name, kind) in kinds.items()
        if types.is_list(kind) and types.is_list(kind.value_type) and types.is_number(types.innermost(kind))
    }


def find_empty_cells(first_rows: pa.Table, keys: Mapping[Hashable, str], fields: Fields) -> EmptyCells:
    found: dict[Hashable, np.ndarray | None] = {}
    for key, name in keys.items():
        table = first_rows.select([name]).drop_null()
        with contextlib.suppress(FormatError):  # which the row that causes it will raise
            if len(pc.list_flatten(table[name])):
                column = fields.convert(table, str, {}, {key: name})[key]
                cell = column[0] if isinstance(column, np.ndarray) else isinstance(column, Ragged) and column.values
                found[key] = cell[:0].copy() if isinstance(cell, np.ndarray) else None
    return found


def convert_chunk(
    table: pa.Table, fields: Fields, place: types.Place, categories: Categories, keys: Keys, empty: EmptyCells
) -> list[Column]:
    columns: dict[Hashable, Column] = {}
    for key, cell in empty.items():
        name = str(keys[key])
        array = types.filled(types.plain(table[name]), fields.fill(name))
        if fields.fill(name) is not None:
            array = types.emptied(array)
        types.refuse_nulls(array, name, place)
        if cell is None:
            columns[key] = Objects(array)
        elif not len(pc.list_flatten(array)):
            columns[key] = Ragged(cell, np.zeros(len(array) + 1, np.int64))
    columns |= fields.convert(table, place, categories, {key: keys[key] for key in keys if key not in columns})
    return [columns[key] for key in keys]
