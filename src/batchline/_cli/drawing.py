"""The contact sheet."""

import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchline._cli.fields import as_numbers, is_picture
from batchline._cli.media import as_pixels, media_kind
from batchline._errors import FormatError
from batchline._formats.canvas import canvas, write
from batchline._formats.images import pillow
from batchline._transforms.crops import CenterCrop
from batchline._transforms.inputs import picture
from batchline._types import Sample

if TYPE_CHECKING:
    from PIL.Image import Image

_TILE, _GAP, _CAPTION = 160, 8, 20


class Tile(NamedTuple):
    origin: str
    field: str
    value: Sample
    caption: str


def can_draw(name: str, value: Sample) -> bool:
    return is_picture(name, value) or bool(media_kind(name, value)) or _channels_last(value) is not None


def _channels_last(value: Sample) -> np.ndarray | None:
    array = as_numbers(value)
    if array is None or not array.size or array.ndim not in (2, 3):
        return None
    if array.ndim == 2 or array.shape[2] <= 4:
        return array
    return array.transpose(1, 2, 0) if len(array) <= 4 else None


def _levels(array: np.ndarray) -> NDArray[np.uint8]:
    """Pixels that are not `uint8` are stretched from their least to their greatest."""
    if array.dtype == np.uint8:
        return array
    values = (np.abs(array) if array.dtype.kind == "c" else array).astype(np.float64)
    finite = np.isfinite(values)
    least, most = (values[finite].min(), values[finite].max()) if finite.any() else (0, 0)
    return np.rint((np.where(finite, values, least) - least) / ((most - least) or 1) * 255).astype(np.uint8)


def _thumbnail(name: str, value: Sample) -> "Image":
    if not is_picture(name, value) and (kind := media_kind(name, value)):
        value = as_pixels(kind, value)
    array = _channels_last(value)
    source, height, width = picture(value if array is None else _levels(array))
    scale = _TILE / max(height, width)
    size = max(1, round(height * scale)), max(1, round(width * scale))
    if scale <= 1:
        return CenterCrop(size, size, output="pil")(source)
    return CenterCrop((height, width), output="pil")(source).resize(size[::-1], pillow().Resampling.NEAREST)


def contact_sheet(tiles: Sequence[Tile]) -> "Image":
    columns = min(len(tiles), max(8, math.ceil(math.sqrt(len(tiles)))))
    across, down = _TILE + _GAP, _TILE + _GAP + _CAPTION * any(caption for *_, caption in tiles)
    sheet, pen = canvas(columns * across + _GAP, math.ceil(len(tiles) / columns) * down + _GAP, 13)
    for place, (origin, name, value, caption) in enumerate(tiles):
        x, y = _GAP + place % columns * across, _GAP + place // columns * down
        pen.rectangle((x, y, x + _TILE - 1, y + _TILE - 1), fill=(238, 238, 238))
        write(pen, x, y + _TILE + 3, caption, _TILE)
        try:
            if not can_draw(name, value):
                raise FormatError("it has no picture")
            tile = _thumbnail(name, value)
        except FormatError as error:
            warnings.warn(f"tile {place + 1} is left empty, as {error}; it is for {origin}", stacklevel=1)
            write(pen, x + 45, y + _TILE // 2 - 8, "no picture", _TILE)
        else:
            sheet.paste(tile, (x + (_TILE - tile.width) // 2, y + (_TILE - tile.height) // 2))
    return sheet
