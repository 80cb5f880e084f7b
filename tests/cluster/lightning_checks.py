"""Both loaders in `Trainer.fit`. test_frameworks.py runs this file in an empty folder, on one rank and on two."""

import itertools
import os
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import manual_block

import batchline as bl
import batchline.torch

WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
SAMPLES, EPOCHS = 12 * WORLD_SIZE - 1, 3

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch", "error:::batchline")


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(())])


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = []

    def training_step(self, batch):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        self.seen.append((self.current_epoch, batch.tolist()))
        return ((batch - self.weight) ** 2).mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(loader, checkpoint=None, callbacks=(), validate=False, kind=Recorder, **options):
    torch.manual_seed(0)
    model = kind()
    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        accelerator="cpu",
        devices=WORLD_SIZE,
        logger=False,
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=list(callbacks),
        **options,
    )
    held_out = bl.DataLoader(torch.zeros(4), 2, distributed=True) if validate else None
    trainer.fit(model, loader, held_out, ckpt_path=checkpoint)
    return model


def of_all_ranks(value):
    if WORLD_SIZE == 1:
        return [value]
    values = [None] * WORLD_SIZE
    torch.distributed.all_gather_object(values, value)
    return values


def indices(seen):
    return [(epoch, [int(index) for index, _ in batch]) for epoch, batch in seen]


def check_resumes(request, make_loader, saving, name="", **options):
    """Resume from each checkpoint of an unbroken run, whose batches are returned."""
    folder = Path(request.node.name + name)
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
    unbroken = fit(make_loader(), callbacks=[saver], **options)
    checkpoints = sorted(folder.iterdir())
    assert len(checkpoints) >= EPOCHS
    for checkpoint in checkpoints:
        done = int(checkpoint.stem.removeprefix("step="))
        resumed = fit(make_loader(), checkpoint, **options)
        assert resumed.seen == unbroken.seen[done:], checkpoint
        assert resumed.weight == unbroken.weight
    return unbroken.seen


def ours(**options):
    return bl.DataLoader(Noisy(), 4, shuffle=True, seed=5, distributed=True, **options)


SAVING = {
    "each_step": ({"every_n_train_steps": 1}, {}),
    "each_step_with_validation": ({"every_n_train_steps": 1}, {"validate": True}),
    "epoch_end": ({}, {}),
    "after_validation": ({"save_on_train_epoch_end": False}, {"validate": True}),
    "after_validation_in_mid_epoch": ({}, {"validate": True, "val_check_interval": 2}),
}


@pytest.mark.parametrize("when", SAVING)
def test_a_resumed_fit_sees_the_batches_of_an_unbroken_one(request, when):
    saving, options = SAVING[when]
    seen = check_resumes(request, ours, saving, **options)
    plain = ours()
    assert seen == [(epoch, batch.tolist()) for epoch in range(EPOCHS) for batch in plain]
    everyone = [step for steps in of_all_ranks(indices(seen)) for step in steps]
    for epoch in range(EPOCHS):
        assert sorted(index for e, batch in everyone if e == epoch for index in batch) == list(range(SAMPLES))


def test_with_persistent_workers_on_one_rank(request):
    check_resumes(request, lambda: ours(num_workers=2, persistent_workers=True), {"every_n_train_steps": 2})


def test_with_shortened_epochs_and_reloading_on_one_rank(request):
    options = {"limit_train_batches": 2, "reload_dataloaders_every_n_epochs": 1}
    check_resumes(request, ours, {"every_n_train_steps": 1}, **options)


def test_testing_and_predicting_on_one_rank():
    class Predictor(Recorder):
        def test_step(self, batch):
            self.log("mean", batch.mean())

        def predict_step(self, batch):
            return batch

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    loader = bl.DataLoader(torch.arange(4.0), 2)
    assert trainer.test(Predictor(), loader, verbose=False) == [{"mean": 1.5}]
    assert torch.cat(trainer.predict(Predictor(), loader)).tolist() == [0, 1, 2, 3]


def test_a_stream_with_a_length_resumes(request):
    def make_loader():
        stream = bl.Stream([np.float32([index, 0]) for index in range(40)]).shuffle(8).with_epoch(12)
        return bl.DataLoader(stream, 4, seed=5, distributed=True, output="torch")

    assert len(check_resumes(request, make_loader, {"every_n_train_steps": 1})) == 3 * EPOCHS


@pytest.mark.parametrize("workers", [0, 2])
def test_the_drop_in_gives_the_batches_of_torchs_loader(workers):
    kinds = (torch.utils.data.DataLoader, batchline.torch.DataLoader)
    expected, found = (fit(kind(Noisy(), 4, shuffle=True, num_workers=workers)).seen for kind in kinds)
    assert found == expected
    assert len(found) == 3 * EPOCHS


@pytest.mark.parametrize("when", ["each_step", "epoch_end"])
def test_the_drop_in_with_a_seed_resumes_exactly(request, when):
    seen = check_resumes(request, lambda: batchline.torch.DataLoader(Noisy(), 4, True, seed=5), SAVING[when][0])
    assert len(seen) == 3 * EPOCHS
    assert indices(seen)[0][1] != indices(seen)[3][1]


