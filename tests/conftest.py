import gc
import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support", "training")

from support import Job  # noqa: E402


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="session")
def corpus():
    folder = os.environ.get("MEMGAUGE_CORPUS")
    if not folder:
        pytest.skip("MEMGAUGE_CORPUS does not name a folder of real snapshots")
    return Path(folder)


@pytest.fixture
def device():
    """The tests that take this run on the CPU, and again in `test_on_a_gpu`."""
    import torch

    gc.collect()
    if not torch.cuda.is_available():
        return "cpu"
    torch.cuda.init()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    # As in a new process, where no tool has reset the peaks yet.
    from memgauge import _peaks

    for reader in _peaks._readers:
        reader._carried.clear()
    return "cuda"


@pytest.fixture
def gpu(device):
    return device


def pytest_collection_modifyitems(config, items):
    """Keeps the tests for a GPU out of a run without one, and all others out of `test_on_a_gpu`."""
    if os.environ.get("MEMGAUGE_SIMGPU"):
        items[:] = [it for it in items if "device" in it.fixturenames]
    else:
        items[:] = [it for it in items if "gpu" not in it.fixturenames]
