"""`TrainerMixin` and Accelerate. test_frameworks.py runs this file in an empty folder, on one rank and on two."""

import gc
import json
import os
from pathlib import Path

import accelerate_loop
import huggingface_trainer as example
import pytest
import torch
import transformers
from accelerate import Accelerator
from support import manual_block

import batchline as bl
import batchline.torch
from batchline.torch import TrainerMixin

WORLD_SIZE, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
# Five batches a rank, the last one short: three updates an epoch, the last of one batch.
TEXTS = example.make_texts(20 * WORLD_SIZE - 1)

pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:::torch", "ignore:::accelerate")


@pytest.fixture(autouse=True)
def quick_collections():
    gc.freeze()  # each training begins with a collection, which would walk all the imported modules


@pytest.fixture
def folder(request):
    return Path(request.node.name)


class Recording(example.Trainer):
    def training_step(self, model, inputs, *rest):
        loss = super().training_step(model, inputs, *rest)
        self.seen.append((self.state.global_step, inputs["input_ids"].tolist(), loss.item()))
        return loss


def train(folder, resume=None, dataset=TEXTS, loader_options=None, **changes):
    settings = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "save_steps": 1,
        "save_strategy": "steps" if resume is None else "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
    }
    args = transformers.TrainingArguments(str(folder), **{**settings, **changes})
    trainer = Recording(
        example.make_model(), args, data_collator=example.pad, train_dataset=dataset, loader_options=loader_options
    )
    trainer.seen = []
    trainer.train(resume_from_checkpoint=resume and str(folder / f"checkpoint-{resume}"))
    trainer.accelerator.wait_for_everyone()
    return trainer.seen


def check_resumes(folder, steps, **options):
    unbroken = train(folder, **options)
    for step in steps:
        rest = [record for record in unbroken if record[0] >= step]
        assert rest
        assert train(folder, step, **options) == rest, step
    return unbroken


def crop(sample):
    return {"input_ids": sample["input_ids"][bl.rng().integers(3) :]}


def test_a_resumed_trainer_gives_the_losses_of_an_unbroken_one(folder):
    unbroken = check_resumes(folder, [1, 2, 3, 4], loader_options={"transform": crop}, data_seed=9)
    plain = bl.DataLoader(TEXTS, 4, True, seed=9, transform=crop, collate_fn=example.pad, distributed=True)
    assert [tokens for _, tokens, _ in unbroken] == [batch["input_ids"].tolist() for _ in range(2) for batch in plain]
    assert json.loads((folder / "checkpoint-1" / "batchline_state.json").read_text())["position"] == 8 * WORLD_SIZE


@pytest.mark.parametrize("strategy", ["sequential", "group_by_length", "batch_rebalance"])
def test_trainers_own_orders_resume(folder, strategy):
    check_resumes(folder, [1, 4], train_sampling_strategy=strategy)


def test_a_stream_with_no_length_resumes_in_any_epoch(folder):
    unbroken = check_resumes(folder, [1, 3, 4], dataset=bl.Stream(TEXTS).shuffle(8), max_steps=7)
    assert unbroken[0][1] != unbroken[5][1]


def test_a_stream_with_a_length_resumes_on_one_rank(folder):
    stream = bl.Stream(TEXTS).shuffle(8).with_epoch(12)
    assert len(check_resumes(folder, [1, 2, 3], dataset=stream, max_steps=4)) == 6


def test_hugging_face_datasets_with_columns_that_the_model_does_not_take(folder):
    import datasets

    table = datasets.Dataset.from_list([{**text, "title": "none"} for text in TEXTS])
    assert check_resumes(folder / "table", [1], dataset=table) == train(folder / "list")
    check_resumes(folder / "iterable", [1, 4], dataset=table.to_iterable_dataset(), max_steps=6)


def test_a_collator_of_arrays_serves_evaluation_too_on_one_rank(folder):
    args = transformers.TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, report_to="none")
    trainer = example.Trainer(example.make_model(), args, data_collator=example.pad)
    assert 0 < trainer.evaluate(TEXTS)["eval_loss"] < 10


def test_a_resume_reads_no_earlier_sample_on_one_rank(folder):
    read = []
    train(folder, num_train_epochs=1)
    train(folder, 2, num_train_epochs=1, loader_options={"transform": lambda text: read.append(text) or text})
    assert len(read) == 3


