"""From JSON Lines and Parquet to a small Llama in Hugging Face's Trainer, on packed rows in a staged mixture.

    python examples/language_model.py "web/*.jsonl" "books/*.parquet" runs

Both need a column named "text". Kill it and run it again, also under torchrun with 2, 4 or 8 ranks, and it goes on
from its last checkpoint.
"""

import os
import sys

import transformers
from transformers.trainer_utils import get_last_checkpoint

import batchline as bl
from batchline import text
from batchline.torch import TrainerMixin

LENGTH, BATCH = 128, 8  # rows in a step, over all ranks


class Trainer(TrainerMixin, transformers.Trainer):
    pass


def main(web, books, folder, tokenizer="openai-community/gpt2", steps=200):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    web = text.Documents(bl.Table(web, ["text"]), tokenizer=tokenizer, eos=tokenizer.eos_token_id)
    books = text.Documents(bl.Table(books, ["text"]), tokenizer=tokenizer, eos=tokenizer.eos_token_id)
    rows = bl.Concat(text.Sequences(web, LENGTH), text.Sequences(books, LENGTH))
    sampler = bl.MixSampler(rows, {0: [0.7, 0.3], steps * BATCH // 2: [0.2, 0.8]}, num_samples=steps * BATCH)

    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH // int(os.environ.get("WORLD_SIZE", 1)),
        max_steps=steps,
        learning_rate=0.01,
        logging_steps=1,
        save_steps=steps // 4,
        report_to="none",
    )
    model = transformers.LlamaForCausalLM(config)
    trainer = Trainer(model, args, train_dataset=rows, loader_options={"sampler": sampler})
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder) if os.path.isdir(folder) else None)
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