@pytest.mark.parametrize("when", ["each_step", "epoch_end"])
@pytest.mark.parametrize("batched", [False, True])
def test_the_drop_in_with_a_seed_and_a_sampler_resumes_exactly_on_one_rank(request, when, batched):
    def make_loader():
        sampler = torch.utils.data.WeightedRandomSampler(torch.ones(SAMPLES), SAMPLES)
        batches = torch.utils.data.BatchSampler(sampler, 4, False)
        order = {"batch_sampler": batches} if batched else {"batch_size": 4, "sampler": sampler}
        return batchline.torch.DataLoader(Noisy(), seed=5, **order)

    seen = check_resumes(request, make_loader, SAVING[when][0])
    assert len(seen) == 3 * EPOCHS
    assert indices(seen)[0][1] != indices(seen)[3][1]


def test_the_drop_in_without_a_seed_finishes_the_epochs_order(request):
    saver = ModelCheckpoint(request.node.name, "{step}", save_top_k=-1, every_n_train_steps=4)
    unbroken = fit(batchline.torch.DataLoader(Noisy(), 4, True), callbacks=[saver])
    resumed = fit(batchline.torch.DataLoader(Noisy(), 4, True), f"{request.node.name}/step=4.ckpt")
    assert indices(resumed.seen)[:2] == indices(unbroken.seen)[4:6]
    assert len(resumed.seen) == 5


class Scheduled(Recorder):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == 3 * EPOCHS  # which makes Lightning open its loaders early
        return super().configure_optimizers()


def seeded_drop_in(size=4):
    return batchline.torch.DataLoader(Noisy(), size, True, seed=5)


def ours_in_batches_of(size=4):
    return bl.DataLoader(Noisy(), size, shuffle=True, seed=5, distributed=True)


both_loaders = pytest.mark.parametrize("make", [ours_in_batches_of, seeded_drop_in])


@both_loaders
def test_a_model_that_asks_for_its_number_of_steps_resumes_exactly(request, make):
    check_resumes(request, make, {"every_n_train_steps": 2}, kind=Scheduled)


@both_loaders
def test_a_shorter_loader_that_is_cycled_resumes_exactly(request, make):
    seen = check_resumes(request, lambda: [make(3), make(6)], {"every_n_train_steps": 1})
    assert len(seen) == 4 * EPOCHS
    check_resumes(request, lambda: [make(4), make(6)], {"every_n_train_steps": 1}, name="odd")


def test_a_samplers_own_state_survives_an_epochs_end_on_one_rank(request):
    class Scoring(Recorder):
        def on_train_batch_end(self, *arguments):
            loader = self.trainer.train_dataloader
            loader.sampler.update(loader.indices(), np.full(len(loader.indices()), 9.0**self.global_step))

    check_resumes(
        request,
        lambda: bl.DataLoader(Noisy(), 4, sampler=bl.ImportanceSampler(np.ones(SAMPLES)), seed=5),
        {},
        kind=Scoring,
    )


def unsized():
    stream = bl.Stream([np.float32([index, 0]) for index in range(12)]).shuffle(8).select(lambda item: True)
    return bl.DataLoader(stream, 4, seed=5, output="torch")


def test_a_stream_with_no_length_resumes_at_an_epochs_end_on_one_rank(request):
    check_resumes(request, unsized, {})


def test_a_resume_that_cannot_be_exact_gets_a_warning_on_one_rank():
    def check_warns(pattern, *arguments):
        with pytest.raises(RuntimeWarning, match=pattern):
            fit(*arguments)

    def saved(name, loader):
        fit(loader, callbacks=[ModelCheckpoint(name, "{step}", save_top_k=-1, every_n_train_steps=1)], max_steps=2)
        return f"{name}/step=2.ckpt"

    check_warns(r"misses one batch.*with_epoch", unsized(), saved("unsized", unsized()))
    check_warns(
        "resumes at batch 1 of its epoch, but Lightning counts 2",
        ours_in_batches_of(2),
        saved("resized", ours_in_batches_of(1)),
    )
    check_warns("has no state for this loader", ours(), saved("stock", torch.utils.data.DataLoader(Noisy(), 2)))
    by_hand = ours()
    by_hand.load_state_dict({**by_hand.state_dict(), "epoch": 2})
    check_warns("pass ckpt_path=", by_hand)


@pytest.mark.parametrize("seed", [5, None])
def test_fabric_goes_on_from_a_loaded_state(seed):
    fabric = lightning.Fabric(accelerator="cpu", devices=WORLD_SIZE)
    fabric.launch()

    def run(state=None):
        loader = batchline.torch.DataLoader(
            range(SAMPLES), 4, True, seed=seed, generator=None if seed else torch.Generator()
        )
        wrapped = fabric.setup_dataloaders(loader)
        if state is not None:
            loader.load_state_dict(state)
        batches = (batch for _ in range(4) for batch in wrapped)
        return [(batch.tolist(), loader.state_dict()) for batch in itertools.islice(batches, 9)]

    unbroken = run()
    batches = [batch for batch, _ in unbroken]
    assert batches[:3] != batches[3:6]
    for done in (3, 4, 5):
        assert [batch for batch, _ in run(unbroken[done - 1][1])][: 9 - done] == batches[done:]


def test_the_manuals_fit_on_one_rank():
    exec(manual_block("frameworks.md", "import lightning"), names := {"__name__": "manual"})
    assert names["trainer"].global_step == 8


def test_the_manuals_way_to_log_stats_on_one_rank():
    names = {"lightning": lightning}
    exec(manual_block("waiting.md", "class LogLoader"), names)
    for loader in (ours(), seeded_drop_in()):
        model = fit(loader, callbacks=[names["LogLoader"]()])
        assert model.trainer.logged_metrics["loader/batches"] == 3 * EPOCHS
