"""What recording a launch-bound 1B Llama costs, beside PyTorch's own recorder.

Kernels take no time on the simulated GPU, so a step is as short as it can be.
"""

import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import simulated

ROUNDS, TURNS = 4, 60
RECORDERS = ("nothing", "memgauge", "PyTorch")
LONG_RUN, SHORT_RUN = 3000, 100


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def warm_step():
    import llama_1b

    step = llama_1b.build()
    for _ in range(10):
        step()
    return step


def serve(name, folder, pipe):
    """Takes a step each time that it is asked to, until told to start its recorder."""
    import memgauge
    import torch

    # All steps run on one core, so that no process has a quieter one. Our threads may use any.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    step = warm_step()
    pipe.send(None)
    while order := pipe.recv():
        if order == "record" and name == "memgauge":
            os.sched_setaffinity(0, cores)
            memgauge.Session(folder).start()
            step()
            os.sched_setaffinity(0, [min(cores)])
        elif order == "record" and name == "PyTorch":
            torch.cuda.memory._record_memory_history(stacks="python")
        # The others have just emptied the caches.
        step()
        start = time.perf_counter()
        step()
        pipe.send(time.perf_counter() - start)


def take_turns(pipes):
    """Each one's time for a step, as a ratio to that of "nothing" a moment before or after."""
    turns = []
    for _ in range(TURNS):
        order = random.sample(RECORDERS, len(RECORDERS))
        turns.append({name: (pipes[name].send("step"), pipes[name].recv())[1] for name in order})
    ratios = {name: [turn[name] / turn["nothing"] for turn in turns] for name in RECORDERS}
    return [turn["nothing"] for turn in turns], ratios


def time_steps(folder):
    """Each recorder has a process of its own, as ours cannot be wholly detached again.

    They take turns step by step, as the machine's speed drifts. Two like processes still differ a
    little, so that is measured first, with nothing recording, and divided out.
    """
    seconds, added = [], {name: [] for name in RECORDERS}
    for _ in range(ROUNDS):
        pipes, context = {}, multiprocessing.get_context("spawn")
        for name in RECORDERS:
            pipes[name], theirs = context.Pipe()
            context.Process(target=serve, args=(name, folder, theirs)).start()
        for pipe in pipes.values():
            pipe.recv()
        _, before = take_turns(pipes)
        for pipe in pipes.values():
            for order in ("record", "step"):
                pipe.send(order), pipe.recv()
        bare, after = take_turns(pipes)
        seconds += bare
        for name, pipe in pipes.items():
            added[name].append((before[name], after[name]))
            pipe.send(None)
    return statistics.median(seconds), added


def added_share(rounds):
    """The estimate, between the ends of its 95% interval by the bootstrap."""

    def resampled(ratios):
        return statistics.median(random.choices(ratios, k=len(ratios)))

    estimates = sorted(
        statistics.mean(resampled(after) / resampled(before) for before, after in rounds) - 1
        for _ in range(999)
    )
    return [estimates[place] for place in (24, 499, 974)]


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
        low, median, high = added_share(ratios[name])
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
