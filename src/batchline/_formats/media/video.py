"""A video's frames by number. Frame n is the n-th that a plain decode from the start gives.

Sorting the packets by their timestamps tells each one's frame, so decoding can begin at a key frame. Where that is not
certain, or does not turn out as it should, the video is decoded from its start.
"""

import contextlib
import itertools
from array import array
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import av
import numpy as np

from batchline._errors import FormatError
from batchline._formats.media.ffmpeg import MOST_PIXELS, open_track
from batchline._formats.media.file import MediaFile, container_kind, cut_short, open_media
from batchline._types import Indices, Sample

if TYPE_CHECKING:
    from av.container import InputContainer

MOST_FRAMES = 2**22

# In these, a packet is exactly one frame.
_INDEXED_CODECS = ("h264", "hevc", "vp9", "av1")
_KEY, _HIDDEN = 1, 2
_HOLE = bytes(32)


class FrameIndex(NamedTuple):
    """Both tables are empty for a video that is always decoded from its start."""

    frames: int
    numbers: Indices  # each packet's frame, or -1 if it is not shown
    keys: Indices  # a row for each key frame: the first frame that it leads to, its packet, its timestamp, its offset

    def to_bytes(self) -> bytes:
        return np.concatenate([[self.frames, len(self.numbers)], self.numbers, self.keys.ravel()]).tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> "FrameIndex":
        table = np.frombuffer(data, np.int64)
        return cls(int(table[0]), table[2 : 2 + table[1]], table[2 + table[1] :].reshape(-1, 4))


class VideoFacts(NamedTuple):
    frames: int
    seconds: float
    height: int
    width: int


class _Surprise(Exception):
    """Decoding from a key frame did not give what the index says."""


@contextlib.contextmanager
def open_video(value: Sample) -> Iterator["Video"]:
    with open_media(value, "video") as file, contextlib.ExitStack() as cleanup:
        yield Video(file, cleanup)


