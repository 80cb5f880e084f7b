"""One rank of the DDP example, with the checks and the accident that test_torchrun.py asks for."""

import os
import signal
import sys

import ddp_resume
import numpy as np
import pytest
import torch.distributed as dist
from loopback import bind_stores

import batchline as bl


def share(**arguments):
    return np.concatenate(list(bl.DataLoader(np.arange(12), 2, **arguments))).tolist()


def check_process_groups():
    """On three ranks, with torchrun's variables saying something else: a live group wins."""
    rank = dist.get_rank()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK", "0")
        patch.setenv("WORLD_SIZE", "7")
        assert share(distributed=True) == list(range(rank, 12, 3))
        assert share(distributed=dist.group.WORLD) == list(range(rank, 12, 3))
        assert share(distributed=False) == list(range(12))
        with pytest.raises(ValueError, match=f"rank {rank} of 3 under torch.distributed"):
            share()
        outer = dist.new_group([0, 2])
        if rank == 1:
            with pytest.raises(TypeError, match="a process group that has this rank"):
                share(distributed=outer)
        else:
            assert share(distributed=outer) == list(range(rank // 2, 12, 2))

    loader = bl.DataLoader(np.arange(13), 2, shuffle=True, distributed=True)
    walks = [None] * 3
    dist.all_gather_object(walks, [(batch.tolist(), loader.state_dict()) for batch in loader])
    assert all([state for _, state in walk] == [state for _, state in walks[0]] for walk in walks)
    assert sorted(index for walk in walks for batch, _ in walk for index in batch) == list(range(13))
    print(f"groups checked on rank {rank}", flush=True)


def train_after_checks(*arguments, train=ddp_resume.train):
    check_process_groups()
    train(*arguments)


def loss_or_death(*arguments, losses=[], loss=ddp_resume.cross_entropy, **options):  # noqa: B006
    losses.append(loss(*arguments, **options))
    if len(losses) == int(os.environ["DIE_AFTER"]):
        os.kill(os.getpid(), signal.SIGKILL)
    return losses[-1]


if __name__ == "__main__":
    bind_stores()
    if os.environ["WORLD_SIZE"] == "3":
        assert share(distributed=True) == list(range(int(os.environ["RANK"]), 12, 3)), "before there is a group"
        ddp_resume.train = train_after_checks
    if "DIE_AFTER" in os.environ and (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
        ddp_resume.cross_entropy = loss_or_death
    sys.exit(ddp_resume.main())
