"""The two sources of an accelerator's events: the native tracker, and PyTorch's own history."""

from __future__ import annotations

import pickle
import threading
import time

from memgauge import _native
from memgauge._adapters import pytorch, simulated_gpu
from memgauge._adapters.accelerators import Accelerator

# PyTorch takes about 350 bytes for each. A step with more loses its oldest.
MAX_ENTRIES = 200_000


def _hand_over(accelerator: Accelerator, snapshot: object, native: bool, heard: int | None) -> bool:
    pickled = pickle.dumps(snapshot, protocol=4)
    return _native.take_snapshot(
        pickled, accelerator.kind, simulated_gpu.is_active(), native, heard
    )


class Tracker:
    """The native recorder needs only the state at the start, and its proof."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._proven = False
        self._compared_at: int | None = None

    def begin(self) -> None:
        # If another thread allocates during the snapshot, take another. But not for ever.
        for patient in (True, True, True, True, False):
            heard = _native.cuda_events_heard() if patient else None
            state = {**self._accelerator.snapshot(), "device_traces": []}
            if _hand_over(self._accelerator, state, native=True, heard=heard):
                return

    def is_disproven(self) -> bool:
        """Compares our count with PyTorch's, until there has been something to compare.

        A test allocation at the start would make a context on a GPU that may be another rank's, and
        would change where the job's own blocks go. So the job's own serve as the test.
        """
        if self._proven or (heard := _native.cuda_events_heard()) == self._compared_at:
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
        if heard != _native.cuda_events_heard():
            return False
        self._proven, self._compared_at = bool(heard) and agrees, heard
        return not agrees

    def _pools_exist(self) -> bool:
        """Whether PyTorch has each private pool that the tracker has heard of."""
        ours = set(_native.cuda_pools()) - {(0, 0)}
        segments = self._accelerator.snapshot()["segments"] if ours else []
        return ours <= {tuple(each.get("segment_pool_id", ())) for each in segments}


class TorchHistory:
    """Empties PyTorch's history into the recordings after each step, so that it stays short.

    A history that the job records itself is left alone, and read only at an OOM and at the end.
    """

    def __init__(self, accelerator: Accelerator, cpp_stacks: bool) -> None:
        self._accelerator, self._cpp_stacks = accelerator, cpp_stacks
        self._lock = threading.RLock()
        self._ours = not accelerator.history_is_on()
        self._read_until_us = 0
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
            else:
                shared = (
                    "The job keeps PyTorch's history itself, so events are not placed in steps."
                )
                _native.set_fact(None, "note/shared", shared)
                snapshot["device_traces"] = list(map(self._unread, snapshot["device_traces"]))
            self._ours, self._read_until_us = ours, time.time_ns() // 1000
            _hand_over(self._accelerator, snapshot, native=False, heard=None)

    def _unread(self, trace: list[dict[str, int]]) -> list[dict[str, int]]:
        since = self._read_until_us
        return [entry for entry in trace if entry.get("time_us", since) >= since]

    def stop(self) -> None:
        with self._lock:
            while self._undo:
                self._undo.pop()()
            if self._ours:
                self._accelerator.stop_history()
