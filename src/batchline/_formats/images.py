"""Image fields, under WebDataset's image specs, and the one rule for images of more than 8 bits."""

import functools
import io
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from batchline._errors import FormatError, require
from batchline._types import Sample

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow's, as webdataset lists them.
_EXTENSIONS = """
    apng blp bmp bufr bw cur dcx dds dib emf eps fit fits flc fli ftc ftu gbr gif grib h5 hdf icb icns ico iim im j2c
    j2k jfif jp2 jpc jpe jpeg jpf jpg jpx mpeg mpg msp pbm pcd pcx pgm png pnm ppm ps psd pxr ras rgb rgba sgi tga tif
    tiff vda vst webp wmf xbm xpm
"""
EXTENSIONS = frozenset(_EXTENSIONS.split())

# The kind of result, Pillow's mode, and whether the values stay `uint8`.
SPECS = {
    f"{kind}{mode}{'8' * whole}": (kind, mode.upper(), whole)
    for kind in ("", "torch", "pil")
    for mode in ("l", "rgb", "rgba")
    for whole in ((False,) if kind == "pil" else (True, False))
}
SPECS |= {"torch": SPECS["torchrgb"], "pil": SPECS["pilrgb"]}

_TIFF_BITS, _TIFF_PHOTOMETRIC = 258, 262
# The formats to which Pillow writes grey of 16 bits, and of floats.
_HOLD_16_BITS, _HOLD_FLOATS = ("PNG", "TIFF", "PPM", "JPEG2000", "IM"), ("TIFF", "IM")


@functools.cache
def pillow() -> ModuleType:
    return require("PIL.Image", "vision")


def check_spec(spec: str) -> str:
    if spec not in SPECS:
        raise ValueError(f"an image spec must be one of {', '.join(SPECS)}, not {spec!r}")
    pillow()
    if SPECS[spec][0] == "torch":
        require("torch", "torch")
    return spec


def eight_bits(image: "Image") -> "Image":
    """The image with 8 bits a channel. Pillow's own conversion clips deep grey at 255, leaving most of it white."""
    if not _is_deep(image):
        return image
    if image.mode == "F":
        return pillow().fromarray(_quantised(np.asarray(image), FormatError))
    levels, bits = _levels(image)
    return pillow().fromarray((levels >> (bits - 8)).astype(np.uint8))


def _is_deep(image: "Image") -> bool:
    return image.mode == "F" or image.mode.startswith("I")  # Pillow itself reduces colour to 8 bits


def _levels(image: "Image") -> tuple[np.ndarray, int]:
    """The values of an image of deep integers, where 0 is black, and the number of bits that they span."""
    levels = np.asarray(image)
    # Pillow stretches the other formats' depths to 16 bits. It has those of PGM and PNG in its 32-bit mode, so a copy
    # of such an image is in that mode too, with no format.
    copy_of_16_bits = image.format is None and levels.min() >= 0 and 255 < levels.max() <= 65535
    if image.mode == "I" and image.format not in ("PPM", "PNG") and not copy_of_16_bits:
        raise FormatError("the image holds signed or 32-bit integers, which have no set range; scale them to uint8")
    if image.format != "TIFF":
        return levels, 16
    tags = vars(image)["tag_v2"]
    bits = tags[_TIFF_BITS][0]
    return ((1 << bits) - 1 - levels if tags.get(_TIFF_PHOTOMETRIC) == 0 else levels), bits


def _quantised(pixels: np.ndarray, error: type[ValueError]) -> np.ndarray:
    if not ((pixels > -0.001) & (pixels < 1.001)).all():
        found = f"its {pixels.dtype} values lie in {pixels.min()} … {pixels.max()}"
        raise error(f"to be given 8 bits, an image of floats lies in 0 … 1, but {found}")
    return np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)


def decode_image(data: bytes, spec: str) -> Sample:
    kind, mode, whole = SPECS[spec]
    try:
        with pillow().open(io.BytesIO(data)) as file:
            if kind == "pil":
                return eight_bits(file).convert(mode)
            pixels = np.asarray(eight_bits(file).convert(mode)) if whole else _floats(file, mode)
    except pillow().UnidentifiedImageError:
        raise ValueError(f"expected an image, found {len(data)} bytes that start with {data[:16]!r}") from None
    if kind == "torch" and pixels.ndim == 3:
        pixels = pixels.transpose(2, 0, 1)
    pixels = np.require(pixels, requirements=["C", "W"])
    return require("torch", "torch").from_numpy(pixels) if kind == "torch" else pixels


def _floats(image: "Image", mode: str) -> np.ndarray:
    """`float32` in 0 … 1, with all the file's precision. A file's own floats are kept, whatever their range."""
    if not _is_deep(image):
        return np.divide(np.asarray(image.convert(mode)), 255, dtype=np.float32)
    if image.mode == "F":
        grey = np.asarray(image)
    else:
        levels, bits = _levels(image)
        grey = np.divide(levels, (1 << bits) - 1, dtype=np.float32)
    return grey if mode == "L" else np.dstack([grey, grey, grey, np.ones_like(grey)][: len(mode)])


def encode_image(value: Sample, extension: str) -> bytes:
    """From a Pillow image, or an array of (height, width) or (height, width, channels)."""
    kind = pillow().registered_extensions().get(f".{extension}")
    image = value if isinstance(value, pillow().Image) else pillow().fromarray(_writable(np.asarray(value), kind))
    if kind not in (_HOLD_FLOATS if image.mode == "F" else _HOLD_16_BITS):
        image = eight_bits(image)
    file = io.BytesIO()
    image.save(file, kind, **({"quality": 100} if kind == "JPEG" else {}))
    return file.getvalue()


def _writable(pixels: np.ndarray, kind: str | None) -> np.ndarray:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim != 2 and pixels.shape[2:] not in ((3,), (4,)):
        raise ValueError(f"an image is (height, width) or (height, width, 1, 3 or 4), not {pixels.shape}")
    floats = pixels.dtype.kind == "f"
    if floats and kind not in _HOLD_FLOATS:
        return _quantised(pixels, ValueError)
    if (floats or pixels.dtype == np.uint16) and pixels.ndim == 3:
        raise ValueError(f"Pillow cannot write {pixels.dtype} in colour: store it as npy, or convert it to uint8")
    if floats:
        return pixels.astype(np.float32)
    if pixels.dtype in (np.uint8, np.uint16, np.bool_):
        return pixels
    if not 0 <= pixels.min() <= pixels.max() <= 255:
        raise ValueError(f"an image of {pixels.dtype} lies in 0 … 255, not in {pixels.min()} … {pixels.max()}")
    return pixels.astype(np.uint8)
