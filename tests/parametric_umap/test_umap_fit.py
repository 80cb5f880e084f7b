import pickle
import random

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.manifold import trustworthiness
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from umap_cases import accuracy, blobs, image_encoder, one_thread, quick  # noqa: F401

from batchline.umap import ParametricUMAP
from batchline.umap._features import Projection

X, LABELS = blobs()
NEW, NEW_LABELS = blobs(60, seed=1)
ENOUGH = 200  # steps: after fewer, the PCA that a fit starts from may still be its best result


def test_the_defaults_separate_unseen_digits():
    x, y = load_digits(return_X_y=True)
    model = ParametricUMAP(random_state=0).fit(x[::2])
    assert accuracy(model, y[::2], x[1::2], y[1::2]) > 0.93
    assert trustworthiness(x[1::2], model.transform(x[1::2])) > 0.96
    assert model.stop_reason_ == "max_steps"


@pytest.mark.parametrize(
    "changes",
    [
        {"metric": "cosine"},
        {"metric": "manhattan"},
        {"metric": "minkowski", "metric_kwds": {"p": 3}},
        {"pca_warmstart": False},
        {"n_components": 1, "negative_sample_rate": 2},
        {"n_components": 15},
        {"hidden_sizes": ()},
        {"hidden_sizes": [300]},
        {"normalize": True},
        {"min_dist": 0.0},
        {"min_dist": 1.0},
    ],
    ids=str,
)
def test_it_learns_under(changes):
    model = quick(max_steps=ENOUGH, **changes).fit(X)
    assert model.embedding_.shape == (200, model.n_components) and model.embedding_.dtype == np.float32
    assert model.best_loss_ < model.loss_history_[0]
    assert accuracy(model, LABELS, NEW, NEW_LABELS) > 0.9
    np.testing.assert_array_equal(model.transform(X), model.embedding_)


def test_every_setting_of_the_training_counts():
    def points(**changes):
        return quick(max_steps=ENOUGH, **changes).fit_transform(X)

    base = points()
    changes = {
        "n_neighbors": 5,
        "min_dist": 0.5,
        "metric": "manhattan",
        "negative_sample_rate": 3,
        "repulsion_strength": 2,
        "learning_rate": 1e-3,
        "betas": (0.5, 0.9),
        "weight_decay": 1,
        "batch_size": 16,
        "random_state": 1,
    }
    assert [name for name, value in changes.items() if np.allclose(points(**{name: value}), base)] == []
    np.testing.assert_array_equal(points(spread=4, min_dist=0.4), 4 * base)


@pytest.mark.parametrize("encoder", [None, image_encoder()], ids=["mlp", "dropout"])
def test_a_seed_fixes_the_result_and_no_global_generator_is_touched(encoder):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    images = X.reshape(-1, 1, 3, 4)
    before = states()
    first = quick(encoder=encoder).fit_transform(images)
    assert states() == before
    torch.rand(1)
    with torch.inference_mode():
        np.testing.assert_array_equal(quick(encoder=encoder).fit_transform(images), first)


def test_a_copy_of_the_users_encoder_is_trained_on_rows_in_their_own_shape():
    encoder = image_encoder().double()
    before = pickle.dumps([value.tolist() for value in encoder.state_dict().values()])
    model = quick(encoder=encoder, max_steps=60).fit(X.reshape(-1, 1, 3, 4))
    assert pickle.dumps([value.tolist() for value in encoder.state_dict().values()]) == before
    images = NEW.reshape(-1, 1, 3, 4)
    assert accuracy(model, LABELS, images, NEW_LABELS) > 0.9
    np.testing.assert_allclose(
        model.encoder_(torch.tensor(images).double()).detach(), model.transform(images), rtol=1e-5
    )


