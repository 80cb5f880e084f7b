import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from umap_cases import blobs, image_encoder, one_thread, quick  # noqa: F401

import batchline as bl
from batchline.umap import ParametricUMAP

X, _ = blobs()
GOLDEN = Path(__file__).parents[1] / "golden" / "umap"
MLP = GOLDEN / "mlp-v1.safetensors"


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"normalize": True, "metric": "cosine", "spread": 2.0},
        {"metric": "minkowski", "metric_kwds": {"p": np.inf}},
        {"timeout": 0},
    ],
    ids=str,
)
def test_a_loaded_model_is_the_saved_one(changes, tmp_path):
    frame = pd.DataFrame(X).add_prefix("c")
    model = quick(n_neighbors=np.int64(10), **changes).fit(frame)
    model.save(tmp_path / "new" / "model")
    assert os.listdir(tmp_path / "new") == ["model"]
    loaded = ParametricUMAP.load(tmp_path / "new" / "model")
    (tmp_path / "new" / "model").write_bytes(b"")
    np.testing.assert_array_equal(loaded.transform(frame), model.transform(frame))
    assert loaded.get_params() == model.get_params()
    for name in ("embedding_", "loss_history_", "best_loss_", "stop_reason_", "feature_names_in_", "n_features_in_"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(model, name))


def test_a_users_encoder_is_loaded_into_a_copy_of_theirs(tmp_path):
    images, path = X.reshape(-1, 1, 3, 4), tmp_path / "model"
    model = quick(encoder=image_encoder(), normalize=True, random_state=np.random.RandomState(0)).fit(images)
    model.save(path)
    blank = image_encoder()
    np.testing.assert_array_equal(ParametricUMAP.load(path, encoder=blank).transform(images), model.embedding_)
    assert torch.equal(blank[0].weight, image_encoder()[0].weight)
    with pytest.raises(ValueError, match="pass a network of the same shape"):
        ParametricUMAP.load(path)
    with pytest.raises(ValueError, match="does not fit the weights"):
        ParametricUMAP.load(path, encoder=torch.nn.Linear(12, 2))
    with pytest.raises(ValueError, match="built-in network"):
        ParametricUMAP.load(MLP, encoder=blank)


def test_tied_weights_can_be_saved(tmp_path):
    shared = torch.nn.Linear(12, 12)
    encoder = torch.nn.Sequential(shared, torch.nn.Tanh(), shared, torch.nn.Linear(12, 2))
    model = quick(encoder=encoder).fit(X)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(ParametricUMAP.load(tmp_path / "model", encoder).transform(X), model.embedding_)


@pytest.mark.parametrize("name", ["mlp-v1", "encoder-v1"])
def test_files_of_version_1_give_their_points(name):
    golden = json.loads((GOLDEN / "points.json").read_text())
    model = ParametricUMAP.load(GOLDEN / f"{name}.safetensors", image_encoder() if name == "encoder-v1" else None)
    np.testing.assert_allclose(model.transform(np.reshape(golden["rows"], (-1, 1, 3, 4))), golden[name], atol=1e-4)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError("no space left")

    (tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space left"):
        ParametricUMAP.load(MLP).save(tmp_path / "model")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"model": b"old"}


@given(st.integers(0, 10**6), st.sampled_from([None, 1, 4, 64, 128]))
def test_a_cut_or_changed_file_is_refused(tmp_path, place, flip):
    content = bytearray(MLP.read_bytes())
    place %= len(content)
    if flip:
        content[place] ^= flip
    (tmp_path / "model").write_bytes(content if flip else content[:place])
    with pytest.raises(bl.FormatError, match="model"):
        ParametricUMAP.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("metadata", "message"), [({"version": "2"}, "version 2.*newer batchline"), ({"format": "pt"}, "not one that")]
)
def test_a_newer_or_unrelated_file_is_refused(metadata, message, tmp_path):
    with safetensors.safe_open(MLP, "pt") as file:
        safetensors.torch.save_file(safetensors.torch.load_file(MLP), tmp_path / "model", file.metadata() | metadata)
    with pytest.raises(bl.FormatError, match=message):
        ParametricUMAP.load(tmp_path / "model")


def test_a_missing_file_is_not_called_damaged(tmp_path):
    with pytest.raises(FileNotFoundError):
        ParametricUMAP.load(tmp_path / "model")


def test_a_url_is_refused_by_name():
    model = quick(max_steps=1).fit(blobs()[0])
    for use in (model.save, ParametricUMAP.load):
        with pytest.raises(FileNotFoundError, match="Only a local path"):
            use("s3://bucket/model.safetensors")
