import os
import pty
import subprocess
import sys
import termios

import numpy as np
import pytest
from commanding import encoded, fails, photo_samples, run, run_without, write_files, write_shards
from PIL import Image

import batchline as bl
from batchline.text import Documents

EXTRAS = ["PIL", "torch", "pyarrow", "obstore", "msgpack", "sklearn", "scipy"]
MINE = """
import numpy as np, batchline as bl
print("chatter")
pair = (np.zeros((6, 3, 8, 8), np.float32), np.arange(6))
def make(): return [{"a": {"b": 1.5}}] * 4
def stream(): yield from range(5)
loader = bl.DataLoader(list(range(7)), 2, transform=lambda i: {"twice": 2 * i})
number = 3
def broken(): raise RuntimeError("two\\nlines")
"""


@pytest.fixture
def sources(here):
    write_shards("shards/s-%d.tar", photo_samples(15))
    write_files(here, {"classes/cat/1.jpg": encoded(), "classes/dog/1.png": encoded(kind="PNG"), "classes/l.csv": b""})
    write_files(here, {"flat/1.JPEG": encoded(), "flat/notes.md": b"", "t.csv": b"a,b\n1,x\n2,y\n", "t.dat": b"a\n1\n"})
    write_files(here, {"mine.py": MINE.encode()})
    bl.write_batch_file("batches/batch_0.bin", np.zeros((4, 3)), np.zeros(4))
    np.save("x.npy", np.zeros((5, 2, 2), np.uint8))
    np.save("y.npy", np.arange(5))
    Documents([[1, 2, 0], [3, 0], [4]]).save("docs")
    np.arange(2500, dtype="u2").tofile("bare.bin")


@pytest.mark.parametrize(
    ("source", "kind", "count", "fields"),
    [
        ("shards", "shards", 15, "__key__ __url__ cls jpg"),
        ("shards/s-{0..1}.tar --fields jpg;png,cls", "shards", 15, "jpg;png cls"),
        ("shards/s-0.tar shards/s-1.tar --fields cls", "shards", 15, "cls"),
        ("shards/* --fields cls", "shards", 15, "cls"),
        ("shards/s-index.json --fields cls", "shards", 15, "cls"),
        ("classes", "images", 2, "image class"),
        ("flat", "images", 1, "image"),
        ("batches", "batches", 4, "inputs targets"),
        ("x.npy", "npy", 5, "x"),
        ("x.npy y.npy", "npy", 5, "x y"),
        ("t.csv", "table", 2, "a b"),
        ("t.dat --kind table", "table", 1, "a"),
        ("docs", "tokens", 3, "tokens"),
        ("docs.*", "tokens", 3, "tokens"),
        ("bare.bin", "tokens", 2, "tokens"),
        ("bare.bin --eos 0", "tokens", 2, "tokens"),
        ("bare.bin --dtype uint32", "tokens", 1, "tokens"),
        ("mine:pair", "object", 6, "0 1"),
        ("mine.py:make", "object", 4, "a.b"),
        ("mine:stream", "object", None, "sample"),
        ("mine:loader", "object", 7, "twice"),
    ],
)
def test_every_kind_of_source_can_be_shown_verified_and_timed(sources, source, kind, count, fields):
    found = run("show", *source.split(), "--json").json
    assert (found["kind"], found["samples"]) == (kind, count)
    assert [field["name"] for field in found["fields"]] == fields.split()
    assert run("verify", *source.split(), "-j", 0, "--json").json["samples"] == (count or 5)
    timed = run("bench", *source.split(), "-j", 0, "--seconds", 0.001, "--json").json
    assert timed["runs"][0]["samples_per_second"] > 0


def test_options_settle_what_a_csv_file_leaves_open(here):
    (here / "t.csv").write_bytes('"ééé:1,500\nb:2,250\n'.encode("cp1252"))
    assert "such as --encoding='cp1252'" in fails("show", "t.csv")
    options = ["--encoding", "cp1252", "--delimiter", ":", "--decimal", ",", "--quotechar", "", "--no-shuffle"]
    name, size = run("show", "t.csv", *options, "--header", "name,size", "--json").json["fields"]
    assert (name["example"], size["name"], size["min"], size["max"]) == ("'\"ééé'", "size", 1.5, 2.25)
    assert run("verify", "t.csv", *options[:-1], "--header", "false", "-j", 0, "--json").json["samples"] == 2


def test_types_shapes_and_values():
    write_shards("s-%d.tar", [{"npy": np.full((n, 2), n, "f4"), "jpg": encoded()} for n in (1, 4)] + [{"txt": "hi"}])
    lines = [" ".join(line.split()) for line in run("show", "s-0.tar").out.splitlines()]
    assert lines[0] == "s-0.tar (shards): 3 samples in 1 shard"
    assert "npy float32 1..4 x 2 1 to 4; only in 2" in lines
    assert "txt str 'hi'; only in 1" in lines
    assert any(line.startswith("jpg JPEG bytes 32 x 48 ") for line in lines)


