"""From samples to a spectrogram."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from batchline._collate.tree import is_tensor
from batchline._errors import choice, integer
from batchline._native.core import empty
from batchline._native.media import Spectrogram
from batchline._types import Sample
from batchline.audio._decode import Decode

_FACTORS = {"whisper": 1 / math.log(10), "db": 10 / math.log(10), "log": 1.0}  # on the natural logarithm
_LARGEST_WINDOW = 2**15
_MOST_MELS = 2**10
# Slaney's scale is linear up to 1 kHz, which is 15 mels, and from there rises by 27 mels for a factor of 6.4.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, math.log(6.4) / 27


class LogMel:
    """A transform from samples to a `float32` log-mel spectrogram of shape (mels, frames).

    It takes samples of shape (time,), or a sound file, which it decodes. Samples of shape (channels, time) give a
    spectrogram for each channel. There are `time // hop_length` frames.

    Args:
        sample_rate: The rate that the samples already have, and at which a file is decoded.
        n_fft: The number of samples in a frame, which has a Hann window.
        hop_length: The number of samples from one frame to the next.
        n_mels: The number of filters, on Slaney's scale from 0 to half the rate.
        scale: `"whisper"` for that model's features, `"db"` for decibels of power, or `"log"` for the power's natural
            logarithm.
    """

    _user_code = False

    def __init__(
        self,
        sample_rate: int = 16000,
        n_fft: int = 400,
        hop_length: int = 160,
        n_mels: int = 80,
        *,
        scale: str = "whisper",
    ) -> None:
        self._rate = integer("sample_rate", sample_rate, 1)
        self._size = integer("n_fft", n_fft, 2, _LARGEST_WINDOW)
        self._hop = integer("hop_length", hop_length, 1, 2**31)
        self._mels = integer("n_mels", n_mels, 1, _MOST_MELS)
        self._scale: str = choice("scale", scale, *_FACTORS)

    def __repr__(self) -> str:
        return f"LogMel({self._rate}, {self._size}, {self._hop}, {self._mels}, scale={self._scale!r})"

    def __call__(self, sound: Sample) -> NDArray[np.float32]:
        samples = self._samples(sound)
        out = empty((*samples.shape[:-1], self._mels, samples.shape[-1] // self._hop), np.float32)
        spectrogram = _spectrogram(self._rate, self._size, self._hop, self._mels, self._scale)
        if not all(map(spectrogram.run, np.atleast_2d(samples), out.reshape(-1, *out.shape[-2:]))):
            raise ValueError("LogMel was given samples that are not finite, or far outside -1 to 1")
        return out

    def _samples(self, sound: Sample) -> NDArray[np.float32]:
        if is_tensor(sound):
            sound = sound.numpy(force=True)
        if not isinstance(sound, np.ndarray) or (sound.dtype == np.uint8 and sound.ndim == 1):
            sound = Decode(self._rate)(sound)
        if sound.dtype.kind != "f":
            raise TypeError(f"LogMel needs samples as floats from -1 to 1, not {sound.dtype}")
        if sound.ndim not in (1, 2) or not len(sound) or sound.shape[-1] < self._hop:
            raise ValueError(
                f"LogMel needs (time,) or (channels, time), with at least hop_length={self._hop} samples of time, "
                f"not the shape {sound.shape}"
            )
        return np.ascontiguousarray(sound, np.float32)


@functools.lru_cache(16)
def _spectrogram(rate: int, size: int, hop: int, mels: int, scale: str) -> Spectrogram:
    window = np.hanning(size + 1)[:-1].astype(np.float32)
    return Spectrogram(window, _filters(rate, size, mels), hop, _FACTORS[scale], scale == "whisper")


def _filters(rate: int, size: int, mels: int) -> NDArray[np.float32]:
    """Triangles of equal area, evenly spaced on Slaney's scale from 0 to half the rate."""
    highest = rate / 2 / _KNEE_HERTZ
    steps = np.linspace(
        0, _KNEE_MELS + math.log(highest) / _LOG_STEP if highest > 1 else highest * _KNEE_MELS, mels + 2
    )
    edges = _KNEE_HERTZ * np.where(steps < _KNEE_MELS, steps / _KNEE_MELS, np.exp((steps - _KNEE_MELS) * _LOG_STEP))
    low, middle, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = np.fft.rfftfreq(size, 1 / rate)
    triangles = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0)
    return (triangles * 2 / (high - low)).astype(np.float32)
