"""The global generators of `random`, NumPy and PyTorch."""

import ctypes
import functools
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from batchline._native.core import mix, mix_each

# All three are Mersenne twisters, so one seed would give them the same numbers.
_PYTHON, _NUMPY, _TORCH = 3, 4, 5
_TWISTER_PAIRS = np.arange(312)

GlobalState = tuple[Any, Any, Any]


def default_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def seed_globals(key: int) -> None:
    """Seed all three from one key. PyTorch is seeded only if it has been imported, and only on the CPU."""
    random.seed(mix(key, _PYTHON))
    _seed_numpy(mix(key, _NUMPY))
    if (generator := default_generator()) is not None:
        generator.manual_seed(mix(key, _TORCH))


def _seed_numpy(key: int) -> None:
    """From all 64 bits, which `numpy.random.seed` takes several times as long to do."""
    bits = np.random.mtrand.get_bit_generator()
    state = mix_each(key, _TWISTER_PAIRS).view(np.uint32)
    if (words := _twister_words(bits)) is not None:
        words[:-1], words[-1] = state, len(state)
        np.random.mtrand.set_bit_generator(bits)  # forgets a waiting normal value
    elif type(bits) is np.random.MT19937:
        np.random.set_state(("MT19937", state, len(state), 0, 0.0))
    else:
        np.random.seed(key)


def get_globals() -> GlobalState:
    generator = default_generator()
    return random.getstate(), _numpy_state(), None if generator is None else generator.get_state()


def _numpy_state() -> Any:
    """As `numpy.random.get_state()`, which with `set_state` takes longer than loading a small batch."""
    words = _twister_words(np.random.mtrand.get_bit_generator())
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
    words = np.ctypeslib.as_array((ctypes.c_uint32 * 625).from_address(bits.ctypes.state_address))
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