def test_the_contact_sheet_has_the_pictures_in_order(here):
    colours = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    files = {f"a/{n}.png": encoded(colour, (20 + 200 * n, 30), "PNG") for n, colour in enumerate(colours)}
    write_files(here / "data", files | {"a/9.png": b"damaged"})
    result = run("show", "data", "--no-shuffle", "--out", "new/sheet.png")
    with Image.open("new/sheet.png") as sheet:
        assert [sheet.getpixel((88 + 168 * n, 88)) for n in range(3)] == colours
    assert "warning: tile 4 is left empty" in result.err


def test_arrays_of_floats_with_channels_first_are_drawn():
    images = np.full((1, 3, 8, 8), -2.0)
    images[0, 1] = 5
    np.save("x.npy", images)
    run("show", "x.npy", "--out", "sheet.png")
    with Image.open("sheet.png") as sheet:
        assert sheet.getpixel((88, 88)) == (0, 255, 0)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("show nothing", 1, "found no data at nothing"),
        ("show nothing.tar", 1, "nothing.tar: No such file"),
        ("show t.dat", 1, "--kind"),
        ("show batches/batch_0.bin", 1, "name batches"),
        ("show x.npy t.csv", 2, "of one kind"),
        ("show x.npy --fields a", 2, "--fields is for shards and tables"),
        ("show t.csv --out s.png", 1, "no picture to draw in a, b"),
        ("show x.npy --out s.txt", 2, "must end in .png"),
        ("show x.npy --out s.png --label z", 1, "the sample has x"),
        ("show flat/1.JPEG --out flat/1.JPEG", 2, "would overwrite"),
        ("show absent:thing", 1, "No module named 'absent'"),
        ("show pipe:ls", 1, "a command is not a SOURCE"),
        ("show", 2, "batchline show --help"),
        ("tokenize t.csv --fields a", 2, "No such option"),
        ("shwo", 2, "No such command"),
        ("bench x.npy -j many", 2, "0,2,8"),
        ("bench x.npy --crop 8", 1, "hold none"),
    ],
)
def test_an_error_is_one_line(sources, arguments, status, words):
    assert words in fails(*arguments.split(), status=status)


def test_errors_in_the_users_module(sources, here, monkeypatch):
    assert run("show", "mine:number", status=1).err.endswith("a loader, or a function that returns one\n")
    assert "RuntimeError: two lines; while calling mine:broken" in fails("show", "mine:broken")
    (here / "exits.py").write_text("raise SystemExit(0)")
    assert "while importing exits" in fails("show", "exits:data")
    monkeypatch.setenv("BATCHLINE_TRACEBACK", "1")
    with pytest.raises(RuntimeError):
        run("show", "mine:broken")


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        ("show shards", None),
        ("verify shards --no-images", None),
        ("bench shards -j 0 --seconds 0.001", None),
        ("pack classes new/s-%d.tar", None),
        ("verify shards", "vision"),
        ("show x.npy --out s.png", "vision"),
        ("verify t.csv", "table"),
        ("umap x.npy --out p.npy", "umap"),
    ],
)
def test_with_no_extras(sources, arguments, extra):
    result = run_without(EXTRAS, *arguments.split())
    assert result.status == bool(extra), result
    if extra:
        assert result.err.endswith(f"as batchline[{extra}]\n")
        assert result.err.count("\n") == 1


def test_there_is_a_progress_bar_on_a_terminal_only(sources):
    assert not run("verify", "shards", "-j", 0).err
    ours, theirs = pty.openpty()
    try:
        termios.tcsetwinsize(theirs, (24, 80))
        command = [sys.executable, "-m", "batchline", "verify", "shards", "-j", "0"]
        out = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, check=True).stdout
        assert b"Verifying" in os.read(ours, 4096)
    finally:
        os.close(ours)
        os.close(theirs)
    assert out == b"15 samples read: no problem found\n"


def test_stray_files_do_not_change_what_a_folder_is(here):
    np.save("x.npy", np.zeros((5, 2)))
    write_files(here, {"plot.jpg": encoded()})
    assert run("show", ".", "--json").json["kind"] == "npy"
    write_files(here, {"a/1.jpg": encoded(), "b/1.jpg": encoded()})
    result = run("show", ".", "--json")
    assert (result.json["classes"], result.json["samples"]) == (["a", "b"], 2)
    assert "left out 1 image directly in ." in result.err


def test_what_a_child_process_prints_stays_out_of_the_json(here):
    (here / "mine.py").write_text("import os\nos.system('echo chatter')\nrows = [1, 2]\n")
    result = run_without((), "show", "mine:rows", "--json")
    assert (result.json["samples"], result.err) == (2, "chatter\n")


@pytest.mark.parametrize("command", ["show", "verify", "bench", "umap"])
def test_help_has_a_commands_own_options_before_those_of_its_source(command):
    own, shared = run(command, "--help").out.split("Kinds of SOURCE:")
    assert "--json" in own and "--delimiter" not in own and own.count("SOURCE...") == 1
    assert "--kind" in shared and "--delimiter" in shared
