"""DDP training that resumes in mid-epoch on any number of ranks.

    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
    torchrun --nproc-per-node=3 examples/ddp_resume.py run.pt --max-steps 30
    torchrun --nproc-per-node=2 --max-restarts=3 examples/ddp_resume.py run.pt

The global batch size stays, so both together end with the weights of one unbroken run, up to rounding. Without
the variable, ranks that torchrun restarts may look for each other at their predecessors' addresses.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import batchline as bl

GLOBAL_BATCH = 48
EPOCHS = 3
SAVE_EVERY = 10


def jitter(x):
    # bl.rng() follows the sample's place in the epoch, whichever rank and batch it lands in.
    return x + 0.1 * bl.rng().standard_normal(x.shape, np.float32)


def save(path, **checkpoint):
    if dist.get_rank() == 0:
        torch.save(checkpoint, partial := path.with_suffix(".partial"))
        partial.replace(path)


def validate(model, dataset):
    # With even_steps=False no sample is repeated. Ranks may differ by a step, so they meet only after the loop.
    totals = torch.zeros(2, dtype=torch.int64)
    with torch.no_grad():
        for x, y in bl.DataLoader(dataset, 100, distributed=True, even_steps=False, output="torch"):
            totals += torch.tensor([(model(x).argmax(1) == y).sum(), len(y)])
    dist.all_reduce(totals)
    return totals.tolist()


def train(path, max_steps=None):
    world_size = dist.get_world_size()
    if GLOBAL_BATCH % world_size:
        raise SystemExit(f"the number of ranks must divide {GLOBAL_BATCH}")
    inputs = np.random.default_rng(0).standard_normal((1301, 16), np.float32)
    labels = inputs[:, :4].argmax(1)
    loader = bl.DataLoader(
        (inputs[:1000], labels[:1000]),
        GLOBAL_BATCH // world_size,
        shuffle=True,
        seed=0,
        transform=(jitter, None),
        num_workers=1,
        distributed=True,
        output="torch",
    )
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    step = 0
    if path.exists():
        checkpoint = torch.load(path)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        loader.load_state_dict(checkpoint["data"])
        step = checkpoint["step"]
    if dist.get_rank() == 0:
        print(f"starting after step {step}, world size {world_size}", flush=True)
    parallel = torch.nn.parallel.DistributedDataParallel(model)

    for epoch in range(loader.epoch, EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            # A sum, not a mean: in the epoch's last step the ranks' batches may differ in size.
            (cross_entropy(parallel(x), y, reduction="sum") * world_size / GLOBAL_BATCH).backward()
            optimizer.step()
            step += 1
            if step % SAVE_EVERY == 0 or step in (max_steps, EPOCHS * len(loader)):
                save(
                    path,
                    model=model.state_dict(),
                    optimizer=optimizer.state_dict(),
                    data=loader.state_dict(),
                    step=step,
                )
            if step == max_steps:
                return
        right, count = validate(model, (inputs[1000:], labels[1000:]))
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: {right} of {count} right", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--max-steps", type=int)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    train(args.checkpoint, args.max_steps)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
