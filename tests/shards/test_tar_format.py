"""Tars as people make them, and damaged ones, through the index and through a stream."""

import bz2
import gzip
import itertools
import lzma
import os
import shutil
import subprocess
import tarfile

import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tar_making import archive, by_index, by_pipe, by_stream, link, member, numbered, saved, without_urls

import batchline as bl
from batchline._native.tar import Splitter

COMPRESSORS = {"gzip": gzip.compress, "bzip2": bz2.compress, "xz": lzma.compress, "zstd": zstandard.compress}
FORMS = [tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]
any_way = pytest.mark.parametrize("read", [by_index, by_stream, by_pipe])
both_ways = pytest.mark.parametrize("read", [by_index, by_stream])


@any_way
@pytest.mark.parametrize("form", FORMS)
def test_names_as_people_give_them(tmp_path, read, form):
    keys = [
        "./a",
        "v1.2/b",
        "d" * 120 + "/" + "e" * 80,
        "été/猫",
        "raw\udcff",
        "../../up",
        "/abs/$(touch x)",
        "BZh91AY&SY",
    ]
    keys += ["n" * 300] * (form != tarfile.USTAR_FORMAT)
    content = archive(
        *(member(f"{key}.{field}", b"x", form) for key in keys[::-1] for field in ("JPG", "seg.Png", "É"))
    )
    expected = [{"__key__": key, "jpg": b"x", "seg.png": b"x", "é": b"x"} for key in keys[::-1]]
    assert read(saved(tmp_path / "a.tar", content)) == expected
    assert os.listdir(tmp_path) == ["a.tar"]


@any_way
def test_litter_is_ignored_even_within_a_sample(tmp_path, read):
    litter = [
        "._a.jpg",
        "d/._a.cls",
        ".DS_Store",
        "d/.DS_Store",
        "README",
        "__meta__/a.txt",
        "./__x__/b.jpg",
        "a.__url__",
    ]
    content = archive(
        tarfile.TarInfo.create_pax_global_header({"comment": "from git archive"}),
        member("v1.0", type=tarfile.DIRTYPE),
        member("a.jpg", b"1"),
        *(member(name, b"junk" * 2000) for name in litter),
        member("b.jpg", type=tarfile.SYMTYPE, linkname="/etc/hostname"),
        member("a.cls", b""),
    )
    assert read(saved(tmp_path / "a.tar", content)) == [{"__key__": "a", "jpg": b"1", "cls": b""}]


@any_way
@pytest.mark.parametrize("form", FORMS[1:])
def test_hard_links_give_their_targets_bytes(tmp_path, read, form):
    long = "k" * 200
    content = archive(
        member("LICENSE", b"l"),
        member(f"{long}.TXT", b"one", form),
        link("b.txt", f"{long}.TXT", form),
        link("b.txt", "b.txt"),
        link("c.txt", "b.txt"),
        link("c.doc", "LICENSE"),
    )
    assert read(saved(tmp_path / "a.tar", content)) == [
        {"__key__": long, "txt": b"one"},
        {"__key__": "b", "txt": b"one"},
        {"__key__": "c", "txt": b"one", "doc": b"l"},
    ]


@any_way
@pytest.mark.parametrize("spelling", ["d/a.txt", "./d/a.txt", "d//a.txt", "d/./a.txt", "e/../d/a.txt"])
def test_a_link_finds_its_target_as_tarfile_does(tmp_path, read, spelling):
    for number, (name, target) in enumerate([(spelling, "d/a.txt"), ("d/a.txt", spelling)]):
        path = saved(tmp_path / f"{number}.tar", archive(member(name, b"x"), link("b.txt", target)))
        with tarfile.open(path) as reference:
            assert read(path)[1] == {"__key__": "b", "txt": reference.extractfile("b.txt").read()}


