"""`memgauge top`, and the warning of `memgauge run` about a leak."""

import os
import re
import subprocess
import sys
import termios

import memgauge
import pytest
import torch
from snapshots import save, training
from support import MEMGAUGE, ROOT, cli, environment, report, warnings
from terminal import Terminal

# Rank 2 keeps 64 MiB in each step. Each rank waits for a file after its twelfth step.
RANKS = """
    rank, kept = int(os.environ["RANK"]), []
    for step in range(12):
        work = spike(100 + 10 * rank)
        kept += [spike(64)] if rank == 2 else []
        del work
        update()
    while not os.path.exists("go"):
        time.sleep(0.05)
    if rank == 1:
        raise ValueError
"""


def test_a_job_of_four_ranks_is_watched_from_before_its_start_to_its_failure(job):
    job.write(RANKS)
    terminal = Terminal(MEMGAUGE, "top", job.out)
    try:
        terminal.shows("Waiting for a job")
        line = f"for r in 0 1 2 3; do RANK=$r WORLD_SIZE=4 {sys.executable} job.py & done; wait"
        command = [MEMGAUGE, "run", "--", "sh", "-c", line]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=job.folder, env=environment(), **pipes) as run:
            try:
                terminal.shows(r"job.py: 4 ranks running(?s:.*)> +2 +12 +↑768 MiB +↑888 MiB")
                terminal.shows(r"\n +3 +12 .*\n +1 +12 .*\n +0 +12 ")
                terminal.shows(r"leak: job.py:\d+ leaks 64.0 MiB a step(?s:.*)full\s+in\s+about")
                os.write(terminal.fd, b"\x1b[B")
                terminal.shows(r"> +3 +12(?s:.*)What rank 3 \(cpu\) holds.*\n +130 MiB")
                # The job is still waiting, so this warning comes while it runs.
                assert re.match(
                    "memgauge: warning: on rank 2, job.py.* leaks", run.stderr.readline()
                )
            finally:
                (job.folder / "go").touch()
            assert "memgauge: warning" not in run.communicate()[1]
        os.write(terminal.fd, b"\x1b[H")
        terminal.shows(r"1 rank failed, 3 ranks finished(?s:.*)> +1 +12 .*failed")
        os.write(terminal.fd, b"q")
        assert terminal.process.wait(30) == 0
        terminal.rows()
        assert terminal.output.endswith("\x1b[?1049l")
        assert termios.tcgetattr(terminal.fd) == terminal.settings
    finally:
        terminal.process.kill()


def test_a_job_that_does_not_leak_gets_no_warning(job):
    source = """
        kept = []
        for step in range(40):
            kept = [*kept[-3:], spike(64)]
            update()
            time.sleep(0.1)
    """
    assert warnings(job.write(source).run()) == []


def test_once_prints_the_table_of_a_capture():
    path = sorted((ROOT / "tests/fixtures").glob("*.memgauge"))[-1]
    result = cli("top", "--once", path)
    assert result.stdout == (ROOT / "tests/fixtures/top.txt").read_text()


def test_once_puts_the_worst_rank_first(tmp_path):
    for rank, activations in enumerate([30, 70, 40, 30]):
        save(tmp_path / f"rank{rank}.pickle", training(6, activations))
    assert (
        cli("top", "--once", tmp_path).stdout == (ROOT / "tests/fixtures/top-ranks.txt").read_text()
    )


@pytest.mark.parametrize("name", ["missing", "missing.memgauge"])
def test_once_does_not_wait(tmp_path, name):
    result = cli("top", "--once", tmp_path / name)
    assert (result.returncode, "no such file or folder" in result.stderr) == (2, True)


def test_a_capture_is_followed_through_its_stretches_and_past_its_size_cap(tmp_path):
    terminal, kept = Terminal(MEMGAUGE, "top", tmp_path), []
    try:
        with memgauge.Session(tmp_path, max_size="1MB") as session:
            for round in range(1, 5):
                for _ in range(100):
                    for size in torch.randint(1, 1 << 16, (400,)).tolist():
                        torch.empty(size)
                    session.step()
                kept.append(torch.empty(100 << 20, dtype=torch.uint8))
                session.step()
                terminal.shows(rf"> +0 +{101 * round} +↑?{100 * round} MiB +↑?{100 * round} MiB")
        assert "truncated" in [finding["kind"] for finding in report(tmp_path)["findings"]]
    finally:
        terminal.process.kill()


def test_a_narrow_terminal_loses_columns_and_no_words(job):
    job.write("kept = []\nfor _ in range(12): kept.append(spike(100)), update()\n1 / 0").run(code=1)
    terminal = Terminal(MEMGAUGE, "top", job.out, width=70)
    try:
        terminal.shows(r"failed\n(?s:.*)leaks\s+100\s+MiB\s+a\s+step(?s:.*)holds")
        rows = terminal.rows()
        assert max(map(len, rows)) <= 70
        assert "reserved" not in "".join(rows)
    finally:
        terminal.process.kill()
