"""The whole `memgauge report` process against a bare `pickle.load` with the collector off.

    python benchmarks/read_snapshot.py [SNAPSHOT.pickle]

With no file named, PyTorch writes one of 120 steps of a 1B Llama on the simulated GPU.
The peer skips freeing what it has loaded, and both read the file from the page cache.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import simulated

ROUNDS, STEPS = 9, 120
LOAD = """
import gc, os, pickle, sys
gc.disable()
kept = pickle.load(open(sys.argv[1], "rb"))
os._exit(0)
"""


def measure(command):
    """Seconds and peak MiB of one process."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"{command} failed")
    return seconds, usage.ru_maxrss / 1024


def main(path):
    commands = {
        "pickle.load": [sys.executable, "-c", LOAD, path],
        "memgauge report": [Path(sys.executable).with_name("memgauge"), "report", path],
    }
    # In turn, so that a slow moment of the machine falls on both. The first round warms the cache.
    rounds = [[measure(command) for command in commands.values()] for _ in range(ROUNDS + 1)][1:]
    print(f"{os.path.getsize(path) / 2**20:.0f} MiB, {ROUNDS} rounds")
    results = []
    for name, samples in zip(commands, zip(*rounds, strict=True), strict=True):
        seconds, mib = zip(*samples, strict=True)
        results.append((statistics.median(seconds), min(seconds), max(mib)))
        print("{:16} median {:.3f} s, best {:.3f} s, {:.0f} MiB".format(name, *results[-1]))
    median, best, memory = (theirs / ours for theirs, ours in zip(*results, strict=True))
    print(f"{median:.1f}x as fast ({best:.1f}x by the bests), in {1 / memory:.0%} of the memory")


def record(path):
    import llama_1b
    import torch

    torch.cuda.memory._record_memory_history(stacks="python")
    step = llama_1b.build()
    for _ in range(STEPS):
        step()
    torch.cuda.memory._dump_snapshot(path)
    print(len(torch.cuda.memory._snapshot()["device_traces"][0]))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--record", path]:
            record(path)
        case [path]:
            main(path)
        case _:
            with tempfile.TemporaryDirectory() as folder:
                path = os.path.join(folder, "snapshot.pickle")
                print(f"{simulated.run(__file__, '--record', path):,} events")
                main(path)