def test_changed_settings_and_bad_checkpoints_on_one_rank(folder):
    def rows(seen):
        return [[token for token in row if token] for _, tokens, _ in seen for row in tokens]

    unbroken = rows(train(folder))
    assert rows(train(folder, 1, per_device_train_batch_size=8, gradient_accumulation_steps=1)) == unbroken[8:]
    with pytest.warns(RuntimeWarning, match="resumes at batch 2 of its epoch, but Trainer counts 1"):
        assert rows(train(folder, 1, gradient_accumulation_steps=1)) == unbroken[8:]
    with pytest.raises(bl.StateError, match=r"batchline_state.json: .*other data"):
        train(folder, 1, dataset=TEXTS[1:])
    (folder / "checkpoint-2" / "batchline_state.json").write_text('{"version": 1, "se')
    with pytest.raises(bl.StateError, match=r"checkpoint-2/batchline_state.json"):
        train(folder, 2)
    for step in (1, 3):
        (folder / f"checkpoint-{step}" / "batchline_state.json").unlink()
    with pytest.raises(bl.StateError, match="ignore_data_skip"):
        train(folder, 1)
    assert rows(train(folder, 1, ignore_data_skip=True))[:19] == unbroken[:19]
    assert rows(train(folder, 3)) == unbroken[19:]


def test_a_mixin_that_would_be_ignored_is_refused_on_one_rank():
    with pytest.raises(TypeError, match="must come first"):
        type("Backwards", (transformers.Trainer, TrainerMixin), {})
    with pytest.raises(ValueError, match="per_device_train_batch_size"):
        example.Trainer(loader_options={"batch_size": 2})


def test_the_trainer_example_learns_on_one_rank(folder):
    losses = [entry["loss"] for entry in example.main(str(folder)).state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] / 2
    assert example.main(str(folder)).state.global_step == 50


def test_the_accelerate_example_resumes_exactly(folder):
    unbroken = accelerate_loop.main(folder / "unbroken")
    stopped = accelerate_loop.main(folder / "broken", max_steps=29)
    Accelerator().wait_for_everyone()
    resumed = accelerate_loop.main(folder / "broken")
    assert torch.equal(resumed.weight, unbroken.weight)
    assert not torch.equal(stopped.weight, unbroken.weight)


def test_prepare_keeps_our_loader_and_discards_the_drop_in():
    accelerator = Accelerator()
    assert accelerator.num_processes == WORLD_SIZE
    loader = bl.DataLoader(torch.arange(8), 8, distributed=True)
    assert accelerator.prepare(loader) is loader
    assert next(iter(loader)).tolist() == list(range(RANK, 8, WORLD_SIZE))
    assert not isinstance(accelerator.prepare(batchline.torch.DataLoader(range(8))), batchline.torch.DataLoader)


@pytest.mark.parametrize("stream", [False, True])
def test_evaluation_gets_the_transform_on_one_rank(folder, stream):
    args = transformers.TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, report_to="none")
    raw = [sample["input_ids"] for sample in TEXTS]

    def loss(dataset, **options):
        trainer = example.Trainer(example.make_model(), args, data_collator=example.pad, **options)
        return trainer.evaluate(dataset)["eval_loss"]

    options = {"transform": lambda ids: {"input_ids": ids}}
    assert loss(bl.Stream(raw) if stream else raw, loader_options=options) == loss(TEXTS)


def test_a_transformers_that_is_too_old_is_named_on_one_rank(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "get_resumed_dataloader")
    with pytest.raises(TypeError, match=r"needs transformers 5\.25 or later, not "):
        type("Trainer", (TrainerMixin, transformers.Trainer), {})


def test_the_manuals_trainer_and_accelerator_save_the_state_on_one_rank(folder):
    exec(manual_block("frameworks.md", "import torch\nimport transformers"), names := {})
    assert json.loads(Path("run/checkpoint-2/batchline_state.json").read_text())["position"] == 16
    exec(manual_block("frameworks.md", "from accelerate"), names)
    names["accelerator"].save_state(folder)
    assert torch.load(folder / "custom_checkpoint_0.pkl") == names["loader"].state_dict()


def test_the_manuals_way_to_log_stats_on_one_rank(folder):
    names = {"TrainerMixin": TrainerMixin, "transformers": transformers}
    exec(manual_block("waiting.md", "class Trainer"), names)
    args = transformers.TrainingArguments(str(folder), max_steps=2, use_cpu=True, disable_tqdm=True, report_to="none")
    trainer = names["Trainer"](example.make_model(), args, data_collator=example.pad, train_dataset=TEXTS)
    trainer.train()
    assert trainer.state.log_history[-1]["loader/batches"] == 2
