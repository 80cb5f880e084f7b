"""WAV, Ogg Vorbis and Opus, through libsndfile."""

import contextlib
import os
from collections.abc import Iterator

import numpy as np
import soundfile

from batchline._errors import FormatError
from batchline._formats.media import containers
from batchline._formats.media.file import MediaFile
from batchline._native.core import empty

# After a seek, Opus takes this long to forget that it has not heard the start.
_WARM_UP_SECONDS = 1
_LONGEST_VORBIS_BLOCK = 8192
# libsndfile has read up to a page, and the rest of its buffer, beyond what it has decoded.
_OGG_READ_AHEAD = 2**16 + 2**13


class _SoundReader(soundfile.SoundFile):
    # The lock keeps the threads' error texts apart. A child that is forked while it is held would wait for ever.
    _sf_error_lock = contextlib.nullcontext()

    def seekable(self) -> bool:
        """Otherwise each read ends with a seek to where it is, which restarts a lossy decoder."""
        return False


@contextlib.contextmanager
def open_sndfile(file: MediaFile, kind: str) -> Iterator["SndFile"]:
    last_page = containers.check_ogg_end(file) if kind == "ogg" else 0
    if kind == "wav":
        containers.check_riff(file)
    try:
        # It gets a descriptor of its own, since it closes that of a file that it refuses.
        with _SoundReader(os.dup(fd := file.fileno())) as reader:
            yield SndFile(file, fd, reader, last_page)
    except soundfile.LibsndfileError as error:
        raise FormatError(f"the file is damaged, or of a kind that is not read: {error.error_string}") from None


class SndFile:
    def __init__(self, file: MediaFile, fd: int, reader: _SoundReader, last_page: int) -> None:
        self._file, self._fd, self._reader, self._next = file, fd, reader, 0
        self.rate, self.channels, self.length = reader.samplerate, reader.channels, reader.frames
        # A seek into the last page of Vorbis arrives at the wrong sample.
        self._furthest_seek = last_page - _LONGEST_VORBIS_BLOCK if reader.subtype == "VORBIS" else self.length

    def read(self, start: int, stop: int) -> np.ndarray:
        reader, first = self._reader, self._next
        warm_up = _WARM_UP_SECONDS * self.rate if reader.subtype == "OPUS" else 0
        if not first <= start <= first + warm_up:
            first = reader.seek(max(min(start - warm_up, self._furthest_seek), 0))
        begin = os.lseek(self._fd, 0, os.SEEK_CUR) - _OGG_READ_AHEAD if first else 0
        # libsndfile reads 16 bits in one piece, but converts them through a small buffer.
        dtype = np.int16 if reader.subtype == "PCM_16" else np.float32
        samples = reader.read(stop - first, out=empty((stop - first, self.channels), dtype))
        self._next = stop
        if reader.format == "OGG":
            containers.check_ogg_pages(self._file, max(begin, 0), os.lseek(self._fd, 0, os.SEEK_CUR))
        if reader.subtype in ("FLOAT", "DOUBLE") and not np.isfinite(samples).all():
            raise FormatError("the file is damaged: it holds samples that are not finite")
        return samples[start - first :].T
