"""The global generators of `random`, NumPy and PyTorch."""

import ctypes
import functools
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from batchline._native.core import mix

# All three are Mersenne twisters, so one seed would give them the same numbers.
_PYTHON, _NUMPY, _TORCH = 3, 4, 5

GlobalState = tuple[Any, Any, Any]


def default_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def seed_globals(key: int) -> None:
    """Seed all three from one key. PyTorch is seeded only if it has been imported, and only on the CPU."""
    random.seed(mix(key, _PYTHON))
    np.random.seed(divmod(mix(key, _NUMPY), 2**32))
    if (generator := default_generator()) is not None:
        generator.manual_seed(mix(key, _TORCH))


def get_globals() -> GlobalState:
    generator = default_generator()
    return random.getstate(), _numpy_state(), None if generator is None else generator.get_state()


def _numpy_state() -> Any:
    """As `numpy.random.get_state()`, which with `set_state` takes longer than loading a small batch."""
    words = _twister_words(np.random.get_bit_generator())
    if words is None:
        return np.random.get_state(legacy=False)
    *key, position = words.tolist()
    # Normal values are made in pairs. If one was waiting, drawing it leaves the twister where it is.
    waiting = np.random.standard_normal()
    state: Any = ("MT19937", key, position, int(words[-1] == position), waiting)
    np.random.set_state(state)
    return state


@functools.lru_cache(1)
def _twister_words(bits: Any) -> Any:
    """A view of the twister's 624 words and its position, if they lie where they should."""
    if type(bits) is not np.random.MT19937:
        return None
    words = np.frombuffer((ctypes.c_uint32 * 625).from_address(bits.ctypes.state_address), np.uint32)
    state = bits.state["state"]
    return words if words.tolist() == [*state["key"].tolist(), state["pos"]] else None


def set_globals(state: GlobalState) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    if state[2] is not None:
        default_generator().set_state(state[2])


@contextmanager
def kept_globals() -> Iterator[None]:
    """Leave the global generators as they were found."""
    state = get_globals()
    try:
        yield
    finally:
        set_globals(state)
