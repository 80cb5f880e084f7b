"""The warning for an image and its mask that are each given a random crop of their own."""

import itertools
import warnings

import numpy as np

from batchline._collate.tree import Key
from batchline._transforms.inputs import picture
from batchline._types import Sample


def warn_of_pairs(images: dict[Key, Sample]) -> None:
    """Two different images of one size probably lie on top of each other. Two copies of one are meant as views."""
    try:
        pictures = {key: picture(value) for key, value in images.items()}
    except (TypeError, ValueError):  # the transform says what is wrong
        return
    for (one, a), (other, b) in itertools.combinations(pictures.items(), 2):
        if a[1:] == b[1:] and not _equal(a.source, b.source):
            warnings.warn(
                f"the fields {one!r} and {other!r} each get their own random crop or flip, so they will not line up. "
                "For an image and its mask, write "
                f"transform=vision.Compose(steps, image={one!r}, masks=[{other!r}]): Compose(image=..., masks=...) "
                "gives both one geometry, and never blends a mask's classes",
                stacklevel=2,
            )
            return


def _equal(a: bytes | np.ndarray, b: bytes | np.ndarray) -> bool:
    return type(a) is type(b) and (a == b if isinstance(a, bytes) else np.array_equal(a, b))
