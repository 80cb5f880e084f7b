"""Whatever a sample holds as its image, in one of the two forms that the native code reads."""

import functools
import io
import os
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchline._collate.tree import is_tensor
from batchline._errors import FormatError
from batchline._formats.images import eight_bits
from batchline._formats.images import pillow as pillow
from batchline._native.image import Damaged, jpeg_size
from batchline._types import Sample

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

_LONGEST_SIDE = 2**24

# Pillow knows dozens more, some of which it hands to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")


class Picture(NamedTuple):
    source: bytes | NDArray[np.uint8]  # a JPEG that is still encoded, or height × width × 3
    height: int
    width: int


def picture(value: Sample) -> Picture:
    if isinstance(value, bytes | bytearray | memoryview):
        return _from_encoded(bytes(value))
    if isinstance(value, pillow().Image):
        return _from_array(_pixels_of(value))
    if is_tensor(value):
        return _from_tensor(value)
    if isinstance(value, np.ndarray):
        return _from_array(value)
    advice = ""
    if isinstance(value, tuple | list):
        advice = "; to transform one field of a sample, write transform=(crop, None)"
    elif isinstance(value, dict):
        advice = "; to transform one field of a sample, write transform={field: crop}"
    elif isinstance(value, str | os.PathLike):
        advice = "; read the file first"
    raise TypeError(
        f"expected encoded bytes, a Pillow image, or a uint8 array or tensor, not {type(value).__name__}{advice}"
    )


def damaged_jpeg(error: Damaged) -> FormatError:
    return FormatError(f"the JPEG is damaged: {error}")


def _from_encoded(data: bytes) -> Picture:
    try:
        size = jpeg_size(data)
    except Damaged as error:
        raise damaged_jpeg(error) from None
    if size is None:
        return _from_array(_decode(data))
    _check_size(*size)
    return Picture(data, *size)


def _from_tensor(tensor: "torch.Tensor") -> Picture:
    if str(tensor.dtype) != "torch.uint8":
        raise TypeError(f"an image tensor must be uint8, not {tensor.dtype}; crop before converting it")
    array = tensor.numpy(force=True)
    if array.ndim == 3 and 1 <= len(array) <= 4:
        return _from_array(array.transpose(1, 2, 0))
    if array.ndim in (1, 2):
        return _from_array(array)
    raise ValueError(f"an image tensor must be channels × height × width with 1 to 4 channels, not {array.shape}")


def _from_array(array: np.ndarray) -> Picture:
    if array.dtype != np.uint8:
        raise TypeError(f"an image array must be uint8, not {array.dtype}; crop before converting it")
    if array.ndim == 1:  # a file's bytes, as np.fromfile and torchvision's read_file give them
        return _from_encoded(array.tobytes())
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.size:
        raise ValueError(f"an image array must be height × width, with no or 1 to 4 channels last, not {array.shape}")
    height, width, channels = pixels.shape
    _check_sides(height, width)
    rgb = pixels[..., :3] if channels >= 3 else np.broadcast_to(pixels[..., :1], (height, width, 3))
    return Picture(rgb, height, width)


def _check_size(height: int, width: int) -> None:
    most = pillow().MAX_IMAGE_PIXELS
    if most is not None and height * width > 2 * most:
        raise _too_large(f"is {width} × {height} pixels")
    _check_sides(height, width)


def _check_sides(height: int, width: int) -> None:
    if max(height, width) > _LONGEST_SIDE:
        raise FormatError(f"the image is {width} × {height} pixels, and the limit for a side is {_LONGEST_SIDE:,}")


def _too_large(finding: str) -> FormatError:
    limit = 2 * pillow().MAX_IMAGE_PIXELS
    return FormatError(f"the image {finding}; the limit is {limit:,} pixels, twice PIL.Image.MAX_IMAGE_PIXELS")


@functools.cache
def _readable_formats() -> tuple[str, ...]:
    pillow().init()
    return tuple(name for name in _FORMATS if name in pillow().OPEN)


def _decode(data: bytes) -> NDArray[np.uint8]:
    if not data:
        raise FormatError("the image file is empty")
    kind = "image"
    try:
        image = pillow().open(io.BytesIO(data), formats=_readable_formats())
        kind = image.format
        _check_size(image.height, image.width)
        if kind == "PNG":  # decoding alone does not look at the checksums
            image.verify()
            image = pillow().open(io.BytesIO(data), formats=("PNG",))
        image.load()
    except (FormatError, MemoryError):
        raise
    except pillow().DecompressionBombError as error:
        raise _too_large("is too large") from error
    except pillow().UnidentifiedImageError:
        raise FormatError(
            f"expected an image ({', '.join(_readable_formats())}), but found {len(data):,} bytes that start with "
            f"{data[:16]!r}: another kind of file, or a damaged one"
        ) from None
    except Exception as error:  # Pillow's readers raise a dozen types
        raise FormatError(f"the {kind} cannot be decoded: {error}") from error
    return _pixels_of(image)


def _pixels_of(image: "Image") -> NDArray[np.uint8]:
    image = eight_bits(image)
    if image.mode in ("RGB", "RGBA", "L", "LA"):
        return np.asarray(image)
    # Pillow warns if a palette with transparency goes straight to RGB.
    return np.asarray(image.convert("RGBA" if image.mode in ("P", "PA", "RGBa") else "RGB"))
