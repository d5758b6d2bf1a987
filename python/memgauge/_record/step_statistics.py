"""Asks torch for its share of a step's figures. None of it waits for the device."""

from __future__ import annotations

import time

from memgauge import _native
from memgauge._adapters import device_mesh, peak_statistics
from memgauge._adapters.accelerators import Accelerator
from memgauge._guard import harmless
from memgauge._record.device_feeds import Feeds

_CPU = ("cpu", 0)

# Seconds between two readings of what seldom changes.
_SLOW = 1.0
# And of the allocator's statistics, where nobody is waiting for a step's metrics.
_UNASKED = 0.1


class Gauges:
    def __init__(self, feeds: Feeds) -> None:
        self._feeds = feeds
        self._monitor: _native.Monitor | None = None
        self._described: tuple[str, int] | None = None
        self._next_slow = self._next_unasked = 0.0
        self._placed: list[_native.Recording] = []

    def step(
        self, recording: _native.Recording, manual: bool
    ) -> tuple[int | None, _native.Readings]:
        """Ends a step, and gives its number and its figures."""
        monitor = self._monitor = self._monitor or _native.Monitor()
        if recording not in self._placed:
            self._placed = [*self._placed[-7:], recording]
            self._next_unasked = 0.0
            with harmless("find the rank's place in the device mesh"):
                device_mesh.record()
        device, statistics, now = _CPU, None, time.monotonic()
        with harmless("read the allocator's statistics"):
            accelerator, device = self._device(recording)
            if accelerator and (manual or now >= self._next_unasked):
                self._next_unasked = now + _UNASKED
                statistics = peak_statistics.OF_THE_RUN.statistics(accelerator, device[1])
                if now >= self._next_slow or device != self._described:
                    self._next_slow, self._described = now + _SLOW, device
                    self._describe(monitor, accelerator, device[1])
        return monitor.step(recording, manual, device, statistics)

    def _device(self, recording: _native.Recording) -> tuple[Accelerator | None, tuple[str, int]]:
        if device := recording.lead_device():
            return self._feeds.accelerator(device[0]), device
        # An allocator that cannot be recorded may still keep statistics.
        if (accelerator := Accelerator.in_use()) and not accelerator.has_history:
            return accelerator, (accelerator.kind, accelerator.current_index())
        return None, _CPU

    def _describe(self, monitor: _native.Monitor, accelerator: Accelerator, index: int) -> None:
        is_current = index == accelerator.current_index()
        if is_current and accelerator.is_capturing_a_graph():
            return
        free = None
        if accelerator.shares_host_memory(index):
            # CUDA and NVML count the page cache as used, though the kernel gives it up on demand.
            free = _native.available_host_bytes()
        elif not ((uuid := accelerator.uuid(index)) and monitor.watch(index, uuid)) and is_current:
            free = accelerator.free_bytes(index)
        claimable = None
        if free is not None:
            claimable = free + accelerator.statistics(index)["reserved_bytes"]["all"]["current"]
        monitor.describe(
            (accelerator.kind, index),
            accelerator.capacity(index),
            accelerator.allowed_fraction(index),
            accelerator.pinned_bytes(),
            claimable,
        )

    def stop(self) -> None:
        self._monitor, self._described, self._placed = None, None, []
