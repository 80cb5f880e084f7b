"""What `Decode` and `Clips` share: from a video and frame numbers to a clip."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from batchline._context.running import draw_key
from batchline._context.user_code import runs_user_code
from batchline._errors import FormatError, require
from batchline._transforms.frames import transform_frames
from batchline._transforms.protocol import Transform
from batchline._types import Sample

if TYPE_CHECKING:
    from batchline._formats.media.video import FrameIndex, Video

LONGEST_CLIP = 2**16
MOST_CLIP_BYTES = 2**32


class ClipReader:
    def __init__(self, transform: Transform | None) -> None:
        # A missing package should stop the program here, not count as a bad sample later.
        require("av", "video")
        require("batchline._formats.media.pixels", "video")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function, such as a vision.Compose, not {transform!r:.80}")
        self._transform = transform
        self.runs_user_code = transform is not None and runs_user_code(transform)

    def read(self, video: "Video", index: "FrameIndex", numbers: Sequence[int]) -> Sample:
        """`numbers` never fall. Each frame is let go as soon as it is in the clip."""
        from batchline._formats.media.pixels import Painter

        repeats = Counter(numbers)
        decoded = zip(repeats.values(), video.frames(index, list(repeats)), strict=False)
        frames = (frame for count, frame in decoded for _ in range(count))
        painter = Painter(first := next(frames))
        ordered = itertools.chain([first], frames)
        if self._transform is not None:
            canvas = painter.canvas()
            paints = (functools.partial(painter.paint, frame, canvas) for frame in ordered)
            return transform_frames(self._transform, draw_key(), canvas, paints, len(numbers))
        if (size := len(numbers) * first.height * first.width * 3) > MOST_CLIP_BYTES:
            advice = "take fewer frames, or make them smaller with a transform"
            raise FormatError(f"the clip would take {size:,} bytes, and the limit is {MOST_CLIP_BYTES:,}: {advice}")
        clip = np.empty((len(numbers), *painter.shape), np.uint8)
        for frame, pixels in zip(ordered, clip, strict=True):
            painter.paint(frame, pixels)
        return clip
