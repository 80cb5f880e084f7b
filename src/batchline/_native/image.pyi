from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

# (start, length, resized, offset), as `_transforms.geometry.Axis` describes.
_Axis: TypeAlias = tuple[int, int, int, int]
# A JPEG that `jpeg_size` takes or an RGB array of any strides; the vertical axis; the horizontal; whether to mirror.
_Job: TypeAlias = tuple[bytes | NDArray[np.uint8], _Axis, _Axis, bool]

class Damaged(ValueError):
    """A JPEG breaks the format."""

def jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Height and width; `None` unless `data` is a JPEG of a kind that `render` decodes."""

def render(
    jobs: Sequence[_Job],
    out: NDArray[np.uint8],
    *,
    bicubic: bool = False,
    channels_first: bool = False,
    portable: bool = False,
    timed: bool = False,
) -> list[float]:
    """Decode, crop, resize and mirror each job into its row of `out`, with the GIL released.

    `portable` does without AVX2 and Neon. With `timed`, the result is the seconds spent on headers and tables, entropy
    decoding, the inverse DCT, colour, and resizing.
    """
