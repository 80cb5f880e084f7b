"""The DDP example under real torchrun, and the detection of real launchers."""

import json
import re

import pytest
import torch
from loopback import ADDRESS, EXAMPLES, HERE, finish, free_port, start, torchrun

pytestmark = pytest.mark.timeout(600)


def test_a_job_that_is_stopped_resized_and_killed_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    unbroken = torchrun(1, EXAMPLES / "ddp_resume.py", "unbroken.pt", cwd=tmp_path)
    stopped = torchrun(3, HERE / "ddp_rank.py", "broken.pt", "--max-steps=27", cwd=tmp_path)
    assert stopped.count("groups checked") == 3
    variables = {"DIE_AFTER": "8", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    resumed = torchrun(2, HERE / "ddp_rank.py", "broken.pt", cwd=tmp_path, restarts=1, **variables)

    starts = re.findall(r"starting after step (\d+), world size (\d)", stopped + resumed)
    assert starts == [("0", "3"), ("27", "2"), ("30", "2")]
    expected, found = (torch.load(tmp_path / name) for name in ("unbroken.pt", "broken.pt"))
    assert (found["step"], found["data"]) == (63, expected["data"])
    torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=1e-5)

    # 301 samples in batches of 100 leave a last step for one rank alone.
    scores = [re.findall(r"epoch \d: (\d+) of (\d+) right", output) for output in (unbroken, stopped + resumed)]
    assert scores[0] == scores[1]
    assert [count for _, count in scores[0]] == ["301"] * 3
    assert int(scores[0][-1][0]) > 250


JAX_PROCESS = """
import json, sys, jax, numpy as np, batchline as bl
address, rank = sys.argv[1], int(sys.argv[2])
loader = bl.DataLoader(np.arange(8), 2, distributed=True)
alone = len(loader)  # asking must not start JAX's backend, or the next line would fail
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate")
try:
    len(bl.DataLoader(np.arange(8), 2))
except ValueError as error:
    print("found", json.dumps([alone, [batch.tolist() for batch in loader], str(error)[:29]]))
"""


def test_ranks_are_taken_from_jax_distributed(tmp_path):
    address = f"{ADDRESS}:{free_port()}"
    first, second = (start("-c", JAX_PROCESS, address, rank, cwd=tmp_path) for rank in range(2))
    try:
        found = [json.loads(re.search("found (.*)", finish(process))[1]) for process in (first, second)]
    finally:
        second.kill()
    assert found == [
        [4, [[0, 2], [4, 6]], "this is rank 0 of 2 under JAX"],
        [4, [[1, 3], [5, 7]], "this is rank 1 of 2 under JAX"],
    ]
