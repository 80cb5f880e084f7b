"""Field codecs and ShardWriter, against the webdataset package."""

import functools
import gzip
import io
import json
import os
import pickle
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import cbor2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import same
from tar_making import archive, member, npy, saved, without_urls

import batchline as bl
from batchline._formats import codecs
from batchline._formats.arrays import decode_npy, decode_ten, encode_ten
from batchline._formats.encoders import encode_field
from batchline._formats.images import SPECS

# webdataset leaves its files open.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")

GOLDEN = Path(__file__).parents[1] / "golden" / "shards"
PIXELS = (np.arange(60, dtype=np.uint8) * 4).reshape(4, 5, 3)


def theirs(urls, *spec):
    import webdataset

    return without_urls(webdataset.WebDataset(urls, shardshuffle=False).decode(*spec))


def ours(urls, **options):
    shards = bl.Shards(urls, **options)
    return without_urls(shards.__getitems__(range(len(shards))))


def sample(i):
    return {
        "__key__": f"dir.v1/é{i}",
        "cls": i,
        "txt": f"größe {i}",
        "json": {"boxes": [1, 2.5, None]},
        "a.json.gz": [i],
        "mp": {"n": [i, b"x"]},
        "npy": np.arange(6.0).reshape(2, 3) + i,
        "npz": {"u": np.arange(3), "v": np.ones((1, 2), "f2")},
        "ten": [np.arange(70, dtype="i2"), np.ones((2, 2), "f4")],
        "pyd": {1, i},
        "seg.png": PIXELS,
        "bin": bytes([i]),
    }


@pytest.mark.parametrize("name", ["sample.tgz", "mpdata.tar", "tendata.tar", "testgz.tar", "compressed.tar"])
def test_webdatasets_own_files_read_as_they_do_there(shared, name):
    path = str(shared / "data" / "webdataset" / name)
    assert same(ours(path, decode="rgb8"), theirs(path, "rgb8"))


def test_we_read_what_webdataset_writes(tmp_path):
    import torch
    import webdataset

    with webdataset.TarWriter(path := str(tmp_path / "a.tar")) as writer:
        for i in range(3):
            writer.write(sample(i) | {"pth": torch.arange(3)})
    assert same(ours(path, allow_pickle=True), theirs(path))


@pytest.mark.parametrize("ending", ["tar", "tar.gz", "tar.bz2", "tar.xz"])
def test_webdataset_reads_what_we_write(tmp_path, ending):
    with bl.ShardWriter(tmp_path / f"x-%02d.{ending}", max_count=2) as writer:
        for i in range(3):
            writer.write(sample(i))
    found = theirs(str(tmp_path / f"x-{{00..01}}.{ending}"), "rgb8")
    assert same(found, [dict(sorted(sample(i).items())) for i in range(3)])
    assert same(found, ours(tmp_path / "x-index.json", decode="rgb8", allow_pickle=True))


def test_every_image_spec_equals_webdatasets(tmp_path):
    from webdataset.autodecode import IMAGE_EXTENSIONS, imagespecs

    assert (set(SPECS), codecs.image_fields.EXTENSIONS) == (set(imagespecs), set(IMAGE_EXTENSIONS))
    with bl.ShardWriter(tmp_path / "%d.tar") as writer:
        writer.write({"jpg": PIXELS, "png": PIXELS[..., 0] / 255, "a.png.gz": np.dstack([PIXELS, PIXELS[..., 0]])})
    for spec in SPECS:
        assert same(ours(tmp_path / "0.tar", decode=spec), theirs(str(tmp_path / "0.tar"), spec)), spec


def test_zstd_shards_and_cbor_fields_come_back(tmp_path):
    with bl.ShardWriter(tmp_path / "x%d.tar.zst") as writer:
        writer.write({"cbor": {"a": [1]}, "json": {"n": np.float32(0.5), "v": np.arange(2)}})
    assert ours(tmp_path) == [{"__key__": "000000000", "cbor": {"a": [1]}, "json": {"n": 0.5, "v": [0, 1]}}]


@pytest.mark.filterwarnings("ignore:Stored array in format")
@given(arrays.arrays(arrays.scalar_dtypes() | arrays.array_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)))
def test_npy_decodes_as_numpy_does(array):
    for data in (npy(array), npy(array.T), npy(array, version=(3, 0))):
        found, expected = decode_npy(data), np.load(io.BytesIO(data))
        assert (found.dtype, found.shape, repr(found)) == (expected.dtype, expected.shape, repr(expected))
        assert found.flags.writeable


def test_ten_holds_what_upstream_cannot_and_either_byte_order():
    values = [np.array(7, "u4"), np.zeros((0, 2), "f8")]
    assert same(decode_ten(encode_ten(values)), values)
    chunks = [struct.pack(">8s8s2q", b"i2", b"", 1, 2), struct.pack(">2h", 1, 2)]
    data = b"".join(b"~TenBin~" + struct.pack(">q", len(chunk)) + chunk.ljust(64, b"\0") for chunk in chunks)
    assert same(decode_ten(data), [np.array([1, 2], "i2")])


