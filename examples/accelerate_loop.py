"""A training loop under Accelerate, whose checkpoints hold the loader's state.

    accelerate launch examples/accelerate_loop.py runs

Stop it and run it again, and it goes on from its last checkpoint.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator

import batchline as bl


def main(folder, max_steps=None):
    accelerator = Accelerator()
    inputs = np.random.default_rng(0).standard_normal((1000, 16), np.float32)
    # The loader splits the data and moves it to the device itself; prepare() would return it unchanged.
    loader = bl.DataLoader(
        (inputs, inputs[:, :4].argmax(1)), 32, shuffle=True, seed=0, distributed=True, device=accelerator.device
    )
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 4)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    accelerator.register_for_checkpointing(loader)
    if Path(folder).exists():
        accelerator.load_state(folder)

    for epoch in range(loader.epoch, 3):
        for x, y in loader:
            loss = torch.nn.functional.cross_entropy(model(x), y)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            if loader.step % 10 == 0:
                accelerator.save_state(folder)
                accelerator.print(f"epoch {epoch}, step {loader.step}: loss {loss:.3f}")
            if epoch * len(loader) + loader.step == max_steps:
                return accelerator.unwrap_model(model)
    return accelerator.unwrap_model(model)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
