"""A mapped file that changes while it is in use gives an error on every path, and never SIGBUS or zeros."""

import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest

import batchline as bl

ROWS = np.arange(1, 40_001, dtype=np.uint16).reshape(200, 200)


def npy(folder, rows=ROWS):
    np.save(path := folder / "a.npy", rows)
    return path, lambda: bl.Arrays(path)


def text(folder, rows=ROWS):
    return npy(folder, rows[:, -1].astype("U100"))


def tokens(folder, rows=ROWS):
    ROWS[:1].tofile(folder / "0.bin")
    rows[1:].tofile(path := folder / "1.bin")
    return path, lambda: bl.Tokens(folder, 200)


def batch_files(folder, rows=ROWS):
    bl.write_batch_file(folder / "batch_0.bin", ROWS[:1], ROWS[:1, 0])
    bl.write_batch_file(folder / "new", rows[1:], rows[1:, 0])
    (path := folder / "batch_1.bin").write_bytes((folder / "new").read_bytes())
    return path, lambda: bl.BatchFiles(folder)


@pytest.mark.parametrize("write", [npy, text, tokens, batch_files])
@pytest.mark.parametrize("change", ["emptied", "halved", "cut within the last page", "saved again"])
def test_every_read_names_the_changed_file(tmp_path, write, change):
    path, open_dataset = write(tmp_path)
    dataset = open_dataset()
    dataset[199]
    size = path.stat().st_size
    if change == "saved again":
        write(tmp_path, ROWS[::-1])
    else:
        last = len(path.read_bytes().rstrip(b"\0")) - 1
        os.truncate(path, {"emptied": 0, "halved": size // 2}.get(change, last))
    reads = [lambda: dataset[199], lambda: dataset.__getbatch__(np.array([199, 5]))]
    if change != "saved again":
        reads.append(lambda: dataset.__getbatch__(np.array([0, 199])))
    for read in reads:
        with pytest.raises(bl.FormatError, match=f"{path.name} has changed"):
            read()


@pytest.mark.parametrize("write", [npy, tokens, batch_files])
@pytest.mark.parametrize("backend", ["threads", "processes"])
def test_workers_report_it_too(tmp_path, write, backend):
    path, open_dataset = write(tmp_path)
    loader = bl.DataLoader(open_dataset(), 4, num_workers=2, backend=backend)
    with loader, pytest.raises(bl.FormatError, match=f"{path.name} has changed"):
        for _ in loader:
            os.truncate(path, 200)


def test_a_pickled_dataset_does_not_read_the_next_file_of_that_name(tmp_path):
    pickled = pickle.dumps(npy(tmp_path)[1]())
    for rows in (ROWS[::-1], ROWS[:3]):
        npy(tmp_path, rows)
        with pytest.raises(bl.FormatError, match=r"a\.npy has changed"):
            pickle.loads(pickled)[0]


def test_a_users_own_map_may_be_written_to_but_not_cut(tmp_path):
    path, _ = npy(tmp_path)
    mapped = np.load(path, mmap_mode="r+")
    dataset = bl.Arrays(mapped[:, ::2])
    mapped[-1] = 7
    assert dataset[-1].tolist() == dataset[198:][1].tolist() == dataset[[199]][0].tolist() == [7] * 100
    os.truncate(path, 5000)
    for index in (199, slice(150, None), [199]):
        with pytest.raises(bl.FormatError, match=r"a\.npy has changed"):
            dataset[index]


def test_bytes_left_over_in_a_npy_file_are_refused(tmp_path):
    path, open_dataset = npy(tmp_path)
    path.write_bytes(path.read_bytes().replace(b"(200,", b"(20 ,", 1))
    with pytest.raises(bl.FormatError, match=r"a\.npy .* needs 8128 bytes, found 80128"):
        open_dataset()


def test_another_librarys_handler_does_not_get_in_the_way(tmp_path):
    code = """
import faulthandler, os, sys, batchline as bl
dataset = bl.Arrays(sys.argv[1])
dataset[0]
faulthandler.enable()
os.truncate(sys.argv[1], 0)
dataset[0]
"""
    done = subprocess.run([sys.executable, "-c", code, npy(tmp_path)[0]], capture_output=True, text=True)
    assert (done.returncode, "a.npy has changed" in done.stderr) == (1, True)


def test_a_bus_error_elsewhere_still_ends_the_process(tmp_path):
    code = """
import os, resource, sys, numpy as np, batchline as bl
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
bl.Arrays(sys.argv[1])[0], bl.Tokens(sys.argv[1], 2)[0]
mapped = np.load(sys.argv[1], mmap_mode="r")
os.truncate(sys.argv[1], 0)
mapped.sum()
"""
    assert subprocess.run([sys.executable, "-c", code, npy(tmp_path)[0]]).returncode == -signal.SIGBUS
