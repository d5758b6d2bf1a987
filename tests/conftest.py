import fcntl
import gc
import os
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support", "training")

from support import MEMGAUGE, Job  # noqa: E402
from viewing import chromium  # noqa: E402


@pytest.fixture
def job(tmp_path, request):
    job = Job(tmp_path)
    job.cold = request.node.get_closest_marker("cold") is not None
    return job


@pytest.fixture(scope="module", autouse=True)
def no_earlier_optimizers():
    """A first step waits for every optimizer that exists, and a library may have kept one."""
    if torch := sys.modules.get("torch"):
        from memgauge import _native

        for optimizer in _native.instances_of(torch.optim.Optimizer):
            vars(optimizer)["param_groups"] = []


@pytest.fixture(scope="session")
def corpus():
    folder = os.environ.get("MEMGAUGE_CORPUS")
    if not folder:
        pytest.skip("MEMGAUGE_CORPUS does not name a folder of real snapshots")
    return Path(folder)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder of `jobs/to_view.py`, with 64 ranks of 6 steps."""
    own = tmp_path_factory.getbasetemp()
    job = Job((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "to-view")
    job.folder.mkdir(exist_ok=True)
    # All workers share it.
    with open(job.folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not job.script.exists():
            command = [
                MEMGAUGE,
                "dry-run",
                "--gpu=rtx4090",
                "--allow-write=.",
                "--",
                sys.executable,
                "-E",
                "job.py",
                64,
                6,
            ]
            job.copy("to_view.py").check(0, command)
    return job.folder


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """It fails the test on an error, a dialog, or a request to anywhere else."""
    page, faults = browser.new_page(viewport={"width": 1400, "height": 1000}), []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on(
        "console", lambda it: it.type == "error" and "ERR_" not in it.text and faults.append(it)
    )
    own = ("http://127.0.0.1:", "file:", "blob:", "data:")
    page.on("request", lambda it: it.url.startswith(own) or faults.append(it))
    yield page
    page.close()
    assert faults == []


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
    from memgauge._adapters import peak_statistics

    for reader in peak_statistics._readers:
        reader._carried.clear()
    return "cuda"


@pytest.fixture
def gpu(device):
    return device


def pytest_collection_modifyitems(config, items):
    """Keeps the tests for a GPU out of a run without one, and all others out of `test_on_a_gpu`."""
    if os.environ.get("MEMGAUGE_SIMGPU") or os.environ.get("MEMGAUGE_REAL_GPU"):
        items[:] = [it for it in items if "device" in it.fixturenames]
    else:
        items[:] = [it for it in items if "gpu" not in it.fixturenames]
        # It is the longest by far, so it must not start last.
        items.sort(key=lambda it: it.name != "test_on_a_gpu")
