"""Lightning saves the loader's state in its checkpoints, so a fit resumes at the exact batch.

    python examples/lightning_fit.py runs --devices 2

Stop it and run it again, and it goes on from its last checkpoint.
"""

import argparse

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import batchline as bl


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 4)

    def training_step(self, batch):
        x, y = batch
        return torch.nn.functional.cross_entropy(self.layer(x), y)

    def validation_step(self, batch):
        x, y = batch
        self.log("accuracy", (self.layer(x).argmax(1) == y).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def main(folder, devices=1):
    x = np.random.default_rng(0).standard_normal((1200, 16), np.float32)
    train, held_out = bl.random_split(bl.Arrays(x, x[:, :4].argmax(1)), [0.8, 0.2])
    # Lightning does not split these loaders, so they do it themselves, once it has started its ranks.
    train_loader = bl.DataLoader(train, 32, shuffle=True, seed=0, distributed=True, output="torch")
    val_loader = bl.DataLoader(held_out, 32, distributed=True, output="torch")
    trainer = lightning.Trainer(
        max_epochs=3,
        devices=devices,
        logger=False,
        enable_progress_bar=False,
        callbacks=ModelCheckpoint(folder, every_n_train_steps=10, save_last=True),
    )
    trainer.fit(Classifier(), train_loader, val_loader, ckpt_path="last")
    trainer.print(f"{trainer.global_step} steps, accuracy {trainer.callback_metrics.get('accuracy', 'not measured')}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--devices", type=int, default=1)
    main(**vars(parser.parse_args()))
