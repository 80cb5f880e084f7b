from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

class Spectrogram:
    """`factor` times the natural logarithm of the filtered power. `whisper` adds that model's clipping and scaling."""

    def __init__(
        self, window: NDArray[np.float32], filters: NDArray[np.float32], hop: int, factor: float, whisper: bool, /
    ) -> None: ...
    def run(self, signal: NDArray[np.float32], out: NDArray[np.float32], *, portable: bool = False) -> bool:
        """Fill `out`, mels × frames, with the GIL released. False if the signal is not finite."""

def crc16(data: bytes, /) -> int:
    """FLAC's frame checksum, which is 0 over any run of whole frames."""

def mp3_frame_ends(data: bytes, second_byte: int, sizes: Sequence[int], /) -> list[int]:
    """Where each of the whole frames at the start ends. `sizes` has a frame's bytes, or 0, for each third byte."""

def yuv_to_rgb(y: np.ndarray, u: np.ndarray, v: np.ndarray, colours: Sequence[int], out: NDArray[np.uint8]) -> None:
    """Fill `out`, of even width, from the start of 4:2:0 planes. `colours` are the fields of `Colours` in media.h."""
