"""FFmpeg, through PyAV: on one thread, reading only the given file, and raising where it would conceal damage."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import av
import numpy as np
from av.audio.plane import AudioPlane

from batchline._errors import FormatError
from batchline._formats.media import containers
from batchline._formats.media.file import MediaFile, cut_short
from batchline._native.core import empty
from batchline._types import Sample

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.stream import Stream

MOST_PIXELS = 2**26

# Before PyAV 19, a tag that is not UTF-8 would fail the whole file.
_ANY_TAGS: dict[str, Sample] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
_CHECKS = {"mp4": containers.check_mp4, "matroska": containers.check_matroska, "avi": containers.check_riff}
_SAMPLE_TYPES: dict[str, np.dtype] = {"s16": np.dtype(np.int16), "s32": np.dtype(np.int32), "flt": np.dtype(np.float32)}


@contextlib.contextmanager
def ffmpeg_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except av.FFmpegError as error:
        raise FormatError(f"the file is damaged: {error.strerror}") from None


@contextlib.contextmanager
def open_track(
    file: MediaFile, kind: str, track: str, probe: bool = False
) -> Iterator[tuple["InputContainer", "Stream"]]:
    """The container, and its main track of the type "audio" or "video".

    With `probe`, FFmpeg first decodes a little of each track, to learn what the container may not say.
    """
    _CHECKS[kind](file)
    options = {"fd": str(file.fileno()), "protocol_whitelist": "fd", "max_pixels": str(MOST_PIXELS)}
    if not probe:
        options |= {"probesize": "32", "codec_whitelist": "none"}
    with ffmpeg_errors(), av.open("fd:", format=kind, options=options, **_ANY_TAGS) as container:
        cover = av.stream.Disposition.attached_pic
        tracks = [stream for stream in container.streams if stream.type == track and not stream.disposition & cover]
        if not tracks:
            raise FormatError(f"it has no {track} track")
        stream = max(tracks, key=_rank)
        if stream.codec_context is None:
            raise FormatError(f"FFmpeg has no decoder for its {track} track")
        for other in container.streams:
            if other is not stream:
                other.discard = av.stream.Discard.all
        if kind == "mp4" and len(entries := stream.index_entries):
            last = entries[len(entries) - 1]
            if last.pos + last.size > file.size:
                raise cut_short(f"its {track} ends at byte {last.pos + last.size:,}, and it has {file.size:,}")
        _configure(stream.codec_context)
        yield container, stream


def _rank(stream: "Stream") -> tuple[bool, int]:
    """FFmpeg's own choice of a track would depend on how much it has probed."""
    decoder = stream.codec_context
    size = decoder.width * decoder.height if isinstance(decoder, av.VideoCodecContext) else decoder and decoder.bit_rate
    return bool(stream.disposition & av.stream.Disposition.default), size or 0


def _configure(decoder: av.CodecContext) -> None:
    decoder.thread_count = 1
    decoder.options = {"err_detect": "explode", "max_pixels": str(MOST_PIXELS)}


def decode_frames(codec: str, data: bytes, expected: int, header: bytes | None = None) -> np.ndarray:
    """Whole frames of sound, laid end to end. As one packet they need no demuxer, which costs as much as the codec."""
    decoder = av.CodecContext.create(codec, "r")
    _configure(decoder)
    decoder.extradata = header
    packet = av.Packet(len(data))  # which adds the padding that decoders read into
    packet.update(data)
    with ffmpeg_errors():
        frames = decoder.decode(packet)  # type: ignore[attr-defined]
    if (found := sum(frame.samples for frame in frames)) != expected:
        raise FormatError(f"the file is damaged: frames that should hold {expected:,} samples gave {found:,}")
    return samples_of(frames)


def samples_of(frames: Sequence[av.AudioFrame]) -> np.ndarray:
    """Channels × time, in any order in memory."""
    name, channels = frames[0].format.name, frames[0].layout.nb_channels
    if (dtype := _SAMPLE_TYPES.get(name.removesuffix("p"))) is None:
        raise FormatError(f"its samples are of the type {name}, which is not read")
    if any(frame.layout.nb_channels != channels or frame.format.name != name for frame in frames):
        raise FormatError("its number of channels changes midway")
    planes, width = (channels, 1) if name.endswith("p") else (1, channels)
    views = ((memoryview(AudioPlane(frame, plane)), frame.samples) for plane in range(planes) for frame in frames)
    pieces = [np.frombuffer(view, dtype, count * width) for view, count in views]
    samples = np.concatenate(pieces, out=empty(sum(map(len, pieces)), dtype))
    return samples.reshape(planes, -1) if width == 1 else samples.reshape(-1, width).T
