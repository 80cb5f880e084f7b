"""`Pad` beside PyTorch's `pad_sequence(batch_first=True)`, on one thread.

A batch is 64 `int64` sequences whose lengths are uniform up to 512, or at ten times the size 640 sequences, or lengths
up to 5,120. Runs cycle through 20 batches. The peer is always given ready tensors, except in the row on lists, where
it has to make them.
"""

import time
from functools import partial

import numpy as np
import torch
from harness import figure, medians, row
from torch.nn.utils.rnn import pad_sequence

import batchline as bl


def batches(count, longest):
    random = np.random.default_rng(0)
    return [[random.integers(0, 50_000, n) for n in random.integers(1, longest + 1, count)] for _ in range(20)]


def microseconds(collate, batches):
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 0.08:
        for batch in batches:
            collate(batch)
        calls += len(batches)
    return elapsed / calls * 1e6


def compare(work, pad, ours, peer, theirs):
    values = pad(ours[0])
    assert np.array_equal(values[0] if isinstance(values, bl.Padded) else values, peer(theirs[0]))
    took = medians({"ours": partial(microseconds, pad, ours), "peer": partial(microseconds, peer, theirs)})
    ratio = took["peer"] / took["ours"]
    row(f"`Pad`, {work}", f"{figure(took['ours'])} µs", f"`pad_sequence` {figure(took['peer'])} µs", ratio)


def converted(convert, batches):
    return [[convert(sample) for sample in batch] for batch in batches]


def main():
    torch.set_num_threads(1)
    peer = partial(pad_sequence, batch_first=True)
    for count, longest in [(64, 512), (640, 512), (64, 5120)]:
        arrays = batches(count, longest)
        tensors = converted(torch.from_numpy, arrays)
        compare(f"{count} arrays of up to {longest:,} tokens", bl.Pad(), arrays, peer, tensors)
        compare(f"{count} tensors of up to {longest:,} tokens", bl.Pad(), tensors, peer, tensors)

    arrays = batches(64, 512)
    tensors, lists = converted(torch.from_numpy, arrays), converted(np.ndarray.tolist, arrays)
    compare("64 tensors of up to 512 tokens, with a mask", bl.Pad(mask=True), tensors, peer, tensors)
    compare("64 lists of up to 512 tokens", bl.Pad(), lists, lambda batch: peer([*map(torch.tensor, batch)]), lists)


if __name__ == "__main__":
    main()
