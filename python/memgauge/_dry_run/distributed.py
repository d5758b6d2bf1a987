"""Plays one rank on PyTorch's `fake` process group, whose collectives allocate but move nothing."""

from __future__ import annotations

import copy
import importlib
import os
from typing import Any

import torch

from memgauge._adapters import simulated_gpu
from memgauge._dry_run.patch import Wrapper, by_name, wrap

_C10D = "torch.distributed.distributed_c10d"
_ALIASES = ("torch.distributed", "torch.distributed.device_mesh")


def stand_in() -> None:
    # It sends shapes by way of the device, even with one rank. All ranks have this one's.
    @wrap("accelerate.utils.operations:pad_across_processes", "accelerate.utils")
    def _pad(_: Wrapper, *args: Any, **kwargs: Any) -> Any:
        return args[0] if args else kwargs["tensor"]

    if not torch.distributed.is_available():
        return

    @wrap(f"{_C10D}:init_process_group", *_ALIASES)
    def _init(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        given = by_name(original, args, kwargs)
        # Importing it registers the backend.
        importlib.import_module("torch.testing._internal.distributed.fake_pg")

        def number(name: str, default: int) -> int:
            value = given.get(name)
            return int(os.environ.get(name.upper(), default) if value in (None, -1) else value)

        store = torch._C._distributed_c10d.HashStore()
        rank, world_size = number("rank", 0), number("world_size", 1)
        simulated_gpu.note(
            f"This was rank {rank} of {world_size}. Collectives moved no data, so it saw zeros or "
            "its own values. NCCL's buffers are only allowed for, and grow with each group."
        )
        return original("fake", store=store, rank=rank, world_size=world_size)

    @wrap(f"{_C10D}:_new_process_group_helper")
    def _new_group(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        given = by_name(original, args, kwargs)
        real_only = ("backend_options", "pg_options", "device_id")
        kept = {name: value for name, value in given.items() if name not in real_only}
        return original(**{**kept, "backend": "fake"})

    # Objects travel as bytes in tensors, and zeros do not unpickle. Every rank gets this one's.
    @wrap(f"{_C10D}:all_gather_object", *_ALIASES)
    @wrap(f"{_C10D}:gather_object", *_ALIASES)
    def _gather(original: Wrapper, *args: Any, **kwargs: Any) -> None:
        given = by_name(original, args, kwargs)
        if gathered := given.get("object_list") or given.get("object_gather_list"):
            gathered[:] = [copy.deepcopy(given["obj"]) for _ in gathered]

    @wrap(f"{_C10D}:scatter_object_list", *_ALIASES)
    def _scatter(original: Wrapper, *args: Any, **kwargs: Any) -> None:
        given = by_name(original, args, kwargs)
        if objects := given.get("scatter_object_input_list"):
            given["scatter_object_output_list"][0] = objects[
                torch.distributed.get_rank(given.get("group"))
            ]

    @wrap(f"{_C10D}:recv_object_list", *_ALIASES)
    def _receive(original: Wrapper, *args: Any, **kwargs: Any) -> int:
        return int(by_name(original, args, kwargs).get("src") or 0)

    # These check that ranks agree, by values that come back as zeros here.
    @wrap(f"{_C10D}:broadcast_object_list", *_ALIASES)
    @wrap(f"{_C10D}:monitored_barrier", *_ALIASES)
    @wrap("torch.distributed:_verify_params_across_processes")
    def _agree(*_: Any, **__: Any) -> None:
        pass

    _stand_in_for_ddp()


def _stand_in_for_ddp() -> None:
    """DDP wants a result from each reduction, which the fake group does not give."""
    ddp = "torch.nn.parallel.distributed:DistributedDataParallel"

    def as_it_is(_: object, bucket: Any) -> torch.futures.Future[torch.Tensor]:
        reduced: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        reduced.set_result(bucket.buffer())
        return reduced

    @wrap(f"{ddp}.__init__")
    def _build(original: Wrapper, model: Any, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        if hasattr(model, "reducer"):
            torch._C._distributed_c10d._register_comm_hook(model.reducer, None, as_it_is)

    @wrap(f"{ddp}.register_comm_hook")
    @wrap(f"{ddp}._register_builtin_comm_hook")
    def _hook(*_: Any, **__: Any) -> None:
        simulated_gpu.note(
            "DDP's communication hook was skipped, so the true peak is higher by its buffers."
        )

    # Rank 0 sends the new order by way of the device. The buckets add up to the same in any order.
    @wrap("torch.distributed:Reducer._rebuild_buckets")
    def _keep_buckets(*_: Any) -> bool:
        return False
