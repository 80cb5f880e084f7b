"""What the user passed as a dataset, as one."""

import os
from collections.abc import Mapping

import numpy as np

from batchline._collate.tree import is_tensor
from batchline._context.user_code import is_a
from batchline._sources.arrays import Arrays, is_column, is_sparse
from batchline._sources.dataset import is_indexed

_TABLES = (("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch"))
_ARRAYS = (("pandas", "Series"), ("jax", "Array"), ("zarr", "Array"))


def as_dataset(data: object) -> object:
    """Arrays, and tuples and dicts of them, in `Arrays`; tables in `Table`; anything else as it is."""
    if any(is_a(data, *kind) for kind in _TABLES):
        from batchline._sources.table import Table

        return Table(data)
    if isinstance(data, str | bytes | os.PathLike):
        if is_column(data):
            return Arrays(data)
        from batchline._io.locations import shown

        raise TypeError(
            f"{shown(data)} is text or a path, not a dataset: open it with Shards, ImageFolder, Table, Tokens, "
            "BatchFiles or Arrays"
        )
    if isinstance(data, np.ndarray) or is_tensor(data) or is_sparse(data) or any(is_a(data, *kind) for kind in _ARRAYS):
        return Arrays(data)
    # A mapping with a key 0 is a list of samples in all but name.
    if isinstance(data, tuple) or (isinstance(data, Mapping) and 0 not in data):
        # One member is enough: for the others, an error is better than to read each array as one sample.
        members = data if isinstance(data, tuple) else data.values()
        if any(is_column(member) or _is_dataset(member) for member in members):
            return Arrays._like(data)
    return data


def _is_dataset(value: object) -> bool:
    return (
        is_indexed(value)
        and not isinstance(value, str | bytes | tuple | Mapping | np.generic)
        and getattr(value, "ndim", 1) != 0
    )
