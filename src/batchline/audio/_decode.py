"""From a file to samples."""

import math
import numbers
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from batchline._context.running import draw_key
from batchline._errors import choice, integer, require
from batchline._native.core import empty
from batchline._types import Sample

if TYPE_CHECKING:
    from batchline._formats.media.sound import Sound

# How far the resampling filter reaches to each side, in samples of the lower rate.
_FILTER_REACH = 256


def require_libraries() -> None:
    """A missing package should stop the program at once, not count as a bad sample later."""
    for module in ("av", "soundfile", "soxr", "batchline._formats.media.sound"):
        require(module, "audio")


class Decode:
    """A transform from a sound file to `float32` samples, with full scale at ±1.

    It takes the bytes or the local path of a WAV, FLAC, Ogg, Opus, MP3 or M4A file, or a Hugging Face `Audio` cell.

    Args:
        sample_rate: Resample to this rate. By default each file keeps its own.
        mono: Give the mean of the channels, of shape (time,). With `False` the shape is (channels, time).
        seconds: Read only this many seconds. A shorter file is padded with zeros at its end.
        random: Start those seconds at a random sample, and not at the first.
    """

    _user_code = False

    def __init__(
        self, sample_rate: int | None = None, *, mono: bool = True, seconds: float | None = None, random: bool = False
    ) -> None:
        require_libraries()
        from batchline._formats.media.sound import HIGHEST_RATE

        self._rate = None if sample_rate is None else integer("sample_rate", sample_rate, 1, HIGHEST_RATE)
        self._mono, self._random = choice("mono", mono, True, False), choice("random", random, True, False)
        if seconds is not None and (isinstance(seconds, bool) or not isinstance(seconds, numbers.Real)):
            raise TypeError(f"seconds must be a number, not {seconds!r}")
        if seconds is not None and not 0 < seconds < 2**32:
            raise ValueError(f"seconds must be above 0 and finite, not {seconds!r}")
        if random and seconds is None:
            raise ValueError("random=True picks a stretch of the sound, so it needs seconds")
        self._seconds = None if seconds is None else float(seconds)

    def __repr__(self) -> str:
        return f"Decode({self._rate}, mono={self._mono}, seconds={self._seconds}, random={self._random})"

    def __call__(self, sound: Sample) -> NDArray[np.float32]:
        from batchline._formats.media.sound import check_size, open_sound, read_samples

        key = draw_key() if self._random else 0
        with open_sound(sound) as opened:
            rate = self._rate or opened.rate
            total = max((2 * opened.length * rate + opened.rate) // (2 * opened.rate), 1)
            count = total if self._seconds is None else max(round(self._seconds * rate), 1)
            channels = 1 if self._mono else opened.channels
            check_size(count * channels)
            start = key % max(total - count + 1, 1)
            # From the pool of batch memory: the page faults of a new array cost as much as a spectrogram.
            samples, real = empty((channels, count), np.float32), min(count, total)
            if rate == opened.rate:
                _convert(read_samples(opened, start, start + real), samples[:, :real])
            else:
                _resample(opened, rate, start, samples[:, :real])
        samples[:, real:] = 0
        return samples[0] if self._mono else samples


def _resample(sound: "Sound", rate: int, start: int, out: NDArray[np.float32]) -> None:
    """Fill `out` with the samples from `start` on of the whole sound at `rate`."""
    from batchline._formats.media.sound import read_samples

    # Resampling must begin where a sample of each rate coincides, and early enough for the filter to fill.
    periods, reach = math.gcd(rate, sound.rate), _FILTER_REACH * -(-rate // sound.rate)
    period, stop = max(start - reach, 0) * periods // rate, start + out.shape[1]
    first, skipped = period * sound.rate // periods, period * rate // periods
    stored = read_samples(sound, first, min(-(-(stop + reach) * sound.rate // rate), sound.length))
    _convert(stored, samples := empty((len(out), stored.shape[1]), np.float32))
    for channel, target in zip(samples, out, strict=True):
        resampled = require("soxr", "audio").resample(channel, sound.rate, rate)[start - skipped : stop - skipped]
        # soxr may round the length down where we round it up, as for a sound of half a sample.
        target[: len(resampled)], target[len(resampled) :] = resampled, 0


def _convert(stored: np.ndarray, out: NDArray[np.float32]) -> None:
    """Fill `out` with floats: each channel's, or if it has room for just one, their mean."""
    scale = np.float32(2.0 ** (1 - 8 * stored.itemsize) if stored.dtype.kind == "i" else 1)
    if len(out) == len(stored):
        np.multiply(stored, scale, out=out, dtype=np.float32)
        return
    np.add(stored[0], stored[1], out=out[0], dtype=np.float32)  # NumPy's mean is slow over interleaved channels
    for channel in stored[2:]:
        np.add(out[0], channel, out=out[0], dtype=np.float32)
    out *= scale / np.float32(len(stored))
