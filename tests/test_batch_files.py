import os
import pickle
import re
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchline as bl
from batchline._formats import file_rows

GOLDEN = Path(__file__).parent / "golden" / "batch_files"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and posix_fadvise")


def tensor(*shape):
    return struct.pack(f"<{1 + len(shape)}I", len(shape), *shape) + bytes(4 * int(np.prod(shape)))


def fill(folder, counts, first=0):
    """Files with these row counts, and all their rows."""
    x = np.arange(sum(counts) * 6, dtype=np.float32).reshape(-1, 2, 3)
    y = -np.arange(sum(counts), dtype=np.float32)
    for i, (end, count) in enumerate(zip(np.cumsum(counts), counts, strict=True)):
        bl.write_batch_file(folder / f"batch_{first + i}.bin", x[end - count : end], y[end - count : end])
    return x, y


def test_the_golden_file_is_read_and_written_byte_for_byte(tmp_path):
    inputs, targets = bl.BatchFiles(GOLDEN, whole=True)[0]
    assert (inputs.tolist(), targets.tolist()) == ([[0, 1, 2], [3, 4, -5.5]], [7, 9])
    bl.write_batch_file(tmp_path / "batch_0.bin", [[0, 1, 2], [3, 4, -5.5]], [7, 9])
    assert (tmp_path / "batch_0.bin").read_bytes() == (GOLDEN / "batch_0.bin").read_bytes()


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 2, 5, 300]), min_size=1, max_size=7).filter(any), st.sampled_from([0, 2, 10**6]))
def test_any_rows_come_from_files_of_any_lengths_mapped_or_not(tmp_path_factory, counts, most_mapped):
    folder = tmp_path_factory.mktemp("files")
    x, y = fill(folder, counts, first=8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_rows, "MOST_MAPPED", most_mapped)
        files = pickle.loads(pickle.dumps(bl.BatchFiles(folder)))
    indices = np.random.default_rng(0).permutation(2 * len(x)) // 2
    inputs, targets = files.__getbatch__(indices)
    assert len(files) == len(x)
    np.testing.assert_array_equal(inputs, x[indices])
    np.testing.assert_array_equal(targets, y[indices])
    np.testing.assert_array_equal(files[-1][0], x[-1])
    assert type(files[0][1]) is np.float32


def test_whole_files_keep_their_own_row_counts(tmp_path):
    x, y = fill(tmp_path, [3, 2])
    files = bl.BatchFiles(tmp_path, whole=True)
    assert [len(inputs) for inputs, _ in files] == [3, 2]
    np.testing.assert_array_equal(files[-1][0], x[3:])
    np.testing.assert_array_equal(files[1][1], y[3:])


def test_files_are_in_numeric_order_and_a_gap_is_a_warning(tmp_path):
    for number in (10000, 1001, 999):
        bl.write_batch_file(tmp_path / f"batch_{number}.bin", [[number]], [0])
    (tmp_path / "notes.txt").write_text("not a batch")
    with pytest.warns(UserWarning, match="gap in their numbers: no 1000, 1002 to 9999"):
        files = bl.BatchFiles(tmp_path)
    assert [row[0].item() for row in files] == [999, 1001, 10000]


def test_two_files_of_one_number_are_refused(tmp_path):
    for name in ("batch_01.bin", "batch_1.bin"):
        bl.write_batch_file(tmp_path / name, [[1]], [0])
    with pytest.raises(bl.FormatError, match=r"batch_01\.bin and batch_1\.bin"):
        bl.BatchFiles(tmp_path)


