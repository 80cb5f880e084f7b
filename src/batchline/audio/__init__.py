"""Sound: decoding, spectrograms and durations. It needs the `audio` extra."""

from batchline.audio._decode import Decode
from batchline.audio._durations import durations
from batchline.audio._log_mel import LogMel

__all__ = ["Decode", "LogMel", "durations"]
