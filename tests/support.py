"""Runs the installed command, and real jobs under it."""

import atexit
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import types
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


@functools.cache
def warm_python(simulated):
    """A command that runs a script in a fork of a process that has imported torch."""
    folder = tempfile.TemporaryDirectory()
    address, script = f"{folder.name}/socket", ROOT / "tests/fork_server.py"
    command = [sys.executable, "-E", "-B", script, "serve", address]
    if simulated:
        options = ["--gpu=h100", "--allow-write=/", f"--out={folder.name}"]
        command = [MEMGAUGE, "dry-run", *options, "--", *command]
    server = subprocess.Popen(
        command,
        env=environment(MEMGAUGE_FAULT="overlay,landlock"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    assert server.stdout.readline() == b"ready\n", server.communicate()
    atexit.register(lambda: (server.communicate(), folder.cleanup()))
    return [sys.executable, "-I", "-S", script, "run", address]


class Job:
    """A script in a folder of its own.

    One that starts with the usual prelude is forked from a server, unless it is `cold` or its
    process needs more than the usual environment.
    """

    def __init__(self, folder):
        self.folder = folder
        self.script = folder / "job.py"
        self.out = folder / "memgauge-out"
        self.cold = False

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

    def _python(self, keywords, simulated=False):
        """The command that starts it warm, or None if it needs a process of its own."""
        is_usual = set(keywords) <= {"env", "timeout"} and self.script.read_text().startswith(
            PRELUDE
        )
        if self.cold or not is_usual or set(keywords.get("env", ())) - {"MEMGAUGE_FAULT"}:
            return None
        return warm_python(simulated)

    def _target(self, keywords, simulated):
        python = self._python(keywords, simulated)
        return ["--", *python, "job.py"] if python else ["job.py"]

    def run(self, *options, arguments=(), code=0, **keywords):
        """Runs it under `memgauge run`."""
        command = [MEMGAUGE, "run", *options, *self._target(keywords, False), *arguments]
        return self.check(code, command, **keywords)

    def dry_run(self, *options, arguments=(), code=0, **keywords):
        """Runs it on a simulated H100, unless the options name another GPU."""
        gpu = [] if "--gpu" in options else ["--gpu", "h100"]
        command = [MEMGAUGE, "dry-run", *gpu, *options, *self._target(keywords, True), *arguments]
        return self.check(code, command, **keywords)

    def on_simulated_gpu(self):
        """Runs it there with nothing recording it."""
        options = ["--gpu=h100", "--allow-write=.", "--", "env", "-u", "MEMGAUGE_RUN_OUT"]
        python = self._python({}, simulated=True) or [sys.executable]
        return self.check(0, [MEMGAUGE, "dry-run", *options, *python, "job.py"])

    def python(self, *arguments, code=0, **keywords):
        """Runs it under plain `python`."""
        python = self._python(keywords) or [sys.executable]
        return self.check(code, [*python, "job.py", *arguments], **keywords)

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


def allocations(path, device):
    """Each allocation on the first device of that type, as a row of the Parquet export."""
    import duckdb

    with tempfile.TemporaryDirectory() as folder:
        result = cli("export", path, "--format=parquet", "-o", f"{folder}/a.parquet")
        assert result.returncode == 0, result.stderr
        frame = f"from '{folder}/a.stacks.parquet' s where s.stack = e.forward_stack and is_site"
        table = duckdb.sql(
            f"select * exclude (time), (select line {frame}) as forward_line "
            f"from '{folder}/a.parquet' e where action = 'alloc' and device like '{device}%' "
            "order by event"
        )
        rows = (dict(zip(table.columns, row, strict=True)) for row in table.fetchall())
        return [types.SimpleNamespace(**row) for row in rows]
