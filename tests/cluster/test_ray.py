"""Ray leaves threads and signal handlers behind, so the checks run in a process of their own, on one cluster."""

import tempfile

import pytest
from loopback import HERE, PYTEST, run


@pytest.mark.timeout(600)
def test_workers_on_a_ray_cluster(tmp_path):
    # Ray looks in RAY_TMPDIR for a cluster to join, and keeps sockets there, whose paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        checks = [*PYTEST, f"--basetemp={tmp_path}/checks", HERE / "ray_checks.py"]
        assert " passed" in run(*checks, cwd=tmp_path, RAY_TMPDIR=folder, HOME=str(tmp_path))