@any_way
def test_a_hard_link_to_a_symbolic_link_is_passed_over_like_it(tmp_path, read):
    symbolic = member("b.txt", type=tarfile.SYMTYPE, linkname="a.txt")
    content = archive(member("a.txt", b"x"), symbolic, link("c.txt", "./b.txt"), link("d.txt", "c.txt"))
    assert read(saved(tmp_path / "a.tar", content)) == [{"__key__": "a", "txt": b"x"}]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["a", "b", "v1.2/a", "./b"]), st.sets(st.sampled_from(["X", "seg.Png", "_x", "É", ""]))
        ),
        min_size=1,
        max_size=6,
        unique_by=str,
    ).filter(lambda samples: all(one[0] != other[0] for one, other in itertools.pairwise(samples)))
)
def test_keys_that_come_back_and_field_names_are_as_in_webdataset(tmp_path, samples):
    from webdataset.tariterators import group_by_keys

    names = [f"{key}.{field}" for key, fields in samples for field in [*sorted(fields), "cls"]]
    files = [{"fname": name, "data": b"%d" % number, "__url__": ""} for number, name in enumerate(names)]
    path = saved(tmp_path / "a.tar", archive(*(member(file["fname"], file["data"]) for file in files)))
    assert by_index(path) == by_stream(path) == without_urls(group_by_keys(files))


def test_a_member_that_was_added_again_to_scattered_ones_is_refused(tmp_path):
    path = saved(tmp_path / "a.tar", archive(*(member(name) for name in ["a.x", "b.x", "a.y", "b.y", "a.x"])))
    with pytest.raises(bl.FormatError, match=r"'a' has the field 'x' twice.*repack"):
        by_index(path)


@pytest.mark.parametrize("read", [by_index, by_stream])
def test_a_small_file_that_expands_without_bound_is_refused(tmp_path, monkeypatch, read):
    monkeypatch.setattr("batchline._formats.tar.stream._ALWAYS_PLAUSIBLE", 2**20)
    content = archive(member("a.bin", bytes(2**23)))
    assert len(read(saved(tmp_path / "a.tgz", gzip.compress(content)))[0]["bin"]) == 2**23
    with pytest.raises(bl.FormatError, match=r"a.tar.zst expands past the limit of .* 2,000 times its size"):
        read(saved(tmp_path / "a.tar.zst", zstandard.compress(content)))


def test_a_pipe_says_how_to_repack_when_a_links_target_was_too_large_to_keep(tmp_path):
    path = saved(tmp_path / "a.tar", archive(member("a.bin", b"x" * (70 << 20)), link("b.bin", "a.bin")))
    assert [len(sample["bin"]) for sample in by_stream(path)] == [70 << 20] * 2
    with pytest.raises(bl.FormatError, match="--hard-dereference"):
        by_pipe(path)


@pytest.mark.skipif(not shutil.which("tar"), reason="there is no tar program")
@both_ways
def test_the_output_of_the_tar_program(tmp_path, read):
    (folder := tmp_path / "data.v2").mkdir()
    names = ["a.cls", "a.txt", "b" * 150 + ".cls"]
    (folder / names[0]).write_text("1")
    (folder / names[1]).write_text("text")
    os.link(folder / names[0], folder / names[2])
    subprocess.run(
        ["tar", "-czf", tmp_path / "a.tgz", *(f"./data.v2/{name}" for name in names)], cwd=tmp_path, check=True
    )
    assert read(str(tmp_path / "a.tgz")) == [
        {"__key__": "./data.v2/a", "cls": b"1", "txt": b"text"},
        {"__key__": "./data.v2/" + "b" * 150, "cls": b"1"},
    ]


@pytest.mark.parametrize("form", FORMS[1:])
def test_a_member_over_8_gb(tmp_path, form):
    size = 9 << 30
    with open(tmp_path / "a.tar", "wb") as file:
        file.write(member("a.cls", b"1") + member("a.bin", form=form, size=size))
        file.seek(size, os.SEEK_CUR)
        file.write(archive(member("b.cls", b"2")))
    shards = bl.Shards(tmp_path / "a.tar", ["cls"])
    assert [shards[0], shards[1]] == [(1,), (2,)]


@any_way
@pytest.mark.parametrize("kind", [None, *COMPRESSORS])
def test_joined_archives_start_their_keys_afresh_and_compression_is_known_by_content(tmp_path, read, kind):
    compress = COMPRESSORS.get(kind, bytes)
    parts = [archive(member("a.cls", b"1")) + bytes(8192), archive(member("a.txt", b"2" * 10**6))]
    path = saved(tmp_path / "a.tar", b"".join(map(compress, parts)))
    assert read(path) == [{"__key__": "a", "cls": b"1"}, {"__key__": "a", "txt": b"2" * 10**6}]


