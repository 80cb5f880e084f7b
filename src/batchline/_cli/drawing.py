"""The contact sheet and the scatter plot, drawn with Pillow alone."""

import colorsys
import math
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchline._cli.fields import as_numbers, is_picture, label_text
from batchline._cli.output import printable
from batchline._errors import FormatError, require
from batchline._formats.images import pillow
from batchline._io.atomic import new_file
from batchline._transforms.crops import CenterCrop
from batchline._transforms.inputs import picture
from batchline._types import Sample

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageDraw import ImageDraw

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")

_TILE, _GAP, _CAPTION = 160, 8, 20
_SIDE, _MARGIN, _LEGEND = 1000, 30, 240
_INK, _PAPER, _GREY = (40, 40, 40), (255, 255, 255), (175, 175, 175)
_MOST_LISTED = 30
_TEN_COLOURS = "2b6cb0 f08c1a 2f9e44 d6336c 7950c9 8a5a2b 17b5c4 c9b400 f49ac2 30343b"
_RAMP = np.array([(62, 20, 100), (50, 100, 160), (30, 160, 140), (130, 200, 70), (240, 205, 30)])


class Tile(NamedTuple):
    origin: str
    field: str
    value: Sample
    caption: str


def save(image: "Image", path: str) -> None:
    with new_file(path) as file:
        image.save(file, pillow().registered_extensions()["." + path.lower().rpartition(".")[2]])


def _canvas(width: int, height: int, size: int) -> tuple["Image", "ImageDraw"]:
    image = pillow().new("RGB", (width, height), _PAPER)
    pen = require("PIL.ImageDraw", "vision").Draw(image)
    pen.font = require("PIL.ImageFont", "vision").load_default(size)
    return image, pen


def _write(pen: "ImageDraw", x: int, y: int, text: str, width: int) -> None:
    text = shown = printable(text[:200])
    while text and pen.textlength(shown) > width:
        text = text[:-1]
        shown = f"{text}..."
    pen.text((x, y), shown, fill=_INK)


def can_draw(name: str, value: Sample) -> bool:
    return is_picture(name, value) or _channels_last(value) is not None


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


def _thumbnail(value: Sample) -> "Image":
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
    sheet, pen = _canvas(columns * across + _GAP, math.ceil(len(tiles) / columns) * down + _GAP, 13)
    for place, (origin, name, value, caption) in enumerate(tiles):
        x, y = _GAP + place % columns * across, _GAP + place // columns * down
        pen.rectangle((x, y, x + _TILE - 1, y + _TILE - 1), fill=(238, 238, 238))
        _write(pen, x, y + _TILE + 3, caption, _TILE)
        try:
            if not can_draw(name, value):
                raise FormatError("it has no picture")
            tile = _thumbnail(value)
        except FormatError as error:
            warnings.warn(f"tile {place + 1} is left empty, as {error}; it is for {origin}", stacklevel=1)
            _write(pen, x + 45, y + _TILE // 2 - 8, "no picture", _TILE)
        else:
            sheet.paste(tile, (x + (_TILE - tile.width) // 2, y + (_TILE - tile.height) // 2))
    return sheet


def _ramp(shares: np.ndarray) -> np.ndarray:
    return np.stack([np.interp(shares, np.linspace(0, 1, len(_RAMP)), channel) for channel in _RAMP.T], axis=-1)


def _palette(count: int) -> list[tuple[int, ...]]:
    colours = [tuple(bytes.fromhex(colour)) for colour in _TEN_COLOURS.split()]
    for place in range(count - len(colours)):
        shade = colorsys.hls_to_rgb((0.05 + place * 0.618034) % 1, (0.68, 0.3, 0.5)[place % 3], 0.7)
        colours.append(tuple(round(255 * part) for part in shade))
    return colours[:count]


def _colours(labels: Sequence[Sample]) -> tuple[np.ndarray, list[tuple[str, tuple[int, ...]]]]:
    """Each point's colour, and the legend. Many different numbers get a scale; anything else is classes."""
    known = [None if label != label or label in (math.inf, -math.inf) else label for label in labels]
    counts = Counter(label for label in known if label is not None)
    numeric = not any(isinstance(label, str) for label in counts)
    if numeric and len(counts) > _MOST_LISTED:
        least, most = min(counts), max(counts)
        shades = _ramp((np.array(list(counts), float) - least) / (most - least))
        colour_of = dict(zip(counts, map(tuple, shades), strict=True))
        steps = np.linspace(1, 0, 9)
        legend = [(f"{least + step * (most - least):.4g}", tuple(map(int, _ramp(step)))) for step in steps]
    else:
        classes = sorted(counts, key=None if numeric else str)
        colour_of = dict(zip(classes, _palette(len(classes)), strict=True))
        listed = {label for label, _ in counts.most_common(_MOST_LISTED)}
        legend = [(label_text(c), colour_of[c]) for c in classes if c in listed]
        if len(classes) > len(listed):
            legend.append((f"and {len(classes) - len(listed):,} more", _PAPER))
    if None in known:
        legend.append(("no label", _GREY))
    return np.array([colour_of.get(label, _GREY) for label in known], np.uint8), legend


def scatter_plot(points: np.ndarray, labels: Sequence[Sample] | None, title: str) -> "Image":
    """The first two coordinates, on one scale."""
    colours, legend = _colours([0] * len(points) if labels is None else labels)
    xy = np.zeros((len(points), 2))
    xy[:, : points.shape[1]] = points[:, :2]
    middle, extent = (xy.max(0) + xy.min(0)) / 2, np.ptp(xy, axis=0).max() or 1
    side = 2 * _SIDE  # drawn large and then reduced, for smooth dots
    x, y = np.rint(side / 2 + (xy - middle) / extent * (side - 4 * _MARGIN) * (1, -1)).astype(np.int64).T
    radius = float(np.clip(330 / math.sqrt(len(points)), 1, 9))
    # Each pixel shows the dot that is last in a random order, so that no class hides the others.
    order = np.random.default_rng(0).permutation(len(points))
    x, y, top = x[order], y[order], np.full((side, side), -1)
    for dy, dx in np.argwhere(np.hypot(*np.mgrid[-9:10, -9:10]) <= radius) - 9:
        top[y + dy, x + dx] = np.maximum(top[y + dy, x + dx], np.arange(len(points)))
    dots = pillow().fromarray(np.vstack([colours[order], np.array([_PAPER], np.uint8)])[top]).reduce(2)
    plot, pen = _canvas(_SIDE + _LEGEND * (labels is not None), _SIDE, 16)
    plot.paste(dots)
    if labels is not None:
        _write(pen, _SIDE, _MARGIN, title, _LEGEND - 10)
        for place, (name, colour) in enumerate(legend):
            line = _MARGIN + 32 + 26 * place
            pen.rectangle((_SIDE, line + 2, _SIDE + 15, line + 17), fill=colour)
            _write(pen, _SIDE + 24, line, name, _LEGEND - 34)
    return plot
