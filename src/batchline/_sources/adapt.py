"""What the user passed as a dataset, as a source."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchline._collate.tree import is_tensor
from batchline._sources.arrays import Arrays, is_column
from batchline._sources.protocol import is_a

_TABLES = (("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch"))
_ARRAYS = (("pandas", "Series"), ("jax", "Array"))


def as_source(data: Any) -> Any:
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
    if isinstance(data, np.ndarray) or is_tensor(data) or any(is_a(data, *kind) for kind in _ARRAYS):
        return Arrays(data)
    # A mapping with a key 0 is a list of samples in all but name.
    if isinstance(data, tuple) or (isinstance(data, Mapping) and 0 not in data):
        # One member is enough: for the others, an error is better than to read each array as one sample.
        members = data if isinstance(data, tuple) else data.values()
        if any(is_column(member) or _is_dataset(member) for member in members):
            return Arrays._like(data)
    return data


def _is_dataset(value: Any) -> bool:
    return (
        is_indexed(value)
        and not isinstance(value, str | bytes | tuple | Mapping | np.generic)
        and getattr(value, "ndim", 1) != 0
    )


def is_torch_stream(data: Any) -> bool:
    return is_a(data, "torch.utils.data", "IterableDataset")


def is_indexed(data: Any, sized: bool = True) -> bool:
    """Whether samples are fetched by index. With a sampler to give the indices, a dataset needs no length."""
    kind = type(data)
    return hasattr(kind, "__getitem__") and (hasattr(kind, "__len__") or not sized) and not is_torch_stream(data)
