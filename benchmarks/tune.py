"""`memgauge tune` on a million events, beside one rerun of the job on the simulated GPU."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import read_snapshot
import simulated


def rerun():
    import llama_1b

    step, start = llama_1b.build(), time.perf_counter()
    for _ in range(read_snapshot.STEPS):
        step()
    print(json.dumps(time.perf_counter() - start))


def main(path):
    print(f"{simulated.run(read_snapshot.__file__, '--record', path):,} events", flush=True)
    example = ["--quiet", "--release", "--package=memgauge-allocator", "--example=speed"]
    subprocess.run(["cargo", "run", *example, path], check=True)
    command = [Path(sys.executable).with_name("memgauge"), "tune", path]
    ours = statistics.median(read_snapshot.measure(command)[0] for _ in range(7))
    theirs = simulated.run(__file__, "rerun")
    print(f"The whole default search: {ours:.2f} s, {ours / theirs:.2f} of the steps of one rerun")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        rerun()
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(f"{folder}/snapshot.pickle")
