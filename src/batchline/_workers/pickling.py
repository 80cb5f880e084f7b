"""Pickling that lets lambdas and local classes cross between processes, and brings classes back as themselves."""

import contextlib
import copyreg
import functools
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeAlias, TypeVar, cast

import numpy as np

from batchline._collate.tensors import is_plain_tensor, raw_view, torch_module
from batchline._collate.tree import is_tensor
from batchline._types import Batch

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
Reduced: TypeAlias = tuple[Callable[..., object], tuple[object, ...]]

# Smaller arrays go inside the pickle, and larger ones beside it.
INLINE_BELOW = 16 << 10
_LARGEST_CLASS = 64 << 10

# In a worker that got its job by value: its copies of the consumer's classes, by the id that they have there.
_copies: dict[int, type] = {}


class Pickler:
    """For tasks and results. Arrays arrive writable, and tensors go as their bytes. It is for one thread."""

    def __init__(self, reduce: Callable[[Batch], Reduced] | None = None) -> None:
        """`reduce`, if given, gets every array and tensor first."""
        self._file, self._reduce = io.BytesIO(), reduce
        self._table = dict(copyreg.dispatch_table)
        self._table[np.ndarray] = self._table[np.memmap] = reduce or self._array
        self._table[types.MappingProxyType] = lambda mapping: (_read_only, (dict(mapping),))
        self._quick = pickle.Pickler(self._file, pickle.HIGHEST_PROTOCOL)
        self._quick.dispatch_table = self._table
        self._modules = 0

    def __call__(self, value: object) -> bytes:
        if self._modules != len(sys.modules):
            self._modules = len(sys.modules)
            self._table.update(copyreg.dispatch_table)
            with contextlib.suppress(KeyError, AttributeError):  # PyTorch is not imported, or not fully yet
                self._table[sys.modules["torch"].Tensor] = self._reduce or self._tensor
        try:
            if b"_main__" not in (pickled := self._with(self._quick, value)):
                return pickled
        except (pickle.PicklingError, AttributeError):
            pass
        by_value = _ByValuePickler(self._file, pickle.HIGHEST_PROTOCOL)
        by_value.dispatch_table = self._table
        return self._with(by_value, value)

    def _with(self, pickler: pickle.Pickler, value: object) -> bytes:
        try:
            pickler.dump(value)
            return self._file.getvalue()
        finally:
            pickler.clear_memo()
            self._file.seek(0)
            self._file.truncate()

    def _array(self, array: np.ndarray) -> Reduced:
        if array.dtype.hasobject or not array.nbytes:
            return cast(Reduced, np.asarray(array).__reduce__())
        if not array.flags.c_contiguous:
            # Channels-last batches stay so: the layout picks a model's kernels, and thereby its rounding.
            order = np.argsort([-stride for stride in array.strides], kind="stable")
            if (in_memory := array.transpose(order)).flags.c_contiguous:
                return np.transpose, (in_memory, np.argsort(order).tolist())
        return self.reduce_array(array)

    def reduce_array(self, array: np.ndarray) -> Reduced:
        return np.ndarray, (array.shape, short_dtype(array.dtype), bytearray(array.tobytes()))

    def _tensor(self, tensor: "torch.Tensor") -> Reduced:
        if not is_plain_tensor(tensor) or vars(tensor):
            return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return _tensor, (raw_view(tensor), tensor.dtype)


class _ByValuePickler(pickle.Pickler):
    """Also takes the classes and functions that the other side cannot import."""

    def reducer_override(self, value: object) -> Reduced:
        if isinstance(value, type) and not _importable(value):
            return _class, _class_reference(value)
        if type(value) is types.FunctionType and not _importable(value):
            return pickle.loads, (_by_value(value),)
        return NotImplemented


def short_dtype(dtype: np.dtype) -> str | np.dtype:
    return dtype.char if dtype.isbuiltin == 1 and dtype.kind in "biufc" else dtype


def _tensor(array: np.ndarray, dtype: "torch.dtype") -> "torch.Tensor":
    tensor = torch_module().from_numpy(array)
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def _read_only(items: dict[object, object]) -> object:
    return types.MappingProxyType(items)


def _by_name(module: str, name: str) -> object:
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def _importable(value: type | types.FunctionType) -> bool:
    if value.__module__ in ("__main__", "__mp_main__") and isinstance(value, type):
        return False  # the other side's main module may be a notebook's, or have this under its guard
    return value.__module__ == "builtins" or _by_name(value.__module__, value.__qualname__) is value


def _by_value(value: object) -> bytes:
    import cloudpickle

    return cloudpickle.dumps(value)


@functools.lru_cache(256)
def _class_reference(kind: type) -> tuple[int, str, str, bytes]:
    copy = b""
    with contextlib.suppress(Exception):
        copy = _by_value(kind)
    if len(copy) > _LARGEST_CLASS:
        copy = b""  # it drags data along, and goes with every batch; the other side must know it already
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


class PickledJob(Generic[T]):
    """Carries a job to a new process. A fork inherits it; otherwise it is pickled, and the worker opens it."""

    def __init__(self, content: T, pickled: bytes | None = None, *, near: bool = True) -> None:
        """`near` says that the process is on this machine, and so can share memory."""
        self._content, self._pickled, self._near = content, pickled, near

    def __reduce__(self) -> tuple[object, ...]:
        try:
            return PickledJob, (None, _pack(self._content, self._near))
        except Exception as error:
            try:  # what the main module defines may refer to globals that only importing it again can make
                return PickledJob, (None, pickle.dumps((self._content, {}), pickle.HIGHEST_PROTOCOL))
            except Exception:
                error.add_note("workers that are not forked need a dataset and functions that can be pickled")
                raise error from None

    def open(self) -> T:
        if self._pickled is not None:
            self._content, classes = pickle.loads(self._pickled)
            self._pickled = None
            _copies.update(classes)
        return self._content


def _pack(content: object, near: bool) -> bytes:
    from multiprocessing.reduction import ForkingPickler

    import cloudpickle

    classes: dict[int, type] = {}

    class JobPickler(cloudpickle.Pickler):
        def reducer_override(self, value: object) -> object:
            if isinstance(value, type) and not _importable(value):
                classes[id(value)] = value
            if type(value) is types.CodeType:  # cloudpickle would drop the file's name, and tracebacks their lines
                return marshal.loads, (marshal.dumps(value),)
            if near and _shared(value):
                return pickle.loads, (bytes(ForkingPickler.dumps(value)),)
            return super().reducer_override(value)

    class Later:  # pickled after the content, when all its classes have been seen
        def __reduce__(self) -> tuple[object, ...]:
            return dict, (dict(classes),)

    file = io.BytesIO()
    JobPickler(file, pickle.HIGHEST_PROTOCOL).dump((content, Later()))
    return file.getvalue()


def _shared(value: Batch) -> bool:
    """Whether the user made this to be shared between processes, which only multiprocessing's pickler can keep up."""
    if is_tensor(value):
        return is_plain_tensor(value) and value.is_shared()
    return type(value).__module__.startswith("multiprocessing.") and not isinstance(value, type)
