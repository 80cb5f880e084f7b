"""The types of a JSON Lines file's columns: from the kinds of value that it has, and to the parser and back."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from batchline._errors import FormatError
from batchline._formats.table_schema import EMPTY_GAPS, FAULT, NO_ITEMS, STORED_AS
from batchline._native.columns import JsonSurvey
from batchline._types import Sample

if TYPE_CHECKING:
    from batchline._native.columns import ColumnBuffers, ColumnSpec

_PARSED_AS = {b"integer": "whole", b"boolean": "flag", b"anything": "source"}


def surveyed_columns(survey: JsonSurvey, rows: int, name: str) -> tuple[pa.Schema, dict[str, int]]:
    """The schema, and each column's bytes."""
    root = survey.summary()
    if rows and not root["object"]:
        line, fault = survey.first_fault()
        raise FormatError(f"{name} is not JSON Lines: no line is an object, and on line {line + 1}, {fault}")
    if root["crowded"]:
        raise FormatError(f"{name} has more than 4,096 different keys, which is the limit")
    fault_note = {FAULT: "has too many different keys to be a record with fixed fields"}
    columns = [
        pa.field(key, pa.null(), metadata=fault_note) if node["crowded"] else _field(key, node, root["object"])
        for key, node in root["members"].items()
    ]
    return pa.schema(columns), {key: node["bytes"] for key, node in root["members"].items()}


def _field(name: str, node: Mapping[str, Sample], places: int) -> pa.Field:
    """The commonest kind wins, so that one wrong value costs one row."""
    counts = {kind: node[kind] for kind in ("string", "object", "list", "boolean")}
    counts["number"] = node["integer"] + node["unsigned"] + node["float"]
    kind = max(counts, key=counts.__getitem__)
    if not counts[kind]:
        return pa.field(name, pa.null(), metadata=None if node["null"] else {NO_ITEMS: b""})
    if kind == "object":
        found = pa.struct([_field(key, member, node["object"]) for key, member in node["members"].items()])
    elif kind == "list":
        found = pa.large_list(_field("item", node["items"], 0))
    elif kind == "number":
        found = pa.float64() if node["float"] else pa.uint64() if node["unsigned"] > node["negative"] else pa.int64()
    else:
        found = pa.large_string() if kind == "string" else pa.bool_()
    return pa.field(name, found, nullable=bool(node["null"]) or sum(counts.values()) < places)


def column_spec(field: pa.Field) -> "ColumnSpec":
    kind = field.type
    if pa.types.is_struct(kind):
        return field.name, "record", list(map(column_spec, kind))
    if pa.types.is_large_list(kind):
        return field.name, "list", [column_spec(kind.value_field.with_name(""))]
    return field.name, _PARSED_AS.get((field.metadata or {}).get(STORED_AS, b""), str(kind).removeprefix("large_")), []


def as_arrow(buffers: "ColumnBuffers", field: pa.Field) -> pa.Array:
    (valid, offsets, data, members), kind = buffers, field.type
    if pa.types.is_null(kind):
        return pa.nulls(len(valid))
    children = [as_arrow(member, kind.field(at)) for at, member in enumerate(members)]
    stored = [offsets] if pa.types.is_large_list(kind) or pa.types.is_large_string(kind) else []
    if not pa.types.is_nested(kind):
        stored.append(np.packbits(data, bitorder="little") if pa.types.is_boolean(kind) else data)
    is_whole = EMPTY_GAPS in (field.metadata or ()) or valid.all()
    mask = None if is_whole else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(kind, len(valid), [mask, *map(pa.py_buffer, stored)], children=children or None)
