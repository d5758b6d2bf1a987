"""Hides the differences between accelerator backends, and between versions of torch."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from memgauge import _native
from memgauge._adapters import pytorch

KINDS = ("cuda", "xpu", "npu")

Snapshot = dict[str, Any]


@dataclass(frozen=True)
class Accelerator:
    """An accelerator backend that this build of torch supports.

    Until the job has initialised the backend, only `when_initialised` may be used.
    """

    kind: str
    module: Any

    @staticmethod
    def find(kind: str) -> Accelerator | None:
        """Returns the backend if torch has it.

        This makes no driver call, because even counting devices can break a later fork.
        """
        # This module puts the NPU's functions into `torch.cuda`, so one device would look like two.
        is_cuda_an_npu = "torch_npu.contrib.transfer_to_npu" in sys.modules
        built = {
            "cuda": hasattr(torch._C, "_cuda_getDeviceCount") and not is_cuda_an_npu,
            "xpu": bool(getattr(torch._C, "_has_xpu", False)),
            "npu": "torch_npu" in sys.modules,
        }
        module = getattr(torch, kind, None) if built[kind] else None
        return Accelerator(kind, module) if module else None

    @staticmethod
    def in_use() -> Accelerator | None:
        """Returns the backend that the job has initialised, if any."""
        found = filter(None, map(Accelerator.find, KINDS))
        return next((each for each in found if each.module.is_initialized()), None)

    def when_initialised(self, callback: Callable[[], None]) -> None:
        """Runs `callback` when the job initialises the backend, or now if it already has."""
        self.module._lazy_call(callback)

    @property
    def is_nvidia(self) -> bool:
        return self.kind == "cuda" and not torch.version.hip

    def attach_tracker(self) -> str | None:
        """Attaches the native tracker to the allocator. Returns None, or the reason it failed."""
        return _native.attach_cuda_tracker()

    def devices(self) -> list[tuple[str, int]]:
        """Returns the name and capacity of each device, without creating a context on any."""
        properties = map(self.module.get_device_properties, range(self.module.device_count()))
        return [(each.name, each.total_memory) for each in properties]

    def properties(self, index: int) -> str:
        """What `dry-run --like` needs to know about an NVIDIA GPU, besides its name and size."""
        found = self.module.get_device_properties(index)
        cache_bytes = getattr(found, "L2_cache_size", 0)
        return f"{found.major} {found.minor} {found.multi_processor_count} {cache_bytes}"

    def statistics(self, index: int) -> Any:
        return self.module.memory_stats_as_nested_dict(index)

    def current_index(self) -> int:
        return int(self.module.current_device())

    def reset_peaks(self, index: int) -> None:
        self.module.reset_peak_memory_stats(index)

    def capacity(self, index: int) -> int:
        return int(self.module.get_device_properties(index).total_memory)

    def uuid(self, index: int) -> str | None:
        """Returns the UUID that identifies the device in NVML. Older releases of torch lack it."""
        uuid = getattr(self.module.get_device_properties(index), "uuid", None)
        return str(uuid) if self.is_nvidia and uuid else None

    def allowed_fraction(self, index: int) -> float:
        ask = getattr(self.module, "get_per_process_memory_fraction", None)
        if not (ask and self.has_history):
            return 1.0
        # In some releases of torch, this query changes the current device, so restore it.
        with self.module.device(index):
            return float(ask(index))

    def settings_variable(self) -> str:
        """Returns the environment variable with the allocator's settings, or "" if none is set."""
        by_priority = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"]
        if not torch.version.hip:
            del by_priority[1]
        return next((name for name in by_priority if name in os.environ), "")

    def shares_host_memory(self, index: int) -> bool:
        """True on machines like the DGX Spark, where the GPU has no memory of its own."""
        return bool(getattr(self.module.get_device_properties(index), "is_integrated", False))

    def pinned_bytes(self) -> int | None:
        statistics: Any = getattr(self.module, "host_memory_stats_as_nested_dict", dict)()
        # Until torch 2.9, `allocated_bytes` was called `reserved_bytes`.
        held = statistics.get("reserved_bytes") or statistics.get("allocated_bytes")
        return int(held["current"]) if held else None

    def free_bytes(self, index: int) -> int | None:
        """Returns the device's free memory.

        This creates a context, so call it only on the job's own thread, for the job's device.
        """
        ask = getattr(self.module, "mem_get_info", None)
        return int(ask(index)[0]) if ask else None

    def is_capturing_a_graph(self) -> bool:
        return bool(getattr(self.module, "is_current_stream_capturing", bool)())

    def snapshot(self) -> Snapshot:
        snapshot: Snapshot = self.module.memory._snapshot()
        for trace in snapshot["device_traces"]:
            # In every NPU snapshot, the trace starts with three synthetic entries per workspace.
            while trace and trace[0]["action"] == "workspace_snapshot":
                del trace[:3]
        return {key: value for key, value in snapshot.items() if not key.startswith("host_")}

    @property
    def has_history(self) -> bool:
        caching = self.kind != "cuda" or self.module.get_allocator_backend() == "native"
        return caching and hasattr(getattr(self.module, "memory", None), "_record_memory_history")

    def history_is_on(self) -> bool | None:
        """Returns whether PyTorch's memory history is on, or None if the backend cannot tell."""
        ask = self._binding("isHistoryEnabled")
        return bool(ask()) if ask else None

    def restart_history(self, cpp_stacks: bool, max_entries: int) -> None:
        record = self.module.memory._record_memory_history
        # torch_npu has no `clear_history` argument, and neither has torch before 2.8.
        takes_clear = "clear_history" in inspect.signature(record).parameters
        if not takes_clear:
            self.stop_history()
        record(
            "all",
            context="alloc",
            stacks="all" if cpp_stacks else "python",
            max_entries=max_entries,
            **({"clear_history": True} if takes_clear else {}),
        )

    def stop_history(self) -> None:
        self.module.memory._record_memory_history(None)

    def after_history_change(self, callback: Callable[[], None]) -> list[pytorch.Undo]:
        """Runs `callback` whenever any code turns PyTorch's memory history on or off."""
        module = self.module.memory
        inner = ("_record_memory_history_impl", "_record_memory_history_legacy")
        names = inner if hasattr(module, inner[0]) else ("_record_memory_history",)
        return [pytorch.after_call(module.__name__, name, callback) for name in names]

    def on_out_of_memory(self, callback: Callable[[int, int], None]) -> None:
        """Runs `callback` on the failing thread at each OOM, before the exception is raised.

        The callback gets the device's index and the most bytes that its allocator was allowed to
        reserve. It cannot be removed. XPUs have no such hook, so there it never runs.
        """
        if attach := self._binding("attach_out_of_memory_observer"):
            attach(lambda index, _request, allowed, _free: callback(index, allowed))

    def _binding(self, name: str) -> Any:
        """Returns one of the backend's C++ functions, or None. torch_npu has its own module."""
        native = sys.modules["torch_npu"]._C if self.kind == "npu" else torch._C
        return getattr(native, f"_{self.kind}_{name}", None)
