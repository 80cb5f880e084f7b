"""Global arrays, with two real JAX processes."""

import json
import re

from loopback import ADDRESS, HERE, finish, free_port, start


def test_a_sharding_that_spans_processes_gives_global_arrays(tmp_path):
    address = f"{ADDRESS}:{free_port()}"
    first, second = (start(HERE / "jax_process.py", address, number, cwd=tmp_path) for number in range(2))
    try:
        found = [json.loads(re.search("found (.*)", finish(process, 150))[1]) for process in (first, second)]
    finally:
        second.kill()
    assert found[0] == found[1]
