"""The native batch path of `Shards`: arrays and integers go from the files straight into the batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchline._formats.arrays import npy_layout
from batchline._formats.codecs import INTEGERS, Choice, Decoder
from batchline._native.core import empty
from batchline._native.tar import Reader
from batchline._types import Indices

ORIGINS = ("__key__", "__url__")


def read_columns(
    reader: Reader, indices: Indices, fields: Sequence[Choice] | None, decoder: Decoder | None
) -> tuple[Sequence[Choice], list[Any]] | None:
    """The fields, and for each a finished array or a list of decoded values. `None` if the samples are not alike.

    The first sample sets what the others must be like.
    """
    whole = fields is None
    if fields is None:
        fields = [(name,) for name in (*ORIGINS, *reader.names(int(indices[0]))[1])]
    stored = [choice for choice in fields if choice[0] not in ORIGINS]
    if any(name in ORIGINS for choice in stored for name in choice):
        return None
    if decoder and any(len({decoder.codec(name) for name in choice}) > 1 for choice in stored):
        return None
    specs = [(choice, *_target(reader, indices, choice, decoder)) for choice in stored]
    if not reader.fill(indices, specs, whole):
        return None
    try:
        filled = iter([_decoded(choice, column, decoder) for choice, column, _ in specs])
    except Exception:  # decoding sample by sample says which one it is
        return None
    return fields, [
        reader.origins(indices)[ORIGINS.index(choice[0])] if choice[0] in ORIGINS else next(filled) for choice in fields
    ]


def _target(reader: Reader, indices: Indices, choice: Choice, decoder: Decoder | None) -> tuple[Any, bytes | None]:
    """What a field is read into, and the header that comes before each row of an array."""
    extension = choice[0].rpartition(".")[2] if decoder and not choice[0].startswith("__") else None
    if extension in INTEGERS:
        return empty(len(indices), np.int64), None
    if extension == "npy":
        first = reader.samples([int(indices[0])], [choice])[0]
        data = next((first[name] for name in choice if name in first), b"")
        try:
            header, shape, dtype, fortran, size = npy_layout(data)
        except Exception:  # decoding says what is wrong, and where
            return [], None
        if size == len(data) and dtype.kind in "biufc" and dtype.isnative and not fortran:
            return empty((len(indices), *shape), dtype), header
    return [], None


def _decoded(choice: Choice, column: Any, decoder: Decoder | None) -> Any:
    codec = decoder.codec(choice[0]) if decoder and isinstance(column, list) else None
    return [codec(data) for data in column] if codec else column
