"""Small sound and video files, made on the spot."""

import functools
import io
from fractions import Fraction

import av
import numpy as np
import soundfile

HEIGHT, WIDTH = 48, 64
ENCODERS = {
    "h264": ("libx264", {"x264-params": "bframes=3:b-adapt=0:keyint=10:scenecut=0"}),
    "h264 with open groups": ("libx264", {"x264-params": "bframes=3:b-adapt=0:keyint=10:scenecut=0:open-gop=1"}),
    "h264 with intra refresh": ("libx264", {"x264-params": "bframes=0:keyint=10:intra-refresh=1"}),
    "h265": ("libx265", {"x265-params": "bframes=3:b-adapt=0:keyint=10:pools=none:frame-threads=1:log-level=none"}),
    "vp9": ("libvpx-vp9", {"g": "10", "cpu-used": "4"}),
    "av1": ("libsvtav1", {"g": "10", "preset": "10", "svtav1-params": "lp=1"}),
    "vp8": ("libvpx", {"g": "10"}),
    "mpeg4": ("mpeg4", {"g": "10", "bf": "2"}),
}


def tones(seconds, rate, channels=1):
    """Time × channels. No two stretches are alike."""
    time = np.arange(round(seconds * rate))[:, None] / rate
    chirp = np.sin(2 * np.pi * (200 + 90 * np.arange(channels) + 40 * time) * time)
    return (0.4 * chirp + np.random.default_rng(0).normal(0, 0.01, chirp.shape)).astype(np.float32)


def written(samples, rate, format, subtype=None, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format, **options)
    return file.getvalue()


def encoded(samples, rate, format, codec, **options):
    layout = {1: "mono", 2: "stereo", 8: "7.1"}[samples.shape[1]]
    with av.open(file := io.BytesIO(), "w", format, options) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


@functools.cache
def sound(kind, rate=16000, channels=2, seconds=3):
    samples = tones(seconds, rate, channels)
    if kind in ("aac", "alac"):
        return encoded(samples, rate, "ipod", kind)
    if kind == "aac in fragments":
        return encoded(samples, rate, "mp4", "aac", movflags="dash", frag_duration="500000")
    if kind == "mp3 without a tag":
        return encoded(samples, rate, "mp3", "libmp3lame", write_xing="0")
    return written(samples, rate, *{"vorbis": ("OGG", "VORBIS"), "opus": ("OGG", "OPUS")}.get(kind, [kind]))


def picture(number, height=HEIGHT, width=WIDTH):
    y, x = np.mgrid[:height, :width]
    pixels = np.stack([x * 4 + number * 3, y * 5, (x + y) * 2 + number * 5], axis=-1) % 256
    pixels[8:24, number : number + 10] = 255
    return pixels.astype(np.uint8)


@functools.cache
def video(codec="h264", format="mp4", frames=32, *, uneven=False, start=0, pixels="yuv420p", turn=0, **settings):
    """`uneven` varies the frame rate, and `start` is the first timestamp in milliseconds."""
    name, options = ENCODERS[codec]
    height, width = settings.pop("size", (HEIGHT, WIDTH))
    muxing = {"movflags": settings.pop("movflags")} if "movflags" in settings else {}
    with av.open(file := io.BytesIO(), "w", format, muxing) as container:
        stream = container.add_stream(name, 25, options, height=height, width=width, pix_fmt=pixels, thread_count=1)
        stream.codec_context.time_base = Fraction(1, 25 if format == "avi" else 1000)
        for setting, value in settings.items():
            setattr(stream.codec_context, setting, value)
        if turn:
            stream.set_display_rotation(turn)
        for number in range(frames):
            # With threads, PyAV's converter would hang a process that another thread forks.
            frame = av.VideoFrame.from_ndarray(picture(number, height, width), "rgb24").reformat(
                format=pixels, threads=1
            )
            frame.pts, frame.time_base = start + 40 * number + uneven * (number // 3 * 170), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def remuxed(data, format, change):
    """`change` takes the list of packets, and gives those to keep."""
    with av.open(io.BytesIO(data)) as source, av.open(file := io.BytesIO(), "w", format) as target:
        stream = target.add_stream_from_template(source.streams[0])
        for packet in change([packet for packet in source.demux() if packet.size]):
            packet.stream = stream
            target.mux(packet)
    return file.getvalue()


def plain_decode(data):
    with av.open(io.BytesIO(data)) as container:
        frames = container.decode(video=0)
        return np.stack([frame.to_ndarray(format="rgb24", interpolation="BICUBIC", threads=1) for frame in frames])
