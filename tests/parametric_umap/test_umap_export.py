"""The plot, and the ONNX model."""

import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier
from umap_cases import blobs, image_encoder, one_thread, quick  # noqa: F401

X, LABELS = blobs()
NEW = np.vstack([blobs(60, seed=1)[0], np.zeros((1, 12), np.float32)])


@pytest.mark.parametrize(
    ("changes", "shape", "offset"),
    [
        ({"spread": 2.0}, (12,), 1e4),
        ({"metric": "cosine", "normalize": True, "n_components": 3}, (3, 4), 0),
        ({"encoder": image_encoder(), "normalize": True}, (1, 3, 4), 0),
    ],
)
def test_onnxruntime_gives_the_points_of_transform(tmp_path, changes, shape, offset):
    model = quick(**changes).fit(X.reshape(-1, *shape) + offset)
    model.to_onnx(tmp_path / "m.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    for rows in (NEW.reshape(-1, *shape) + offset, NEW[:1].reshape(-1, *shape) + offset):
        np.testing.assert_allclose(session.run(["points"], {"x": rows})[0], model.transform(rows), atol=1e-4, rtol=0)


def test_the_plot_is_of_the_fit_or_of_new_rows(tmp_path):
    model = quick().fit(X)
    plot = model.plot(labels=LABELS, path=tmp_path / "new" / "p.png")
    with Image.open(tmp_path / "new" / "p.png") as saved:
        assert saved.tobytes() == plot.tobytes() == model.plot(X, LABELS.tolist()).tobytes()
    legend = {plot.getpixel((1007, 70 + 26 * label)) for label in range(4)}
    assert len(legend) == 4 and legend < {colour for _, colour in plot.crop((0, 0, 1000, 1000)).getcolors(10**6)}
    assert model.plot(NEW).size == (1000, 1000)
    with pytest.raises(ValueError, match="each of the 61 rows"):
        model.plot(NEW, LABELS)
    with pytest.raises(ValueError, match=r"must end in \.png"):
        model.plot(path=tmp_path / "p.txt")


def test_the_example_sorts_real_text_by_its_subject(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "umap_text.py"))
    try:
        example["AutoTokenizer"].from_pretrained(example["MODEL"])
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    model, labels = example["main"](tmp_path, ["email", "logging"], 40)
    assert model.n_features_in_ == 384 and (tmp_path / "texts.png").exists()
    assert KNeighborsClassifier(5).fit(model.embedding_, labels).score(model.embedding_, labels) > 0.85
