"""The four recipes in examples/ learn, on scikit-learn's handwritten digits pasted onto its photo of a flower."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("scenes"), np.random.default_rng(0)
    flower, digits = Image.fromarray(load_sample_image("flower.jpg")), load_digits(n_class=2)
    for i, (digit, label) in enumerate(zip(digits.images[:40], digits.target, strict=False)):
        left, top = random.integers(17, size=2).tolist()
        image, mask = flower.crop((8 * i, 0, 8 * i + 48, 48)), Image.new("L", (48, 48))
        mask.paste(Image.fromarray(np.uint8(digit > 6)).resize((32, 32)), (left, top))
        image.paste(("yellow", "magenta")[label], mask.point(lambda level: 255 * level))
        for picture, path in [(image, root / f"images/{label}/{i}.jpg"), (mask, root / f"masks/{label}/{i}.png")]:
            path.parent.mkdir(parents=True, exist_ok=True)
            picture.save(path)
        box = f"<xmin>{left}</xmin><ymin>{top}</ymin><xmax>{left + 32}</xmax><ymax>{top + 32}</ymax>"
        found = f"<object><name>{label}</name><bndbox>{box}</bndbox></object>" * (i != 3)
        (root / f"{i}.xml").write_text(f"<annotation><filename>{label}/{i}.jpg</filename>{found}</annotation>")
    return root


@pytest.mark.parametrize(
    ("name", "folders", "options"),
    [
        ("classification", ["images"], {"size": 32, "epochs": 16}),
        ("dino", ["images"], {"large": 32, "small": 16, "epochs": 5}),
        ("segmentation", ["images", "masks"], {"classes": 2, "size": 48, "epochs": 3}),
        ("detection", ["images", "."], {"size": 32, "epochs": 3}),
    ],
)
def test_the_loss_falls(scenes, name, folders, options):
    torch.manual_seed(0)
    losses = runpy.run_path(str(EXAMPLES / f"vision_{name}.py"))["main"](*(scenes / f for f in folders), **options)
    assert np.mean(losses[-4:]) < 0.95 * np.mean(losses[:4])
