"""Gives a thread its own copy of a function, with the variables that it uses, as a fork gives one to a process.

That is possible where the function's code shows everything that it can reach. So this file lists what is allowed, and
whatever it does not know counts as shared.
"""

import builtins
import dis
import functools
import json
import math
import re
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import TypeVar, cast

import numpy as np

from batchline._context.running import epoch, rng, worker_info
from batchline._context.user_code import runs_user_code
from batchline._types import Sample

T = TypeVar("T")

# What each thread may have to copy. Forked processes share more than this for nothing.
_MOST_BYTES, _BYTES_AN_OBJECT = 16 << 20, 128
_BUILTINS = """abs all any bool bytearray bytes dict divmod enumerate filter float frozenset int isinstance iter len
    list map max min next ord chr pow print range repr reversed round set slice sorted str sum tuple zip"""
_CONSTANTS = (type(None), type(...), bool, int, float, complex, str, bytes, range, re.Pattern)
_REFUSED_OPERATIONS = ("IMPORT_NAME", "LOAD_BUILD_CLASS", "STORE_ATTR", "DELETE_ATTR")


class SharedState(Exception):
    """A function reaches something that threads would share, or that may draw from a global generator."""


def isolated(value: T) -> T:
    """A copy of a function, or of containers of functions, that shares no state with it. Raises `SharedState`."""
    try:
        return cast(T, _Copier().copy(value))
    except RecursionError:
        raise SharedState("its variables are nested too deeply") from None


@functools.cache
def _stateless_functions() -> dict[int, object]:
    """By their ids. None of them keeps anything between calls, or draws from a global generator."""
    found = [rng, epoch, worker_info, json.loads, json.dumps, *(vars(builtins)[name] for name in _BUILTINS.split())]
    for module in (np, np.linalg, np.fft, math, re):
        found += [value for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
    return {id(function): function for function in [*found, np.s_, np.r_, np.c_, np.mgrid, np.ogrid]}


@functools.cache
def _known_attributes() -> frozenset[str]:
    kinds = (np.ndarray, np.dtype, np.ufunc, np.random.Generator, dict, list, set, str, bytes, int, float, range)
    names = {name for kind in (*kinds, re.Pattern, re.Match) for name in dir(kind) if not name.startswith("_")}
    # A sample may be a tensor, whose method of that name draws from PyTorch's generator.
    return frozenset(names - {"multinomial"})


class _Copier:
    """Invariant: what two functions share, such as a module's variables, their copies share too."""

    def __init__(self) -> None:
        self._copies: dict[int, Sample] = {}
        self._buffers: set[int] = set()
        self._bytes = 0

    def copy(self, value: Sample) -> Sample:
        kind = type(value)
        self._count(_BYTES_AN_OBJECT)
        if kind in _CONSTANTS or isinstance(value, np.number | np.bool_ | np.dtype):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if kind is np.ndarray:
            return self._copies.setdefault(id(value), self._array(value))
        if kind in (list, tuple, set, frozenset):
            return self._copies.setdefault(id(value), kind(map(self.copy, value)))
        if kind is dict:
            return self._copies.setdefault(id(value), {self.copy(k): self.copy(v) for k, v in value.items()})
        if kind is slice:
            return slice(self.copy(value.start), self.copy(value.stop), self.copy(value.step))
        if kind is functools.partial:
            return functools.partial(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if id(value) in _stateless_functions() or (callable(value) and not runs_user_code(value)):
            return value
        if isinstance(value, type) and issubclass(value, Exception) and _is_library_error(value):
            return value
        if kind is FunctionType:
            return self._function(value)
        raise SharedState(f"it uses a {kind.__name__}")

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > _MOST_BYTES:
            raise SharedState("its variables are too large to copy")

    def _array(self, array: np.ndarray) -> np.ndarray:
        owner = array if array.base is None else array.base
        # Copies would not see what is written through another view, or by another process.
        if type(owner) is not np.ndarray or not owner.flags.owndata or id(owner) in self._buffers:
            raise SharedState("it uses an array that shares its memory")
        if array.dtype.hasobject:
            raise SharedState("it uses an array of objects")
        self._buffers.add(id(owner))
        self._count(array.nbytes)
        own = array.copy("K")
        own.flags.writeable = array.flags.writeable
        return own

    def _function(self, function: FunctionType) -> FunctionType:
        code, cells = function.__code__, function.__closure__ or ()
        module = function.__globals__
        variables = self._copies.setdefault(id(module), {"__name__": module.get("__name__"), "__builtins__": builtins})
        own_cells = tuple(self._copies.setdefault(id(cell), CellType()) for cell in cells)
        own = self._copies[id(function)] = FunctionType(code, variables, function.__name__, closure=own_cells)
        own.__defaults__, own.__kwdefaults__ = self.copy(function.__defaults__), self.copy(function.__kwdefaults__)
        try:
            enclosed = dict(zip(code.co_freevars, (cell.cell_contents for cell in cells), strict=True))
        except ValueError:
            raise SharedState("it uses a variable that has no value yet") from None
        for name, value in self._globals_used(code, module, enclosed):
            variables[name] = self._variable(value)
        for cell, value in zip(own_cells, enclosed.values(), strict=True):
            cell.cell_contents = self._variable(value)
        return own

    def _variable(self, value: object) -> object:
        """A module stays itself: each name that the code takes from it has been checked."""
        return value if isinstance(value, ModuleType) else self.copy(value)

    def _globals_used(
        self, code: CodeType, module: Mapping[str, object], enclosed: Mapping[str, object]
    ) -> Iterator[tuple[str, object]]:
        """Checks the code on the way, and that of the functions which it defines."""
        loaded: object = None  # the module that the operation before has loaded, if any
        for step in dis.get_instructions(code):
            operation, name = step.opname, step.argval
            takes_attribute = operation in ("LOAD_ATTR", "LOAD_METHOD")
            if operation == "EXTENDED_ARG":
                continue
            if isinstance(loaded, ModuleType):
                loaded = self._member(loaded, name if takes_attribute else "")
            elif operation in _REFUSED_OPERATIONS or (takes_attribute and name not in _known_attributes()):
                raise SharedState(f"it uses {name or 'a class of its own'}")
            elif operation == "LOAD_GLOBAL":
                loaded = module.get(name, vars(builtins).get(name, NotImplemented))
                yield name, loaded
            elif operation == "LOAD_DEREF":
                loaded = enclosed.get(name)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                visible = {name: enclosed[name] for name in inner.co_freevars if name in enclosed}
                yield from self._globals_used(inner, module, visible)

    def _member(self, module: ModuleType, name: str) -> object:
        """A module is not copied, so only its libraries' constants and stateless functions may be taken from it."""
        if module.__name__.partition(".")[0] not in ("numpy", "math", "json", "re", "batchline"):
            raise SharedState(f"it uses the module {module.__name__}")
        member = getattr(module, name, NotImplemented)
        if self._variable(member) is not member:
            raise SharedState(f"it uses {module.__name__}.{name}")
        return member


def _is_library_error(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("builtins", "batchline")
