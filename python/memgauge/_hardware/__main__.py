"""Runs one job with PyTorch's history on, and saves that history in a folder."""

import os
import sys

import torch

from memgauge._adapters import simulated_gpu
from memgauge._hardware import jobs

name, folder = sys.argv[1:]
# A dry run gives the figures of a first run, so the real one must not find its kernels in a cache.
if not simulated_gpu.is_active():
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder, "inductor")
rank = int(os.environ["LOCAL_RANK"]) if name == "nccl" else 0
torch.cuda.set_device(rank)
torch.cuda.memory._record_memory_history(context="alloc", stacks="python")
getattr(jobs, name)()
os.makedirs(folder, exist_ok=True)
path = os.path.join(folder, f"rank{rank}.pickle")
torch.cuda.memory._dump_snapshot(path)  # type: ignore[no-untyped-call]
