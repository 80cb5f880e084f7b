import gzip
import lzma
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import run_script

import batchline as bl

TOKENS = np.arange(70_000, 70_012)


def llmc(path, tokens, magic=20240801, version=7):
    path.write_bytes(struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0") + tokens.tobytes())
    return path


def megatron(path, tokens, code=4):
    """Two sequences in one document."""
    tokens.tofile(path)
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 2, 2)
    path.with_suffix(".idx").write_bytes(head + struct.pack("<2i4q", 5, len(tokens) - 5, 0, 5 * tokens.itemsize, 0, 2))
    return path


def npy(path, tokens):
    np.save(path.with_suffix(".npy"), tokens)
    return path.with_suffix(".npy")


WITH_HEADER = [(llmc, "u4"), (megatron, "i4"), (npy, "i8")]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "i8"]),
    st.integers(1, 40),
    st.none() | st.integers(1, 50),
    st.lists(st.integers(0, 100), min_size=1, max_size=3),
)
def test_windows_are_slices_that_stay_within_a_file(tmp_path_factory, dtype, length, stride, extras):
    folder, expected = tmp_path_factory.mktemp("tokens"), []
    for number, extra in enumerate(extras, start=9):
        tokens = np.frombuffer(np.random.default_rng(number).bytes((length + extra) * int(dtype[1])), dtype)
        tokens.tofile(folder / f"part{number}.bin")
        expected += [tokens[at : at + length].tolist() for at in range(0, extra + 1, stride or length)]
    windows = pickle.loads(pickle.dumps(bl.Tokens(folder, length, dtype, stride=stride)))
    batch = windows.__getbatch__(np.arange(len(windows))[::-1])
    assert batch.dtype == windows[0].dtype == np.int64
    assert batch[::-1].tolist() == [window.tolist() for window in windows] == expected


def test_bare_files_are_uint16_and_globs_and_lists_find_them(tmp_path):
    for name, token in (("train_10.bin", 10), ("train_9.bin", 65535), ("val_0.bin", 0)):
        np.full(3, token, np.uint16).tofile(tmp_path / name)
    assert [window[0] for window in bl.Tokens(str(tmp_path / "train_*.bin"), 3)] == [65535, 10]
    assert [window[0] for window in bl.Tokens([tmp_path / "val_0.bin", tmp_path / "train_10.bin"], 3)] == [0, 10]


@pytest.mark.parametrize(("write", "dtype"), WITH_HEADER)
def test_the_type_comes_from_the_header_and_must_not_be_contradicted(tmp_path, write, dtype):
    path = write(tmp_path / "a.bin", TOKENS.astype(dtype))
    for windows in (bl.Tokens(path, 4), bl.Tokens(tmp_path, 4, dtype)):
        assert np.concatenate(list(windows)).tolist() == TOKENS.tolist()
    with pytest.raises(bl.FormatError, match=f"{path.name} holds {np.dtype(dtype)} .* but dtype is uint16"):
        bl.Tokens(path, 4, np.uint16)


def test_llmc_gpt2_files_are_uint16(tmp_path):
    path = llmc(tmp_path / "a.bin", np.array([50256, 1], np.uint16), 20240520, 1)
    assert [window.tolist() for window in bl.Tokens(path, 2)] == [[50256, 1]]


@pytest.mark.parametrize(("write", "dtype"), WITH_HEADER)
def test_a_file_with_a_header_is_refused_when_cut_or_extended(tmp_path, write, dtype):
    path = write(tmp_path / "a.bin", TOKENS.astype(dtype))
    whole = path.read_bytes()
    for size in [*range(4, min(len(whole), 140)), len(whole) - 8, len(whole) + 8]:
        path.write_bytes(whole.ljust(size, b"\0")[:size])
        with pytest.raises(bl.FormatError, match=path.name):
            bl.Tokens(path, 1)


def test_a_cut_megatron_index_is_refused(tmp_path):
    path = megatron(tmp_path / "a.bin", TOKENS.astype("i4"))
    whole = (tmp_path / "a.idx").read_bytes()
    for size in range(len(whole)):
        (tmp_path / "a.idx").write_bytes(whole[:size])
        with pytest.raises(bl.FormatError, match=r"a\.idx is cut short"):
            bl.Tokens(path, 1)