class Video:
    def __init__(self, file: MediaFile, cleanup: contextlib.ExitStack) -> None:
        kind = container_kind(file.read(0, 12))
        if kind not in ("mp4", "matroska", "avi"):
            raise file.unknown("a video track in MP4, MOV, MKV, WebM or AVI")
        self._file, self._kind, self._cleanup = file, kind, cleanup
        self._open(probe=False)
        width, height = self._decoder.width, self._decoder.height
        if width * height > MOST_PIXELS:
            raise FormatError(f"its frames are {width} × {height} pixels, and the limit is {MOST_PIXELS:,}")
        _check_length(len(self._stream.index_entries))

    def _open(self, probe: bool) -> None:
        self._cleanup.close()
        container, stream = self._cleanup.enter_context(open_track(self._file, self._kind, "video", probe))
        self._container: InputContainer = container
        self._stream = cast(av.VideoStream, stream)
        self._decoder = self._stream.codec_context

    def scan(self) -> FrameIndex:
        """Reads every packet, and decodes none if their timestamps can be relied on."""
        rows, timed = array("q"), True
        for packet in self._container.demux(self._stream):
            if packet.is_corrupt:
                raise cut_short(f"its packet {len(rows) // 3:,} is not whole")
            if packet.size:
                timed = timed and packet.pts is not None
                rows.extend((packet.pts or 0, packet.pos or 0, _KEY * packet.is_keyframe + _HIDDEN * packet.is_discard))
                _check_length(len(rows) // 3)
        times, offsets, flags = np.array(rows, np.int64).reshape(-1, 3).T
        shown = np.flatnonzero(flags & _HIDDEN == 0)
        if timed and len(shown) and flags[0] & _KEY and self._can_rely_on(times, shown):
            shown = shown[times[shown].argsort(kind="stable")]
            numbers = np.full(len(times), -1, np.int64)
            numbers[shown] = np.arange(len(shown))
            keys = np.flatnonzero(flags & _KEY)
            firsts = np.where(numbers[keys] < 0, times[shown].searchsorted(times[keys]), numbers[keys])
            if (firsts[1:] >= firsts[:-1]).all():
                return FrameIndex(len(shown), numbers, np.stack([firsts, keys, times[keys], offsets[keys]], axis=1))
        if not (count := sum(1 for _ in self.all_frames())):
            raise FormatError("it holds no frame")
        return FrameIndex(count, np.empty(0, np.int64), np.empty((0, 4), np.int64))

    def _can_rely_on(self, times: Indices, shown: Indices) -> bool:
        if self._kind == "avi" or self._decoder.codec.canonical_name not in _INDEXED_CODECS:
            return False
        # Frames from before the first key frame may lack their references, and then are dropped.
        return bool(times[shown].min() >= times[0])

    def all_frames(self) -> Iterator[av.VideoFrame]:
        self._open(probe=True)
        frames = itertools.chain.from_iterable(map(self._decode, self._container.demux(self._stream)))
        for number, frame in enumerate(frames):
            if frame.is_corrupt:
                raise FormatError(f"the file is damaged in frame {number:,}")
            yield frame

    def frames(self, index: FrameIndex, wanted: Sequence[int]) -> Iterator[av.VideoFrame]:
        """The frames with these numbers, which rise."""
        done = 0
        with contextlib.suppress(_Surprise, av.FFmpegError):
            for frame in self._from_key_frames(index, wanted) if len(index.keys) else ():
                yield frame
                done += 1
        if done < len(wanted):
            for number, frame in enumerate(self.all_frames()):
                if number == wanted[done]:
                    yield frame
                    if (done := done + 1) == len(wanted):
                        return
            raise FormatError(f"the file is damaged: it ends before frame {wanted[done]:,} of {index.frames:,}")

    def _from_key_frames(self, index: FrameIndex, wanted: Sequence[int]) -> Iterator[av.VideoFrame]:
        if self._decoder.name == "h264" and (index.keys[:, 0] > index.keys[:, 1]).any():
            # After a seek into an open group, FFmpeg takes the release of a frame that it has not seen for an error.
            # It still marks the frames in which it has concealed damage.
            self._decoder.options.pop("err_detect", None)
        reordered = (np.diff(index.numbers[index.numbers >= 0]) < 0).any()
        keys = (index.keys[:, 0].searchsorted(wanted, "right") - 1).tolist()
        for key, group in itertools.groupby(zip(keys, wanted, strict=True), lambda pair: pair[0]):
            for frame in self._from_key_frame(index, key, [number for _, number in group]):
                # A raw stream that was put into a container has timestamps in the order of decoding.
                if self._decoder.has_b_frames and not reordered:
                    raise _Surprise
                yield frame

    def _from_key_frame(self, index: FrameIndex, key: int, wanted: list[int]) -> Iterator[av.VideoFrame]:
        lowest, first = index.keys[key, :2].tolist()
        # The last frames before a key frame may be stored after it.
        numbers = index.numbers[first : index.keys[key + 2, 1] if key + 2 < len(index.keys) else None]
        needed = numbers[: np.flatnonzero((numbers >= wanted[0]) & (numbers <= wanted[-1])).max(initial=0) + 1].tolist()
        decoder, kept, may_skip, done, before = self._decoder, set(wanted), self._may_skip(), 0, -1
        for number, packet in zip([*needed, None], self._packets(index, key), strict=False):
            if number is not None:
                if 0 <= number < lowest:  # it refers to frames before the key frame, and no later one refers to it
                    continue
                packet.pts = None if number < 0 else number
                if may_skip:
                    decoder.skip_frame = "DEFAULT" if number in kept else "NONREF"
            for frame in self._decode(None if number is None else packet):
                if frame.is_corrupt or frame.pts is None or not before < frame.pts <= wanted[done]:
                    raise _Surprise
                before = frame.pts
                if frame.pts == wanted[done]:
                    yield frame
                    if (done := done + 1) == len(wanted):
                        return
        raise _Surprise

    def _packets(self, index: FrameIndex, key: int) -> Iterator["av.Packet[av.VideoStream]"]:
        """Those from a key frame on, and an empty one after the last."""
        offset = index.keys[key, 3]
        # A container may seek by another clock than that of the frames, and so arrive too late.
        for earlier in range(key, max(key - 2, -1), -1):
            self._container.seek(int(index.keys[earlier, 2]), stream=self._stream)
            packets = self._container.demux(self._stream)
            packet = next(packet for packet in packets if not packet.size or (packet.pos or 0) >= offset)
            if packet.size and packet.pos == offset:
                return itertools.chain([packet], (later for later in packets if later.size or later.pos is None))
        raise _Surprise

    def _decode(self, packet: "av.Packet[av.VideoStream] | None") -> list[av.VideoFrame]:
        # A broken download leaves zeros. These codecs never write three in a row, yet may make pictures of them.
        if packet is not None and self._decoder.name in ("h264", "hevc") and _HOLE in bytes(packet).rstrip(b"\0"):
            raise FormatError(f"the file is damaged: the packet at byte {packet.pos} has a run of zeros in it")
        return self._decoder.decode(packet)

    def _may_skip(self) -> bool:
        """Whether the codec can tell which frames no other needs. H.265 says that only within a temporal layer."""
        codec, header = self._decoder.codec.canonical_name, self._decoder.extradata or b""
        return codec == "h264" or (codec == "hevc" and len(header) > 21 and header[21] >> 3 & 7 == 1)

    def seconds(self) -> float:
        stream = self._stream
        if stream.duration and stream.time_base:
            return float(stream.duration * stream.time_base)
        return (self._container.duration or 0) / av.time_base


def _check_length(frames: int) -> None:
    if frames > MOST_FRAMES:
        raise FormatError(f"it has more than the limit of {MOST_FRAMES:,} frames")


def quarter_turns(frame: av.VideoFrame) -> int:
    """How often the frame is to be turned anticlockwise."""
    return round(frame.rotation / 90) % 4


def upright_size(frame: av.VideoFrame) -> tuple[int, int]:
    return (frame.width, frame.height) if quarter_turns(frame) % 2 else (frame.height, frame.width)


def describe_video(value: Sample, decode: bool = False) -> VideoFacts:
    """With `decode`, every frame is decoded to find any damage."""
    with open_video(value) as video:
        index = video.scan()
        size = upright_size(next(video.frames(index, [0])))
        if decode and len(index.keys) and (found := sum(1 for _ in video.all_frames())) != index.frames:
            raise FormatError(f"the file is damaged: it has packets for {index.frames:,} frames, and gave {found:,}")
        return VideoFacts(index.frames, video.seconds(), *size)
