"""Workers are forked unless the program has chosen otherwise, whatever Python's default is."""

import subprocess
import sys

import pytest

SCRIPT = """
import multiprocessing, batchline as bl
def method(_):
    return type(multiprocessing.current_process()).__name__
def main():
    print(*next(iter(bl.DataLoader([0], transform=method, num_workers=1))))
"""
GUARD = "if __name__ == '__main__': "


@pytest.mark.skipif(sys.platform != "linux", reason="macOS spawns")
@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("main()", "ForkProcess"),
        ("import tqdm; list(tqdm.tqdm([0])); multiprocessing.Lock(); main()", "ForkProcess"),
        (GUARD + "multiprocessing.set_start_method('forkserver'); main()", "ForkServerProcess"),
        (GUARD + "multiprocessing.Lock(); multiprocessing.set_start_method('spawn', True); main()", "SpawnProcess"),
    ],
)
def test_a_script_needs_a_guard_only_if_it_chooses_a_start_method(ending, expected, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT + ending)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == [expected], result.stderr
