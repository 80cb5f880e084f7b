"""Sound and video."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from commanding import run, run_without, write_files, write_shards
from media.recordings import HEIGHT, WIDTH, sound, video
from PIL import Image

FLAC, MP4 = sound("flac"), video()


def places(source):
    return [(p["sample"], p["field"]) for p in run("verify", source, "--json", "-j", 0, status=1).json["problems"]]


def test_verify_decodes_sound_and_video(here):
    write_shards("s-%d.tar", [{"flac": FLAC, "mp4": MP4[:-500]}, {"wav": b"", "mp4": MP4, "clip": FLAC[:-500]}])
    assert sorted(places("s-0.tar")) == [("000000000", "mp4"), ("000000001", "clip"), ("000000001", "wav")]
    pq.write_table(pa.table({"audio": [{"bytes": data, "path": "a"} for data in (FLAC, b"<html>")]}), "t.parquet")
    assert places("t.parquet") == [(1, "audio.bytes")]
    write_files(here, {"clips/1.flac": FLAC, "clips/2.mp4": b"<html>"})
    assert places("clips") == [(1, "mp4")]


def test_without_the_extra_sound_is_left_unchecked():
    write_shards("s-%d.tar", [{"flac": FLAC}])
    result = run_without(["av"], "verify", "s-0.tar", "--json", "-j", 1)
    assert (result.status, result.json["unchecked"]) == (0, {"flac": 1})
    assert "batchline[audio]" in result.err


def test_show_describes_and_draws_them():
    write_shards("s-%d.tar", [{"flac": FLAC, "mp4": MP4}])
    heard, seen = run("show", "s-0.tar", "--fields", "flac,mp4", "--json").json["fields"]
    assert (heard["type"], heard["most_shape"], heard["seconds"]) == ("sound bytes", [2, 48000], [3, 3])
    assert (seen["type"], seen["most_shape"]) == ("video bytes", [32, HEIGHT, WIDTH])
    for field in ("flac", "mp4"):
        result = run("show", "s-0.tar", "--image", field, "--out", "sheet.png")
        assert "3 s; 16000 Hz" in result.out and not result.err
        with Image.open("sheet.png") as sheet:
            assert np.asarray(sheet.crop((20, 50, 150, 130))).std() > 5
