"""Threads, forks, signals and damage to the output folder change nothing that the job computes.

`make stress` runs 200 seeds.
"""

import os
import sys

import pytest
from support import MEMGAUGE, execute, warm_python


@pytest.mark.parametrize("seed", range(int(os.environ.get("MEMGAUGE_STRESS_SEEDS", "3"))))
def test_the_result_and_the_exit_code_are_those_of_a_run_without_memgauge(job, seed):
    job.copy("stress.py")
    python = warm_python(False)
    plain = execute([*python, "job.py", seed], cwd=job.folder)
    # One in fifty is started the slow way, which alone has the interpreter's real start and end.
    python = [sys.executable] if seed % 50 == 3 else python
    supervisor = [MEMGAUGE, "run", "--"] if seed % 2 else []
    recorded = job.check(plain.returncode, [*supervisor, *python, "job.py", seed, "record"])
    assert plain.stdout.startswith("3 ")
    assert recorded.stdout.startswith(plain.stdout)
    # Only the damage may be warned of.
    said = recorded.stderr.splitlines()
    assert [
        it for it in said if "memgauge-out" not in it and "nothing was recorded" not in it
    ] == []
