"""What a row's sample holds: the `columns`, `dtypes` and `nulls` of a `Table`."""

import difflib
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchline._errors import FormatError
from batchline._formats import table_types as types
from batchline._formats.table_columns import NO_SHAPES, Column, InnerShapes, convert, stack
from batchline._formats.table_types import Place, Values

T = TypeVar("T")
Categories = Mapping[Hashable, pa.Array]  # by key, the sorted values that the codes stand for
Keys = Mapping[Hashable, str | list[str]]


class Fields:
    """Converts a whole table, or one part of it at a time."""

    def __init__(self, columns: object, dtypes: object = None, nulls: object = None) -> None:
        self._keys = None if columns is None else _keys(columns)
        if not isinstance(dtypes, Mapping | None):
            raise TypeError(f"dtypes must be a dict from a sample's keys to types, not {dtypes!r}")
        given = {key if key in (self._keys or ()) else str(key): value for key, value in (dtypes or {}).items()}
        self.categorical = [key for key, value in given.items() if isinstance(value, str) and value == "category"]
        self._dtypes = {key: _dtype(key, value) for key, value in given.items() if key not in self.categorical}
        self._fills = {str(name): _python(value) for name, value in nulls.items()} if isinstance(nulls, Mapping) else {}
        self._fill = None if isinstance(nulls, Mapping) else _python(nulls)

        keys = self._keys or {key: str(key) for key in given}
        _check_known("dtypes", given, keys)
        self.typed = {name for key in given for name in listed(keys[key])}
        stacks = any(isinstance(names, list) for names in keys.values())
        self.converts = bool(given) or stacks or nulls is not None
        self.settings = repr((self._keys, self._dtypes, self.categorical, self._fills, self._fill))
        self.wanted = None if self._keys is None else list(dict.fromkeys(n for v in keys.values() for n in listed(v)))
        self.numbers: set[str] = set()  # columns that must be read as numbers where a file has only text
        self.texts: set[str] = set()  # and those that must not
        for key, names in keys.items():
            text = key in self._dtypes and self._dtypes[key].kind in "UM"
            if isinstance(names, list) and (text or key in self.categorical):
                raise ValueError(f"{key!r} is stacked, so its type in dtypes must be numeric, not {given[key]!r}")
            if isinstance(names, list) or key in self._dtypes:
                (self.texts if text else self.numbers).update(listed(names))

    def fill(self, name: str) -> object:
        """What takes the place of a column's nulls, or None."""
        return self._fills.get(name, self._fill)

    def choose(self, available: list[str], where: str) -> list[str]:
        """The columns to read. The unnamed index that pandas saves with a filtered frame is not one of the user's."""
        counts = Counter(available)
        names = self.wanted or [name for name in available if not name.startswith("__index_level_")]
        for name in names:
            if counts[name] > 1:
                raise FormatError(f"{where} has {counts[name]} columns named {name!r}; give each its own name")
            if not counts[name]:
                raise ValueError(f"{where} has no column {_unknown(name, available)}")
        return names

    def keys(self, names: list[str]) -> Keys:
        """A sample's keys, each with its column or the columns to stack, in a table of these chosen columns."""
        if not names:
            raise ValueError("the table has no columns")
        keys = self._keys or {name: name for name in names}
        _check_known("dtypes", [*self._dtypes, *self.categorical], keys)
        _check_known("nulls", self._fills, names)
        return keys

    def categories(self, tables: Iterable[pa.Table]) -> Categories:
        """Found from all the parts of a table, which need only have the categorical columns."""
        found: dict[Hashable, list[pa.Array]] = {key: [] for key in self.categorical}
        for table in tables:
            for key, parts in found.items():
                name = self.category_column(key)
                if name not in table.column_names:
                    _check_known("dtypes", [key], table.column_names)
                parts.append(pc.unique(self._labels(table, name)).drop_null())
        return {key: join_categories(parts) for key, parts in found.items()}

    def decoders(self, schema: pa.Schema, find: Callable[[pa.Field], T | None]) -> dict[Hashable, T]:
        """By key, the decoders that `find` has for the chosen columns."""
        found = {column.name: decoder for column in schema if (decoder := find(column))}
        if odd := found.keys() & (self.typed | self.numbers):
            raise ValueError(
                f"column {min(odd)!r} holds encoded objects, so it cannot be stacked or have a type in dtypes"
            )
        return {
            key: found[name] for key, name in self.keys(schema.names).items() if isinstance(name, str) and name in found
        }

    def category_column(self, key: Hashable) -> str:
        return str(self._keys[key] if self._keys else key)

    def convert(
        self,
        table: pa.Table,
        place: Place,
        categories: Categories,
        keys: Keys | None = None,
        shapes: InnerShapes = NO_SHAPES,
    ) -> dict[Hashable, Column]:
        """The sample's fields, or those in `keys`, from the chosen columns of some or all of the rows."""
        columns: dict[Hashable, Column] = {}
        for key, names in (self.keys(table.column_names) if keys is None else keys).items():
            dtype = self._dtypes.get(key)
            if isinstance(names, list):
                columns[key] = stack(table, names, place, [self.fill(name) for name in names], dtype)
            elif key in self.categorical:
                types.refuse_nulls(labels := self._labels(table, names), names, place)
                columns[key] = pc.index_in(labels, categories[key].cast(labels.type)).to_numpy().astype(np.int64)
            else:
                array = self._plain(table, names, dtype)
                columns[key] = convert(array, names, place, self.fill(names), dtype, shapes)
        return columns

    def _plain(self, table: pa.Table, name: str, dtype: np.dtype | None) -> Values:
        """A column, in a type that holds the value which `nulls` gives for it by name."""
        array, fill = table[name], self.fill(name)
        if pa.types.is_null(array.type) and isinstance(fill, str):
            array = array.cast(pa.large_string())
        array = types.plain(array)
        kind = array.type
        if name not in self._fills or fill is None or dtype is not None or pa.types.is_nested(kind):
            return array
        if not (types.suits(fill, kind) or isinstance(kind, pa.BaseExtensionType)):
            raise ValueError(f"nulls gives {fill!r} for column {name!r}, which holds {types.type_name(kind)}")
        fraction = isinstance(fill, float) and not fill.is_integer() and not pa.types.is_floating(kind)
        return types.ready_for(np.dtype(float), array, name).cast(pa.float64()) if fraction else array

    def _labels(self, table: pa.Table, name: str) -> Values:
        array = self._plain(table, name, None)
        if pa.types.is_nested(array.type):
            raise ValueError(f"column {name!r} holds {types.type_name(array.type)}, which cannot be a category")
        array = types.filled(array, self.fill(name))
        if pa.types.is_floating(array.type):
            return pa.array(array.to_numpy(zero_copy_only=False), pa.float64(), from_pandas=True)  # NaN is null
        return array


