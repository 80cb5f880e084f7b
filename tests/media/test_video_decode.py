import io
import os
import platform
import sys

import av
import numpy as np
import pytest
from recordings import HEIGHT, WIDTH, plain_decode, remuxed, sound, video
from support import check_promises, run_script, same

import batchline as bl
from batchline import vision
from batchline._context.running import draw_key, keyed
from batchline._formats.media import video as video_files
from batchline._formats.media.video import Video, describe_video, open_video
from batchline.video import Clips, Decode
from batchline.video._reader import ClipReader

# FFmpeg rounds colours in another way on other processors.
LEVELS = 0 if platform.machine() == "x86_64" else 3
PAIRS = [(codec, format) for codec in ("h264", "h265", "vp9", "av1") for format in ("mp4", "matroska")]
PAIRS += [("vp9", "webm"), ("av1", "webm"), ("h264 with open groups", "mp4"), ("h264 with open groups", "matroska")]


def assert_near(found, expected):
    assert found.shape == expected.shape and found.dtype == np.uint8
    assert abs(found.astype(int) - expected).max() <= LEVELS


def check_every_frame(data):
    expected = plain_decode(data)
    total, reader = len(expected), ClipReader(None)
    with open_video(data) as opened:
        index = opened.scan()
        assert index.frames == total
        for numbers in [*([n] for n in range(total)), range(total), range(total // 9, total, 4), range(0, total, 11)]:
            assert_near(reader.read(opened, index, numbers), expected[numbers])


@pytest.mark.parametrize(("codec", "format"), PAIRS)
def test_each_frame_is_that_of_a_plain_decode_and_comes_from_its_key_frame(codec, format, monkeypatch):
    monkeypatch.delattr(Video, "all_frames")
    check_every_frame(video(codec, format, uneven=True, start=5000))


@pytest.mark.parametrize(
    ("codec", "format"), [("vp8", "webm"), ("mpeg4", "avi"), ("h264", "avi"), ("h264 with intra refresh", "mp4")]
)
def test_so_is_it_where_key_frames_are_no_help(codec, format):
    check_every_frame(video(codec, format))


def in_decoding_order(packets):
    for number, packet in enumerate(packets):
        packet.pts = packet.dts = number * 640
    return packets


@pytest.mark.parametrize(
    "make",
    [
        lambda: video(start=-520),  # an edit list hides the first frames
        lambda: video(movflags="frag_keyframe+empty_moov"),
        lambda: video(frames=1),
        lambda: remuxed(video(), "mp4", in_decoding_order),
        lambda: remuxed(video("h265"), "matroska", lambda all: all[[p.is_keyframe for p in all].index(True, 1) :]),
    ],
)
def test_so_is_it_in_files_that_were_cut_and_joined_without_encoding(make):
    check_every_frame(make())


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_tag_that_is_not_utf_8_does_no_harm(format):
    clean = video(format=format)
    tagged = clean.replace(b"Lavf", "Käse".encode("latin-1"))
    assert tagged != clean and same(Decode(4)(tagged), Decode(4)(clean))


def test_nothing_needs_what_only_some_builds_of_python_have():
    run_script(f"""
        import os, sys
        for name in ("memfd_create", "pidfd_open"):
            vars(os).pop(name, None)
        sys.path.append({os.path.dirname(__file__)!r})
        import batchline as bl, batchline.video, recordings
        clips = bl.DataLoader([recordings.video()] * 2, 2, transform=batchline.video.Decode(4), num_workers=1)
        assert next(iter(clips)).shape[:2] == (2, 4)
    """)


@pytest.mark.parametrize("claimed", [5, 5000])
def test_a_wrong_frame_count_in_the_header_is_ignored(claimed):
    data = bytearray(video("vp9"))
    at = data.index(b"stts") + 12
    data[at : at + 4] = claimed.to_bytes(4)
    assert_near(Decode(2, None)(data), plain_decode(bytes(data))[[0, -1]])
    assert describe_video(data, decode=True).frames == len(plain_decode(bytes(data)))


@pytest.mark.parametrize(
    "settings",
    [
        {"colorspace": 1},
        {"colorspace": 1, "color_range": 2},
        {"colorspace": 6, "color_range": 2},
        {"colorspace": 9},
        {"colorspace": 1, "color_range": 2, "codec": "vp9"},
        {"colorspace": 1, "pixels": "yuv420p10le", "codec": "av1", "size": (64, 64)},
        {"pixels": "yuv444p", "size": (47, 63)},
        {"codec": "vp9", "size": (47, 63)},
        {"size": (30, 1030)},
    ],
)
def test_colours_are_those_of_ffmpeg(settings):
    data = video(frames=2, **settings)
    assert_near(Decode(2)(data), plain_decode(data))


def test_the_stated_colour_space_and_range_count():
    clips = [Decode(1)(video(frames=2, **s)) for s in ({}, {"colorspace": 1}, {"colorspace": 1, "color_range": 2})]
    assert abs(np.diff(np.array(clips, int), axis=0)).max(axis=(1, 2, 3, 4)).min() > 10


CHAINS = [
    vision.Compose([vision.RandomResizedCrop(20, (0.05, 0.5)), vision.RandomHorizontalFlip(), vision.ColorJitter(0.5)]),
    vision.Compose([vision.Resize(17, "bicubic"), vision.RandomCrop(7), vision.RandomErasing(1)]),
    vision.Compose([vision.RandomErasing(1), vision.RandomCrop(30, padding=9), vision.TrivialAugmentWide()]),
    vision.Views([vision.RandomCrop(9), vision.RandomCrop(5)]),
    vision.Compose([vision.RandomCrop(9), lambda pixels: pixels // int(bl.rng().integers(1, 9))]),
    bl.RandomResizedCrop(16, flip=True),
]


@pytest.mark.parametrize("turn", [0, 90, 180, -90])
def test_frames_are_upright_and_a_chain_treats_all_alike(turn):
    frames = np.rot90(plain_decode(data := video(frames=3, turn=turn)), turn // 90, (1, 2))
    assert_near(upright := Decode(3)(data), frames)
    assert describe_video(data) == (3, 0.12, *frames.shape[1:3])
    for key, chain in enumerate(CHAINS * 3):
        with keyed(key):
            found = Decode(3, transform=chain)(data)
        with keyed(key):
            clip_key, expected = draw_key(), []
        for frame in upright:
            with keyed(clip_key):
                expected.append(chain(frame))
        assert same(found, bl.collate(expected)), chain


def test_a_chain_may_give_normalised_tensors():
    torch = pytest.importorskip("torch")
    chain = vision.Compose([vision.CenterCrop(8), vision.ToTensor(), vision.Normalize([0.5] * 3, [0.2] * 3)])
    assert torch.equal(Decode(2, transform=chain)(video()), torch.stack([*map(chain, Decode(2)(video()))]))


def numbers_in(clip):
    frames = Decode(32)(video())
    return [next(n for n, frame in enumerate(frames) if np.array_equal(frame, pixels)) for pixels in clip]


def test_which_frames_are_taken():
    assert numbers_in(Decode(3, 5)(video())) == [0, 5, 10]
    assert numbers_in(Decode(4, None)(video())) == [0, 10, 21, 31]
    assert numbers_in(Decode(63, None)(video()))[::2] == list(range(32))
    starts, parts = set(), set()
    for key in range(16):
        with keyed(key):
            first, second = numbers_in(Decode(2, 29, random=True)(video()))
            spread = numbers_in(Decode(4, None, random=True)(video()))
        assert second == first + 29 and [number // 8 for number in spread] == [0, 1, 2, 3]
        starts.add(first), parts.add(tuple(spread))
    assert starts == {0, 1, 2} and len(parts) > 12


@pytest.mark.parametrize(
    "settings",
    [{}, {"movflags": "frag_keyframe+empty_moov"}, {"format": "matroska"}, {"codec": "mpeg4", "format": "avi"}],
)
def test_a_cut_file_is_an_error_whichever_frames_are_read(settings, tmp_path):
    data, path = video(**settings), tmp_path / "cut.bin"
    for size in (0, 3, 30, len(data) // 3, len(data) * 3 // 4, len(data) - 200):
        path.write_bytes(data[:size])
        with pytest.raises(bl.FormatError, match=r"cannot decode the video in .*cut\.bin"):
            Decode(1)(path)


def test_a_webm_file_of_unstated_size_is_read_unless_it_is_cut():
    data = bytearray(video("vp9", "webm"))
    at = data.index(b"\x18\x53\x80\x67") + 4
    data[at : at + 8] = b"\x01" + b"\xff" * 7
    assert_near(Decode(32)(data), plain_decode(video("vp9", "webm")))
    with pytest.raises(bl.FormatError, match="cut short"):
        Decode(1)(data[: len(data) // 2])


@pytest.mark.parametrize(("codec", "format"), PAIRS[:8])
def test_damage_in_the_middle_is_an_error(codec, format):
    data = bytearray(video(codec, format, uneven=True, start=5000))
    with av.open(io.BytesIO(data)) as container:
        packet = [packet for packet in container.demux() if packet.is_keyframe][1]
    data[packet.pos + packet.size // 2 : packet.pos + packet.size + 40] = bytes(packet.size - packet.size // 2 + 40)
    for decode in (Decode(32), lambda data: describe_video(data, decode=True)):
        with pytest.raises(bl.FormatError, match="damaged"):
            decode(data)


def test_what_cannot_give_the_clip_is_named(monkeypatch):
    def refusal(decode, data):
        with pytest.raises(bl.FormatError) as caught:
            decode(data)
        return str(caught.value)

    assert "it has no video track" in refusal(Decode(1), sound("aac"))
    assert "expected a video track in MP4" in refusal(Decode(1), sound("wav"))
    assert "it has 32 frames, and 9 frames with stride=4 span 33" in refusal(Decode(9, 4), video())
    assert "the limit is 4,294,967,296" in refusal(Decode(60000, None), video(frames=2, size=(30, 1030)))
    monkeypatch.setattr(video_files, "MOST_FRAMES", 31)
    assert "the limit of 31 frames" in refusal(Decode(1), video(format="matroska"))
    monkeypatch.setattr(video_files, "MOST_PIXELS", 999)
    assert "64 × 48 pixels, and the limit is 999" in refusal(Decode(1), video())
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ModuleNotFoundError, match=r"batchline\[video\]"):
        Decode(1)


def test_decoding_starts_no_thread_and_leaves_nothing_open():
    def count(folder):
        return len(os.listdir(f"/proc/self/{folder}"))

    for data in [video(frames=2, colorspace=1, pixels="yuv420p10le"), *(video(c, "mp4", 4) for c, _ in PAIRS[:8:2])]:
        threads, files = count("task"), count("fd")
        assert max(Decode(2, transform=lambda _: count("task"))(data)) <= threads
        assert count("fd") == files


def test_random_clips_keep_the_promises():
    videos = [(video(*pair, uneven=True, start=5000), label) for label, pair in enumerate(PAIRS[:8:2])]
    first, second = check_promises(
        videos, batch_size=2, transform=(Decode(3, 2, random=True, transform=CHAINS[0]), None)
    )
    assert first[0][0].shape == (2, 3, 20, 20, 3) and not same(first, second)


@pytest.fixture
def folder(tmp_path):
    for name, data in {"1.mp4": video(), "2.webm": video("vp8", "webm"), "10.mp4": video(frames=3, turn=0)}.items():
        (tmp_path / name).write_bytes(data)
    return tmp_path


def test_clips_start_every_step(folder, caplog):
    clips = Clips(folder, 4, 2, step=9)
    assert [os.path.basename(path) for path in clips.paths] == ["1.mp4", "2.webm", "10.mp4"]
    assert clips.counts.tolist() == [3, 3, 0] and "too short for a clip, such as" in caplog.text
    videos = [plain_decode(video()), plain_decode(video("vp8", "webm"))]
    assert_near(np.array(list(clips)), np.array([v[start : start + 7 : 2] for v in videos for start in (0, 9, 18)]))
    assert same(clips[-1], clips[5])
    assert Clips(folder, 3).counts.tolist() == [10, 10, 1]
    with pytest.raises(bl.EmptyError, match="spans 33 frames, and the longest video has 32"):
        Clips(folder, 33)


def test_clips_with_labels_keep_the_promises(folder):
    clips = Clips(folder, 2, 3, step=20, transform=CHAINS[0])
    first, _ = check_promises((clips, np.repeat([7, 8, 9], clips.counts)), batch_size=2, shuffle=True)
    assert sorted(np.concatenate([labels for _, labels in first])) == [7, 7, 8, 8]


def test_the_index_is_made_once_and_a_changed_file_is_noticed(folder, monkeypatch):
    clips = Clips(folder, 8)
    with monkeypatch.context() as patch:
        patch.delattr(Video, "scan")
        assert Clips(folder, 2, 4)[3].shape == (2, HEIGHT, WIDTH, 3)
    (folder / "1.mp4").write_bytes(video(frames=17))
    with pytest.raises(bl.FormatError, match=r"1\.mp4 has changed"):
        clips[0]
    assert Clips(folder, 8).counts.tolist() == [2, 4, 0]


def test_a_damaged_file_is_one_bad_clip(folder, caplog):
    (folder / "1.mp4").write_bytes(video()[:999])
    clips = Clips(folder, 16)
    assert clips.counts.tolist() == [1, 2, 0] and "1 of 3 videos are damaged" in caplog.text
    with pytest.raises(bl.FormatError, match=r"1\.mp4: the file is cut short"):
        clips[0]
    assert len(next(iter(bl.DataLoader(clips, 3, on_error="skip")))) == 2
    with pytest.raises(bl.FormatError, match=r"1\.mp4: the file is cut short"):
        Clips(folder / "1.mp4", 16)
