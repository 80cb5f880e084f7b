"""The sound in an MP4 file. Positions come from counting packets, since timestamps may be rounded or have gaps."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from batchline._errors import FormatError
from batchline._formats.media.ffmpeg import samples_of

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer
    from av.stream import Stream

_WARM_UP_PACKETS = 24


class M4a:
    """The first and last frames may be trimmed. All between have one size."""

    def __init__(self, container: "InputContainer", stream: "Stream") -> None:
        self._container, self._stream = container, stream
        opening = list(itertools.islice(self._frames(0, None), 2))
        if not opening:
            raise FormatError("it holds no sound")
        (self._first_packet, self._first), self._size = opening[0], opening[-1][1].samples
        self.rate, self.channels = self._first.sample_rate, self._first.layout.nb_channels
        self.length = self._first.samples
        if len(opening) > 1:
            if not stream.frames:  # the packets of a file in fragments are listed as they are met
                for _ in container.demux(stream):
                    pass
            last = len(stream.index_entries) - 1
            while last > self._first_packet + 1 and stream.index_entries[last].is_discard:
                last -= 1
            self.length += (last - self._first_packet - 1) * self._size + self._decoded(last, last + 1)[0].samples

    def read(self, start: int, stop: int) -> np.ndarray:
        head = self._first.samples
        first, last = max(start - head, 0) // self._size, -(-(stop - head) // self._size)
        frames = self._decoded(self._first_packet + 1 + first, self._first_packet + 1 + last) if stop > head else []
        if any(frame.samples != self._size or frame.sample_rate != self.rate for frame in frames[:-1]):
            raise FormatError("the size or the rate of its frames changes midway")
        offset = 0 if start < head else head + first * self._size
        return samples_of([self._first] * (start < head) + frames)[:, start - offset : stop - offset]

    def _decoded(self, first: int, stop: int) -> list["AudioFrame"]:
        early = max(first - _WARM_UP_PACKETS, 0)
        self._container.seek(self._stream.index_entries[early].timestamp, stream=self._stream)
        frames = [frame for number, frame in self._frames(early, stop) if number >= first]
        if len(frames) != stop - first:
            raise FormatError(f"the file is damaged: packets {first:,} to {stop:,} gave {len(frames):,} frames")
        return frames

    def _frames(self, first: int, stop: int | None) -> Iterator[tuple[int, "AudioFrame"]]:
        """Each frame with the number of its packet."""
        packets = self._container.demux(self._stream)
        if first:
            position = self._stream.index_entries[first].pos
            packets = itertools.dropwhile(lambda packet: packet.pos != position, packets)
        for number, packet in enumerate(itertools.islice(packets, None if stop is None else stop - first), first):
            for frame in packet.decode():
                yield number, frame  # type: ignore[misc]
