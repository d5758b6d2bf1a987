"""How long `top` and `view` take to bring 256 running ranks up to date, early and late in a run.

Each rank is a process that records on the CPU, with about as many events in a step as the 1B Llama
has. The ranks are paused while the clock runs, since they would be on other machines. The peer is
`memgauge report`, which reads the same files whole.
"""

import os
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import memgauge
import torch
from read_snapshot import measure

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import MEMGAUGE
from terminal import Terminal
from viewing import serving

RANKS, ALLOCATIONS, ROUNDS, STEPS_BETWEEN = 256, 4000, 5, 15


def rank(number, folder):
    os.environ.update(RANK=str(number), WORLD_SIZE=str(RANKS))
    sizes = random.Random(0).choices(range(1, 4096), k=ALLOCATIONS)
    with memgauge.Session(folder) as session:
        while True:
            os.kill(os.getpid(), signal.SIGSTOP)
            for size in sizes:
                torch.empty(size)
            session.step()
            # The recorder's thread needs a moment to write the step.
            time.sleep(0.5)


def step(processes):
    for process in processes:
        os.kill(process, signal.SIGCONT)
    for process in processes:
        os.waitpid(process, os.WUNTRACED)


def refresh_times(processes, top, server):
    top.rows()
    top.process.send_signal(signal.SIGSTOP)
    step(processes)
    top.rows()
    start, frame = time.perf_counter(), b""
    top.process.send_signal(signal.SIGCONT)
    while b"quits." not in frame:
        frame += os.read(top.fd, 1 << 16)
    top_seconds = time.perf_counter() - start
    # The server refreshes within a request, unless that comes too soon after the last refresh.
    before = server.ask("run")["version"]
    while True:
        start = time.perf_counter()
        if server.ask("version") != before:
            return top_seconds, time.perf_counter() - start
        time.sleep(0.2)


def main(folder, processes):
    for number in range(RANKS):
        processes.append(os.fork() or rank(number, folder))
        os.waitpid(processes[-1], os.WUNTRACED)
    done = 0
    for steps in (ROUNDS, STEPS_BETWEEN):
        for _ in range(steps):
            step(processes)
        top = Terminal(MEMGAUGE, "top", folder)
        try:
            with serving(folder) as server:
                top.shows(f"{RANKS} ranks running")
                # The first refresh is where the viewer starts to follow each file.
                rounds = [refresh_times(processes, top, server) for _ in range(ROUNDS + 1)][1:]
        finally:
            top.process.kill()
        whole = measure([MEMGAUGE, "report", folder])[0]
        done += steps + ROUNDS + 1
        print(f"After {done} steps: report {whole:.2f} s")
        for name, times in zip(("top", "view"), zip(*rounds, strict=True), strict=True):
            median = statistics.median(times)
            print(f"  {name}: {median:.3f} s ({median / whole:.2f}), longest {max(times):.3f} s")


if __name__ == "__main__":
    started = []
    with tempfile.TemporaryDirectory() as temporary:
        try:
            main(temporary, started)
        finally:
            for each in started:
                os.kill(each, signal.SIGKILL)
