"""Runs the installed command, and real jobs under it."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from memgauge import _native

BIN = Path(sys.executable).parent
MEMGAUGE = str(BIN / "memgauge")
ROOT = Path(__file__).parent.parent
MiB = 1 << 20

# `update()` is one cheap optimizer update.
PRELUDE = """\
import os, signal, sys, time, torch
def spike(mib, device="cpu"): return torch.empty(mib << 20, dtype=torch.uint8, device=device)
def update(): torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1).step()
def resident(): return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
"""


def eventually(condition):
    """Whether it comes true within a minute."""
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def environment(**extra):
    return {**os.environ, "OMP_NUM_THREADS": "1", **extra}


def execute(command, env=None, **options):
    options.setdefault("timeout", 300)
    command = [str(word) for word in command]
    env = environment(**env or {})
    return subprocess.run(command, env=env, capture_output=True, text=True, **options)


def cli(*arguments, **options):
    return execute([MEMGAUGE, *arguments], **options)


def report(*paths):
    result = cli("report", "--json", *paths)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def kinds(answer):
    return [finding["kind"] for finding in answer["findings"]]


def warnings(result):
    return [line for line in result.stderr.splitlines() if line.startswith("memgauge: warning:")]


def inspect(path):
    """The one trace at `path` in full. An event is (action, address, size, stream, stack)."""
    (trace,) = json.loads(_native.inspect(path))
    return trace


class Job:
    """A script in a folder of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.script = folder / "job.py"
        self.out = folder / "memgauge-out"

    def write(self, source, prelude=PRELUDE):
        self.script.write_text(prelude + textwrap.dedent(source))
        return self

    def copy(self, name):
        """Takes a script from `tests/jobs`."""
        return self.write((ROOT / "tests/jobs" / name).read_text(), prelude="")

    def line(self, text):
        """The number of the one line that has `text`."""
        lines = self.script.read_text().splitlines()
        (number,) = (number for number, line in enumerate(lines, 1) if text in line)
        return number

    def run(self, *options, arguments=(), code=0, **keywords):
        """Runs it under `memgauge run`."""
        return self.check(code, [MEMGAUGE, "run", *options, "job.py", *arguments], **keywords)

    def dry_run(self, *options, arguments=(), code=0, **keywords):
        """Runs it on a simulated H100, unless the options name another GPU."""
        gpu = [] if "--gpu" in options else ["--gpu", "h100"]
        command = [MEMGAUGE, "dry-run", *gpu, *options, "job.py", *arguments]
        return self.check(code, command, **keywords)

    def python(self, *arguments, code=0, **keywords):
        """Runs it under plain `python`."""
        return self.check(code, [sys.executable, "job.py", *arguments], **keywords)

    def check(self, code, command, **keywords):
        result = execute(command, cwd=self.folder, **keywords)
        assert result.returncode == code, result.stdout + result.stderr
        return result

    def start(self, *options):
        """Starts it under `memgauge run`, in a process group of its own."""
        return subprocess.Popen(
            [MEMGAUGE, "run", *options, "job.py"],
            cwd=self.folder,
            env=environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell ignores this in what it starts in the background, which may be these tests.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def report(self):
        return report(self.out)

    def gpu(self):
        """The report of the one GPU."""
        (device,) = (it for it in self.report()["devices"] if it["device_type"] == "cuda")
        return device

    def captures(self):
        return sorted(self.out.iterdir())
