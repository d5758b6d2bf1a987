"""`memgauge doctor --hardware`, with the simulated GPU standing in for a real one."""

import json
import os
import re
import sys

import pytest
from support import cli

JOBS = [
    "compiled",
    "nccl",
    "eager",
    "convolutions",
    "attention",
    "side_stream",
    "cuda_graph",
    "oom",
]


def doctor(folder, *arguments, fault=""):
    """The outer dry run only provides the GPU, and records nothing itself."""
    command = ["env", "-u", "MEMGAUGE_RUN_OUT", sys.executable, "-m", "memgauge", "doctor"]
    options = ["--gpu=h100", "--devices=2", "--allow-write=/", f"--out={folder}"]
    env = {"MEMGAUGE_FAULT": f"overlay,landlock,{fault}"}
    return cli("dry-run", *options, "--", *command, *arguments, env=env, timeout=600, cwd=folder)


@pytest.mark.slow
def test_a_recorder_that_loses_streams_is_caught_where_it_matters(tmp_path):
    result = doctor(tmp_path, "--hardware=side_stream,oom", fault="streams")
    assert result.returncode == 1, result.stderr
    assert "2 x NVIDIA H100 80GB HBM3 (simulated), torch" in result.stdout
    assert re.search(r"CUDA context +768 MiB +a dry run assumes 768 MiB", result.stdout)
    assert re.search(r"ms +[-+][\d.]+% with memgauge, [-+][\d.]+% with PyTorch's", result.stdout)
    assert re.search(r"no +side_stream +\d+ +differs", result.stdout)
    assert re.search(r"ok +oom +\d{3} +equal +\d+ MiB +\+0.0% +\d+ MiB +\+0.0%", result.stdout)
    text = " ".join(result.stdout.split())
    assert re.search(r"PyTorch has .* on stream 0x[1-9a-f].*recording has .* on stream 0x0", text)


@pytest.mark.skipif(not os.getenv("MEMGAUGE_ALL_HARDWARE_JOBS"), reason="see `make test-hardware`")
def test_every_job_passes(tmp_path):
    result = doctor(tmp_path, "--hardware", "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    jobs = json.loads(result.stdout)["hardware"]["jobs"]
    assert [(it["name"], it["passed"]) for it in jobs] == [(name, True) for name in JOBS]
    assert [it for it in jobs if it["events"] < 200 or it["dry"] != it["real"]] == []


def test_it_says_that_there_is_no_gpu():
    result = cli("doctor", "--hardware", env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 2
    assert "the GPU cannot be checked: torch finds no NVIDIA GPU" in result.stderr
