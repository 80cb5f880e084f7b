"""Fields that are sound or video files."""

import re
from typing import NamedTuple

import numpy as np

from batchline._formats.media.file import SOUND_SUFFIXES, VIDEO_SUFFIXES
from batchline._types import Sample

SUFFIXES = SOUND_SUFFIXES + VIDEO_SUFFIXES
# A field of a shard, or a Hugging Face cell.
_ENDINGS = {"sound": (*SOUND_SUFFIXES, ".audio.bytes"), "video": (*VIDEO_SUFFIXES, ".video.bytes")}
_SIGNATURES = {
    "sound": rb"(RIFF|RF64)....WAVE|fLaC|OggS|ID3[\2-\4]|....ftypM4A",
    "video": rb"RIFF....AVI |\x1a\x45\xdf\xa3|....ftyp(?!avi|hei|m[is]f1)",
}
_DRAWN_SECONDS = 10


class MediaFacts(NamedTuple):
    shape: tuple[int, ...]  # channels and samples, or frames, height and width
    seconds: float
    rate: float  # of samples or frames


def media_kind(name: str, value: Sample) -> str | None:
    """A field that is named like one counts, whatever it holds. One that is named otherwise is known by its bytes."""
    if not isinstance(value, bytes):
        return None
    name = f".{name}".lower().replace(";", ".").removesuffix(".gz")
    named = [kind for kind, endings in _ENDINGS.items() if name.endswith(endings)]
    found = [kind for kind, start in _SIGNATURES.items() if re.match(start, value, re.DOTALL)]
    return next(iter(named or found), None)


def inspect_media(kind: str, value: bytes, decode: bool = False) -> MediaFacts:
    """With `decode`, all of the file is decoded, to find any damage."""
    from batchline import audio, video

    if kind == "sound":
        audio.Decode()  # names a missing extra
        from batchline._formats.media.sound import describe_sound

        seconds, rate, channels = describe_sound(value, decode)
        return MediaFacts((channels, round(seconds * rate)), seconds, rate)
    video.Decode(1)
    from batchline._formats.media.video import describe_video

    frames, seconds, height, width = describe_video(value, decode)
    return MediaFacts((frames, height, width), seconds, round(frames / seconds, 2) if seconds else 0)


def as_pixels(kind: str, value: bytes) -> np.ndarray:
    """The spectrogram of a sound's start, or four frames from all over a video."""
    from batchline import audio, video

    if kind == "video":
        frames = video.Decode(4, None)(value)
        return np.vstack([np.hstack(frames[:2]), np.hstack(frames[2:])])
    seconds = min(max(inspect_media(kind, value).seconds, 0.02), _DRAWN_SECONDS)
    mels = audio.LogMel()(audio.Decode(16000, seconds=seconds)(value))[::-1]
    columns = np.linspace(0, mels.shape[1], 2 * len(mels), endpoint=False).astype(int)
    return np.maximum.reduceat(mels, columns, axis=1).repeat(2, axis=0)
