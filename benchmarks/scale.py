"""Whether `memgauge report` grows in proportion, up to 1 GiB and ten million events.

The larger snapshots repeat the steps of one that PyTorch wrote, each event an object of its own.
"""

import gc
import pickle
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import read_snapshot
import simulated

TIMES = [1, 3, 10]


def repeat(source, target, times):
    gc.disable()
    snapshot = pickle.loads(Path(source).read_bytes())
    trace, marks = snapshot["device_traces"][0], snapshot["external_annotations"]
    ends = [
        it["time_us"] for it in marks if it["stage"] == "END" and "Optimizer.step" in it["name"]
    ]
    start, span = ends[2], ends[-1] - ends[2]
    for entries in trace, marks:
        steady = [it for it in entries if start < it["time_us"] <= start + span]
        rest = [it for it in entries if it["time_us"] > start + span]
        del entries[len(entries) - len(rest) :]
        for turn in range(1, times):
            entries += (later(it, turn * span) for it in steady)
        entries += (later(it, (times - 1) * span) for it in rest)
    with open(target, "wb") as file:
        pickle.dump(snapshot, file)
    print(len(trace))


def later(entry, micros):
    """PyTorch makes a list of frames for each event, of dicts that are shared."""
    frames = {"frames": list(entry["frames"])} if "frames" in entry else {}
    return {**entry, **frames, "time_us": entry["time_us"] + micros}


def main(source, target):
    first = None
    for times in TIMES:
        events = int(
            subprocess.check_output([sys.executable, __file__, source, target, str(times)])
        )
        command = [Path(sys.executable).with_name("memgauge"), "report", target]
        rounds = [read_snapshot.measure(command) for _ in range(3)]
        seconds, mib = map(statistics.median, zip(*rounds, strict=True))
        first = first or (seconds / events, mib / events)
        size = Path(target).stat().st_size / 2**20
        print(f"{events:10,} events, {size:4.0f} MiB: {seconds:.2f} s, {mib:.0f} MiB;", end=" ")
        shares = seconds / events / first[0], mib / events / first[1]
        print("for each event {:.2f} and {:.2f} of the first row's".format(*shares))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        match sys.argv[1:]:
            case [source, target, times]:
                repeat(source, target, int(times))
            case [source]:
                main(source, f"{folder}/large")
            case _:
                simulated.run(read_snapshot.__file__, "--record", f"{folder}/first")
                main(f"{folder}/first", f"{folder}/large")
