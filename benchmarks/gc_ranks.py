"""Four ways to run the collector under torchrun, and a simulation of them on 1,024 ranks.

Each step sleeps as if it waited for a GPU, and ends in an all-reduce. All four run inside a
session, so only the collector differs.
"""

import collections
import ctypes
import gc
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS, SIMULATED_RANKS = 2, 1024
ROUNDS, WARM_UP, STEPS, EVERY = 3, 50, 1000, 100
WAYS = ["automatic", f"full every {EVERY}", f"collect(1) every {EVERY}", "auto"]


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


class Pauses:
    def __init__(self):
        self.seconds = 0.0

    def __call__(self, phase, _):
        self.seconds += time.perf_counter() * (1 if phase == "stop" else -1)


def train(way, makes_garbage, folder):
    import memgauge
    import torch

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    gc.callbacks.append(clock := Pauses())
    # As with prefetched batches and recent outputs, a step's objects live on for some steps.
    recent, pauses, base, peak = collections.deque(maxlen=20), [], resident_mib(), 0
    total = torch.zeros(1)
    with memgauge.Session(folder, gc="auto" if way == "auto" else None) as session:
        if "every" in way:
            gc.disable()
        for step in range(1 - WARM_UP, STEPS + 1):
            if step == 1:
                start, clock.seconds = time.perf_counter(), 0
            if makes_garbage:
                state = {"samples": [[it] for it in range(random.randrange(500, 1500))]}
                state.update(itself=state, batch=torch.ones(1 << 20, dtype=torch.uint8))
                recent.append(state)
            time.sleep(0.008)
            torch.distributed.all_reduce(total)
            peak = max(peak, resident_mib() - base)
            session.step()
            if "every" in way and step % EVERY == 0:
                gc.collect(2 if "full" in way else 1)
            if step > 0:
                pauses.append(clock.seconds)
                clock.seconds = 0
        seconds = time.perf_counter() - start
    gc.enable()
    gc.callbacks.remove(clock)
    return {"way": way, "garbage": makes_garbage, "seconds": seconds, "mib": peak, "pauses": pauses}


def rank(folder):
    import torch
    from transformers import LlamaForCausalLM, Trainer  # noqa: F401

    torch.distributed.init_process_group("gloo")
    runs = [train(way, it, folder) for _ in range(ROUNDS) for it in (True, False) for way in WAYS]
    Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(runs))
    torch.distributed.destroy_process_group()


def simulate(runs):
    """Seconds of pauses a step, where each step waits for the longest pause of any rank.

    A simulated rank repeats the pauses of a measured one. Python's own collections are shifted by a
    random number of steps, as nothing holds ranks together. A schedule's stay where they are, and
    each takes as long as a random one of them did.
    """
    dice, longest = random.Random(0), [0.0] * STEPS
    pool = [pause for run in runs for pause in run["pauses"] if pause] or [0.0]
    for _ in range(SIMULATED_RANKS):
        if runs[0]["way"] == "automatic":
            pauses, shift = dice.choice(runs)["pauses"], dice.randrange(STEPS)
            pauses = pauses[shift:] + pauses[:shift]
        else:
            pauses = [pause and dice.choice(pool) for pause in runs[0]["pauses"]]
        longest = list(map(max, longest, pauses))
    return statistics.mean(longest)


def main(folder):
    torchrun = [Path(sys.executable).with_name("torchrun"), f"--nproc-per-node={RANKS}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, *rendezvous, __file__, folder], env=env, check=True)
    runs = [run for path in Path(folder).glob("*.json") for run in json.loads(path.read_text())]
    for garbage in True, False:
        print("With garbage:" if garbage else "With none:")
        for way in WAYS:
            own = [it for it in runs if (it["way"], it["garbage"]) == (way, garbage)]
            speeds = sorted(STEPS / it["seconds"] for it in own)
            speed, paused = (
                statistics.median(speeds),
                statistics.median(sum(it["pauses"]) for it in own),
            )
            simulated = 1 / (1 / speed - paused / STEPS + simulate(own))
            print(
                f"  {way:22} {speed:5.1f} steps/s ({speeds[0]:.1f} to {speeds[-1]:.1f}),"
                f" paused {paused * 1000:4.0f} ms, {max(it['mib'] for it in own):4.0f} MiB more;"
                f" simulated on {SIMULATED_RANKS:,} ranks {simulated:5.1f} steps/s"
            )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        rank(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(temporary)
