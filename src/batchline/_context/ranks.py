"""Which rank of how many this process is, as its launcher tells it."""

import contextlib
import os
import re
import sys
from typing import NamedTuple

# Slurm gives ids past this to a batch script and an interactive shell, which are no ranks.
_LAST_ORDINARY_STEP = 0xFFFFFFF0
# The ranks on this machine under Open MPI, MVAPICH, MPICH and Intel MPI, and Cray's two launchers.
_MPI_LOCAL_SIZES = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "PMI_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
)


class Ranks(NamedTuple):
    rank: int = 0
    world_size: int = 1
    launcher: str | None = None


def detect() -> Ranks:
    """Ask the launchers, innermost first: under `srun torchrun`, Slurm counts the agents and not the ranks.

    Lightning's own launcher is known only by its process group. Its first rank runs without its variables until then,
    so reading them would make the ranks disagree, for example on the length of an epoch.
    """
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return Ranks(distributed.get_rank(), distributed.get_world_size(), "torch.distributed")
    # jax.process_index() would start JAX's backend, after which jax.distributed.initialize() fails.
    # And jax.distributed.is_initialized() is missing up to JAX 0.5.0, which another package may have imported.
    with contextlib.suppress(KeyError, AttributeError):
        if (state := sys.modules["jax._src.distributed"].global_state).client is not None:
            return Ranks(state.process_id, state.num_processes, "JAX")
    return (
        _from_environment("torchrun", "RANK", "WORLD_SIZE")
        or _from_environment("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
        or _from_environment("MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE")
        or _from_environment("mpiexec", "PMI_RANK", "PMI_SIZE")
        or (_from_environment("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS") if _in_slurm_step() else None)
        or Ranks()
    )


def ranks_on_this_machine() -> int:
    """How many ranks share this machine's cores; 1 where no launcher says."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return max(1, _number("LOCAL_WORLD_SIZE"))
    tasks = _tasks_on_this_machine()
    return _most_local_ranks() if tasks == 1 and "LOCAL_RANK" in os.environ else tasks


def may_have_own_cores() -> bool:
    """Slurm and MPI can bind each rank to cores of its own. torchrun's and Lightning's ranks all inherit one set."""
    return "LOCAL_WORLD_SIZE" not in os.environ and _tasks_on_this_machine() > 1


def _most_local_ranks() -> int:
    """Lightning's launcher does not say how many machines the ranks are on, so this is the most that one can have."""
    ranks = _number("WORLD_SIZE") if "WORLD_SIZE" in os.environ else detect().world_size
    if "NODE_RANK" in os.environ:
        ranks //= max(0, _number("NODE_RANK")) + 1
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized() and cuda.device_count() > _number("LOCAL_RANK"):
        ranks = min(ranks, cuda.device_count())
    return max(1, ranks)


def _tasks_on_this_machine() -> int:
    for name in _MPI_LOCAL_SIZES:
        if name in os.environ:
            return max(1, _number(name))
    if _in_slurm_step():
        # "2(x3),1" is three nodes of two tasks and one of one.
        groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
        node = _number("SLURM_NODEID") if "SLURM_NODEID" in os.environ else 0
        for tasks, nodes in groups:
            node -= int(nodes or 1)
            if node < 0:
                return max(1, int(tasks))
    return 1


def _in_slurm_step() -> bool:
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) <= _LAST_ORDINARY_STEP


def _from_environment(launcher: str, rank_name: str, size_name: str) -> Ranks | None:
    if rank_name not in os.environ or size_name not in os.environ:
        return None
    rank, size = _number(rank_name), _number(size_name)
    if not 0 <= rank < size:
        raise ValueError(
            f"the environment has {rank_name}={rank} and {size_name}={size}, which is no rank of that many"
        )
    return Ranks(rank, size, launcher)


def _number(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise ValueError(f"the environment variable {name} must be an integer, not {os.environ[name]!r}") from None
