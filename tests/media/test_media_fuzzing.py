"""Mutated files give a result or a `FormatError`. Where checksums cover a format, a result is the right one."""

import random

import numpy as np
import pytest
from fuzz import mutate
from recordings import sound, video

import batchline as bl
from batchline import audio
from batchline.video import Decode


def outcomes(data, decode):
    for case in range(120):
        try:
            yield decode(bytes(mutate(random.Random(case), data)))
        except bl.FormatError:
            yield None


@pytest.mark.parametrize("kind", ["wav", "flac", "vorbis", "opus", "mp3", "aac", "aac in fragments"])
def test_sound(kind):
    data = sound(kind, 8000, 2, 1.2)
    found = list(outcomes(data, decode := audio.Decode(mono=False)))
    read = [samples for samples in found if samples is not None]
    assert 5 < len(read) < 115
    assert kind not in ("flac", "vorbis", "opus") or all(np.array_equal(samples, decode(data)) for samples in read)
    assert {
        samples.shape for samples in outcomes(data, audio.Decode(900, seconds=0.1, random=True)) if samples is not None
    } == {(90,)}


@pytest.mark.parametrize(("codec", "format"), [("h264", "mp4"), ("vp9", "webm"), ("mpeg4", "avi")])
def test_video(codec, format):
    read = [clip for clip in outcomes(video(codec, format, 12), Decode(3, None)) if clip is not None]
    assert 5 < len(read) < 115 and {len(clip) for clip in read} == {3}
