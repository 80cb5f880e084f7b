"""Image fields, under WebDataset's image specs."""

import io
from typing import Any

import numpy as np

from batchline._errors import require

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


def check_spec(spec: str) -> str:
    if spec not in SPECS:
        raise ValueError(f"an image spec must be one of {', '.join(SPECS)}, not {spec!r}")
    require("PIL.Image", "vision")
    if SPECS[spec][0] == "torch":
        require("torch", "torch")
    return spec


def decode_image(data: bytes, spec: str) -> Any:
    kind, mode, whole = SPECS[spec]
    pillow = require("PIL.Image", "vision")
    try:
        with pillow.open(io.BytesIO(data)) as file:
            image = file.convert(mode)
    except pillow.UnidentifiedImageError:
        raise ValueError(f"expected an image, found {len(data)} bytes that start with {data[:16]!r}") from None
    if kind == "pil":
        return image
    pixels = np.asarray(image)
    if kind == "torch" and pixels.ndim == 3:
        pixels = pixels.transpose(2, 0, 1)
    pixels = pixels.astype(np.uint8 if whole else np.float32, order="C")
    if not whole:
        pixels /= 255
    return require("torch", "torch").from_numpy(pixels) if kind == "torch" else pixels


def encode_image(value: Any, extension: str) -> bytes:
    """From a Pillow image, or an array of (height, width) or (height, width, channels); floats lie in 0 … 1."""
    pillow = require("PIL.Image", "vision")
    if not isinstance(value, pillow.Image):
        pixels = np.asarray(value)
        if pixels.ndim == 3 and pixels.shape[2] == 1:
            pixels = pixels[..., 0]
        if pixels.ndim != 2 and pixels.shape[2:] not in ((3,), (4,)):
            raise ValueError(f"an image is (height, width) or (height, width, 1, 3 or 4), not {pixels.shape}")
        if pixels.dtype.kind == "f":
            if not ((pixels > -0.001) & (pixels < 1.001)).all():
                raise ValueError(f"an image of floats lies in 0 … 1, not in {pixels.min()} … {pixels.max()}")
            pixels = np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)
        elif pixels.dtype not in (np.uint8, np.uint16, np.bool_):
            if not 0 <= pixels.min() <= pixels.max() <= 255:
                raise ValueError(f"an image of {pixels.dtype} lies in 0 … 255, not in {pixels.min()} … {pixels.max()}")
            pixels = pixels.astype(np.uint8)
        value = pillow.fromarray(pixels)
    kind = pillow.registered_extensions().get(f".{extension}")
    file = io.BytesIO()
    value.save(file, kind, **({"quality": 100} if kind == "JPEG" else {}))
    return file.getvalue()