def join_categories(parts: list[pa.Array]) -> pa.Array:
    return pc.unique(pa.chunked_array([part for part in parts if len(part)] or parts[:1])).sort()


def _keys(columns: object) -> dict[Hashable, str | list[str]]:
    if not isinstance(columns, Mapping):
        return {name: name for name in _names([columns] if isinstance(columns, str) else columns)}
    if not columns:
        raise ValueError("columns must name at least one column")
    return {key: str(names) if _is_name(names) else _names(names) for key, names in columns.items()}


def _is_name(value: object) -> bool:
    return isinstance(value, str | int | np.integer)  # pandas numbers the columns that have no name


def _names(given: object) -> list[str]:
    if isinstance(given, set | frozenset):
        raise TypeError("columns needs a list of names, not a set, whose order changes from run to run")
    names = list(given) if isinstance(given, Iterable) else [None]
    if not all(map(_is_name, names)):
        raise TypeError(f"columns needs names, as in ['a', 'b'] or {{'x': ['a', 'b'], 'y': 'c'}}, not {given!r}")
    if not names:
        raise ValueError("columns must name at least one column")
    return [str(name) for name in names]


def listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


def _dtype(key: Hashable, given: object) -> np.dtype:
    try:
        dtype = np.dtype(given)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        dtype = None
    if given is None or dtype is None or dtype.kind not in "biufcmMU":
        raise TypeError(f"dtypes needs a NumPy type, str or 'category' for {key!r}, not {given!r}")
    return dtype.newbyteorder("=")


def _python(value: object) -> object:
    is_numpy = isinstance(value, np.ndarray | np.bool_ | np.integer | np.floating)
    return np.asarray(value).tolist() if is_numpy and not isinstance(value, np.timedelta64) else value


def _check_known(option: str, given: Iterable[Hashable], known: Collection[Hashable]) -> None:
    for name in given:
        if name not in known:
            what = "a sample has no key" if option == "dtypes" else "the table has no chosen column"
            raise ValueError(f"{option} cannot be applied: {what} {_unknown(str(name), list(map(str, known)))}")


def _unknown(name: str, names: list[str]) -> str:
    by_case = {other.lower(): other for other in names}
    close = difflib.get_close_matches(name.lower(), by_case, 1)
    return (
        f"{name!r}{f' (is it {by_case[close[0]]!r}?)' if close else ''}; it has "
        f"{', '.join(map(repr, names[:20]))}{' …' * (len(names) > 20)}"
    )
