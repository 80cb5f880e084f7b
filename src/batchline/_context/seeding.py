"""The global generators of `random`, NumPy and PyTorch."""

import ctypes
import functools
import math
import random
import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from batchline._native.core import SavedTwisters, Twisters, mix, mix_each

if TYPE_CHECKING:
    import torch

# All three are Mersenne twisters, so one seed would give them the same numbers.
_PYTHON, _NUMPY, _TORCH = 3, 4, 5

_PythonState: TypeAlias = tuple[int, tuple[int, ...], float | None]
GlobalState: TypeAlias = tuple[_PythonState | None, Mapping[str, object] | None, "torch.Tensor | None"]
Restore = Callable[[], None]


def default_generator() -> "torch.Generator | None":
    return getattr(sys.modules.get("torch"), "default_generator", None)


def seed_globals(key: int) -> None:
    """Seed all three from one key. PyTorch is seeded only if it has been imported, and only on the CPU."""
    bits, generator = np.random.mtrand.get_bit_generator(), default_generator()
    if (twisters := _twisters(bits)) is not None:
        twisters.seed(key, generator)
        return
    random.seed(mix(key, _PYTHON))
    if type(bits) is np.random.MT19937:  # from all 64 bits, which `numpy.random.seed` does not take
        np.random.set_state(("MT19937", mix_each(mix(key, _NUMPY), np.arange(312)).view(np.uint32), 624, 0, 0.0))
    else:
        np.random.seed(mix(key, _NUMPY))
    if generator is not None:
        generator.manual_seed(mix(key, _TORCH))


def get_globals() -> GlobalState:
    """In the forms that the three libraries define, for a state that is to be saved."""
    generator = default_generator()
    return random.getstate(), np.random.get_state(legacy=False), None if generator is None else generator.get_state()


def mark_globals() -> Restore:
    """A function that puts all three back as they are now."""
    generator = default_generator()
    if (twisters := _twisters(np.random.mtrand.get_bit_generator())) is not None:
        return SavedTwisters(twisters, generator)
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    pytorch = None if generator is None else generator.get_state()

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        if generator is not None:
            generator.set_state(pytorch)

    return restore


@functools.lru_cache(1)
def _twisters(bits: "np.random.BitGenerator") -> Twisters | None:
    """Direct access to the states of `random` and NumPy, if those are found to lie in memory as expected."""
    if type(bits) is not np.random.MT19937 or sys.implementation.name != "cpython":
        return None
    python, legacy = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]
    *words, position = python.getstate()[1]
    python_at = _memory(python).find(struct.pack("625I", position, *words))
    state = bits.state["state"]
    numpy_fits = ctypes.string_at(bits.ctypes.state_address, 2500) == struct.pack("625I", *state["key"], state["pos"])
    # Normal values are made in pairs. Another generator shows where the second one waits.
    (other := np.random.RandomState(0)).set_state(("MT19937", state["key"], 0, 1, math.pi))
    normal_at = _memory(other).find(struct.pack("id", 1, math.pi))
    if not numpy_fits or min(python_at, normal_at) < 0:
        return None
    addresses = id(python) + python_at, bits.ctypes.state_address, id(legacy) + normal_at
    return Twisters(python, super(random.Random, python).seed, (bits, legacy), *addresses)


def _memory(value: object) -> bytes:
    return ctypes.string_at(id(value), type(value).__basicsize__)


@contextmanager
def kept_globals() -> Iterator[None]:
    """Leave the global generators as they were found."""
    restore = mark_globals()
    try:
        yield
    finally:
        restore()
