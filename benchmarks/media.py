"""Sound and video beside the usual decoding code under PyTorch's loader, and where our time goes.

SPEECH names a folder of 16 kHz FLAC utterances, RECORDING a 44.1 kHz file, which is repeated to 10 minutes, and VIDEOS
a folder of MP4 files. A peer runs with 2 and with 3 workers, and the better counts. Its workers persist, and the first
epoch is not timed. Name parts to run only those: mels, stretches, clips, memory.
"""

import cProfile
import io
import os
import pstats
import random
import sys
import tempfile
import warnings
from pathlib import Path

import av
import numpy as np
import psutil
import soundfile
import soxr
import torch
from harness import drain, figure, medians, rate, row

import batchline as bl
from batchline import audio, video, vision

BATCH = 4
warnings.filterwarnings("ignore", "This DataLoader will create")


def files(variable, pattern, count):
    found = sorted(Path(os.environ.get(variable, "/nowhere")).glob(pattern))
    if not found:
        sys.exit(f"set {variable} to a folder of {pattern} files")
    return [str(found[number % len(found)]) for number in range(count)]


class Mapped(torch.utils.data.Dataset):
    def __init__(self, paths, function):
        self.paths, self.function = paths, function

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.function(self.paths[index])


def compare(work, paths, transform, peers, unit):
    ours = bl.DataLoader(paths, BATCH, transform=transform, num_workers="auto", seed=0)
    runs = {"ours": rate(ours, len(paths))}
    for name, function in peers.items():
        for workers in (2, 3):
            data = Mapped(paths, function)
            loader = torch.utils.data.DataLoader(data, BATCH, num_workers=workers, persistent_workers=True)
            runs[name, workers] = rate(loader, len(paths))
    found = medians(runs)
    for name in peers:
        best = max(value for key, value in found.items() if key[0] == name)
        row(work, f"{figure(found['ours'])} {unit}/s", f"{name}: {figure(best)}", found["ours"] / best)


def split(work, paths, transform, parts):
    """The shares of one thread's time. `parts` maps a name to the functions that count for it, with what they call."""
    profile = cProfile.Profile()
    profile.runcall(drain, map(transform, paths))
    stats = pstats.Stats(profile)
    times = {name: sum(s[3] for (_, _, f), s in stats.stats.items() if f in parts[name]) for name in parts}
    times["the rest"] = stats.total_tt - sum(times.values())
    row(f"{work}: the split", ", ".join(f"{name} {time / stats.total_tt:.0%}" for name, time in times.items()))


def mels():
    import lhotse
    from transformers import WhisperFeatureExtractor

    extractor, fbank = WhisperFeatureExtractor(), lhotse.WhisperFbank()

    def by_transformers(path):
        return extractor(soundfile.read(path, dtype="float32")[0], sampling_rate=16000).input_features[0]

    def by_lhotse(path):
        samples = lhotse.Recording.from_file(path).load_audio()[:, :480_000]
        return fbank.extract(np.pad(samples, [(0, 0), (0, 480_000 - samples.shape[1])]), 16000)

    paths, decode, mel = files("SPEECH", "*.flac", 480), audio.Decode(16000, seconds=30), audio.LogMel()
    peers = {"soundfile with `WhisperFeatureExtractor`": by_transformers, "lhotse": by_lhotse}

    def spectrogram(samples):
        return mel(samples)

    def features(path):
        return spectrogram(decode(path))

    compare(work := "FLAC to Whisper's log-mels", paths, [decode, mel], peers, "files")
    split(work, paths, features, {"codec": ["decode_frames"], "spectrogram": ["spectrogram"]})


def by_soundfile(path):
    with soundfile.SoundFile(path) as file:
        file.seek(random.randrange(file.frames - 5 * file.samplerate))
        samples = file.read(5 * file.samplerate, "float32", always_2d=True, fill_value=0)
    return soxr.resample(sum(samples.T) / samples.shape[1], file.samplerate, 16000)


def stretches():
    samples, sample_rate = soundfile.read(os.environ.get("RECORDING") or sys.exit("set RECORDING"), always_2d=True)
    samples = np.resize(samples, (600 * sample_rate, samples.shape[1]))
    decode = audio.Decode(16000, seconds=5, random=True)
    for kind in ("FLAC", "WAV"):
        with tempfile.NamedTemporaryFile() as file:
            soundfile.write(file.name, samples, sample_rate, "PCM_16", format=kind)
            paths, work = [file.name] * 960, f"a random 5 s of a 10-minute {kind} file, resampled"
            compare(work, paths, decode, {"soundfile with a seek, and soxr": by_soundfile}, "stretches")
            split(work, paths, decode, {"codec": ["decode_frames", "_cdata_io"], "soxr": ["resample"]})


def clips():
    from torchcodec.decoders import VideoDecoder
    from torchvision.transforms import v2

    crop, paths = v2.RandomResizedCrop(224), files("VIDEOS", "*.mp4", 96)
    for stride in (1, 4):
        span = 15 * stride + 1

        def by_torchcodec(path, stride=stride, span=span):
            decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)
            start = random.randrange(len(decoder) - span + 1)
            return crop(decoder[start : start + span : stride])

        def by_pyav(path, stride=stride, span=span):
            with av.open(path) as container:
                stream, frames = container.streams.best("video"), []
                stream.thread_count, ticks = 1, 1 / (stream.average_rate * stream.time_base)
                start = stream.start_time + int(random.randrange(stream.frames - span + 1) * ticks)
                container.seek(start, stream=stream)
                for number, frame in enumerate(f for f in container.decode(stream) if f.pts > start - ticks / 2):
                    if number % stride == 0:
                        frames.append(frame.to_ndarray(format="rgb24", threads=1))
                    if len(frames) == 16:
                        break
            return crop(torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2))

        decode = video.Decode(16, stride, random=True, transform=vision.RandomResizedCrop(224))
        peers = {"torchcodec with torchvision": by_torchcodec, "a PyAV loop with seeks": by_pyav}
        compare(work := f"random clips of 16 frames, stride {stride}, cropped to 224", paths, decode, peers, "clips")
        parts = {"codec": ["_decode"], "opening and indexing": ["open_track", "scan"], "colour": ["paint"]}
        split(work, paths, decode, parts | {"resizing": ["render"]})


def memory():
    soundfile.write(
        sound := io.BytesIO(), soundfile.read(files("SPEECH", "*.flac", 1)[0])[0][:8000], 16000, format="FLAC"
    )
    with av.open(film := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 25, width=64, height=48)
        for frame in [*(av.VideoFrame.from_ndarray(np.full((48, 64, 3), n, np.uint8)) for n in range(8)), None]:
            container.mux(stream.encode(frame))
    process = psutil.Process()
    for kind, data, transform in (("sound", sound, audio.LogMel()), ("video", film, video.Decode(2, random=True))):
        with tempfile.TemporaryDirectory() as folder:
            paths = [f"{folder}/{number}" for number in range(10_000)]
            for path in paths:
                Path(path).write_bytes(data.getvalue())
            loader = bl.DataLoader(bl.Packed(paths), 20, transform=transform, num_workers=2)
            memory, handles = np.array([(process.memory_info().rss, process.num_fds()) for _ in loader]).T
        growth = f"{(memory[-50:].max() - memory[50:100].max()) / 2**20:+.1f} MiB"
        row(
            f"{kind}: from the 2,000th file to the 10,000th",
            f"{growth}, {handles[-50:].max() - handles[50:100].max():+} open files",
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["mels", "stretches", "clips", "memory"]:
        {"mels": mels, "stretches": stretches, "clips": clips, "memory": memory}[part]()
