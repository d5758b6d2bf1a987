"""Measures the CUDA context and the cost of recording, and writes them to a file as JSON."""

from __future__ import annotations

import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

from memgauge._adapters import simulated_gpu
from memgauge._hardware import jobs
from memgauge._session import Session

_TURNS = 20

# The training step of a worker process.
_step: Callable[[], None]


def _build() -> None:
    """The batch is so small that the GPU waits for the host, where recording costs the most."""
    global _step
    model = jobs.transformer(8)
    _step = jobs.training_step(model, lambda: jobs.language_loss(model, 2, 64))
    for _ in range(5):
        _step()


def _time_a_step() -> float:
    _step()
    torch.cuda.synchronize()
    start = time.perf_counter()
    _step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _record(folder: str) -> None:
    Session(folder).start()


def _record_with_pytorch() -> None:
    torch.cuda.memory._record_memory_history(stacks="python")


def _describe() -> dict[str, object]:
    free, capacity = torch.cuda.mem_get_info()
    return {
        "gpu": torch.cuda.get_device_name(),
        "devices": torch.cuda.device_count(),
        "simulated": simulated_gpu.is_active(),
        "torch": str(torch.__version__),
        "cudnn": torch.backends.cudnn.version(),  # type: ignore[no-untyped-call]
        "capacity_bytes": capacity,
        "context_bytes": capacity - free - torch.cuda.memory_reserved(),
    }


def main(path: str) -> None:
    if not (torch.cuda.is_available() and torch.version.cuda):
        sys.exit("torch finds no NVIDIA GPU")
    _build()
    machine = _describe()
    # Our recorder cannot be wholly detached, so each recorder has a process of its own.
    spawn = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, spawn, _build) as ours,
        ProcessPoolExecutor(1, spawn, _build) as theirs,
    ):
        timers = {
            "step_us": _time_a_step,
            "recorded_step_us": lambda: ours.submit(_time_a_step).result(),
            "torch_history_step_us": lambda: theirs.submit(_time_a_step).result(),
        }
        for started in [pool.submit(_time_a_step) for pool in (ours, theirs)]:
            started.result()
        before = _take_turns(timers)
        ours.submit(_record, os.path.dirname(path)).result()
        theirs.submit(_record_with_pytorch).result()
        after = _take_turns(timers)
    # Two like processes differ a little in speed, so that difference is divided out.
    step = statistics.median(turn["step_us"] for turn in after)
    for name in timers:
        machine[name] = round(1e6 * step * _ratio(after, name) / _ratio(before, name))
    with open(path, "w") as file:
        json.dump(machine, file)


def _take_turns(timers: dict[str, Callable[[], float]]) -> list[dict[str, float]]:
    """They alternate, as the speed of a machine drifts."""
    return [{name: timer() for name, timer in timers.items()} for _ in range(_TURNS)]


def _ratio(turns: list[dict[str, float]], name: str) -> float:
    return statistics.median(turn[name] / turn["step_us"] for turn in turns)


if __name__ == "__main__":
    main(sys.argv[1])