def test_edges_are_fresh_at_every_step_and_a_step_takes_only_its_batch():
    seen = []
    encoder = torch.nn.Linear(12, 2)
    encoder.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]) if module.training else None)
    quick(encoder=encoder, pca_warmstart=False).fit(X)
    assert [tuple(batch.shape) for batch in seen] == [(64, 12)] * 20
    assert len({batch.numpy().tobytes() for batch in seen}) == 20
    heads, tails = torch.stack(seen).chunk(2, dim=1)
    assert (heads - tails).norm(dim=2).max() < 7  # clusters are over 15 apart


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"n_components": 0}, ValueError, "n_components must be at least 1"),
        ({"n_neighbors": 1}, ValueError, "n_neighbors must be at least 2"),
        ({"min_dist": 2}, ValueError, "min_dist must be at most spread"),
        ({"metric": "hamming"}, ValueError, "metric must be one of"),
        ({"metric_kwds": {"p": 3}}, ValueError, "'euclidean' takes no 'p'"),
        ({"metric": "minkowski", "metric_kwds": {"p": 0.5}}, ValueError, "from 1 to infinity"),
        ({"hidden_sizes": 64}, TypeError, "hidden_sizes must be a tuple"),
        ({"learning_rate": 0}, ValueError, "learning_rate must be finite and above 0"),
        ({"betas": (0.9, 1)}, ValueError, "two numbers below 1"),
        ({"timeout": float("nan")}, ValueError, "timeout must be finite"),
        ({"max_steps": 1.5}, TypeError, "max_steps must be an integer"),
        ({"device": "abacus"}, ValueError, "device='abacus' cannot be used"),
        ({"device": "cuda:99"}, ValueError, "device='cuda:99' cannot be used"),
        ({"encoder": len}, TypeError, "encoder must be a torch.nn.Module"),
        ({"encoder": torch.nn.ReLU()}, ValueError, "nothing to train"),
        ({"encoder": torch.nn.Linear(12, 3)}, ValueError, r"shape \(2, 2\), but it gave shape \(2, 3\)"),
    ],
)
def test_a_bad_parameter_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        quick(**changes).fit(X)


def test_it_passes_the_scikit_learn_checks():
    results = check_estimator(quick(n_neighbors=3, max_steps=3), on_fail=None, on_skip=None)
    assert {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"} == {}
    assert sum(result["status"] == "passed" for result in results) > 35


def test_it_works_in_a_pipeline():
    steps = []
    pipeline = clone(make_pipeline(StandardScaler(), quick(), KNeighborsClassifier())).set_output(transform="pandas")
    pipeline.fit(X, LABELS, parametricumap__callback=steps.append)
    assert pipeline.score(NEW, NEW_LABELS) > 0.9 and steps
    assert list(pipeline[:2].transform(NEW).columns) == ["parametricumap0", "parametricumap1"]


def test_an_unfitted_model_says_so(tmp_path):
    for use in (lambda: quick().transform(X), lambda: quick().save(tmp_path / "model")):
        with pytest.raises(NotFittedError):
            use()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("own", [False, True], ids=["mlp", "encoder"])
def test_it_trains_on_cuda_and_loads_anywhere(own, tmp_path):
    encoder = image_encoder() if own else None
    images, new = X.reshape(-1, 1, 3, 4), NEW.reshape(-1, 1, 3, 4)
    state = torch.cuda.get_rng_state()
    model = quick(device="cuda", encoder=encoder, max_steps=100).fit(torch.tensor(images).cuda())
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert next(model.encoder_.parameters()).is_cuda and model.best_loss_ < model.loss_history_[0]
    assert accuracy(model, LABELS, new, NEW_LABELS) > 0.9
    model.save(tmp_path / "model")
    for device in ("cpu", "cuda"):
        loaded = ParametricUMAP.load(tmp_path / "model", encoder, device=device)
        assert next(loaded.encoder_.parameters()).device.type == device
        np.testing.assert_allclose(loaded.transform(new), model.transform(new), atol=0.05)


def test_neither_draws_from_the_global_generator_nor_autocast_change_a_fit(monkeypatch):
    x = blobs()[0]
    expected = quick().fit_transform(x)
    learn, drawn = Projection.learn, []
    monkeypatch.setattr(Projection, "learn", lambda *arguments: drawn.append(torch.rand(())) or learn(*arguments))
    with torch.autocast("cpu"):
        model = quick().fit(x)
        assert np.array_equal(model.embedding_, expected)
        np.testing.assert_allclose(model.transform(x), expected, atol=1e-4)
    assert drawn[0] != torch.rand(())


def test_a_frozen_part_of_an_encoder_keeps_its_statistics():
    frozen = torch.nn.BatchNorm1d(12).requires_grad_(False)
    model = quick(encoder=torch.nn.Sequential(frozen, torch.nn.Linear(12, 2))).fit(blobs()[0])
    assert not model.encoder_[0].running_mean.any()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_encoder_trains_like_its_original():
    encoder, x = torch.nn.Linear(12, 2), blobs()[0]
    expected = quick(encoder=encoder).fit_transform(x)
    np.testing.assert_allclose(quick(encoder=torch.jit.script(encoder)).fit_transform(x), expected, atol=1e-3)
