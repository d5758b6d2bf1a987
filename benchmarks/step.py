"""What `session.step()` costs, beside one call of `torch.cuda.memory_stats()`."""

import json
import statistics
import sys
import tempfile
import time

import simulated

ROUNDS, CALLS = 60, 500


def measure(folder):
    import memgauge
    import torch

    kept = [torch.empty(size, device="cuda") for size in (1, 1 << 20, 1 << 26)]
    with memgauge.Session(folder) as session:
        metrics = session.step()
        calls = {"session.step()": session.step, "memory_stats()": torch.cuda.memory_stats}
        seconds = {name: [] for name in calls}
        for _ in range(ROUNDS):
            for name, call in calls.items():
                start = time.perf_counter()
                for _ in range(CALLS):
                    call()
                seconds[name].append((time.perf_counter() - start) / CALLS)
    del kept
    return len(metrics), seconds


def main():
    metrics, seconds = simulated.run(__file__, "measure")
    for name, times in seconds.items():
        print(f"{name}: {statistics.median(times) * 1e6:.1f} µs")
    ratio = statistics.median(ours / theirs for ours, theirs in zip(*seconds.values(), strict=True))
    print(f"With {metrics} metrics, a step costs {ratio:.2f} of the call.")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        with tempfile.TemporaryDirectory() as temporary:
            print(json.dumps(measure(temporary)))
