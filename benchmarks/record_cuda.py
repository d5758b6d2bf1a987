"""What recording a launch-bound 1B Llama costs, beside PyTorch's own recorder.

Kernels take no time on the simulated GPU, so a step is as short as it can be.
"""

import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import simulated

ROUNDS, STEPS = 100, 3
LONG_RUN, SHORT_RUN = 3000, 100


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def warm_step():
    import llama_1b

    step = llama_1b.build()
    for _ in range(10):
        step()
    return step


def time_steps(folder):
    """Each recorder's ratio to no recording, in short turns, as the machine's speed drifts."""
    import memgauge
    import torch

    step, history = warm_step(), torch.cuda.memory._record_memory_history
    session = memgauge.Session(folder)
    recorders = {
        "nothing": (lambda: None, lambda: None),
        "memgauge": (session.start, session.close),
        "PyTorch": (lambda: history(stacks="python"), lambda: history(None)),
    }
    seconds = {name: [] for name in recorders}
    for _ in range(ROUNDS):
        for name in random.sample(list(recorders), len(recorders)):
            start, stop = recorders[name]
            start()
            step(), step()
            before = time.perf_counter()
            for _ in range(STEPS):
                step()
            seconds[name].append((time.perf_counter() - before) / STEPS)
            stop()
    ratios = {
        name: [ours / bare for ours, bare in zip(times, seconds["nothing"], strict=True)]
        for name, times in seconds.items()
    }
    return statistics.median(seconds["nothing"]), ratios


def ours(folder):
    import memgauge

    step, growth = warm_step(), {}
    before = resident_mib()
    with memgauge.Session(folder) as session:
        for number in range(1, LONG_RUN + 1):
            step()
            if number in (SHORT_RUN, LONG_RUN // 2, LONG_RUN):
                growth[number] = resident_mib() - before
    with memgauge.Session(folder) as session:
        for _ in range(SHORT_RUN):
            step()
        start = time.perf_counter()
        session.close()
        stall = time.perf_counter() - start
    report = memgauge.load(folder).report()
    events = sum(device.events for device in report.devices)
    return growth, stall, os.path.getsize(report.files[0].path) / events, events / SHORT_RUN


def theirs(folder):
    import torch

    step = warm_step()
    before = resident_mib()
    torch.cuda.memory._record_memory_history(stacks="python")
    for _ in range(SHORT_RUN):
        step()
    growth, start = resident_mib() - before, time.perf_counter()
    torch.cuda.memory._dump_snapshot(path := os.path.join(folder, "snapshot.pickle"))
    stall = time.perf_counter() - start
    events = len(torch.cuda.memory._snapshot()["device_traces"][0])
    return {SHORT_RUN: growth}, stall, os.path.getsize(path) / events, events / SHORT_RUN


def main():
    seconds, ratios = simulated.run(__file__, "time_steps")
    print(f"A step takes {seconds * 1000:.1f} ms with nothing recording.")
    for name, part in [("memgauge", "ours"), ("PyTorch", "theirs")]:
        growth, stall, size, events = simulated.run(__file__, part)
        medians = sorted(
            statistics.median(random.choices(ratios[name], k=ROUNDS)) for _ in range(999)
        )
        low, median, high = (medians[place] - 1 for place in (24, 499, 974))
        print(f"{name}: {events:,.0f} events a step")
        print(f"  adds {median:.1%} to a step (95% interval {low:.1%} to {high:.1%})")
        print(
            "  host memory:",
            ", ".join(f"{mib:.0f} MiB after {n} steps" for n, mib in growth.items()),
        )
        print(f"  after {SHORT_RUN} steps: {stall:.3f} s to finish, {size:.1f} bytes an event")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        with tempfile.TemporaryDirectory() as temporary:
            print(json.dumps(globals()[sys.argv[1]](temporary)))
