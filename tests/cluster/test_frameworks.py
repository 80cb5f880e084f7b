"""Lightning, Hugging Face, Accelerate and JAX. They are slow to import, so many checks share one process a rank."""

import re

import pytest
from loopback import ADDRESS, EXAMPLES, HERE, PYTEST, free_port, run, torchrun

pytestmark = pytest.mark.timeout(600)

CHECKS = [*PYTEST, HERE / "lightning_checks.py", HERE / "hugging_checks.py"]


def test_frameworks_on_one_rank(tmp_path):
    assert " passed" in run(*CHECKS, cwd=tmp_path)


def test_frameworks_on_two_ranks(tmp_path):
    assert torchrun(2, *CHECKS, "-k", "not one_rank", cwd=tmp_path, ACCELERATE_USE_CPU="1").count(" passed") == 2


def test_loaders_made_before_lightning_starts_its_own_ranks_are_split(tmp_path):
    example = [HERE / "loopback.py", EXAMPLES / "lightning_fit.py", "runs", "--devices=2"]
    output = run(*example, cwd=tmp_path, MASTER_ADDR=ADDRESS, MASTER_PORT=str(free_port()))
    steps, accuracy = re.search(r"(\d+) steps, accuracy (\S+)", output).groups()
    assert int(steps) == 3 * 960 // (2 * 32)
    assert float(accuracy) > 0.85


def test_a_jitted_loop_learns_and_is_compiled_once(tmp_path):
    code = """if True:
        import jax, jax_loop
        traced, loss_of = [], jax_loop.loss_of
        jax_loop.loss_of = lambda *arrays: traced.append(1) or loss_of(*arrays)
        update = jax_loop.update

        def checked_update(*arrays):
            assert all(isinstance(array, jax.Array) for array in arrays)
            return update(*arrays)

        jax_loop.update = checked_update
        losses = jax_loop.main()
        assert len(losses) == 93 and losses[-1] < losses[0] / 2 and traced == [1]
        assert losses == jax_loop.main(num_workers=0)
    """
    assert "epoch 2" in run("-c", code, cwd=tmp_path)
