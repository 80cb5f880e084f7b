"""The global generators of `random`, NumPy and PyTorch."""

import ctypes
import functools
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from batchline._native.core import mix, mix_each

if TYPE_CHECKING:
    import torch

# All three are Mersenne twisters, so one seed would give them the same numbers.
_PYTHON, _NUMPY, _TORCH = 3, 4, 5
_TWISTER_PAIRS = np.arange(312)

_PYTHON_GENERATOR = vars(random)["_inst"]

_PythonState: TypeAlias = tuple[int, tuple[int, ...], float | None]
GlobalState: TypeAlias = tuple[_PythonState | None, Mapping[str, object] | None, "torch.Tensor | None"]
Restore = Callable[[], None]


def default_generator() -> "torch.Generator | None":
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
    """In the forms that the three libraries define, for a state that is to be saved."""
    generator = default_generator()
    return random.getstate(), np.random.get_state(legacy=False), None if generator is None else generator.get_state()


def mark_globals() -> Restore:
    """A function that puts all three back as they are now.

    The libraries' own methods make a Python integer of each word, which takes longer than loading a small batch. So
    the twisters' memory is copied, wherever it is found to lie as expected.
    """
    python, numpy, generator = _mark_python(), _mark_numpy(), default_generator()
    pytorch = None if generator is None else generator.get_state()

    def restore() -> None:
        python()
        numpy()
        if generator is not None:
            generator.set_state(pytorch)

    return restore


def _mark_python() -> Restore:
    if (memory := _python_memory()) is None:
        return functools.partial(random.setstate, random.getstate())
    kept, waiting = bytes(memory), _PYTHON_GENERATOR.gauss_next

    def restore() -> None:
        memory[:], _PYTHON_GENERATOR.gauss_next = kept, waiting

    return restore


@functools.cache
def _python_memory() -> memoryview | None:
    """The position and 624 words of `random`'s twister, if they lie where they should."""
    if sys.implementation.name != "cpython" or random.Random.__basicsize__ < object.__basicsize__ + 4 * 625:
        return None
    cells = (ctypes.c_uint32 * 625).from_address(id(_PYTHON_GENERATOR) + object.__basicsize__)
    *words, position = random.getstate()[1]
    return memoryview(cells).cast("B") if list(cells) == [position, *words] else None


def _mark_numpy() -> Restore:
    bits = np.random.mtrand.get_bit_generator()
    if (words := _twister_words(bits)) is None:
        return functools.partial(np.random.set_state, np.random.get_state(legacy=False))
    kept = words.copy()
    # Normal values are made in pairs. If one was waiting, drawing it leaves the twister where it is.
    waiting = np.random.standard_normal()
    state = ("MT19937", kept[:-1].tolist(), int(kept[-1]), 1, waiting) if words[-1] == kept[-1] else None

    def restore() -> None:
        words[:] = kept
        np.random.mtrand.set_bit_generator(bits)  # forgets a waiting normal value
        if state is not None:
            np.random.set_state(state)

    restore()
    return restore


@functools.lru_cache(1)
def _twister_words(bits: "np.random.BitGenerator") -> np.ndarray | None:
    """A view of the twister's 624 words and its position, if they lie where they should."""
    if type(bits) is not np.random.MT19937:
        return None
    words = np.ctypeslib.as_array((ctypes.c_uint32 * 625).from_address(bits.ctypes.state_address))
    state = bits.state["state"]
    return words if words.tolist() == [*state["key"].tolist(), state["pos"]] else None


@contextmanager
def kept_globals() -> Iterator[None]:
    """Leave the global generators as they were found."""
    restore = mark_globals()
    try:
        yield
    finally:
        restore()
