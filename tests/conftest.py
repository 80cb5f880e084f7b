import gc
import multiprocessing
import os
import threading
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"


@pytest.fixture(scope="session")
def shared():
    """The folder of data that others wrote, which lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("there is no ../shared")
    return folder


@pytest.fixture
def no_leftovers():
    """For tests that count processes: an earlier test's traceback may still hold an iterator."""
    if multiprocessing.active_children() or threading.active_count() > 1:
        gc.collect()
    for child in multiprocessing.active_children():
        child.join(6)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATCHLINE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
