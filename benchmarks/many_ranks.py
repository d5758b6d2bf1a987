"""How the time and the memory of `memgauge report` grow with the number of ranks.

Each rank records 12 steps of a 1B Llama on the simulated GPU, one after another in one process.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import simulated
from read_snapshot import measure

COUNTS = [4, 16, 64, 256]


def record(folder):
    import llama_1b
    import memgauge

    step = llama_1b.build()
    for rank in range(COUNTS[-1]):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(COUNTS[-1]))
        with memgauge.Session(folder):
            for _ in range(12):
                step()
    print(0)


def main(folder):
    simulated.run(__file__, folder)
    paths, first = sorted(Path(folder).iterdir()), None
    for count in COUNTS:
        command = [Path(sys.executable).with_name("memgauge"), "report", *paths[:count]]
        seconds, mib = map(
            statistics.median, zip(*(measure(command) for _ in range(5)), strict=True)
        )
        size = sum(it.stat().st_size for it in paths[:count]) / 2**20
        first = first or seconds / size
        print(
            f"{count:3} ranks, {size:5.1f} MiB: {seconds:.2f} s, {mib:.0f} MiB of memory,"
            f" {seconds / size / first:.2f} of the first row's time for each byte"
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        record(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(temporary)
