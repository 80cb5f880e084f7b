"""Pickling that lets lambdas and local classes cross between processes, and brings classes back as themselves."""

import contextlib
import functools
import io
import pickle
import sys
import types
from typing import Any

import numpy as np

from batchline._collate.tensors import is_plain_tensor, raw_view, torch_module
from batchline._collate.tree import is_tensor

# In a worker that got its job by value: its copies of the consumer's classes, by the id that they have there.
_copies: dict[int, type] = {}


class Pickler(pickle.Pickler):
    """For tasks and results. Arrays arrive writable, and tensors go as their bytes."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return NotImplemented if _importable(value) else (pickle.loads, (_by_value(value),))
        if (kind is np.ndarray or kind is np.memmap) and not value.dtype.hasobject and value.nbytes:
            return self.reduce_array(value)
        if is_tensor(value) and is_plain_tensor(value) and not vars(value) and value.numel():
            return _tensor, (raw_view(value), value.dtype)
        if isinstance(value, type) and not _importable(value):
            return _class, _class_reference(value)
        return NotImplemented

    def reduce_array(self, array: Any) -> tuple[Any, ...]:
        return _array, (bytearray(array.tobytes()), short_dtype(array.dtype), array.shape)


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def short_dtype(dtype: "np.dtype[Any]") -> Any:
    return dtype.char if dtype.isbuiltin == 1 and dtype.kind in "biufc" else dtype


def _array(data: bytearray, dtype: Any, shape: tuple[int, ...]) -> Any:
    return np.ndarray(shape, dtype, data)


def _tensor(array: Any, dtype: Any) -> Any:
    tensor = torch_module().from_numpy(array)
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def _by_name(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


@functools.lru_cache(256)
def _importable(value: Any) -> bool:
    if value.__module__ in ("__main__", "__mp_main__") and isinstance(value, type):
        return False  # the other side's main module may be a notebook's, or have this under its guard
    return value.__module__ == "builtins" or _by_name(value.__module__, value.__qualname__) is value


def _by_value(value: Any) -> bytes:
    import cloudpickle

    return cloudpickle.dumps(value)


@functools.lru_cache(256)
def _class_reference(kind: type) -> tuple[int, str, str, bytes]:
    copy = b""
    with contextlib.suppress(Exception):
        copy = _by_value(kind)
    address = next((address for address, known in _copies.items() if known is kind), id(kind))
    return address, kind.__module__, kind.__qualname__, copy


@functools.lru_cache(256)
def _class(address: int, module: str, name: str, copy: bytes) -> type:
    """The class that a reference means here. A fork keeps addresses, so most are found among the living classes."""
    if address in _copies:
        return _copies[address]
    pending = [object]
    seen = set()
    while pending:
        kind = pending.pop()
        if id(kind) == address and kind.__name__ == name.rpartition(".")[2]:
            return kind
        if id(kind) not in seen:
            seen.add(id(kind))
            pending += type.__subclasses__(kind)
    if isinstance(named := _by_name(module, name), type):
        return named
    if not copy:
        raise pickle.UnpicklingError(f"the class {module}.{name} cannot be pickled")
    return pickle.loads(copy)


class Parcel:
    """Carries a job to a new process. A fork inherits it; otherwise it is pickled, and opened when the worker is ready."""

    def __init__(self, content: Any, pickled: bytes | None = None) -> None:
        self._content, self._pickled = content, pickled

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return Parcel, (None, _pack(self._content))
        except Exception as error:
            try:  # what the main module defines may refer to globals that only importing it again can make
                return Parcel, (None, pickle.dumps((self._content, {}), pickle.HIGHEST_PROTOCOL))
            except Exception:
                error.add_note("workers that are not forked need a dataset and functions that can be pickled")
                raise error from None

    def open(self) -> Any:
        if self._pickled is not None:
            self._content, classes = pickle.loads(self._pickled)
            self._pickled = None
            _copies.update(classes)
        return self._content


def _pack(content: Any) -> bytes:
    from multiprocessing.reduction import ForkingPickler

    import cloudpickle

    classes: dict[int, type] = {}

    class JobPickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type) and not _importable(value):
                classes[id(value)] = value
            if _shared(value):
                return pickle.loads, (bytes(ForkingPickler.dumps(value)),)
            return super().reducer_override(value)

    class Later:  # pickled after the content, when all its classes have been seen
        def __reduce__(self) -> tuple[Any, ...]:
            return dict, (dict(classes),)

    file = io.BytesIO()
    JobPickler(file, pickle.HIGHEST_PROTOCOL).dump((content, Later()))
    return file.getvalue()


def _shared(value: Any) -> bool:
    """Whether the user made this to be shared between processes, which only multiprocessing's pickler can keep up."""
    if is_tensor(value):
        return is_plain_tensor(value) and value.is_shared()
    return type(value).__module__.startswith("multiprocessing.") and not isinstance(value, type)
