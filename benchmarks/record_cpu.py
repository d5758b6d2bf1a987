"""What recording on the CPU costs, beside no recording and beside `torch.profiler`."""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import memgauge
import torch

ROUNDS = 15


def allocations(depth=30):
    """The worst case: nothing but tiny tensors, under a stack as deep as a model's."""
    if depth:
        return allocations(depth - 1)
    for _ in range(20_000):
        torch.empty(16)


def training():
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4)
    optimizer = torch.optim.AdamW(model.parameters())

    def steps():
        for _ in range(20):
            model(torch.ones(2, 16, 64)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    return steps


def compare(title, work):
    with tempfile.TemporaryDirectory() as folder:
        recorders = {
            "nothing": contextlib.nullcontext,
            "memgauge": lambda: memgauge.Session(folder),
            "torch.profiler": lambda: torch.profiler.profile(profile_memory=True, with_stack=True),
        }
        seconds = {name: [] for name in recorders}
        for _ in range(ROUNDS):
            for name, recorder in recorders.items():
                with recorder():
                    work()
                    start = time.perf_counter()
                    work()
                    seconds[name].append(time.perf_counter() - start)
        latest = memgauge.load(folder).report()
        events, size = latest.devices[0].events, Path(latest.files[0].path).stat().st_size
    print(f"{title}: {events // 2:,} events a round, {size / events:.1f} bytes an event on disk")
    for name, times in seconds.items():
        pairs = list(zip(times, seconds["nothing"], strict=True))
        ratio = statistics.median(ours / bare for ours, bare in pairs)
        extra = statistics.median(ours - bare for ours, bare in pairs) / (events / 2)
        print(f"  {name:15} {ratio:5.2f}x  {extra * 1e9:+7.0f} ns an event")


if __name__ == "__main__":
    torch.set_num_threads(1)
    compare("tiny tensors", allocations)
    compare("a small transformer", training())
