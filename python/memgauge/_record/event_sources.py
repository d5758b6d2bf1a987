"""The two sources of an accelerator's events: the native tracker, and PyTorch's own history."""

from __future__ import annotations

import operator
import pickle
import threading
import time
from typing import Any

from memgauge import _native
from memgauge._adapters import pytorch, simulated_gpu
from memgauge._adapters.accelerators import Accelerator

# PyTorch uses about 350 bytes per history entry. A step with more entries loses its oldest ones.
MAX_ENTRIES = 200_000

_BOOKMARK_ENTRIES = 1000

Entry = dict[str, Any]


def _send_snapshot(
    accelerator: Accelerator, snapshot: object, native: bool, event_count: int | None
) -> bool:
    pickled = pickle.dumps(snapshot, protocol=4)
    return _native.ingest_snapshot(
        pickled, accelerator.kind, simulated_gpu.is_active(), native, event_count
    )


class Tracker:
    """Sends the native CUDA tracker the allocator's initial state, and checks its results."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._verified = False
        self._compared_at: int | None = None

    def begin(self) -> None:
        # If another thread allocates during the snapshot, retry. The fifth snapshot is always used.
        for may_retry in (True, True, True, True, False):
            event_count = _native.cuda_event_count() if may_retry else None
            state = {**self._accelerator.snapshot(), "device_traces": []}
            if _send_snapshot(self._accelerator, state, native=True, event_count=event_count):
                return

    def disagrees_with_pytorch(self) -> bool:
        """Returns whether the tracker's byte counts or pools differ from PyTorch's.

        The check repeats until it has passed once with real events. It uses the job's own
        allocations, because a test allocation at the start would create a context on a GPU that may
        belong to another rank, and would change the addresses of the job's blocks.
        """
        if self._verified or (event_count := _native.cuda_event_count()) == self._compared_at:
            return False
        ours = {index: usage for index, *usage in _native.cuda_usage() if any(usage)}
        theirs = {}
        for index in range(self._accelerator.module.device_count()):
            statistics = self._accelerator.statistics(index)
            usage = [
                statistics[f"{it}_bytes"]["all"]["current"] for it in ("requested", "reserved")
            ]
            if any(usage):
                theirs[index] = usage
        agrees = ours == theirs and self._pools_exist()
        if event_count != _native.cuda_event_count():
            return False
        self._verified, self._compared_at = bool(event_count) and agrees, event_count
        return not agrees

    def _pools_exist(self) -> bool:
        """Returns whether every private pool that the tracker has seen exists in PyTorch."""
        ours = set(_native.cuda_pools()) - {(0, 0)}
        segments = self._accelerator.snapshot()["segments"] if ours else []
        return ours <= {tuple(each.get("segment_pool_id", ())) for each in segments}


class _Bookmark:
    """Marks the end of a history whose entries have no time, as on an NPU, by its last entries."""

    def __init__(self, trace: list[Entry]) -> None:
        self._count = len(trace)
        self._last_first = [_identity(entry) for entry in trace[: -_BOOKMARK_ENTRIES - 1 : -1]]

    def find(self, later: list[Entry]) -> int:
        """Returns how many entries of `later` were read already.

        A full history drops its oldest entries, so the mark can only have moved to the front.
        """
        # Each snapshot adds an entry, so something is new however exactly the steps repeat.
        has_grown = any(entry["action"] == "snapshot" for entry in later)
        for end in range(min(self._count, len(later) - has_grown), 0, -1):
            entries = (_identity(later[row]) for row in range(end - 1, -1, -1))
            if all(map(operator.eq, entries, self._last_first)):
                return end
        return 0


def _identity(entry: Entry) -> tuple[object, ...]:
    return tuple(map(entry.get, ("action", "addr", "size", "stream")))


class TorchHistory:
    """The fallback recorder. It moves PyTorch's history into the recordings after each step.

    This keeps the history short. If the job turned the history on itself, the history is not
    cleared, and is read only at an OOM and at the end.
    """

    def __init__(self, accelerator: Accelerator, cpp_stacks: bool) -> None:
        self._accelerator, self._cpp_stacks = accelerator, cpp_stacks
        self._lock = threading.RLock()
        self._ours = not accelerator.history_is_on()
        self._read_until_us = 0
        self._bookmarks: dict[int, _Bookmark] = {}
        self._undo: list[pytorch.Undo] = accelerator.after_history_change(self._lose_ownership)
        self.max_entries = MAX_ENTRIES

    def _lose_ownership(self) -> None:
        self._ours = False

    def begin(self) -> None:
        self.drain(thorough=True)

    def drain(self, thorough: bool) -> None:
        with self._lock:
            if not self._undo or not _native.is_listening():
                return
            ours = self._ours or self._accelerator.history_is_on() is False
            if not ours and not thorough:
                return
            snapshot = self._accelerator.snapshot()
            if ours:
                self._accelerator.restart_history(self._cpp_stacks, self.max_entries)
                self._bookmarks.clear()
            else:
                shared = "The job turned on PyTorch's history, so events are not assigned to steps."
                _native.set_fact(None, "note/shared", shared)
                snapshot["device_traces"] = [
                    self._unread(*it) for it in enumerate(snapshot["device_traces"])
                ]
            self._ours, self._read_until_us = ours, time.time_ns() // 1000
            _send_snapshot(self._accelerator, snapshot, native=False, event_count=None)

    def _unread(self, device: int, trace: list[Entry]) -> list[Entry]:
        if all("time_us" in entry for entry in trace):
            return [entry for entry in trace if entry["time_us"] >= self._read_until_us]
        bookmark, self._bookmarks[device] = self._bookmarks.get(device), _Bookmark(trace)
        return trace[bookmark.find(trace) :] if bookmark else trace

    def stop(self) -> None:
        with self._lock:
            while self._undo:
                self._undo.pop()()
            if self._ours:
                self._accelerator.stop_history()
