import io
import os
import struct
import sys

import av
import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings import encoded, sound, tones, video, written
from support import check_promises, run_script

import batchline as bl
from batchline import audio
from batchline._context.running import draw_key, keyed
from batchline._formats.media.sound import describe_sound

# How far a stretch may be from the whole decode.
NEARNESS = {
    **dict.fromkeys(["wav", "flac", "alac", "vorbis", "mp3", "mp3 without a tag"], 0),
    "opus": 1e-4,
    **dict.fromkeys(["aac", "aac in fragments"], 0.05),
}
DEPTHS = [("WAV", depth) for depth in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")]
DEPTHS += [("FLAC", "PCM_S8"), ("FLAC", "PCM_16"), ("FLAC", "PCM_24"), ("RF64", "PCM_16"), ("WAVEX", "PCM_24")]
whole = audio.Decode(mono=False)


def assert_close(found, expected, atol):
    """NumPy 1.26's assert_allclose has no `strict`."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, atol=atol)


def stretch(data, key, total, count, rate, **arguments):
    """A random stretch, and where it should begin."""
    with keyed(key):
        start = draw_key() % (total - count + 1)
    with keyed(key):
        return audio.Decode(mono=False, seconds=count / rate, random=True, **arguments)(data), start


@pytest.mark.parametrize(("format", "depth"), DEPTHS)
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44100, 2), (11111, 8)])
def test_every_depth_gives_the_samples_of_libsndfile(format, depth, rate, channels):
    data = written(tones(0.6, rate, channels), rate, format, depth)
    expected = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0].T
    np.testing.assert_array_equal(whole(data), expected, strict=True)
    assert_close(audio.Decode()(data), expected.mean(axis=0), 2e-7)


@pytest.mark.parametrize(("kind", "rate"), [("vorbis", 22050), ("opus", 16000), ("mp3", 8000), ("mp3", 44100)])
def test_lossy_files_have_the_length_and_samples_that_libsndfile_finds(kind, rate):
    expected = soundfile.read(io.BytesIO(sound(kind, rate)), dtype="float32")[0].T
    assert_close(whole(sound(kind, rate)), expected, 1e-4)
    assert describe_sound(sound(kind, rate), decode=True) == (3, rate, 2)


@pytest.mark.parametrize("kind", ["aac", "alac", "aac in fragments", "mp3 without a tag"])
def test_other_files_give_a_plain_decode(kind):
    with av.open(io.BytesIO(sound(kind))) as container:
        expected = np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], axis=1)
    scale = 2**31 if kind == "alac" else 1
    np.testing.assert_allclose(whole(sound(kind)), expected / scale, atol=0.05 * kind.startswith("aac") + 1e-7)


@pytest.mark.parametrize("seconds", [0.001, 0.07, 0.3])
@pytest.mark.parametrize("channels", [1, 8])
def test_an_m4a_file_of_few_frames(seconds, channels):
    samples = tones(seconds, 16000, channels)
    assert whole(encoded(samples[:, :1].copy(), 16000, "ipod", "alac")).shape == (1, len(samples))
    assert 0 <= whole(encoded(samples, 16000, "ipod", "aac")).shape[1] - len(samples) < 1024


@pytest.mark.parametrize("kind", NEARNESS)
def test_a_stretch_is_that_of_the_whole(kind):
    data = sound(kind, seconds=5)
    everything = whole(data)
    total = everything.shape[1]
    for key, count in enumerate([1, 700, 4096, 9000, 9000, 9000, 30000, total - 900, total - 1, total]):
        found, start = stretch(data, key, total, count, 16000)
        np.testing.assert_allclose(found, everything[:, start : start + count], atol=NEARNESS[kind], rtol=0)
    np.testing.assert_array_equal(audio.Decode(mono=False, seconds=0.01)(data), everything[:, :160])


@settings(max_examples=40)
@given(st.sampled_from([8000, 16000, 22050, 44100, 48000, 11111]), st.sampled_from([4000, 16000, 44100]), st.data())
def test_a_resampled_stretch_is_that_of_the_resampled_whole(rate, target, data):
    file = sound("flac", rate, 1, 1.37)
    everything = audio.Decode(target)(file)
    np.testing.assert_array_equal(everything, soxr.resample(audio.Decode()(file), rate, target))
    count = data.draw(st.integers(1, len(everything)))
    found, start = stretch(file, data.draw(st.integers(0, 99)), len(everything), count, target, sample_rate=target)
    np.testing.assert_allclose(found[0], everything[start : start + count], atol=1e-5, rtol=0)


def test_a_flac_file_of_very_uneven_density_is_searched_rightly():
    samples = np.concatenate([np.zeros((400_000, 1)), tones(2, 16000), np.zeros((300_000, 1)), tones(1, 16000)])
    everything = whole(data := written(samples, 16000, "FLAC"))
    for key in range(30):
        found, start = stretch(data, key, len(samples), 50_000, 16000)
        np.testing.assert_array_equal(found, everything[:, start : start + 50_000])


def test_a_shorter_file_is_padded_with_zeros():
    found = audio.Decode(8000, mono=False, seconds=4, random=True)(sound("flac"))
    assert found.shape == (2, 32000) and not found[:, 24000:].any()
    np.testing.assert_array_equal(found[:, :24000], audio.Decode(8000, mono=False)(sound("flac")))


@pytest.mark.parametrize("kind", ["wav", "flac", "aac"])
def test_bytes_paths_and_cells_read_alike_and_leave_nothing_open(kind, tmp_path):
    (path := tmp_path / "concat:a?b #.bin").write_bytes(data := sound(kind))
    forms = [path, str(path), bytearray(data), np.frombuffer(data, np.uint8)]
    forms += [{"bytes": data, "path": "elsewhere.wav"}, {"bytes": None, "path": str(path)}]
    before = len(os.listdir("/proc/self/fd"))
    for form in forms:
        np.testing.assert_array_equal(whole(form), whole(data))
    with pytest.raises(bl.FormatError):
        whole(data[:20] + bytes(20) + data[40:-9])
    assert len(os.listdir("/proc/self/fd")) == before


def test_files_as_taggers_and_pipes_leave_them():
    id3v2, id3v1 = b"ID3\4\0\0\0\0\1\0" + bytes(128), b"TAG" + b"x" * 125
    ape = b"item" + b"APETAGEX" + struct.pack("<4I8x", 2000, 36, 1, 0)
    for kind in ("flac", "mp3"):
        np.testing.assert_array_equal(whole(id3v2 + sound(kind) + ape + id3v1), whole(sound(kind)))
    np.testing.assert_array_equal(whole(id3v2 + bytes(99) + sound("mp3") + bytes(99)), whole(sound("mp3")))
    flac, wav = sound("flac"), sound("wav")
    np.testing.assert_array_equal(whole(flac[:22] + bytes(4) + flac[26:]), whole(flac))
    for size in (b"\xff" * 4, b"\0\xf0\xff\x7f"):
        np.testing.assert_array_equal(whole(wav[:4] + size + wav[8:40] + size + wav[44:]), whole(wav))


@pytest.mark.parametrize("kind", NEARNESS)
def test_a_cut_file_is_an_error_whichever_stretch_is_read(kind, tmp_path):
    data, path = sound(kind), tmp_path / "cut.bin"
    for size in (0, 3, 30, len(data) // 3 + 1, len(data) * 3 // 4 + 1, len(data) - 300):
        path.write_bytes(data[:size])
        for decode in (whole, audio.Decode(seconds=0.1)):
            with pytest.raises(bl.FormatError, match=r"cannot decode the sound in .*cut\.bin"):
                decode(path)


@pytest.mark.parametrize("kind", ["flac", "vorbis", "opus", "mp3", "mp3 without a tag", "aac"])
@pytest.mark.parametrize("filler", [b"\0", b"\x5a"])
def test_damage_in_the_middle_is_an_error(kind, filler):
    data = bytearray(sound(kind))
    data[len(data) // 2 : len(data) // 2 + 1500] = filler * 1500
    for decode in (whole, audio.Decode(seconds=2.5, random=True), lambda data: describe_sound(data, decode=True)):
        with pytest.raises(bl.FormatError, match="damaged"):
            decode(data)


def test_a_cut_between_frames_or_pages_is_noticed():
    for kind, marker in (("flac", b"\xff\xf8"), ("vorbis", b"OggS"), ("mp3", sound("mp3")[:2])):
        with pytest.raises(bl.FormatError, match="cut short"):
            whole(sound(kind)[: sound(kind).rindex(marker)])


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (lambda: video(), bl.FormatError, "it has no audio track"),
        (lambda: b"#EXTM3U\nother.wav", bl.FormatError, "expected an audio track in WAV"),
        (lambda: written(np.zeros(0), 8000, "WAV"), bl.FormatError, "holds no sound"),
        (lambda: written(np.array([0, np.nan]), 8000, "WAV", "FLOAT"), bl.FormatError, "not finite"),
        (lambda: sound("vorbis") + sound("opus"), bl.FormatError, "several streams"),
        (lambda: written(np.zeros(40000), 1, "WAV"), bl.FormatError, "the limit is 536,870,912"),
        (lambda: {"bytes": None, "path": None}, bl.FormatError, "it is null"),
        (lambda: {"bytes": b"", "path": "a.wav"}, bl.FormatError, "in a.wav: the file is empty"),
        (lambda: {"array": [0], "sampling_rate": 1}, TypeError, r"Audio\(decode=False\)"),
        (lambda: (b"", 1), TypeError, r"transform=\(decode, None\)"),
        (lambda: "no such file.wav", FileNotFoundError, "no such file.wav"),
    ],
)
def test_what_is_no_sound_is_named(value, error, message):
    with pytest.raises(error, match=message):
        audio.Decode(16000)(value())


@pytest.mark.parametrize(
    "arguments", [{"sample_rate": 0}, {"seconds": 0}, {"seconds": "1"}, {"seconds": np.inf}, {"random": True}]
)
def test_wrong_arguments_are_named(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        audio.Decode(**arguments)


@pytest.mark.parametrize("module", ["av", "soundfile", "soxr"])
def test_a_missing_extra_is_named_at_once(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=r"batchline\[audio\]"):
        audio.Decode()


def test_the_packages_import_without_their_libraries():
    run_script(
        "import sys, batchline.audio, batchline.video; assert not {'av', 'soundfile', 'soxr'} & set(sys.modules)"
    )


def test_random_stretches_from_shards_keep_the_promises_and_bad_ones_are_named(tmp_path):
    with bl.ShardWriter(str(tmp_path / "%d.tar")) as writer:
        for kind in ("wav", "flac", "opus", "vorbis", "mp3", "aac"):
            writer.write({"__key__": kind, "audio": sound(kind)})
        writer.write({"__key__": "broken", "audio": sound("wav")[:999]})
    shards = bl.Shards(tmp_path / "0.tar", ["audio"])
    steps = ([audio.Decode(8000, seconds=0.2, random=True), audio.LogMel(8000, n_mels=20)],)
    first, second = check_promises(bl.Subset(shards, range(6)), batch_size=3, transform=steps)
    assert first[0][0].shape == (3, 20, 10) and not np.array_equal(first[0][0], second[0][0])
    with pytest.raises(bl.FormatError, match=r"(?s)cut short.*key 'broken'"):
        list(bl.DataLoader(shards, 7, transform=steps))
    assert len(next(iter(bl.DataLoader(shards, 7, transform=steps, on_error="skip")))[0]) == 6
