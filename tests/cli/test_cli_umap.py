import csv

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commanding import encoded, fails, run, write_files, write_shards
from PIL import Image

from batchline.umap._plot import scatter_plot

QUICK = ("--max-steps", 30, "--json")
LABELS = np.arange(60) % 3
X = 20 * np.eye(4)[LABELS] + np.random.default_rng(0).standard_normal((60, 4))


def keeps_classes_together(points, labels):
    distances = np.linalg.norm(points[:, None] - points, axis=2) + 1e9 * np.eye(len(points))
    return (np.asarray(labels)[distances.argmin(1)] == labels).all()


def test_a_saved_model_gives_the_same_points_from_another_kind_of_source():
    np.save("x.npy", X)
    np.save("y.npy", LABELS)
    found = run("umap", "x.npy", "y.npy", "--out", "p.npy", "--save", "models/m.safetensors", *QUICK).json
    assert (found["inputs"], found["label"], found["plot"], found["stop_reason"]) == (["x"], "y", "p.png", "max_steps")
    assert keeps_classes_together(np.load("p.npy"), LABELS)
    write_shards("s-%d.tar", [{"npy": row, "cls": label} for row, label in zip(X, LABELS, strict=True)])
    run("umap", "s-index.json", "--model", "models/m.safetensors", "--out", "q.npy", "--no-plot")
    np.testing.assert_allclose(np.load("q.npy"), np.load("p.npy"), atol=1e-4)
    assert "--neighbors is for a fit" in fails(
        "umap", "x.npy", "-o", "q.npy", "--model", "x.npy", "--neighbors", 3, status=2
    )


def test_a_table_is_its_numbers_without_the_label():
    with open("t.csv", "w", newline="") as file:
        rows = [[*row, f"row {n}", LABELS[n]] for n, row in enumerate(X)]
        csv.writer(file).writerows([["a", "b", "c", "d", "name", "kind"], *rows])
    found = run("umap", "t.csv", "--label", "kind", "--out", "p.csv", "--components", 3, *QUICK).json
    assert found["inputs"] == ["a", "b", "c", "d"]
    table = np.loadtxt("p.csv", delimiter=",", skiprows=1)
    assert table[:, 3].tolist() == LABELS.tolist()
    assert keeps_classes_together(table[:, :3], LABELS)
    assert "must hold real numbers" in fails("umap", "t.csv", "--input", "a,name", "--out", "p.csv")
    assert "would overwrite" in fails("umap", "t.csv", "--out", "t.csv", status=2)


def test_a_label_stays_one_cell_of_text():
    formulas = ["=1+1", "@SUM(1)", "+A1", "-2+3", " =A1", "\t=A1", "\r=A1", "＝1", '=HYPERLINK("a","b")']
    texts = ["a\rb", "a\nb", "a,b", "a;b", 'say "a"', "a-b", "-1", "é", ""]
    labels = formulas + texts
    pq.write_table(pa.table({"x": X[:18, 0], "z": X[:18, 1], "label": labels}), "t.parquet")
    run("umap", "t.parquet", "--out", "p.csv", "--no-plot", "--max-steps", 1)
    with open("p.csv", newline="", encoding="utf-8") as file:
        assert [label for _, _, label in csv.reader(file)] == ["label", *(f"'{each}" for each in formulas), *texts]


def test_a_gap_in_the_input_is_named_with_its_place():
    pq.write_table(pa.table({"x": X[:, 0], "z": np.where(np.arange(60) == 7, np.nan, 1)}), "t.parquet")
    said = fails("umap", "t.parquet", "--out", "p.csv", "--label", "x", "--input", "x,z")
    assert all(part in said for part in ("index 7", "t.parquet", "infinity in z:"))


