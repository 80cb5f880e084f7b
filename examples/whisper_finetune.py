"""A few fine-tuning steps for Whisper, from shards in which each sample has a sound file and its "txt".

python examples/whisper_finetune.py "speech-{0..9}.tar"
"""

import itertools
import sys

import torch
from transformers import WhisperForConditionalGeneration, WhisperTokenizer

import batchline as bl
from batchline import audio


def main(shards, steps=10, batch_size=4, name="openai/whisper-tiny"):
    model = WhisperForConditionalGeneration.from_pretrained(name).train()
    tokenizer = WhisperTokenizer.from_pretrained(name, language="en", task="transcribe")

    def labels_of(text):
        return tokenizer(text).input_ids[1:]  # the model adds the first token itself

    loader = bl.DataLoader(
        bl.Shards(shards, ["flac;wav;mp3;opus;ogg;m4a", "txt"]),
        batch_size,
        shuffle=True,
        seed=0,
        transform=([audio.Decode(16000, seconds=30), audio.LogMel(n_mels=model.config.num_mel_bins)], labels_of),
        collate_fn=(None, bl.Pad(-100)),
        output="torch",
        num_workers="auto",
    )
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-5), []
    for features, labels in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
        loss = model(input_features=features, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        print(f"step {len(losses)}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main(sys.argv[1])
