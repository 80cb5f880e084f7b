"""Video: clips by exact frame numbers. It needs the `video` extra."""

from batchline.video._clips import Clips
from batchline.video._decode import Decode

__all__ = ["Clips", "Decode"]
