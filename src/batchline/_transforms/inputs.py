"""Whatever a sample holds as an image or a mask, in the forms that the native code reads."""

import contextlib
import functools
import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from batchline._collate.tensors import raw_view
from batchline._collate.tree import is_tensor
from batchline._context.user_code import is_a
from batchline._errors import FormatError
from batchline._formats.images import eight_bits
from batchline._formats.images import pillow as pillow
from batchline._formats.png_mask import read_mask
from batchline._native import image as native
from batchline._transforms.geometry import whole
from batchline._types import Sample

if TYPE_CHECKING:
    from PIL.Image import Image

_LONGEST_SIDE = 2**24

# Pillow knows dozens more, some of which it hands to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")

_ORIENTATION = 0x0112
# For each EXIF orientation: whether to swap the axes, and then the step along the rows and along the columns.
_TURNS = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}


class Picture(NamedTuple):
    source: bytes | np.ndarray  # a JPEG that is still encoded, or height × width × 1 or 3
    height: int
    width: int


def picture(value: Sample, exif: bool = False) -> Picture:
    """A file's image is RGB. Pixels that are given keep their type, and stay grey if they are."""
    if type(value) is np.ndarray and value.ndim > 1:
        return _from_array(value)
    if (data := value if type(value) is bytes else file_bytes(value)) is not None:
        return _from_file(data, exif)
    if isinstance(value, pillow().Image):
        return _from_array(_upright(_pixels_of(value), value) if exif else _pixels_of(value))
    if is_tensor(value):
        if is_a(value, "torchvision.tv_tensors", "Mask"):
            raise TypeError("a Mask would be blended like an image: name its field in Compose(image=..., masks=...)")
        if value.ndim == 2 or (value.ndim == 3 and 1 <= len(value) <= 4):
            array = raw_view(value.float() if str(value.dtype) == "torch.bfloat16" else value)
            return _from_array(array if array.ndim == 2 else array.transpose(1, 2, 0))
        shape = tuple(value.shape)
        raise ValueError(f"an image tensor must be channels × height × width with 1 to 4 channels, not {shape}")
    if isinstance(value, np.ndarray):
        return _from_array(value)
    advice = ""
    whole_sample = "; for an image with masks or boxes, vision.Compose(steps, image=..., masks=...)"
    if isinstance(value, tuple | list):
        advice = f"; to transform one field of a sample, write transform=(crop, None){whole_sample}"
    elif isinstance(value, dict):
        advice = f"; to transform one field of a sample, write transform={{field: crop}}{whole_sample}"
    elif isinstance(value, str | os.PathLike):
        advice = "; read the file first"
    raise TypeError(
        f"expected encoded bytes, a Pillow image, or a uint8 array or tensor, not {type(value).__name__}{advice}"
    )


def mask_values(value: Sample, size: tuple[int, int], exif: bool) -> np.ndarray:
    """A mask's own numbers: a palette's indices and not its colours, and 16 bits as they are."""
    if (data := file_bytes(value)) is not None:
        # Only these chunks of a PNG can give an orientation.
        turned = exif and any(word in data for word in (b"eXIf", b"tEXt", b"zTXt", b"iTXt"))
        if not turned and (values := read_mask(data, size)) is not None:
            return values
        value = _decode(data)
    if isinstance(value, pillow().Image):
        values = np.asarray(value)
        values = values.astype(np.uint8) if value.mode == "1" else values
        return _upright(values, value) if exif else values
    if not (isinstance(value, np.ndarray) or is_tensor(value)):
        raise TypeError(f"a mask must be encoded bytes, a Pillow image, an array or a tensor, not {value!r:.80}")
    return value.numpy(force=True) if is_tensor(value) else value


def is_picture(value: Sample) -> bool:
    """Whether a value has the form of one image."""
    if isinstance(value, np.ndarray) or is_tensor(value):
        return value.ndim in (2, 3) or _is_file_array(value)
    return isinstance(value, bytes | bytearray | memoryview | pillow().Image) or _is_cell(value)


def file_bytes(value: Sample) -> bytes | None:
    """The file, if the value is one in any form."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, np.ndarray) or is_tensor(value):
        return np.asarray(value).tobytes() if _is_file_array(value) else None
    if not _is_cell(value):
        return None
    if value["bytes"] is None and value["path"] is None:
        raise FormatError("the image cell is empty: its bytes and its path are both null")
    return Path(value["path"]).read_bytes() if value["bytes"] is None else bytes(value["bytes"])


def _is_file_array(value: Sample) -> bool:
    """As `np.fromfile` and torchvision's `read_file` give one."""
    return value.ndim == 1 and str(value.dtype) in ("uint8", "torch.uint8")


def _is_cell(value: Sample) -> bool:
    """A cell of a Hugging Face `Image` column."""
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}


def damaged_jpeg(error: native.Damaged) -> FormatError:
    return FormatError(f"the JPEG is damaged: {error}")


def check_size(height: int, width: int) -> None:
    most = pillow().MAX_IMAGE_PIXELS
    if most is not None and height * width > 2 * most:
        raise _too_large(f"is {width} × {height} pixels")
    _check_sides(height, width)


def _from_file(data: bytes, exif: bool) -> Picture:
    try:
        if (size := native.jpeg_size(data)) is None:
            image = _decode(data)
            pixels = _from_array(_upright(_pixels_of(image), image) if exif else _pixels_of(image)).source
            assert isinstance(pixels, np.ndarray)
            return _from_array(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
        check_size(*size)
        if exif:
            with _opened(data) as image:
                turned = image.getexif().get(_ORIENTATION) in _TURNS
            if turned:
                pixels = np.empty((*size, 3), np.uint8)
                native.render([(data, [(native.RESAMPLE, 0, *whole(size[0]), *whole(size[1]))], None, pixels)])
                return _from_array(_upright(pixels, image))
    except native.Damaged as error:
        raise damaged_jpeg(error) from None
    return Picture(data, *size)


def _upright(pixels: np.ndarray, image: "Image") -> np.ndarray:
    swap, rows, columns = _TURNS.get(image.getexif().get(_ORIENTATION, 1), (0, 1, 1))
    return (pixels.swapaxes(0, 1) if swap else pixels)[::rows, ::columns]


def _from_array(array: np.ndarray) -> Picture:
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.size:
        raise ValueError(f"an image array must be height × width, with no or 1 to 4 channels last, not {array.shape}")
    height, width, channels = pixels.shape
    _check_sides(height, width)
    return Picture(pixels if channels % 2 else pixels[..., :-1], height, width)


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


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    """The file in Pillow, whose errors in the block become `FormatError`."""
    if not data:
        raise FormatError("the image file is empty")
    kind = "image"
    try:
        image = pillow().open(io.BytesIO(data), formats=_readable_formats())
        kind = image.format
        check_size(image.height, image.width)
        yield image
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


def _decode(data: bytes) -> "Image":
    with _opened(data) as image:
        if image.format == "PNG":  # decoding alone does not look at the checksums
            image.verify()
            image = pillow().open(io.BytesIO(data), formats=("PNG",))
        image.load()
    return image


def _pixels_of(image: "Image") -> np.ndarray:
    image = eight_bits(image)
    if image.mode in ("RGB", "RGBA", "L", "LA"):
        return np.asarray(image)
    # Pillow warns if a palette with transparency goes straight to RGB.
    return np.asarray(image.convert({"P": "RGBA", "PA": "RGBA", "RGBa": "RGBA", "1": "L"}.get(image.mode, "RGB")))
