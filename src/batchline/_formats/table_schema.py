"""One schema for all the files of a table, and a chunk's columns in that schema."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from batchline._errors import FormatError
from batchline._formats import table_types as types
from batchline._formats.table_fields import Fields

FAULT = b"batchline.fault"  # in a field's metadata: why the column cannot be read, which matters only if it is chosen
STORED_AS = b"batchline.stored"  # likewise: what sparse files hold, where the table's type is a wider one
REPEATED = b"batchline.repeated"  # likewise: a single value is a list of one, should another file have lists
EMPTY_GAPS = b"batchline.empty"  # likewise: `nulls` has no value for this list or record, so a missing one may be empty
NO_ITEMS = b"batchline.none"  # likewise: the item of lists that are all empty, which is no gap


class FileSchema(NamedTuple):
    name: str
    schema: pa.Schema
    empty: frozenset[str]  # columns with no value, which have whatever type their writer fell back on


def join_schemas(files: Sequence[FileSchema], fields: Fields, sparse: bool) -> pa.Schema:
    """The chosen columns, in the types that hold the values of every file."""
    first = files[0].name
    if sparse:
        names = fields.choose(list(dict.fromkeys(name for file in files for name in file.schema.names)), first)
    else:
        names = fields.choose(files[0].schema.names, first)
        for file in files[1:]:
            if odd := set(fields.choose(file.schema.names, file.name)) ^ set(names):
                raise FormatError(f"only one of {first} and {file.name} has the columns {sorted(odd)}")
        return pa.schema([_join_column(name, files, False) for name in names])
    return pa.schema(
        pa.field(name, pa.large_string(), metadata={STORED_AS: "anything"})
        if name in fields.texts
        else _with_room_for_gaps(_join_column(name, files, True), fields)
        for name in names
    )


def _join_column(name: str, files: Sequence[FileSchema], sparse: bool) -> pa.Field:
    joined = None
    for file in [file for file in files if name not in file.empty] or files[:1]:
        at = file.schema.get_field_index(name)
        column = file.schema.field(at) if at >= 0 else pa.field(name, pa.null())
        if fault := (column.metadata or {}).get(FAULT):
            raise FormatError(
                f"column {name!r} of {file.name} {fault.decode()}; give str in dtypes=, or leave it out with columns="
            )
        try:
            joined = column if joined is None else _merge(joined, column, sparse)
        except pa.ArrowException:
            assert joined is not None
            raise FormatError(
                f"the columns of {file.name} do not fit those of the files before it: from its row 0, {name!r} holds "
                f"{types.type_name(column.type)}, and not {types.type_name(joined.type)}"
            ) from None
    return joined


def _merge(a: pa.Field, b: pa.Field, sparse: bool = True) -> pa.Field:
    """A field that holds the values of both."""
    for empty, other in (a, b), (b, a):
        if NO_ITEMS in (empty.metadata or {}):
            return other
    if pa.types.is_null(a.type) and not pa.types.is_null(b.type):
        a, b = b, a
    if REPEATED in (a.metadata or {}) and (pa.types.is_list(a.type) or pa.types.is_list(b.type)):
        a, b = _as_list(a), _as_list(b)
    if a.type == b.type or pa.types.is_null(b.type):
        kind = a.type
    elif sparse and pa.types.is_struct(a.type) and pa.types.is_struct(b.type):
        kind = pa.struct(_merge_members(a.type, b.type))
    elif sparse and types.is_list(a.type) and types.is_list(b.type):
        kind = pa.large_list(_merge(a.type.value_field, b.type.value_field))
    elif sparse and {a.type, b.type} == {pa.int64(), pa.uint64()}:
        kind = pa.uint64()
    else:
        kinds = [each.type if sparse else types.plain(pa.nulls(0, each.type)).type for each in (a, b)]
        kind = pa.unify_schemas([pa.schema([("", each)]) for each in kinds], promote_options="permissive").types[0]
        if pa.types.is_timestamp(kind) and kind.unit == "ns" and kinds[0].unit != kinds[1].unit:
            kind = pa.timestamp("us", kind.tz)  # nanoseconds reach only from 1677 to 2262
    return pa.field(a.name, kind, a.nullable or b.nullable, a.metadata)


def _as_list(column: pa.Field) -> pa.Field:
    if pa.types.is_list(column.type) or pa.types.is_null(column.type):
        return column
    return column.with_type(pa.list_(pa.field("item", column.type, False)))


def _merge_members(a: Iterable[pa.Field], b: Iterable[pa.Field]) -> list[pa.Field]:
    """The fields of two sparse records. One that either lacks has gaps."""
    left, right = ({each.name: each for each in members} for members in (a, b))
    absent = {name: pa.field(name, pa.null()) for name in left | right}
    return [_merge(left.get(name, gap), right.get(name, gap)) for name, gap in absent.items()]


def _with_room_for_gaps(column: pa.Field, fields: Fields) -> pa.Field:
    """As in a CSV file, whole numbers and booleans with a gap become floats, unless the options say what they are."""
    fill, is_typed = fields.fill(column.name), column.name in fields.typed

    def widen(field: pa.Field) -> pa.Field:
        kind = field.type
        if pa.types.is_struct(kind):  # a missing record leaves a gap in each of its fields
            kind = pa.struct([widen(each.with_nullable(field.nullable or each.nullable)) for each in kind])
        elif types.is_list(kind):
            kind = pa.large_list(widen(kind.value_field))
        elif field.nullable and not is_typed and _is_whole(kind) and not types.suits(fill, kind):
            return pa.field(
                field.name, pa.float64(), metadata={STORED_AS: "boolean" if kind == pa.bool_() else "integer"}
            )
        is_open = pa.types.is_nested(kind) and not types.suits(fill, kind)
        return pa.field(field.name, kind, metadata={**(field.metadata or {}), **({EMPTY_GAPS: b""} if is_open else {})})

    return widen(column)


def _is_whole(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_boolean(kind)


def conform(
    table: pa.Table, schema: pa.Schema, constants: Mapping[str, pa.Scalar], fields: Fields, file: str
) -> pa.Table:
    """`constants` are the columns that come from the names of the file's folders."""
    columns, stored = [], set(table.column_names)
    for wanted in schema:
        name, kind = wanted.name, wanted.type
        column = table[name] if name in stored else pa.nulls(len(table))
        if name in constants and column.null_count == len(column):
            column = pa.repeat(constants[name], len(table))
        if column.type == kind or (name in fields.typed and pa.types.is_timestamp(column.type)):
            columns.append(column)
        elif column.null_count == len(column):
            columns.append(pa.nulls(len(column), kind))
        else:
            try:
                columns.append((types.plain(column) if pa.types.is_dictionary(column.type) else column).cast(kind))
            except pa.ArrowException as error:
                raise FormatError(
                    f"column {name!r} of {file} does not fit its type in the rest of the table, "
                    f"{types.type_name(kind)} ({error}); give it another in dtypes="
                ) from None
    return pa.table(columns, schema.names)
