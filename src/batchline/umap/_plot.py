"""The scatter plot of some points."""

import colorsys
import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from batchline._formats.canvas import PAPER, canvas, label_text, write
from batchline._formats.images import pillow
from batchline._types import Sample

if TYPE_CHECKING:
    from PIL.Image import Image

_SIDE, _MARGIN, _LEGEND = 1000, 30, 240
_GREY = (175, 175, 175)
_MOST_LISTED = 30
_TEN_COLOURS = "2b6cb0 f08c1a 2f9e44 d6336c 7950c9 8a5a2b 17b5c4 c9b400 f49ac2 30343b"
_RAMP = np.array([(62, 20, 100), (50, 100, 160), (30, 160, 140), (130, 200, 70), (240, 205, 30)])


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
            legend.append((f"and {len(classes) - len(listed):,} more", PAPER))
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
    dots = pillow().fromarray(np.vstack([colours[order], np.array([PAPER], np.uint8)])[top]).reduce(2)
    plot, pen = canvas(_SIDE + _LEGEND * (labels is not None), _SIDE, 16)
    plot.paste(dots)
    if labels is not None:
        write(pen, _SIDE, _MARGIN, title, _LEGEND - 10)
        for place, (name, colour) in enumerate(legend):
            line = _MARGIN + 32 + 26 * place
            pen.rectangle((_SIDE, line + 2, _SIDE + 15, line + 17), fill=colour)
            write(pen, _SIDE + 24, line, name, _LEGEND - 34)
    return plot
