"""Any sound file, as samples that can be read from any position."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from batchline._errors import FormatError
from batchline._formats.media.ffmpeg import open_track
from batchline._formats.media.file import MediaFile, container_kind, open_media
from batchline._formats.media.flac import Flac
from batchline._formats.media.m4a import M4a
from batchline._formats.media.mp3 import Mp3
from batchline._formats.media.sndfile import open_sndfile
from batchline._types import Sample

HIGHEST_RATE = 2**22
MOST_SAMPLES = 2**29  # in memory at once, over all channels

_CHECKED_AT_ONCE = 2**21


class Sound(Protocol):
    rate: int
    channels: int
    length: int

    def read(self, start: int, stop: int) -> np.ndarray:
        """Channels × time: floats, or integers that fill their type's range. Call it through `read_samples`."""


class SoundFacts(NamedTuple):
    seconds: float
    rate: int
    channels: int


@contextlib.contextmanager
def open_sound(value: Sample) -> Iterator[Sound]:
    with open_media(value, "sound") as file, _open(file) as sound:
        if not sound.length:
            raise FormatError("it holds no sound")
        if not 1 <= sound.rate <= HIGHEST_RATE:
            raise FormatError(f"its sample rate is {sound.rate:,}, and must lie in 1 … {HIGHEST_RATE:,}")
        yield sound


@contextlib.contextmanager
def _open(file: MediaFile) -> Iterator[Sound]:
    kind = container_kind(file.read(0, 12))
    if kind in ("wav", "ogg"):
        with open_sndfile(file, kind) as sound:
            yield sound
    elif kind in ("flac", "mp3"):  # either may begin with a tag
        yield Flac(file) if file.read(file.after_tags(), 4) == b"fLaC" else Mp3(file)
    elif kind == "mp4":
        with open_track(file, kind, "audio") as track:
            yield M4a(*track)
    else:
        raise file.unknown("an audio track in WAV, FLAC, Ogg, Opus, MP3 or M4A")


def check_size(samples: int) -> None:
    if samples > MOST_SAMPLES:
        raise FormatError(f"it would take {samples:,} samples, and the limit is {MOST_SAMPLES:,}: read fewer seconds")


def read_samples(sound: Sound, start: int, stop: int) -> np.ndarray:
    check_size((stop - start) * sound.channels)
    samples = sound.read(start, stop)
    if samples.shape != (sound.channels, stop - start):
        found, expected = (" × ".join(map(str, shape)) for shape in (samples.shape, (sound.channels, stop - start)))
        raise FormatError(f"the file is damaged: expected {expected} samples from sample {start:,} on, found {found}")
    return samples


def describe_sound(value: Sample, decode: bool = False) -> SoundFacts:
    """With `decode`, all of it is decoded, in pieces, to find any damage."""
    with open_sound(value) as sound:
        step = _CHECKED_AT_ONCE // sound.channels
        for start in range(0, sound.length if decode else 0, step):
            read_samples(sound, start, min(start + step, sound.length))
        return SoundFacts(sound.length / sound.rate, sound.rate, sound.channels)
