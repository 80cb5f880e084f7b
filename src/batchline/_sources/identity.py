"""Digests that change whenever a tokenizer or a dataset does, and that are the same in every process."""

import contextlib
import hashlib
import os
import pickle
import sys
import sysconfig
import types
from collections.abc import Iterator
from functools import partial

from batchline._context.user_code import is_a, is_ours
from batchline._io.index_file import local_version
from batchline._sources.chunk_store import ChunkStore
from batchline._sources.chunked import ChunkedSource
from batchline._sources.dataset import BuiltinDataset, as_source
from batchline._sources.views import Concat, Subset
from batchline._types import Sample

_CLASS_BOOKKEEPING = ("__dict__", "__weakref__", "__slotnames__", "_abc_impl", "__firstlineno__")


class _DescribingPickler(pickle.Pickler):
    """Its output is only hashed. Pickle names a function; this has the code, and all that the code refers to."""

    def persistent_id(self, value: object) -> object:
        return repr(sorted(map(repr, value))) if type(value) in (set, frozenset) else None  # type: ignore[call-overload]

    def reducer_override(self, value: Sample) -> Sample:
        if isinstance(value, types.ModuleType):
            return _described(value.__name__, _version(value.__name__) or _source_of(value))
        if isinstance(value, types.CodeType):
            return _described(value.co_code, value.co_consts, value.co_names)
        if isinstance(value, staticmethod | classmethod):
            return _described(value.__func__)
        if isinstance(value, property):
            return _described(value.fget)
        if isinstance(value, types.MethodType):
            return _described(value.__func__, value.__self__)
        if isinstance(value, types.FunctionType):
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            names = sorted(set(_names_in(value.__code__)) & set(value.__globals__))
            used = _version(value.__globals__.get("__name__")) or [value.__globals__[name] for name in names]
            return _described(value.__code__, value.__defaults__, value.__kwdefaults__, closure, used)
        if isinstance(value, type) and value.__module__ != "builtins":
            members = _version(value.__module__) or {
                name: member
                for name, member in vars(value).items()
                if name not in _CLASS_BOOKKEEPING and not name.startswith("__dataclass")
            }
            return _described(value.__qualname__, value.__bases__, members)
        return NotImplemented


def _described(*facts: object) -> tuple[object, ...]:
    return object, (), facts  # as the state, in which they may refer back to the object


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _version(module: str | None) -> str | None:
    """The name and version of an installed package, whose code need not be looked into. `None` for the user's own."""
    name = (module or "__main__").partition(".")[0]
    found = vars(sys.modules[name]) if name in sys.modules and name != "__main__" else {"__file__": ""}
    path = found.get("__file__")
    if name == "batchline" or path is None or "-packages" in path or path.startswith(sysconfig.get_path("stdlib")):
        return f"{name} {found.get('__version__')}"
    return None


def _source_of(module: types.ModuleType) -> bytes:
    with open(module.__file__ or "", "rb") as file:
        return file.read()


def digest(value: object, shared: bool = True) -> str | None:
    """`None` if the value cannot be pickled. Without `shared`, which objects are the same one does not count."""
    hasher = hashlib.blake2b(digest_size=16)
    pickler = _DescribingPickler(types.SimpleNamespace(write=hasher.update), 4)
    pickler.fast = not shared
    try:
        pickler.dump(value)
    except Exception:
        return None
    return hasher.hexdigest()


def stored_identity(dataset: Sample) -> str | None:
    """A digest from the versions of the dataset's files, where those say all. Else only its content can tell."""
    if is_a(dataset, "datasets", "Dataset") and type(dataset).__module__.startswith("datasets."):
        files = [(file["filename"], local_version(os.stat(file["filename"]))) for file in dataset.cache_files]
        return digest((dataset._fingerprint, files), shared=False) if files else None
    if not (isinstance(dataset, BuiltinDataset) and is_ours(dataset)):
        return None
    if isinstance(dataset, Subset | Concat):
        parts = list(map(stored_identity, dataset._parts()))
        indices = dataset.indices.tobytes() if isinstance(dataset, Subset) else None
        return None if None in parts else digest((parts, indices), shared=False)
    source = as_source(dataset)
    if not isinstance(source, ChunkedSource) or source.runs_user_code:
        return None
    if is_a(source, "batchline._sources.table_source", "TableSource"):  # whose module needs Arrow
        return source.identity()  # type: ignore[attr-defined]
    versions = source.store.for_each(partial(_file_version, source.store), list(range(len(source.store.urls))), None)
    return None if None in versions else digest((source.store.format, versions), shared=False)


def _file_version(store: ChunkStore, number: int) -> tuple[str, str] | None:
    with contextlib.closing(store.open(number)) as file:
        return (file.key, file.version().tag) if file.has_version(file.version()) else None
