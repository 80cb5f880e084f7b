from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

# An operation is a tuple of its code and its arguments. An interpolation is 0 to 3 for bilinear, bicubic, nearest and
# nearest-exact; a fill is a byte for each channel.
RESAMPLE: int  # interpolation, then a `_transforms.geometry.Axis` for y and one for x, unpacked
PAD: int  # border (0 to 3 for constant, edge, reflect and symmetric), top, left, height, width, fill
WARP: int  # interpolation, the six numbers that take an output's (x, y) to the input's, fill
BLUR: int  # the kernel's width and height, sigma
SHARPEN: int  # factor
SATURATE: int  # factor
HUE: int  # turns
BRIGHTNESS: int  # factor
CONTRAST: int  # factor
POSTERIZE: int  # bits
SOLARIZE: int  # threshold
AUTOCONTRAST: int
EQUALIZE: int

_Op: TypeAlias = tuple[float | bytes, ...]
# A JPEG that `jpeg_size` takes, or pixels; operations, of which the first resamples; a table of channels × 256 output
# values, unless the output is bytes; and the output. Arrays are height × width × channels, with any strides. For
# `float32`, a channel's row in the table may instead be three numbers, for (level * scale - mean) / deviation.
_Job: TypeAlias = tuple[bytes | NDArray[np.uint8], list[_Op], np.ndarray | None, np.ndarray]

class Damaged(ValueError):
    """A JPEG breaks the format."""

def jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Height and width; `None` unless `data` is a JPEG of a kind that `render` decodes."""

def render(jobs: Sequence[_Job], *, portable: bool = False, timed: bool = False) -> list[float]:
    """Run each job, with the GIL released. Jobs in a row that have the same `bytes` object share its decoding.

    `portable` does without AVX2 and the Neon intrinsics. With `timed`, the result is the seconds spent on headers and
    tables, entropy decoding, the inverse DCT, the JPEG's colour, resizing, padding and warping, blur and sharpness,
    changes of colour, and storing.
    """

def mix_rows(rows: np.ndarray, share: float, out: np.ndarray) -> None:
    """Each row of `out` is `share` of its own row and the rest of the one before. For `float32` and `uint8`."""

def unfilter(data: bytes, out: NDArray[np.uint8]) -> bool:
    """Undo the filters of a PNG with at most a byte a pixel. False unless `data` is the filtered rows of `out`."""
