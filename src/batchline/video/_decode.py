"""One clip from each sample's video."""

from collections.abc import Sequence

from batchline._context.running import draw_key
from batchline._errors import FormatError, choice, integer
from batchline._native.core import mix
from batchline._transforms.protocol import Transform
from batchline._types import Sample
from batchline.video._reader import LONGEST_CLIP, ClipReader


class Decode:
    """A transform from a video file to one clip: `uint8` RGB, frames × height × width × 3.

    It takes a file's bytes, its local path, or a Hugging Face cell.

    Args:
        frames: The number of frames in the clip.
        stride: Take every `stride`-th frame; a video that is too short is an error. `None` spreads the frames evenly
            from the first to the last.
        random: Start at a random frame, and not at the first. With `stride=None`, cut the video into `frames` equal
            parts and take a random frame of each.
        transform: Applied to each frame, with the same random draws for all, so that a clip gets one crop.
    """

    def __init__(
        self, frames: int, stride: int | None = 1, *, random: bool = False, transform: Transform | None = None
    ) -> None:
        self._frames = integer("frames", frames, 1, LONGEST_CLIP)
        self._stride = None if stride is None else integer("stride", stride, 1)
        self._random = choice("random", random, True, False)
        self._reader = ClipReader(transform)
        self._user_code = self._reader.runs_user_code

    def __repr__(self) -> str:
        return f"Decode({self._frames}, {self._stride}, random={self._random})"

    def __call__(self, video: Sample) -> Sample:
        from batchline._formats.media.video import open_video

        with open_video(video) as opened:
            index = opened.scan()
            return self._reader.read(opened, index, self._numbers(index.frames))

    def _numbers(self, total: int) -> Sequence[int]:
        count, key = self._frames, draw_key() if self._random else 0
        if self._stride is None and self._random:
            return [(part * total + mix(key, part) % total) // count for part in range(count)]
        if self._stride is None:
            return [round(place * (total - 1) / max(count - 1, 1)) for place in range(count)]
        if (span := (count - 1) * self._stride + 1) > total:
            raise FormatError(
                f"it has {total:,} frames, and {count} frames with stride={self._stride} span {span:,}; lower those, "
                "or pass stride=None to spread the frames over any video"
            )
        start = key % (total - span + 1)
        return range(start, start + span, self._stride)