def test_a_file_cut_at_any_byte_is_named(tmp_path):
    fill(tmp_path, [2, 2])
    whole = (tmp_path / "batch_1.bin").read_bytes()
    for size in range(len(whole)):
        (tmp_path / "batch_1.bin").write_bytes(whole[:size])
        with pytest.raises(bl.FormatError, match=r"batch_1\.bin.*cut short"):
            bl.BatchFiles(tmp_path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tensor(2, 2, 3) + tensor(2) + b"\0", "1 bytes are left over"),
        (struct.pack("<I", 2**32 - 1) + bytes(200), "4294967295 axes"),
        (struct.pack(">3I", 2, 2, 3) + bytes(200), "big-endian"),
        (struct.pack("<4I", 3, *[2**32 - 1] * 3) + bytes(200), "sizes are wrong"),
        (tensor(0, 2**31, 2**31) + tensor(0), "too large"),
        (tensor(2**32 - 1, 0) + tensor(2**32 - 1, 0), "hold no values"),
        (tensor() + tensor(), "0 axes"),
        (tensor(2, 2, 3) + tensor(3), "inputs have 2 rows, but the targets have 3"),
        (tensor(2, 3, 2) + tensor(2), r"shape \(3, 2\).*batch_0\.bin.*\(2, 3\)"),
        (tensor(2, 2, 3) + tensor(2, 1), r"shape \(1,\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_names_the_file_and_the_cause(tmp_path, data, cause):
    fill(tmp_path, [2])
    (tmp_path / "batch_1.bin").write_bytes(data)
    with pytest.raises(bl.FormatError, match=rf"batch_1\.bin.*{cause}"):
        bl.BatchFiles(tmp_path)


def test_a_missing_or_empty_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        bl.BatchFiles(tmp_path / "absent")
    with pytest.raises(bl.EmptyError, match=f"{tmp_path.name}.*it is empty"):
        bl.BatchFiles(tmp_path)
    (tmp_path / "batch-0.bin").touch()
    with pytest.raises(bl.EmptyError, match=r"it holds batch-0\.bin"):
        bl.BatchFiles(tmp_path)
    fill(tmp_path, [0])
    with pytest.raises(bl.EmptyError, match="no rows"):
        bl.BatchFiles(tmp_path)


def test_files_are_read_lazily_so_a_later_change_is_reported(tmp_path):
    x, _ = fill(tmp_path, [2, 2, 2])
    files = bl.BatchFiles(tmp_path)
    os.truncate(tmp_path / "batch_1.bin", 30)
    os.unlink(tmp_path / "batch_2.bin")
    np.testing.assert_array_equal(files[1][0], x[1])
    with pytest.raises(bl.FormatError, match=r"batch_1\.bin has changed"):
        files[2]
    with pytest.raises(FileNotFoundError, match=r"batch_2\.bin"):
        files.__getbatch__(np.array([0, 5]))


@pytest.mark.parametrize("index", [4, -5, 2**63 - 1, -(2**63)])
def test_a_row_out_of_range_is_refused(tmp_path, index):
    fill(tmp_path, [2, 2])
    with pytest.raises(IndexError, match=f"{index} is out of range for 4"):
        bl.BatchFiles(tmp_path).__getbatch__(np.array([0, index]))
    with pytest.raises(IndexError, match=f"{index} is out of range for a length of 4"):
        bl.BatchFiles(tmp_path)[index]


@linux_only
def test_no_file_stays_open_and_mappings_end_with_the_dataset(tmp_path):
    for number in range(100):
        (tmp_path / f"batch_{number}.bin").write_bytes(tensor(1, 2) + tensor(1))
    files = bl.BatchFiles(tmp_path)
    files.__getbatch__(np.arange(100))
    assert not [link for link in Path("/proc/self/fd").iterdir() if link.resolve().parent == tmp_path]
    assert Path("/proc/self/maps").read_text().count(f"{tmp_path}/") == 100
    del files
    assert f"{tmp_path}/" not in Path("/proc/self/maps").read_text()


@linux_only
def test_the_next_file_is_read_ahead(tmp_path):
    def is_cached(number):
        command = ["fincore", "--bytes", "--noheadings", "--output=RES", tmp_path / f"batch_{number}.bin"]
        return int(subprocess.run(command, capture_output=True, check=True).stdout) >= 2**20

    for number in range(3):
        bl.write_batch_file(tmp_path / f"batch_{number}.bin", np.zeros((256, 1024)), np.zeros(256))
        with open(tmp_path / f"batch_{number}.bin") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    files = bl.BatchFiles(tmp_path)
    if not shutil.which("fincore") or is_cached(1) or is_cached(2):
        pytest.skip("needs fincore, and a file system whose cache can be dropped")
    files[0]
    deadline = time.monotonic() + 20
    while not is_cached(1):
        assert time.monotonic() < deadline
    assert not is_cached(2)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (np.ones((1, 2), np.complex64), "complex"),
        ([[0, 2**24 + 1]], re.escape("inputs[0, 1] is 16777217")),
        (np.array([[-(2**63)]]), r"2\*\*24"),
        ([[2**70]], "type object"),
        ([[1e39]], "infinite"),
        ([["1"]], "type <U1"),
        (np.ma.array([[1.0]], mask=True), "masked"),
        (np.zeros((2, 2)), "2 rows, but the targets have 1"),
        (1.0, "0 axes"),
    ],
)
def test_the_writer_refuses_what_it_would_change_and_keeps_the_old_file(tmp_path, inputs, cause):
    path = tmp_path / "batch_0.bin"
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match=rf"batch_0\.bin.*{cause}"):
        bl.write_batch_file(path, inputs, [0])
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    (tmp_path / "batch_0.bin").mkdir()
    with pytest.raises(IsADirectoryError):
        bl.write_batch_file(tmp_path / "batch_0.bin", [[1]], [0])
    assert os.listdir(tmp_path) == ["batch_0.bin"]


def test_the_writer_takes_any_layout_and_real_type(tmp_path):
    inputs = np.asfortranarray([[2**24, -(2**24)], [3, 4]], ">i8")
    bl.write_batch_file(tmp_path / "new" / "batch_0.bin", inputs, np.array([[np.inf], [0.1]]))
    bl.write_batch_file(tmp_path / "new" / "batch_1.bin", np.array([[200, 1]], np.uint8), [[True]])
    x, y = bl.BatchFiles(tmp_path / "new").__getbatch__(np.arange(3))
    assert x.tolist() == [[2**24, -(2**24)], [3, 4], [200, 1]]
    assert y.tolist() == [[np.inf], [np.float32(0.1)], [1]]


def test_the_writer_takes_tensors(tmp_path):
    torch = pytest.importorskip("torch")
    inputs = torch.tensor([[1.5, 2]], dtype=torch.bfloat16, requires_grad=True)
    bl.write_batch_file(tmp_path / "batch_0.bin", inputs, torch.tensor([3]))
    assert [part.tolist() for part in bl.BatchFiles(tmp_path)[0]] == [[1.5, 2], 3]


def test_the_home_folder_is_expanded_and_whole_is_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    bl.write_batch_file("~/batch_0.bin", [[1], [2]], [0, 1])
    assert os.listdir(tmp_path) == ["batch_0.bin"] and len(bl.BatchFiles("~")) == 2
    with pytest.raises(ValueError, match="whole must be"):
        bl.BatchFiles("~", whole="no")