def test_members_that_are_not_adjacent_are_united_or_refused(tmp_path):
    path = saved(tmp_path / "a.tar", archive(*(member(n, n.encode()) for n in ["b.x", "a.x", "c.x", "a.y", "b.y"])))
    assert by_index(path) == [
        {"__key__": "b", "x": b"b.x", "y": b"b.y"},
        {"__key__": "a", "x": b"a.x", "y": b"a.y"},
        {"__key__": "c", "x": b"c.x"},
    ]
    with pytest.raises(bl.FormatError, match=r"a.tar, offset 3072: .*'a' are not adjacent.*tar --sort=name"):
        by_stream(path)


@both_ways
def test_a_cut_anywhere_is_an_error_with_the_offset(tmp_path, read):
    content = archive(member("a.cls", b"1"), member("é.txt", b"x" * 600), member("l" * 101 + ".txt", b"", FORMS[2]))
    for size in {n for edge in range(0, len(content), 512) for n in (edge, edge + 1, edge + 511)}:
        with pytest.raises(bl.FormatError, match=rf"{size}.tar, offset {size}: .*(cut off|empty file)"):
            read(saved(tmp_path / f"{size}.tar", content[:size]))


@both_ways
@pytest.mark.parametrize("kind", COMPRESSORS)
def test_damaged_compression_is_an_error(tmp_path, read, kind):
    whole = COMPRESSORS[kind](numbered(0, 20))
    for number, content in enumerate([whole[:-1], whole[: len(whole) // 2], whole + b"junk", whole[:30] + whole[34:]]):
        with pytest.raises(bl.FormatError, match=rf"{number}.tar.*offset \d+"):
            read(saved(tmp_path / f"{number}.tar", content))


GOOD = member("a.cls", b"1")


@both_ways
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "offset 0: .*empty file"),
        (b"<!DOCTYPE html><title>404 Not Found</title>", "offset 0: .*HTML.*404 Not Found"),
        (b"\n<html>" + b"sorry " * 500, "offset 0: .*HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\3\4" + b"z" * 600, "a zip file"),
        (archive(GOOD, b"c" + GOOD[1:]), "offset 1024: bad checksum"),
        (archive(GOOD, bytes(512), GOOD), "offset 1024: .*one block of zeros"),
        (GOOD + bytes(2 << 20), "offset 1024: .*zeros"),
        (archive(GOOD) + b"junk", "offset 2052: .*cut off"),
        (archive(GOOD, member("a.CLS", b"2")), "offset 1024: sample 'a' has the field 'cls' twice"),
        (archive(GOOD, link("b.cls", "gone.cls")), "offset 1024: .*hard link to 'gone.cls'"),
        (archive(member("a.bin", type=tarfile.GNUTYPE_SPARSE)), "sparse"),
        (archive(member("x", type=tarfile.XHDTYPE, size=2**30)), "offset 0: .*limit is 1 MiB"),
        (archive(member("x", b"99 path=a\n", type=tarfile.XHDTYPE), GOOD), "offset 512: a pax header is malformed"),
        (archive(member("a.bin", form=FORMS[2], size=2**39)), "cut off inside 'a.bin'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named_with_its_place(tmp_path, read, content, message):
    with pytest.raises(bl.FormatError, match=f"bad.tar.*{message}"):
        read(saved(tmp_path / "bad.tar", content))


@pytest.mark.parametrize("command", ["cat '{}'; exit 3", "(cat '{}'; exit 3) | cat", "exit 3 # {}"])
def test_a_command_that_fails_is_an_error_even_after_a_whole_archive(tmp_path, command):
    with pytest.raises(OSError, match="exited with status 3"):
        by_stream("pipe:" + command.format(saved(tmp_path / "a.tar", numbered(0, 3))))


names = st.text("aB./é_", min_size=1, max_size=4) | st.just("x" * 130)


@given(
    st.dictionaries(names.map(lambda name: name.replace(".", "") + "k"), st.binary(max_size=1100), max_size=5),
    st.sampled_from(FORMS[1:]),
    st.integers(1, 2000),
)
def test_the_size_of_the_pieces_changes_nothing(samples, form, size):
    content = archive(*(member(f"d/{key}.bin", data, form) for key, data in samples.items()))
    splitter, found = Splitter("u", None), []
    for start in range(0, len(content), size):
        splitter.feed(content[start : start + size], found)
    splitter.finish(found)
    assert found == [{"__key__": f"d/{key}", "__url__": "u", "bin": data} for key, data in samples.items()]
