import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support import run_script

import batchline as bl
from batchline._context.ranks import detect, ranks_on_this_machine
from batchline._workers import cores

SRUN = {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "9"}
MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "3"}
MPICH = {"PMI_RANK": "1", "PMI_SIZE": "2"}
LIGHTNING = {"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "4"}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8"}


@pytest.fixture
def launch(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "PMI_", "MPI_", "MV2_", "PALS_")) or name.endswith(
            ("RANK", "WORLD_SIZE")
        ):
            monkeypatch.delenv(name)
    return lambda variables: [monkeypatch.setenv(*pair) for pair in variables.items()]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1)),
        (SRUN, (2, 4)),
        (SRUN | MPI, (1, 3)),
        (SRUN | MPI | TORCHRUN, (5, 8)),
        (SRUN | MPICH, (1, 2)),
        (MPICH | TORCHRUN, (5, 8)),
        ({"MV2_COMM_WORLD_RANK": "2", "MV2_COMM_WORLD_SIZE": "6"}, (2, 6)),
        (LIGHTNING, (0, 1)),  # as on its first rank, until there is a process group
        ({"SLURM_NTASKS": "4"}, (0, 1)),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, (0, 1)),
        (SRUN | {"SLURM_STEP_ID": "-5"}, (0, 1)),
        (SRUN | {"SLURM_STEP_ID": str(0xFFFFFFFA)}, (0, 1)),
    ],
)
def test_the_innermost_launcher_answers(launch, variables, expected):
    launch(variables)
    assert detect()[:2] == expected


@pytest.mark.parametrize(("rank", "message"), [("x", "RANK must be an integer"), ("8", "RANK=8 and WORLD_SIZE=8")])
def test_a_wrong_environment_is_named(launch, rank, message):
    launch(TORCHRUN | {"RANK": rank})
    with pytest.raises(ValueError, match=message):
        detect()


def test_saying_nothing_under_a_launcher_names_the_choices(launch):
    launch(TORCHRUN)
    loader = bl.DataLoader(np.arange(16))
    for use in (len, list, bl.DataLoader.state_dict):
        with pytest.raises(ValueError, match=r"rank 5 of 8 under torchrun.*distributed=True.*distributed=False.*rank="):
            use(loader)
    assert len(bl.DataLoader(np.arange(16), distributed=False)) == 16


def test_ranks_that_start_after_the_loader_was_made_and_used_are_found(launch):
    loader = bl.DataLoader(np.arange(16), distributed=True)
    assert len(loader) == 16
    launch(TORCHRUN)
    assert [int(batch[0]) for batch in loader] == [5, 13] and loader.seed == 0


def test_a_seed_left_out_is_fresh_on_one_rank():
    assert bl.DataLoader([1]).seed != bl.DataLoader([1]).seed


@pytest.mark.parametrize(("node", "expected"), [(0, 2), (2, 2), (3, 1)])
def test_slurm_tells_the_ranks_on_this_machine(launch, node, expected):
    launch(SRUN | {"SLURM_STEP_TASKS_PER_NODE": "2(x3),1", "SLURM_NODEID": str(node)})
    assert ranks_on_this_machine() == expected


@pytest.mark.parametrize(
    ("variables", "allowed", "quota", "expected"),
    [
        ({}, 32, float("inf"), 32),
        ({}, 32, 2.5, 2),
        ({}, 32, 0.5, 1),
        ({"LOCAL_WORLD_SIZE": "4"}, 32, float("inf"), 8),
        ({"LOCAL_WORLD_SIZE": "4"}, 8, float("inf"), 2),
        ({"LOCAL_WORLD_SIZE": "4"}, 32, 8, 2),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 8, float("inf"), 8),
        ({"MPI_LOCALNRANKS": "4"}, 32, float("inf"), 8),
        ({"MPI_LOCALNRANKS": "4"}, 8, float("inf"), 8),
        ({"MV2_COMM_WORLD_LOCAL_SIZE": "2"}, 32, float("inf"), 16),
        (LIGHTNING, 32, float("inf"), 8),
        (LIGHTNING, 8, float("inf"), 2),
        (LIGHTNING | {"NODE_RANK": "1"}, 32, float("inf"), 16),
        (LIGHTNING | {"MPI_LOCALNRANKS": "1"}, 32, float("inf"), 8),
        (LIGHTNING | {"MPI_LOCALNRANKS": "2"}, 32, float("inf"), 16),
    ],
)
def test_auto_takes_this_ranks_share(launch, monkeypatch, variables, allowed, quota, expected):
    launch(variables)
    monkeypatch.setattr(os, "cpu_count", lambda: 32)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    monkeypatch.setattr(cores, "cgroup_quota", lambda: quota)
    loader = bl.DataLoader([0], num_workers="auto", backend="threads", transform=lambda _: bl.worker_info().num_workers)
    assert next(iter(loader))[0] == expected


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000", "cpu.max": "400000 100000"}),
        (
            "3:cpu,cpuacct:/x\n2:memory:/x\n",
            {"cpu,cpuacct/cpu.cfs_quota_us": "3", "cpu,cpuacct/cpu.cfs_period_us": "2"},
        ),
        ("3:cpuacct,cpu:/x\n", {"cpu,cpuacct/x/cpu.cfs_quota_us": "3", "cpu,cpuacct/x/cpu.cfs_period_us": "2"}),
        ("3:cpuset:/\n2:cpu,cpuacct:/\n", {"cpu/cpu.cfs_quota_us": "3", "cpu/cpu.cfs_period_us": "2"}),
    ],
)
def test_the_tightest_cgroup_quota_counts(tmp_path, membership, files):
    for name, text in {"self": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cgroup_quota(tmp_path, tmp_path / "self") == 1.5


def test_under_lightning_a_machine_has_no_more_ranks_than_gpus(launch, monkeypatch):
    launch(LIGHTNING | {"WORLD_SIZE": "32"})
    monkeypatch.setitem(sys.modules, "torch.cuda", SimpleNamespace(is_initialized=lambda: True, device_count=lambda: 8))
    assert ranks_on_this_machine() == 8


def test_lightnings_spawned_ranks_are_counted_from_their_process_group(launch, monkeypatch):
    launch({"LOCAL_RANK": "2"})
    group = {"is_available": lambda: True, "is_initialized": lambda: True, "get_rank": lambda: 2}
    monkeypatch.setitem(sys.modules, "torch.distributed", SimpleNamespace(**group, get_world_size=lambda: 4))
    monkeypatch.setitem(sys.modules, "torch.cuda", None)
    assert ranks_on_this_machine() == 4


def test_jax_gives_the_ranks_also_in_releases_that_lack_is_initialized():
    output = run_script("""
        import jax
        from jax._src.distributed import global_state as state
        import batchline as bl

        vars(jax.distributed).pop("is_initialized", None)
        print(next(iter(bl.DataLoader(range(4), 2))))
        state.client, state.process_id, state.num_processes = object(), 1, 2
        try:
            print(next(iter(bl.DataLoader(range(4), 2, distributed=True))))
        finally:
            state.client = None
    """)
    assert output.stdout.splitlines() == ["[0 1]", "[1 3]"]