def test_every_command_opens_a_csv_file_with_gaps_among_whole_numbers(here):
    rows = [f"{n},{'' if n == 3 else n % 7},{'' if n == 1 else n % 2}" for n in range(20)]
    (here / "t.csv").write_text("\n".join(["a,age,label", *rows]))
    assert [field.get("not_finite") for field in run("show", "t.csv", "--json").json["fields"]] == [None, 1, 1]
    assert run("verify", "t.csv", "-j", 0).out == "20 samples read: no problem found\n"
    assert run("bench", "t.csv", "-j", 0, "--seconds", 0.001, "--json").json["samples"] == 20
    run("umap", "t.csv", "--input", "a", "--out", "p.csv", "--max-steps", 1)
    assert [line.split(",")[2] for line in (here / "p.csv").read_text().split()[1:4]] == ["0.0", "", "0.0"]
    assert "--nulls" in fails("umap", "t.csv", "--out", "p.csv")
    assert run("umap", "t.csv", "--nulls", 0, "--out", "p.npy", "--no-plot", *QUICK).json["inputs"] == ["a", "age"]


@pytest.mark.parametrize("option", ["--out", "--plot", "--save", "--model"])
def test_a_url_is_no_place_for_a_file(option):
    np.save("x.npy", X)
    said = fails("umap", "x.npy", "--out", "p.npy", option, "memory://bucket/p.npy", status=2)
    assert "memory://bucket/p.npy: Only a local path" in said


def test_a_model_finds_its_columns_by_name():
    for name, rows in (("abcd", X), ("dcba", X[:, ::-1]), ("abce", X)):
        np.savetxt(f"{name}.csv", rows, delimiter=",", header=",".join(name), comments="")
    run("umap", "abcd.csv", "--out", "p.npy", "--save", "m", "--no-plot", *QUICK)
    again = ("--model", "m", "--out", "q.npy", "--no-plot")
    for source in (["dcba.csv"], ["abce.csv", "--input", "a,b,c,e"]):
        run("umap", *source, *again)
        np.testing.assert_allclose(np.load("q.npy"), np.load("p.npy"), atol=1e-4)
    assert "fitted on a, b, c, d, but the source has a, b, c, e" in fails("umap", "abce.csv", *again)


def test_a_source_that_skips_samples_is_refused(here):
    (here / "mine.py").write_text("""
import batchline as bl

def keep(row):
    if row[0] == 7:
        raise bl.Skip
    return row

loader = bl.DataLoader([[n, 1] for n in range(30)], transform=keep)
""")
    assert "raised Skip for 1 of its 30 samples" in fails("umap", "mine:loader", "--out", "p.npy", "--no-plot")


def test_images_are_decoded_and_classes_are_named(here):
    write_files(here / "in", {f"red/{n}.jpg": encoded((200 + 4 * n, 0, 0), (30 + n, 30)) for n in range(10)})
    write_files(here / "in", {f"blue/{n}.png": encoded((0, 0, 200 + 4 * n), kind="PNG") for n in range(10)})
    run("umap", "in", "--out", "p.csv", "--size", 4, "--neighbors", 5, "--save", "m", *QUICK)
    run("umap", "in", "--out", "q.csv", "--model", "m")
    table = np.loadtxt("q.csv", str, delimiter=",", skiprows=1)
    assert table[:, 2].tolist() == ["blue"] * 10 + ["red"] * 10
    assert keeps_classes_together(table[:, :2].astype(float), table[:, 2])
    with Image.open("q.png") as plot:
        assert plot.size == (1240, 1000)


def test_the_plot_colours_each_point_by_its_label():
    plot = scatter_plot(np.array([[0, 0], [1, 0], [0, 1], [1, 1]]), ["a", "b", "a", None], "kind")
    a, b, again, none = (plot.getpixel(place) for place in [(30, 970), (970, 970), (30, 30), (970, 30)])
    assert a == again == plot.getpixel((1007, 70))
    assert b == plot.getpixel((1007, 96))
    assert len({a, b, none, (255, 255, 255)}) == 4


@pytest.mark.parametrize(
    "labels", [None, [*np.linspace(0, 1, 49).tolist(), float("nan")], list(map(str, range(50))), [1, "a"] * 25]
)
def test_any_labels_can_be_plotted(labels):
    plot = scatter_plot(np.arange(50.0)[:, None], labels, "label")
    assert plot.getpixel((30, 500)) != (255, 255, 255)


def test_a_stream_loses_no_sample_to_the_first_look(here):
    (here / "mine.py").write_text("def make(): return ([n, n % 7] for n in range(40))\nonce = make()")
    assert run("umap", "mine:make", "--out", "p.npy", "--no-plot", *QUICK).json["samples"] == 40
    assert "used up" in fails("umap", "mine:once", "--out", "p.npy")
