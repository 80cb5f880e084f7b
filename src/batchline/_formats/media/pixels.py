"""Decoded frames as upright RGB pixels."""

import functools

import av
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import ColorRange, VideoReformatter
from numpy.typing import NDArray

from batchline._formats.media.video import quarter_turns, upright_size
from batchline._native.media import yuv_to_rgb

# The shares of red and blue in the luma, by the number of the colour space. With none stated it is BT.601.
_LUMA_SHARES = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593), **dict.fromkeys((2, 5, 6), (0.299, 0.114))}


class Painter:
    """Paints a clip's frames, at the size of the first."""

    def __init__(self, first: av.VideoFrame) -> None:
        self._height, self._width, self._turns = first.height, first.width, quarter_turns(first)
        self.shape = (*upright_size(first), 3)
        self._reformatter = VideoReformatter()

    def canvas(self) -> NDArray[np.uint8]:
        """Upright pixels that lie in memory as the frames do, which spares turning them."""
        return np.rot90(np.empty((self._height, self._width, 3), np.uint8), self._turns)

    def paint(self, frame: av.VideoFrame, out: NDArray[np.uint8], region: tuple[range, range] | None = None) -> None:
        """Fill `out`, or at least these rows and columns of it."""
        stored = np.rot90(out, -self._turns) if self._turns else out
        if not stored.flags.c_contiguous:
            self.paint(frame, canvas := self.canvas())
            out[...] = canvas
        elif colours := self._native_colours(frame):
            rows, columns = self._as_stored(*region) if region else (range(self._height), range(self._width))
            top, left = rows.start // 2, columns.start // 2
            y, u, v = map(_rows, frame.planes)
            target = stored[2 * top : rows.stop, 2 * left : columns.stop + columns.stop % 2]
            yuv_to_rgb(y[2 * top :, 2 * left :], u[top:, left:], v[top:, left:], colours, target)
        else:
            size = self._width, self._height
            rgb = self._reformatter.reformat(_centred(frame), *size, "rgb24", interpolation="BICUBIC", threads=1)
            stored[...] = rgb.to_ndarray()

    def _native_colours(self, frame: av.VideoFrame) -> tuple[int, ...] | None:
        """`None` unless the frame is of the usual kind. FFmpeg converts the others, but only as a whole."""
        usual = frame.format.name in ("yuv420p", "yuvj420p") and frame.colorspace in _LUMA_SHARES
        if not usual or (frame.height, frame.width) != (self._height, self._width) or (frame.height | frame.width) % 2:
            return None
        return _colours(frame.colorspace, frame.color_range == ColorRange.JPEG or frame.format.name == "yuvj420p")

    def _as_stored(self, rows: range, columns: range) -> tuple[range, range]:
        height, width = self.shape[:2]
        for _ in range(self._turns):
            rows, columns, height, width = columns, range(height - rows.stop, height - rows.start), width, height
        return rows, columns


def _rows(plane: VideoPlane) -> NDArray[np.uint8]:
    return np.frombuffer(memoryview(plane), np.uint8).reshape(-1, abs(plane.line_size))


def _centred(frame: av.VideoFrame) -> av.VideoFrame:
    """A copy that does not say where its colour samples lie. FFmpeg then takes them as centred, as torchcodec does."""
    if not frame.format.name.startswith("yuv"):
        return frame
    copy = av.VideoFrame(frame.width, frame.height, frame.format.name)
    copy.colorspace, copy.color_range = frame.colorspace, frame.color_range
    for source, target in zip(map(_rows, frame.planes), map(_rows, copy.planes), strict=True):
        width = min(source.shape[1], target.shape[1])
        target[:, :width] = source[:, :width]
    return copy


@functools.cache
def _colours(space: int, full_range: bool) -> tuple[int, ...]:
    red, blue = _LUMA_SHARES[space]
    red_v, blue_u, green = 2 - 2 * red, 2 - 2 * blue, 1 - red - blue
    black, luma, chroma = (0, 1.0, 1.0) if full_range else (16, 255 / 219, 255 / 224)
    factors = (red_v, -blue_u * blue / green, -red_v * red / green, blue_u)
    return black, round(luma * 2**13), *(round(factor * chroma * 2**13) for factor in factors)