def claiming_npz(size):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as npz:
        npz.writestr("a.npy", b"")
        npz.filelist[0].file_size = size
    return file.getvalue()


@pytest.mark.parametrize(
    ("field", "data", "message"),
    [
        ("pkl", pickle.dumps(1), "allow_pickle"),
        ("pth", b"", "allow_pickle"),
        ("pyd.gz", gzip.compress(pickle.dumps(1)), "allow_pickle"),
        ("npy", npy(np.array([None])), "allow_pickle"),
        ("npy", npy(np.zeros(9))[:-1], "needs 200 bytes, found 199"),
        ("npy", npy(np.zeros(9)).replace(b"(9,), }" + b" " * 12, b"(9999999999999,), }"), "needs 80000000000120 bytes"),
        ("npy", npy(np.zeros(20)).replace(b"(20,", b"(2 ,"), "needs 144 bytes, found 288"),
        ("mp", b"\x91" * 2000 + b"\1", "1,024 levels"),
        ("mp", b"\xc1", "not MessagePack"),
        ("mp", b"\xdd\0\1\0\0" * 1000 + bytes(2**16), "cut short"),
        ("cbor", b"\1\2", "one CBOR value, found 2"),
        ("cbor", b"\x81" * 2000 + b"\1", "nesting depth"),
        ("cbor", b"\xd8\x1c\x81\xd8\x1d\0", "contains itself"),
        ("cbor", cbor2.dumps(2 ** (8 * 4096)), "at most 4096 bytes"),
        ("npz", claiming_npz(2**31 - 1), "limit is 1 GiB"),
        ("ten", encode_ten(np.zeros(9))[:-60], "claims 72 bytes"),
        ("cls", b"cat", "invalid literal"),
        ("json", b"[" * 10**5, "recursion"),
        ("txt", b"\xff", "utf-8"),
        ("txt.gz", gzip.compress(b"abc")[:-2], "cut off"),
        ("txt.gz", gzip.compress(bytes(2**21)), "expands past the limit"),
        ("jpg", b"<html>", "expected an image.*<html>"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_cannot_be_decoded_is_named(tmp_path, monkeypatch, field, data, message):
    monkeypatch.setattr(codecs, "MOST_EXPANDED", 2**20)
    path = saved(tmp_path / "a.tar", archive(member(f"k.{field}", data), member("k.id", b"\xef\xbb\xbf4\r\n")))
    shards = bl.Shards(path, decode="rgb8")
    for read in (lambda: shards[0], lambda: shards.__getbatch__([0])):
        with pytest.raises(bl.FormatError, match=f"field '{field}' of sample 'k' in .*a.tar: .*{message}"):
            read()
    assert bl.Shards(path, ["id"])[0] == (4,)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.recursive(
        st.integers() | st.integers(-(2**99), 2**99) | st.text() | st.frozensets(st.tuples(st.integers())),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner) | inner.map(lambda value: [value, value]),
        max_leaves=12,
    ),
    st.booleans(),
)
def test_cbor_with_shared_values_reads_as_in_cbor2(value, sharing):
    data = cbor2.dumps(value, value_sharing=sharing)
    assert codecs.Decoder()({"cbor": data}) == {"cbor": cbor2.loads(data)}


def test_large_sound_fields_are_read(monkeypatch):
    monkeypatch.setattr(codecs, "_ALWAYS_PLAUSIBLE", 2**19)
    long, zeros = list(range(20_000)), bytes(2**21)
    sample = {"mp": encode_field("mp", long), "bin.gz": gzip.compress(zeros)}
    assert codecs.Decoder()(sample) == {"mp": long, "bin.gz": zeros}


def test_small_fields_that_expand_are_refused_within_caps_on_memory_and_time(tmp_path):
    doubled = cbor2.dumps(functools.reduce(lambda inner, _: [inner, inner], range(40), 1), value_sharing=True)
    fields = {
        "cbor": doubled,
        "key.cbor": b"\xa1" + doubled + b"\1",
        "mp": b"\xdd\0\x10\0\0" * 1000 + bytes(2**20),
        "bin.gz": gzip.compress(bytes(2**24)) * 80,
        "json.gz": gzip.compress(b"[") + gzip.compress(b"[]," * 2**21) * 80 + gzip.compress(b"0]"),
        "npz": claiming_npz(2**31 - 1),
    }
    path = saved(tmp_path / "a.tar", archive(*(member(f"{n}.{name}", fields[name]) for n, name in enumerate(fields))))
    code = """
import os, resource, sys, batchline as bl, cbor2, msgpack
shards = bl.Shards(sys.argv[1])
used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
resource.setrlimit(resource.RLIMIT_AS, (used + 400 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for index in range(len(shards)):
    try:
        shards[index]
    except bl.FormatError as error:
        print(error)
"""
    said = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True).stdout
    causes = ["1,048,576 values", "1,048,576 values", "cut short", "1,024 MiB", "MiB", "1 GiB"]
    assert [cause in line for cause, line in zip(causes, said.splitlines(), strict=True)] == [True] * 6, said


