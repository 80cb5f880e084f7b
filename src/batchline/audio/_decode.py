"""From a file to samples."""

import math
import numbers
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from batchline._context.running import draw_key
from batchline._errors import choice, integer, require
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
    """`float32` samples from a WAV, FLAC, Ogg, Opus, MP3 or M4A file: its bytes, its path, or a Hugging Face cell.

    The result is (time,), the mean of the channels, or without `mono` (channels, time). It is resampled to
    `sample_rate` if that is given. `seconds` reads only a stretch of that length: the first, or with `random` any. A
    shorter file is padded with zeros.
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
        from batchline._formats.media.sound import check_size, open_sound

        key = draw_key() if self._random else 0
        with open_sound(sound) as opened:
            rate = self._rate or opened.rate
            total = max((2 * opened.length * rate + opened.rate) // (2 * opened.rate), 1)
            count = total if self._seconds is None else max(round(self._seconds * rate), 1)
            channels = 1 if self._mono else opened.channels
            check_size(count * channels)
            start = key % max(total - count + 1, 1)
            samples = self._stretch(opened, rate, start, min(start + count, total))
        if samples.shape[1] < count or not samples.flags.c_contiguous:
            whole = np.zeros((channels, count), np.float32)
            whole[:, : samples.shape[1]] = samples
            samples = whole
        return samples[0] if self._mono else samples

    def _stretch(self, sound: "Sound", rate: int, start: int, stop: int) -> NDArray[np.float32]:
        """Samples `start` to `stop` of the whole sound at `rate`."""
        if rate == sound.rate:
            return self._read(sound, start, stop)
        # Resampling must begin where a sample of each rate coincides, and early enough for the filter to fill.
        periods, reach = math.gcd(rate, sound.rate), _FILTER_REACH * -(-rate // sound.rate)
        period = max(start - reach, 0) * periods // rate
        first, skipped = period * sound.rate // periods, period * rate // periods
        samples = self._read(sound, first, min(-(-(stop + reach) * sound.rate // rate), sound.length))
        resample = require("soxr", "audio").resample
        return np.stack([resample(channel, sound.rate, rate)[start - skipped : stop - skipped] for channel in samples])

    def _read(self, sound: "Sound", start: int, stop: int) -> NDArray[np.float32]:
        from batchline._formats.media.sound import read_samples

        samples = read_samples(sound, start, stop)
        if not self._mono or len(samples) == 1:
            return samples
        mixed = samples[0] + samples[1]  # NumPy's mean is several times slower over interleaved channels
        for channel in samples[2:]:
            mixed += channel
        mixed /= len(samples)
        return mixed[None]
