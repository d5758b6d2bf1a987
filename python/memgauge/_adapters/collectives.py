"""The one collective that memgauge runs, and only when asked to."""

from __future__ import annotations

import ctypes

import torch

from memgauge import _native
from memgauge._adapters import pytorch


def gather(mine: bytes) -> bytes:
    """What every rank gave, in rank order. Each must give as many whole 64-bit words."""
    if not (group := pytorch.group_rank()):
        return mine
    rank, world_size = group
    # A sum of integers in which each rank fills only its own part. Every backend has that.
    everyone = bytearray(len(mine) * world_size)
    everyone[rank * len(mine) : (rank + 1) * len(mine)] = mine
    words = torch.frombuffer(everyone, dtype=torch.int64).to(_device())
    torch.distributed.all_reduce(words)
    words = words.cpu()
    return ctypes.string_at(words.data_ptr(), len(everyone))


def _device() -> str:
    """The CPU where the group can, as that waits for no stream."""
    kinds = [each.split(":")[0] for each in torch.distributed.get_backend_config().split(",")]
    return "cpu" if "cpu" in kinds else kinds[0]


def aggregate(readings: _native.Readings, with_ranks: bool) -> dict[str, float]:
    return readings.combine(gather(readings.pack()), with_ranks)
