"""Feeds mutated files to the parsers of shards, arrays, token files, tables, images and sound.

    python tests/fuzz.py --sanitize --seconds 120

`--sanitize` first builds the native parsers with AddressSanitizer and UndefinedBehaviorSanitizer, in build/fuzz
(Linux, GCC). A case is a pure function of the seed and its number; a failure prints both.
"""

import argparse
import contextlib
import gzip
import io
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import types
import warnings
from pathlib import Path

import fuzz_images
import numpy as np
import pyarrow as pa

import batchline as bl

ROOT = Path(__file__).resolve().parents[1]
EDGES = [0, 1, 9, 10, 64, 511, 512, 2**20, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**56, 2**63 - 1, 2**63, 2**64 - 1]
WORDS = [b"\0", b"/", b".", b"./", b"__", b"=", b"\n", b" ", b"-1", b"\x80", b"\xff" * 8, b"9" * 20, b"(", b"|O", b"V0"]


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([0, 1, 1, 1, 2, 3, 8])):
        at = rng.randrange(len(data) + 1)
        at = rng.choice([at, at % 160, at // 512 * 512 + at % 160, at // 8 * 8])
        other = rng.randrange(len(data) + 1)
        match rng.randrange(8):
            case 0:
                del data[at : rng.choice([at + 1, at + 512, len(data)])]
            case 1:
                data[at:at] = data[other : other + rng.choice([1, 512, 1024])]
            case 2 | 3:
                data[at : at + 1] = rng.choice([rng.randbytes(1), b"%d" % rng.randrange(10)])
            case 4 | 5:
                word = rng.choice(WORDS)
                data[at : at + len(word)] = word
            case _:
                word = rng.choice(EDGES).to_bytes(8, "little")[: rng.choice([2, 4, 8])]
                data[at : at + len(word)] = word
    return data


def make_tar(rng, members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=rng.choice([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.LNKTYPE, content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
        return file.getvalue() + bytes(1024)


def mutated_tar(rng):
    keys = rng.sample(["a", "b", "./d.x/c", "é", "k" * 130, "__m__/a", "._a"], 3)
    members = [(f"{key}.{field}", bytes(rng.choice([0, 1, 600]))) for key in keys for field in ("cls", "X.É")]
    members.append(("z.bin", rng.choice(members)[0]))
    data = bytearray(make_tar(rng, members) * rng.choice([1, 1, 2]))
    headers = [at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"]
    if rng.random() < 0.4:
        at, size = rng.choice(headers), rng.choice(EDGES)
        data[at + 124 : at + 136] = b"%011o\0" % size if size < 2**33 else b"\x80" + size.to_bytes(11)
    if rng.random() < 0.4:
        data[rng.choice(headers) + 156] = rng.choice(b"\x0001257xgLKSMV")
    data = mutate(rng, data)
    for at in range(0, len(data) - 511, 512):  # else the checksum would catch nearly everything
        if data[at + 257 : at + 262] == b"ustar" and rng.random() < 0.97:
            data[at + 148 : at + 156] = b"%06o\0 " % (sum(data[at : at + 148] + data[at + 156 : at + 512]) + 256)
    return bytes(data)


def read_by_index(path, index):
    from batchline._native.tar import Reader

    count, status = int.from_bytes(index[:8], sys.byteorder) % 1000, os.stat(path)
    reader = Reader(np.array([0, count]))
    reader.attach(0, "u", os.fsencode(path), index, 0, status.st_size, status.st_mtime_ns, False)
    reader.fill(np.arange(count), [(["cls"], np.empty(count, np.int64), None)], False)
    return reader.samples(list(range(count)), None)


def fuzz_tar(rng, folder):
    """The index and the stream must agree, and an index that is itself damaged must do no harm."""
    from batchline._formats.tar.stream import read_samples
    from batchline._native.tar import Damage, Splitter, Unreadable, build_index

    (path := folder / "a.tar").write_bytes(data := mutated_tar(rng))
    indexed = index = None
    with contextlib.suppress(Damage), open(path, "rb") as file:
        indexed = read_by_index(path, index := build_index(file.fileno(), len(data)))
    splitter, streamed, size = Splitter("u", None), [], rng.choice([97, 512, 10**6])
    with contextlib.suppress(Damage):
        for start in range(0, len(data), size):
            splitter.feed(data[start : start + size], streamed)
        splitter.finish(streamed)
        assert indexed == streamed
    with contextlib.suppress(bl.FormatError):
        list(read_samples(io.BytesIO(mutate(rng, gzip.compress(data, 1, mtime=0))), "u"))
    if index:
        with contextlib.suppress(ValueError, Unreadable):
            read_by_index(path, bytes(mutate(rng, index)))
    return indexed is not None


def random_array(rng):
    shape = [rng.choice([0, 1, 2, 3]) for _ in range(rng.randrange(4))]
    return np.ones(shape, rng.choice(["u1", "i2", "f4", ">i8"]), rng.choice("CF"))


def fuzz_npy(rng, folder):
    """What is accepted must be what NumPy reads, sample by sample and through the native batch path."""
    from batchline._formats.arrays import encode_npy
    from batchline._formats.codecs import Decoder
    from batchline._formats.tar.format import read_columns
    from batchline._native.tar import Reader, build_index

    good = encode_npy(random_array(rng))
    fields = rng.sample([good, bytes(mutate(rng, good))], 2)
    (path := folder / "a.tar").write_bytes(make_tar(rng, [(f"{i}.npy", data) for i, data in enumerate(fields)]))
    reader, status = Reader(np.array([0, 2])), os.stat(path)
    with open(path, "rb") as file:
        index = build_index(file.fileno(), status.st_size)
    reader.attach(0, "u", os.fsencode(path), index, 0, status.st_size, status.st_mtime_ns, False)
    batch = read_columns(reader, np.arange(2), [("npy",)], Decoder())
    try:
        arrays = [Decoder()({"npy": data})["npy"] for data in fields]
    except bl.FormatError:
        assert batch is None
        return False
    for array, data, row in zip(arrays, fields, batch[1][0] if batch else arrays, strict=True):
        expected = np.load(io.BytesIO(data))
        assert (array.shape, array.dtype) == (expected.shape, expected.dtype) == (row.shape, row.dtype)
        assert array.tobytes() == expected.tobytes() == row.tobytes()
    return True


def fuzz_ten(rng, folder):
    from batchline._formats.arrays import decode_ten, encode_ten

    data = bytes(mutate(rng, encode_ten([random_array(rng), random_array(rng)])))
    try:
        arrays = decode_ten(data)
    except ValueError:
        return False
    assert sum(array.nbytes for array in arrays) <= len(data)
    return True


def fuzz_batch_file(rng, folder):
    rows = rng.randrange(1, 4)
    tensors = [np.ones([rows, *rng.sample([1, 2, 3], rng.randrange(3))], "<f4") for _ in range(2)]
    data = b"".join(np.array([tensor.ndim, *tensor.shape], "<u4").tobytes() + tensor.tobytes() for tensor in tensors)
    (folder / "batch_0.bin").write_bytes(data := mutate(rng, data))
    try:
        files = bl.BatchFiles(folder)
    except (bl.FormatError, bl.EmptyError):
        return False
    inputs, targets = files.__getbatch__(np.arange(len(files)))
    assert inputs.nbytes + targets.nbytes + 4 * (2 + inputs.ndim + targets.ndim) == len(data)
    return True


def fuzz_token_file(rng, folder):
    """What is accepted must have every token of the file in one document, and in one row."""
    from batchline import text

    documents = [[rng.randrange(1, 9) for _ in range(rng.randrange(4))] for _ in range(rng.randrange(1, 5))]
    text.Documents([*documents, [1]], dtype=rng.choice(["u1", "u2", "i4"])).save(folder / "a")
    (folder / "a.idx").write_bytes(mutate(rng, (folder / "a.idx").read_bytes()))
    try:
        documents = text.Documents(folder / "a.bin")
    except ValueError as error:
        assert isinstance(error, bl.Error), error
        return False
    tokens = np.concatenate(list(documents))
    assert tokens.tolist() == np.concatenate(list(bl.Tokens(folder / "a.bin", 1))).tolist()
    rows = text.Sequences(documents, rng.randrange(1, 6), packing=rng.choice(["best_fit", "concat"]))
    packed = np.concatenate([row["input_ids"] for row in rows])
    assert sorted(packed[packed != 0]) == sorted(tokens[tokens != 0])
    return True


def read_rows(path):
    """`None` if the file is refused, and `None` for each row that is."""
    try:
        table = bl.Table(path, cache_dir=path.parent / "cache", nulls=0)
    except (bl.FormatError, bl.EmptyError):
        return None
    rows = [None] * len(table)
    for at in range(len(rows)):
        with contextlib.suppress(bl.FormatError):
            rows[at] = table[at]
    return rows if any(rows) else None


def fuzz_mds(rng, folder):
    """A row that is read has the bytes that lie at its place."""
    from record_files import mds_shard

    array, listed = b"\x08\x08\1\2ab", np.array([0, 2, 1, 2], "<u4").tobytes() + b"abc"
    cells = {"bytes": b"x" * 9, "int": bytes(8), "str": "é".encode(), "ndarray:int16:2": b"abcd", "ndarray": array}
    cells |= {"list[png]": listed, "json": b"[1]"}
    sound = mds_shard({name: name for name in cells}, [list(cells.values())] * 3)
    start = rng.choice([0, int.from_bytes(sound[4:8], "little")])  # else the header would take most of the damage
    (path := folder / f"{rng.random()}.mds").write_bytes(data := sound[:start] + mutate(rng, sound[start:]))
    rows = read_rows(path)
    for at, row in enumerate(rows or ()):
        first, last = np.frombuffer(data, "<u4", 2, 4 + 4 * at)
        assert not row or all(value in data[first:last] for value in row.values() if isinstance(value, bytes))
    assert data != sound or [row["ndarray"].tolist() for row in rows] == [[[97, 98]]] * 3
    return rows is not None


def fuzz_tfrecord(rng, folder):
    """A damaged record under a right checksum reaches the parser, and leaves its neighbours' values alone."""
    from record_files import example, record

    sound = example({"b": [b"abc", b""], "f": [0.5, 2.0], "i": [-1, 300], "one": [7]})
    data = record(sound) + record(bytes(mutate(rng, sound))) + record(sound)
    (path := folder / f"{rng.random()}.tfrecord").write_bytes(mutate(rng, data) if rng.random() < 0.5 else data)
    rows = read_rows(path)
    if rows and path.read_bytes() == data:
        assert all(
            (r["b"], r["f"].tolist(), r["i"].tolist()) == ([b"abc", b""], [0.5, 2], [-1, 300]) for r in rows[::2]
        )
    return rows is not None


def fuzz_json_lines(rng, folder):
    """A line that is read has the values that Python reads there."""
    from batchline._formats.json_types import as_arrow, column_spec, surveyed_columns
    from batchline._native.columns import JsonSurvey, parse_json

    def holds(found, expected):
        if isinstance(expected, dict):
            return all(holds(found[key], value) for key, value in expected.items())
        if isinstance(expected, list):
            return len(found) == len(expected) and all(map(holds, found, expected))
        return found == expected or found == float(expected)

    row = {"n": -12, "f": 2.5e-3, "s": 'a "é" \\ 😀\n', "l": [{"b": True, "x": None}, {"k": [[1], []]}], "u": 2**63}
    data = bytes(mutate(rng, (json.dumps(row, ensure_ascii=rng.random() < 0.5) + "\n").encode() * rng.choice([1, 3])))
    rows = (survey := JsonSurvey()).add(data)[0]
    try:
        record = pa.field("", pa.struct(surveyed_columns(survey, rows, "a")[0]))
    except bl.FormatError:
        return False
    buffers, count, _, faults = parse_json(data, column_spec(record))
    (array := as_arrow(buffers, record)).validate(full=True)
    bad = {line for _, line, _ in faults}
    lines = [line for at, line in enumerate(data.split(b"\n")) if at not in bad and line.strip(b" \t\r")]
    assert count == rows == len(lines) + len(bad)
    assert holds(array.to_pylist(), list(map(json.loads, lines)))
    return not faults


def fuzz_arrow(rng, folder):
    """The batches that a scan finds lie within the file, and are those that Arrow reads."""
    from batchline._formats.arrow import Arrow
    from batchline._formats.table_format import read_as

    table, is_stream = (
        pa.table({"n": [1, 2, 3], "d": pa.array(["a", "b", "a"]).dictionary_encode()}),
        rng.random() < 0.5,
    )
    options = pa.ipc.IpcWriteOptions(compression=rng.choice([None, "lz4"]))
    new = pa.ipc.new_stream if is_stream else pa.ipc.new_file
    with new(sink := io.BytesIO(), table.schema, options=options) as writer:
        writer.write_table(table, 2)
    data = bytes(mutate(rng, sound := sink.getvalue()))
    file = types.SimpleNamespace(name="a", size=lambda: len(data), read=lambda start, stop: data[start:stop])
    try:
        with read_as("Arrow", "a"):
            spans = Arrow().scan(file).spans
    except bl.FormatError:
        return False
    assert all(0 <= span.start < span.stop <= len(data) for span in spans)
    assert data != sound or [span.rows for span in spans] == [2, 1]
    return True


def fuzz_sparse(rng, folder):
    """Rows that are read hold the values that their starts and columns name."""
    from batchline._formats.array_reader import dense_rows

    parts = [np.array([0, 2, 2, 5], "i8"), np.array([0, 3, 1, 1, 2], "i4"), np.ones(5, rng.choice("?bhiqfdFD"))]
    data = mutate(rng, parts[at := rng.randrange(2)].tobytes())
    parts[at] = np.frombuffer(data, parts[at].dtype, len(data) // parts[at].itemsize).copy()
    starts, columns, values = parts
    try:
        rows = dense_rows([parts], np.zeros(3, np.int64), np.arange(3), 4, values.dtype)
    except ValueError:
        return False
    counts = [np.bincount(columns[starts[row] : starts[row + 1]], minlength=4) for row in range(3)]
    assert np.array_equal(rows, np.array(counts).astype(values.dtype))
    return True


def fuzz_sound(rng, folder):
    """The formats whose frames native code finds. FLAC has checksums, so what is read of it must be right."""
    from media.recordings import sound

    from batchline.audio import Decode

    data, decode = sound(kind := rng.choice(["flac", "mp3"]), 8000, 1, 0.6), Decode()
    try:
        samples = decode(bytes(mutate(rng, data)))
    except bl.FormatError:
        return False
    assert kind == "mp3" or np.array_equal(samples, decode(data))
    return True


TARGETS = {
    "token file": fuzz_token_file,
    "tar": fuzz_tar,
    "npy": fuzz_npy,
    "ten": fuzz_ten,
    "batch file": fuzz_batch_file,
    "MDS": fuzz_mds,
    "TFRecord": fuzz_tfrecord,
    "JSON Lines": fuzz_json_lines,
    "Arrow": fuzz_arrow,
    "sparse rows": fuzz_sparse,
    "sound": fuzz_sound,
}
TARGETS["image chain"] = lambda rng, _: fuzz_images.fuzz_chain(rng, mutate)
TARGETS["PNG mask"] = lambda rng, _: fuzz_images.fuzz_png_mask(rng, mutate)


def run(name, seed, cases):
    """How many of the cases were refused, and how many were read."""
    outcomes = [0, 0]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for case in cases:
            try:
                outcomes[TARGETS[name](random.Random(f"{seed} {case}"), Path(folder))] += 1
            except Exception as error:
                error.add_note(f"in case {case} of {name!r} with --seed {seed}")
                raise
            for file in Path(folder).iterdir():  # overwriting is far slower
                shutil.rmtree(file) if file.is_dir() else file.unlink()
    return outcomes


def run_sanitized(arguments):
    """Runs this script again, on a copy of the package whose native parsers are instrumented."""
    build, modules = ROOT / "build" / "fuzz", ["tar", "image", "text", "rows", "columns", "media"]
    flags = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
    options = [f"-DCMAKE_CXX_FLAGS={flags}", "-DCMAKE_BUILD_TYPE=Debug", f"-DPython_EXECUTABLE={sys.executable}"]
    subprocess.run(["cmake", "-S", ROOT, "-B", build, *options], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["cmake", "--build", build, "--parallel", "2", "--target", *modules], check=True, stdout=sys.stderr)
    package = build / "site" / "batchline"
    shutil.rmtree(package, ignore_errors=True)
    for folder in bl.__path__:  # an editable install has two
        shutil.copytree(folder, package, dirs_exist_ok=True)
    for library in build.glob("*.so"):
        shutil.copy(library, package / "_native")
    # Python is not linked with either, and the sanitizer must see C++'s `throw` from the start.
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
        "PYTHONPATH": os.pathsep.join([str(package.parent), *sys.path]),
    }
    # -S keeps an editable install's import hook from choosing the ordinary build.
    command = [sys.executable, "-S", __file__, f"--seconds={arguments.seconds}", f"--seed={arguments.seed}"]
    return subprocess.run(command, env=environment).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sanitize", action="store_true")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    arguments = parser.parse_args()
    if arguments.sanitize:
        sys.exit(run_sanitized(arguments))
    print(f"seed {arguments.seed}, on {Path(bl.__file__).parent}", flush=True)
    for name in TARGETS:
        end = time.monotonic() + arguments.seconds / len(TARGETS)
        cases = itertools.takewhile(lambda _, end=end: time.monotonic() < end, itertools.count())
        print("{}: {} refused, {} read".format(name, *run(name, arguments.seed, cases)), flush=True)


if __name__ == "__main__":
    main()