def test_an_npz_field_asks_for_a_dict(tmp_path):
    with bl.ShardWriter(tmp_path / "%d.tar") as writer, pytest.raises((TypeError, ValueError), match="dict of arrays"):
        writer.write({"npz": np.ones(2)})


def write_golden(folder):
    with bl.ShardWriter(folder / "x-%02d.tar", max_count=2) as writer:
        for i in range(3):
            writer.write({"__key__": f"é{i}", "cls": i, "txt": "t", "json": [i], "ten": np.arange(2, dtype="u1")})


def test_writing_is_reproducible_and_stored_shards_still_open(tmp_path):
    write_golden(tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {
        file.name: file.read_bytes() for file in GOLDEN.iterdir()
    }
    expected = {"__key__": "é2", "cls": 2, "json": [2], "ten": [np.arange(2, dtype="u1")], "txt": "t"}
    assert same(ours(GOLDEN / "x-index.json")[2], expected)


def test_shards_stay_within_max_bytes_but_take_any_one_sample(tmp_path):
    with bl.ShardWriter(tmp_path / "x-%d.tar", max_bytes=30_720) as writer:
        for size in [9000] * 4 + [50_000, 1]:
            writer.write({"bin": bytes(size)})
    listed = json.loads((tmp_path / "x-index.json").read_text())["shardlist"]
    assert [(shard["nsamples"], shard["filesize"]) for shard in listed] == [
        (3, 30720),
        (1, 20480),
        (1, 61440),
        (1, 10240),
    ]


def test_only_whole_shards_are_seen_and_a_failed_run_leaves_no_list(tmp_path):
    write_golden(tmp_path)
    with pytest.raises(KeyError), bl.ShardWriter(tmp_path / "x-%02d.tar") as writer:
        writer.write({"cls": 9})
        assert len(bl.Shards(tmp_path)) == 3
        raise KeyError
    assert sorted(os.listdir(tmp_path)) == ["x-00.tar", "x-01.tar"]
    assert bl.Shards(tmp_path / "x-00.tar")[0]["cls"] == 9
    with pytest.raises(ValueError, match="closed"):
        writer.write({"cls": 1})


@pytest.mark.parametrize(
    "bad",
    [
        {"__key__": "first", "txt": ""},
        {"__key__": "a.b", "txt": ""},
        {"__key__": "../a", "txt": ""},
        {"__key__": "__a__/b", "txt": ""},
        {"__key__": "a"},
        {"a/b": ""},
        {"txt": "", "TXT": ""},
        {"a.txt": "", "cls": 1.5},
        {"xyz": [1]},
        {"json": "not JSON"},
        {"png": PIXELS * 2.0},
        ("txt", ""),
    ],
)
def test_a_sample_that_would_not_read_back_is_refused_and_leaves_no_trace(tmp_path, bad):
    with bl.ShardWriter(tmp_path / "%d.tar") as writer:
        writer.write({"__key__": "first", "cls": 1})
        with pytest.raises((TypeError, ValueError)):
            writer.write(bad)
        writer.write({"__key__": 2, "cls": np.int8(2)})
    assert ours(tmp_path / "index.json") == [{"__key__": "first", "cls": 1}, {"__key__": "2", "cls": 2}]


@pytest.mark.parametrize("pattern", ["x.tar", "%d-%d.tar", "%s.tar", "%d/x.tar", "s3://bucket/%d.tar"])
def test_a_pattern_needs_one_number_in_a_local_file_name(pattern):
    with pytest.raises(ValueError, match="pattern"):
        bl.ShardWriter(pattern)


def test_undecoded_samples_are_copied_as_they_are(tmp_path):
    sample = {"__key__": "a", "txt.gz": "text", "bin.gz": b"bytes", "cls": 1}
    with bl.ShardWriter(tmp_path / "old-%d.tar") as writer:
        writer.write(sample)
    with bl.ShardWriter(tmp_path / "new-%d.tar") as writer:
        for raw in bl.Stream.shards(tmp_path / "old-0.tar").read_tars():
            writer.write(raw)
    assert without_urls(bl.Stream.shards(tmp_path / "new-0.tar").read_tars().decode()) == [sample]


def test_a_writer_that_is_never_closed_says_what_is_lost(tmp_path):
    writer = bl.ShardWriter(tmp_path / "out" / "x-%d.tar", max_count=1)
    writer.write({"cls": 0})
    writer.write({"cls": 1})
    with pytest.warns(RuntimeWarning, match=r"never closed, so .*x-1\.tar"):
        del writer
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["x-0.tar"]


def test_a_field_that_would_not_be_stored_is_refused(tmp_path):
    with bl.ShardWriter(tmp_path / "x-%d.tar") as writer, pytest.raises(ValueError, match="'__note' cannot be a field"):
        writer.write({"cls": 0, "__note": "text"})


@pytest.mark.parametrize("options", [{"fields": {"jpg", "cls"}}, {"fields": {"y": "cls"}}, {"allow_pickle": "false"}])
def test_options_that_would_be_misread_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        bl.Shards("a.tar", counts=1, **options)
