"""A rank's place on each axis of parallelism, as its index and the axis's length."""

from __future__ import annotations

import sys
from typing import Any

from memgauge import _native
from memgauge._adapters import pytorch

Place = dict[str, tuple[int, int]]

_MEGATRON_AXES = {
    "pp": "pipeline_model_parallel",
    "dp": "data_parallel",
    "cp": "context_parallel",
    "tp": "tensor_model_parallel",
}


def of_framework() -> Place:
    """From MindSpeed's or Megatron's parallel state, which we neither import nor initialise."""
    state: Any = sys.modules.get("mindspeed_mm.fsdp.distributed.parallel_state")
    if state and state.is_parallel_state_initialized():
        state = state.get_parallel_state()
        return _ask(state, {it: it for it in ("dp", "cp", "tp", "ep")}, "group_size")
    state = sys.modules.get("megatron.core.parallel_state")
    if state and state.model_parallel_is_initialized():
        return _ask(state, _MEGATRON_AXES, "world_size")
    return {}


def _ask(state: Any, axes: dict[str, str], size: str) -> Place:
    return {
        axis: (int(index()), int(getattr(state, f"get_{word}_{size}", int)()))
        for axis, word in axes.items()
        if (index := getattr(state, f"get_{word}_rank", None))
    }


def of_mesh(mesh: Any) -> Place:
    """The named axes of a `DeviceMesh`."""
    axes = zip(mesh.mesh_dim_names or (), mesh.get_coordinate() or (), mesh.shape, strict=False)
    return {name: (int(index), int(size)) for name, index, size in axes}


def record() -> None:
    """Notes the place in the captures. Nothing lists a job's meshes, so we look for them."""
    if not pytorch.group_rank():
        return
    place = of_framework()
    if not place and (module := sys.modules.get("torch.distributed.device_mesh")):
        meshes: list[Any] = _native.instances_of(module.DeviceMesh)
        for each in sorted(map(of_mesh, meshes), key=len, reverse=True):
            place.update({name: it for name, it in each.items() if name not in place})
    if place:
        text = " ".join(f"{name}={index}/{size}" for name, (index, size) in place.items())
        _native.set_fact(None, "mesh", text)
