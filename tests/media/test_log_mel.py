import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import sound, tones

import batchline as bl
from batchline import audio
from batchline.audio._log_mel import _filters, _spectrogram


def by_numpy(samples, size, hop, mels):
    padded = np.pad(samples.astype(float), (size // 2, size), "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, size)[::hop][: len(samples) // hop]
    power = abs(np.fft.rfft(frames * np.hanning(size + 1)[:-1])) ** 2
    return np.maximum(_filters(16000, size, mels) @ power.T, 1e-10)


@given(
    st.integers(2, 130) | st.sampled_from([400, 551, 1024]),
    st.integers(1, 200),
    st.integers(1, 12),
    st.integers(0, 900),
    st.sampled_from([0, 1, 70, 1500]),
)
def test_any_window_and_hop_give_the_spectrogram_of_numpy(size, hop, mels, length, zeros):
    samples = np.pad(np.random.default_rng(size).normal(0, 0.2, hop + length), (0, zeros)).astype(np.float32)
    expected = by_numpy(samples, size, hop, mels)
    found = {scale: audio.LogMel(16000, size, hop, mels, scale=scale)(samples) for scale in ("log", "db", "whisper")}
    np.testing.assert_allclose(np.exp(found["log"]), expected, rtol=1e-4, atol=expected.max() * 1e-6)
    np.testing.assert_allclose(found["db"], found["log"] * 10 / np.log(10), atol=1e-4)
    bels = found["db"] / 10
    np.testing.assert_allclose(found["whisper"], (np.maximum(bels, bels.max() - 8) + 4) / 4, atol=1e-5)
    portable = np.empty_like(found["db"])
    _spectrogram(16000, size, hop, mels, "db").run(samples, portable, portable=True)
    np.testing.assert_array_equal(portable, found["db"], strict=True)


@pytest.mark.parametrize("mels", [80, 128])
def test_the_features_are_whispers(mels):
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor(feature_size=mels)
    for samples in (tones(3, 16000)[:, 0], tones(30, 16000)[:, 0] * 1e-3, np.zeros(9, np.float32)):
        expected = extractor(samples, sampling_rate=16000, return_tensors="np").input_features[0]
        found = audio.LogMel(n_mels=mels)(np.pad(samples, (0, 480_000 - len(samples))))
        np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0, strict=True)


def test_channels_files_and_batches_give_what_single_signals_do():
    mel, stereo = audio.LogMel(8000), audio.Decode(8000, mono=False)(sound("flac"))
    np.testing.assert_array_equal(mel(stereo), [mel(stereo[0]), mel(stereo[1].astype(float))])
    np.testing.assert_array_equal(mel(sound("flac")), mel(audio.Decode(8000)(sound("flac"))))
    batch = next(iter(bl.DataLoader([stereo, stereo[::-1]], 2, transform=mel)))
    np.testing.assert_array_equal(batch, [mel(stereo), mel(stereo)[::-1]])
    with pytest.raises(ValueError, match="pad them"):
        list(bl.DataLoader([stereo, stereo[:, :999]], 2, transform=mel))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.zeros(999, np.int16), "floats from -1 to 1"),
        (np.zeros((999, 2)), r"\(channels, time\).*\(999, 2\)"),
        (np.zeros(159), "at least hop_length=160"),
        (np.full(999, np.nan), "not finite"),
    ],
)
def test_what_is_no_signal_is_named(samples, message):
    with pytest.raises((TypeError, ValueError), match=message):
        audio.LogMel()(samples)
