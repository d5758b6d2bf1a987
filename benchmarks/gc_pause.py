"""The pauses of `gc="auto"` beside a full `gc.collect()`, with Transformers imported."""

import gc
import statistics
import tempfile
import time
import weakref

import memgauge
import torch
from transformers import LlamaForCausalLM, Trainer  # noqa: F401

STEPS, GARBAGE_MIB = 2000, 4


class Cycle:
    def __init__(self):
        self.itself, self.tensor = self, torch.ones(GARBAGE_MIB << 20, dtype=torch.uint8)


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main(folder):
    full = statistics.median(timed(gc.collect) for _ in range(7))
    live, most, pauses = weakref.WeakSet(), 0, []
    with memgauge.Session(folder, gc="auto") as session:
        for _ in range(STEPS):
            live.add(Cycle())
            before = len(live)
            # The whole call, so that what we do around a collection counts too.
            seconds = timed(session.step)
            most = max(most, before)
            if len(live) < before:
                pauses.append(seconds)
    median = statistics.median(pauses)
    print(f"A full collection: {full * 1000:.0f} ms")
    print(
        f"{len(pauses)} pauses: median {median * 1000:.2f} ms, longest {max(pauses) * 1000:.0f} ms"
    )
    print(f"The median is 1/{full / median:.0f} of a full one.")
    print(f"Garbage peaked at {most * GARBAGE_MIB} MiB.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