def bare(path, data):
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: bare(path, bytes(7)), "not a whole number of uint16"),
        (lambda path: bare(path.with_suffix(".txt"), b"some words"), "tokenize it first"),
        (lambda path: llmc(path, TOKENS, 20240522, 1), "evaluation file"),
        (lambda path: llmc(path, TOKENS, 20240520, 3), "unknown version 3"),
        (lambda path: megatron(path, TOKENS.astype("f4"), code=7), "holds float32"),
        (lambda path: megatron(path, TOKENS).with_suffix(".idx"), "give the .bin file"),
        (lambda path: npy(path, TOKENS.astype(">i4")), "little-endian"),
        (lambda path: npy(path, TOKENS.reshape(3, 4).T), "column by column"),
        (lambda path: llmc(path, TOKENS.astype("u4"), 20250101, 2), "unknown magic number 20250101"),
        (lambda path: llmc(path, TOKENS.astype("u2"), 20240520 ^ 2**30, 1), "unknown magic"),
        (lambda path: bare(path, gzip.compress(bytes(99))), "unpack it first"),
        (lambda path: bare(path, lzma.compress(bytes(99))), "unpack it first"),
        (lambda path: bare(path, pickle.dumps(TOKENS, 4)), "a saved object"),
        (lambda path: np.savez(path, TOKENS) or path.with_suffix(".bin.npz").rename(path), "a zip archive"),
        (lambda path: bare(path, b"LITPKDS" + bytes(33)), "litgpt"),
        (lambda path: bare(path, b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: bare(path, b"\x92" + npy(path, TOKENS).read_bytes()[1:]), "first bytes are damaged"),
        (lambda path: bare(path, npy(path, TOKENS).read_bytes().replace(b"Y\1", b"Y\4")), "version 4.0"),
        (lambda path: [npy(path, TOKENS), bare(path, bytes(8))], "reads as uint16, but .* as int64"),
    ],
)
def test_what_is_not_a_stream_of_tokens_is_named(tmp_path, write, cause):
    with pytest.raises(bl.FormatError, match=rf"mine\..*{cause}"):
        bl.Tokens(write(tmp_path / "mine.bin"), 2)


@pytest.mark.parametrize(("name", "index"), [("a.npy", None), ("a.bin", "a.idx"), ("a.ds", "a.ds.index")])
def test_another_tools_bare_tokens_need_their_type(tmp_path, name, index):
    path = bare(tmp_path / name, TOKENS.astype("u4").tobytes())
    if index:
        bare(tmp_path / index, b"TNTIDX\0\0" + bytes(40))
    with pytest.raises(bl.FormatError, match=f"{name} has .*give their type"):
        bl.Tokens(path, 4)
    assert bl.Tokens(path, 4, "uint32")[1].tolist() == TOKENS[4:8].tolist()


def test_a_megatron_index_may_end_only_with_its_modes(tmp_path):
    path = megatron(tmp_path / "a.bin", TOKENS.astype("i4"))
    whole = (tmp_path / "a.idx").read_bytes()
    bare(tmp_path / "a.idx", whole + bytes(2))
    assert len(bl.Tokens(path, 4)) == 3
    bare(tmp_path / "a.idx", whole + bytes(8))
    with pytest.raises(bl.FormatError, match="bytes left over"):
        bl.Tokens(path, 4)


def test_padding_is_not_taken_for_a_header(tmp_path):
    path = bare(tmp_path / "a.bin", np.array([50256, 464, 3290, 318, 257], "u2").tobytes().ljust(4096, b"\0"))
    assert bl.Tokens(path, 2)[0].tolist() == [50256, 464]


def test_files_shorter_than_a_window_are_reported(tmp_path):
    bare(tmp_path / "a.bin", b"")
    bare(tmp_path / "b.bin", bytes(8))
    with pytest.warns(UserWarning, match=r"1 of 2 files .*a\.bin has 0"):
        assert [window.tolist() for window in bl.Tokens(tmp_path, 3)] == [[0, 0, 0]]
    with pytest.raises(bl.EmptyError, match=r"b\.bin has only 4"):
        bl.Tokens(tmp_path, 5)


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"train_\*"):
        bl.Tokens(tmp_path / "train_*.bin", 2)
    with pytest.raises(bl.EmptyError, match=r"no file that ends in \.bin"):
        bl.Tokens(tmp_path, 2)
    with pytest.raises(ValueError, match="integer type, not float32"):
        bl.Tokens(tmp_path, 2, "float32")
    with pytest.raises(ValueError, match="stride must be at least 1"):
        bl.Tokens(tmp_path, 2, stride=0)


def test_opening_local_tokens_imports_nothing_for_remote_files_or_the_cache(tmp_path):
    np.arange(9, dtype="u2").tofile(tmp_path / "a.bin")
    run_script(f"""
        import sys, batchline as bl
        assert len(bl.Tokens({str(tmp_path / "a.bin")!r}, 3)) == 3
        assert not {{"batchline._io.remote", "batchline._io.cache"}} & set(sys.modules)
        assert "multiprocessing" not in sys.modules or sys.version_info >= (3, 14)  # see _workers/start_method.py
    """)
