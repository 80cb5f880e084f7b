"""Changes of type and scale. On an image of bytes, any run of them is one table of 256 values a channel."""

import functools
from typing import NamedTuple, TypeAlias

import numpy as np


class Cast(NamedTuple):
    """To another type. With `scale`, bytes' 0 … 255 correspond to floats' 0 … 1."""

    dtype: str
    scale: bool

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        floats = pixels.dtype.kind == "f"
        if not self.scale or pixels.dtype == self.dtype or (floats and np.dtype(self.dtype).kind == "f"):
            return pixels.astype(self.dtype, copy=False)
        if floats:
            return (pixels.astype(np.float64).clip(0, 1) * 255.999).astype(np.uint8)
        if pixels.dtype != np.uint8:
            raise TypeError(f"only uint8 and floats can be scaled, and this image is {pixels.dtype}")
        exact = np.promote_types(self.dtype, np.float32)
        return (pixels.astype(exact) * exact.type(1 / 255)).astype(self.dtype, copy=False)


class Standardise(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.dtype.kind != "f":
            cure = "put ToDtype(torch.float32, scale=True) or ToDtype(np.float32, scale=True) before it"
            raise TypeError(f"Normalize needs floats, and this image is {pixels.dtype}: {cure}")
        return (pixels - np.array(self.mean, pixels.dtype)) / np.array(self.std, pixels.dtype)


# Each takes and gives an array with its channels last.
Conversion: TypeAlias = Cast | Standardise


class Lookup(NamedTuple):
    table: np.ndarray | None  # as the native code takes it; `None` where that would change nothing
    dtype: np.dtype
    channels: int
    unit: float | None  # the levels in one unit of the result, if it is no more than the levels scaled


@functools.lru_cache(256)
def lookup(conversions: tuple[Conversion, ...], channels: int) -> Lookup:
    values = levels = np.arange(256, dtype=np.uint8).repeat(channels).reshape(256, channels)
    for conversion in conversions:
        values = conversion(values)
    unit = next((unit for unit in (1, 255) if np.allclose(values, levels / unit, atol=0.25 / unit)), None)
    unchanged = unit == 1 and values.dtype == np.uint8 and values.shape == levels.shape
    match conversions:  # the usual ones are quicker to compute than to look up
        case [Cast("float32", True)]:
            table = np.array([(1 / 255, 0, 1)] * channels, np.float32)
        case [Cast("float32", True), Standardise(mean, std)]:
            table = np.stack(np.broadcast_arrays([1 / 255] * channels, mean, std), 1).astype(np.float32)
        case _:
            table = np.ascontiguousarray(values.T)
    return Lookup(None if unchanged else table, values.dtype, values.shape[1], unit)
