"""Runs the tests that take `device` or `gpu` on the simulated GPU, all in one process."""

import re
import sys

from support import ROOT, cli


def test_on_a_gpu(tmp_path):
    tests = sorted((ROOT / "tests").glob("test_*.py"))
    files = [it for it in tests if re.search(r"def test\w+\([^)]*\b(device|gpu)\b", it.read_text())]
    # With `-E`, nothing records the process.
    pytest = [sys.executable, "-E", "-m", "pytest", "-q", f"--basetemp={tmp_path}/t", *files]
    options = ["--gpu=h100", "--capacity=8GiB", "--overhead=500MiB", "--devices=2"]
    result = cli("dry-run", *options, f"--out={tmp_path}", "--", *pytest, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed" in result.stdout
