import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from umap_cases import accuracy, blobs, one_thread, quick  # noqa: F401

from batchline.umap import _fitting

X, LABELS = blobs()
NEW, NEW_LABELS = blobs(60, seed=1)
ENDLESS = 10**9


def usable(model):
    return accuracy(model, LABELS, NEW, NEW_LABELS) > 0.9 and np.array_equal(model.transform(X), model.embedding_)


def test_the_callback_follows_the_fit():
    records = []
    model = quick(max_steps=60).fit(X, callback=records.append)
    assert (records[0].step, records[-1].step, model.stop_reason_) == (0, 60, "max_steps")
    assert {record.max_steps for record in records} == {60}
    assert [record.loss for record in records] == model.loss_history_
    assert [record.best_loss for record in records] == np.minimum.accumulate(model.loss_history_).tolist()
    assert records[-1].best_loss == model.best_loss_ and 0 < records[0].elapsed < records[-1].elapsed


def test_the_loss_is_evaluated_on_fixed_edges():
    losses = quick(learning_rate=1e-30).fit(X).loss_history_
    assert len(losses) == 21 and len(set(losses)) == 1


@pytest.mark.parametrize(("warm", "last_step"), [(False, 7), (True, 14)])
def test_patience_ends_each_stage(warm, last_step):
    records = []
    model = quick(max_steps=ENDLESS, patience=7, learning_rate=1e-30, pca_warmstart=warm).fit(
        X, callback=records.append
    )
    assert (model.stop_reason_, records[-1].step) == ("patience", last_step)


def test_target_loss_stops_as_soon_as_it_is_met():
    losses = quick(max_steps=60).fit(X).loss_history_
    target = (losses[0] + min(losses)) / 2
    model = quick(max_steps=60, target_loss=target).fit(X)
    assert model.stop_reason_ == "target_loss" and usable(model)
    assert model.loss_history_[-1] <= target < min(model.loss_history_[:-1])


def test_timeout_stops_an_endless_fit_even_in_a_cooldown():
    for cooldown in (0, 1000):
        model = quick(max_steps=ENDLESS, timeout=0.2, cooldown=cooldown).fit(X)
        assert model.stop_reason_ == "timeout" and usable(model)


@pytest.mark.parametrize("how", ["event", "ctrl-c"])
def test_cancelling_stops_before_another_step(how):
    cancel, steps = threading.Event(), []

    def callback(record):
        steps.append(record.step)
        if record.step == 100:
            cancel.set() if how == "event" else signal.getsignal(signal.SIGINT)(signal.SIGINT, None)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        model = quick(max_steps=ENDLESS).fit(X, callback=callback, cancel=cancel)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (model.stop_reason_, steps) == ("cancelled", [0, 100]) and usable(model)


INTERRUPTED = """
import signal, numpy as np, torch
from batchline.umap import ParametricUMAP, _fitting

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
torch.set_num_threads(1)
x = np.random.default_rng(0).standard_normal((5000, 8), np.float32)

def fit(callback=None, **changes):
    model = ParametricUMAP(max_steps=10**9, hidden_sizes=(16,), batch_size=32, **changes).fit(x, callback=callback)
    print(model.stop_reason_, bool(model.loss_history_), np.array_equal(model.transform(x), model.embedding_))

for warm in (True, False):
    fit(lambda record: record.step == 100 and print("ready"), pca_warmstart=warm)

def endless_search(*arguments, nearest=_fitting.nearest):
    print("ready")
    while True:
        nearest(*arguments)

_fitting.nearest = endless_search
fit()
"""


def test_a_real_ctrl_c_leaves_a_usable_model_in_every_stage():
    with subprocess.Popen([sys.executable, "-uc", INTERRUPTED], stdout=subprocess.PIPE, text=True) as child:
        try:
            for trained in (True, True, False):
                assert child.stdout.readline() == "ready\n"
                child.send_signal(signal.SIGINT)
                assert child.stdout.readline() == f"cancelled {trained} True\n"
            assert child.wait() == 0
        finally:
            child.kill()


def test_cancel_from_another_thread_cuts_a_cooldown_short():
    cancel = threading.Event()
    timer = threading.Timer(0.1, cancel.set)
    model = quick(cooldown=1000).fit(X, cancel=cancel, callback=lambda record: record.step or timer.start())
    assert model.stop_reason_ == "cancelled"


def test_a_fit_stopped_before_training_gives_the_pca(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(_fitting, "nearest", interrupt)
    model = quick().fit(X)
    assert (model.stop_reason_, model.loss_history_, model.best_loss_) == ("cancelled", [], np.inf)
    left, sizes, _ = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    expected = left[:, :2] * sizes[:2]
    np.testing.assert_allclose(np.abs(model.embedding_), np.abs(expected) * 4 / expected[:, 0].std(), atol=1e-3)


def test_cooldown_pauses_between_steps():
    class Recording(threading.Event):
        def wait(self, timeout):
            pauses.append(timeout)

    pauses = []
    quick(cooldown=0.25).fit(X, cancel=Recording())
    assert pauses == [0.25] * 19


class Spoiled(torch.nn.Linear):
    """Its weights are multiplied by `factor` in training step `when`."""

    def __init__(self, when, factor):
        super().__init__(12, 2)
        self.when, self.factor, self.steps = when, factor, 0
        self.weight.data, self.bias.data = torch.eye(2, 12) / 4, torch.zeros(2)

    def forward(self, rows):
        self.steps += self.training
        if self.steps == self.when:
            self.weight.data *= self.factor
            self.when = None
        return super().forward(rows)


def test_the_best_weights_are_kept_and_not_the_last():
    worse = quick(encoder=Spoiled(10, 1e4)).fit(X)
    assert worse.loss_history_[-1] > 2 * worse.best_loss_
    stopped_at_best = quick(encoder=Spoiled(10, 1e4), target_loss=worse.best_loss_).fit(X)
    np.testing.assert_array_equal(worse.embedding_, stopped_at_best.embedding_)


@pytest.mark.parametrize(
    "changes", [{"encoder": Spoiled(10, np.nan)}, {"learning_rate": 1e30}], ids=["torch", "native"]
)
def test_a_non_finite_loss_restores_the_best_weights_and_warns(changes):
    with pytest.warns(RuntimeWarning, match="stopped being finite at step") as caught:
        model = quick(**changes).fit(X)
    assert caught[0].filename == __file__
    assert model.stop_reason_ == "diverged" and np.isfinite(model.loss_history_).all()
    assert np.isfinite(model.transform(NEW)).all()


def test_a_non_finite_loss_with_no_good_weights_raises_and_keeps_the_earlier_model():
    model = quick().fit(X)
    with pytest.raises(FloatingPointError, match="no weights to keep"):
        model.set_params(encoder=Spoiled(0, np.nan)).fit(X)
    assert usable(model)


def test_a_callbacks_error_comes_through():
    with pytest.raises(ZeroDivisionError):
        quick().fit(X, callback=lambda record: 1 / (5 - record.step))


def test_only_verbose_prints(capsys):
    quick().fit(X)
    assert capsys.readouterr() == ("", "")
    quick(verbose=True).fit(X)
    printed = capsys.readouterr().err
    assert "20/20" in printed and "best=" in printed
