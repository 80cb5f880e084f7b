"""A tiny language model in Hugging Face's Trainer, which resumes in mid-epoch without reading the batches before.

    python examples/huggingface_trainer.py runs

Stop it and run it again, and it goes on from its last checkpoint. It also runs under torchrun.
"""

import os
import sys

import numpy as np
import transformers
from transformers.trainer_utils import get_last_checkpoint

import batchline as bl
from batchline.torch import TrainerMixin


class Trainer(TrainerMixin, transformers.Trainer):
    pass


def make_model():
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def make_texts(count):
    """Runs of consecutive tokens, of unequal lengths."""
    spans = np.random.default_rng(0).integers([1, 4], [16, 16], (count, 2))
    return [{"input_ids": list(range(first, first + length))} for first, length in spans]


def pad(samples):
    tokens, mask = bl.Pad(mask=True)([sample["input_ids"] for sample in samples])
    return {"input_ids": tokens, "attention_mask": mask, "labels": np.where(mask, tokens, -100)}


def main(folder):
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        learning_rate=0.02,
        logging_steps=10,
        save_steps=10,
        dataloader_num_workers=1,
        report_to="none",
    )
    trainer = Trainer(make_model(), args, data_collator=pad, train_dataset=make_texts(400))
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder) if os.path.isdir(folder) else None)
    return trainer


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
