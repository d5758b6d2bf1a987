"""The marker `memory_budget`, in a project's own run of pytest."""

import re

from manual import saved_as
from support import BIN, execute

TESTS = """
import pytest

@pytest.fixture
def weights():
    import torch
    return torch.empty(100 << 20, dtype=torch.uint8, device="cuda")

def has_no_gpu():
    import torch
    return not torch.cuda.is_available()

@pytest.mark.gpu
@pytest.mark.skipif("has_no_gpu()", reason="needs a GPU")
@pytest.mark.memory_budget("250MiB", gpu="t4")
@pytest.mark.parametrize("copies", [1, 2], ids=["one copy", "two::copies"])
def test_copies(weights, copies):
    kept = [weights.clone() for _ in range(copies)]

def test_between():
    assert __import__("os").getenv("MEMGAUGE_SIMGPU") is None

@pytest.mark.memory_budget("1GiB")
class TestOutcomes:
    def test_fails(self):
        assert 1 + 1 == 3

    def test_skips(self):
        pytest.skip("not today")

    def test_uses_no_gpu(self):
        pass

@pytest.mark.memory_budget("50MiB")
@pytest.mark.xfail(strict=True)
def test_known_to_be_over(weights):
    pass

@pytest.mark.memory_budget("1GiB")
@pytest.mark.parametrize("device", [])
def test_no_devices(device):
    pass

@pytest.mark.memory_budget("lots")
def test_bad_size():
    pass
"""


def test_a_marked_test_runs_on_a_simulated_gpu_and_keeps_its_own_outcome(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    (tmp_path / "test_memory.py").write_text(saved_as("test_memory.py"))
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu\naddopts = -m 'not gpu'")
    result = execute([BIN / "pytest", "-v", "-rs", "--strict-markers", "-m", ""], cwd=tmp_path)
    outcomes = dict(
        re.findall(r"^test_\w+.py::(.*) (PASSED|FAILED|SKIPPED|XFAIL)", result.stdout, re.M)
    )
    assert outcomes == {
        "test_copies[one copy]": "PASSED",
        "test_copies[two::copies]": "FAILED",
        "test_between": "PASSED",
        "TestOutcomes::test_fails": "FAILED",
        "TestOutcomes::test_skips": "SKIPPED",
        "TestOutcomes::test_uses_no_gpu": "FAILED",
        "test_known_to_be_over": "XFAIL",
        "test_no_devices[NOTSET]": "FAILED",
        "test_bad_size": "FAILED",
        "test_attention_keeps_no_matrix_of_scores": "PASSED",
    }, result.stdout
    expected = ["peaked at 300 MiB", r"200 MiB .*test_it.py:18 +kept =", r"assert \(1 \+ 1\) == 3"]
    for pattern in [
        *expected,
        "not today",
        "the same parameters",
        "put nothing on the simulated GPU",
        "max_peak: .*lots",
    ]:
        assert re.search(pattern, result.stdout), (pattern, result.stdout)
