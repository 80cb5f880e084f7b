import fuzz
import pytest


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_mutated_files_are_read_correctly_or_refused(name):
    refused, read = fuzz.run(name, 0, range(300))
    assert min(refused, read) > 30
