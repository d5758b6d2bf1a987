"""Gets each accelerator's events into the recordings: natively, or from PyTorch's own history."""

from __future__ import annotations

import functools
import importlib.util
import pickle
import threading
import time

from memgauge import _native, _proofs, _simulation, _torch
from memgauge._accelerators import KINDS, Accelerator
from memgauge._boot._memgauge_watch import after_import
from memgauge._guard import harmless

# PyTorch takes about 350 bytes for each. A step with more loses its oldest.
_MAX_ENTRIES = 200_000


class Feeds:
    """None of this initialises a device: it waits for the job to do so."""

    def __init__(self) -> None:
        self._feeds: dict[str, _Feed] = {}
        self._cpp_stacks: bool | None = None
        self._watching = False

    def follow(self, cpp_stacks: bool) -> None:
        """Called for each new recording. The first one decides about C++ stacks."""
        if self._cpp_stacks is None:
            self._cpp_stacks = cpp_stacks
        elif cpp_stacks and not self._cpp_stacks:
            _native.warn_once("C++ stacks are left out, as a recording without them is open")
        if not self._watching and importlib.util.find_spec("torch_npu"):
            self._watching = True
            after_import("torch_npu", functools.partial(self._follow, "npu"))
        for kind in KINDS:
            self._follow(kind)

    def _follow(self, kind: str) -> None:
        with harmless(f"record {kind} memory"):
            if self._cpp_stacks is not None and (accelerator := Accelerator.find(kind)):
                self._feeds.setdefault(kind, _Feed(accelerator)).follow(self._cpp_stacks)

    def catch_up(self, closing: bool) -> None:
        """Called before the end of a step or of a recording is written."""
        if not _native.is_listening():
            return self.stop()
        for kind, feed in self._feeds.items():
            with harmless(f"record {kind} memory"):
                feed.catch_up(closing)
                continue
            with harmless(None):
                feed.stop()
        if closing:
            with harmless("hear from the simulated GPU"):
                _simulation.record_facts()

    def metrics(self, kind: str, index: int) -> dict[str, float]:
        return _native.allocator_metrics(self._feeds[kind].accelerator.statistics(index))

    def stop(self) -> None:
        self._cpp_stacks = None
        for kind, feed in self._feeds.items():
            with harmless(f"stop recording {kind} memory"):
                feed.stop()

    def abandon(self) -> None:
        """In a forked child, which must not touch its parent's devices."""
        self._cpp_stacks = None
        for feed in self._feeds.values():
            feed.abandon()


class _Feed:
    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self._wanted = self._waiting = self._cpp_stacks = False
        self._source: _Tracker | _History | None = None

    def follow(self, cpp_stacks: bool) -> None:
        self._wanted, self._cpp_stacks = True, cpp_stacks
        if not self._waiting:
            self._waiting = True
            self.accelerator.when_initialised(self._connect)

    def _connect(self) -> None:
        self._waiting = False
        # This may run inside the job's first use of the device, which an exception would spoil.
        with harmless(f"record {self.accelerator.kind} memory"):
            if self._wanted:
                source = self._source or self._choose()
                source.begin()
                self._source = source
                self._describe_devices()

    def _choose(self) -> _Tracker | _History:
        accelerator = self.accelerator
        if not accelerator.has_history:
            raise RuntimeError("its allocator keeps no history")
        if accelerator.is_nvidia and not self._cpp_stacks and not _proofs.doubt_about_stacks():
            if not (doubt := accelerator.attach_tracker()):
                return _Tracker(accelerator)
            self._say_so(doubt)
        return _History(accelerator, self._cpp_stacks)

    def _say_so(self, doubt: str) -> None:
        message = (
            f"CUDA is recorded through PyTorch's own history, because {doubt}. That is slower, and "
            "has no stacks for the backward pass."
        )
        _native.warn_once(message)
        _native.set_fact(None, "note/fallback", message)

    def _describe_devices(self) -> None:
        for index, (name, capacity) in enumerate(self.accelerator.devices()):
            _native.set_fact((self.accelerator.kind, index), "name", name)
            _native.set_fact((self.accelerator.kind, index), "capacity", str(capacity))
        _simulation.record_facts()

    def catch_up(self, closing: bool) -> None:
        if isinstance(self._source, _History):
            self._source.drain(thorough=closing)
        elif self._source and self._source.is_disproven():
            self._say_so("the native recorder's count so far disagrees with PyTorch's")
            _native.set_fact(
                None, "gap", "The CUDA events of the first step are not to be trusted."
            )
            self._source = _History(self.accelerator, self._cpp_stacks)
            self._source.begin()

    def stop(self) -> None:
        source = self._source
        self.abandon()
        if isinstance(source, _History):
            source.stop()

    def abandon(self) -> None:
        self._wanted, self._source = False, None


def _hand_over(accelerator: Accelerator, snapshot: object, native: bool, heard: int | None) -> bool:
    pickled = pickle.dumps(snapshot, protocol=4)
    return _native.take_snapshot(pickled, accelerator.kind, _simulation.is_active(), native, heard)


class _Tracker:
    """The native recorder needs only the state at the start, and its proof."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._proven = False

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
        if self._proven:
            return False
        heard = _native.cuda_events_heard()
        ours = {index: usage for index, *usage in _native.cuda_usage() if any(usage)}
        theirs = {}
        for index in range(self._accelerator.module.device_count()):
            statistics = self._accelerator.statistics(index)
            usage = [
                statistics[f"{it}_bytes"]["all"]["current"] for it in ("requested", "reserved")
            ]
            if any(usage):
                theirs[index] = usage
        if heard != _native.cuda_events_heard():
            return False
        self._proven = bool(heard) and ours == theirs
        return ours != theirs


class _History:
    """Empties PyTorch's history into the recordings after each step, so that it stays short.

    A history that the job records itself is left alone, and read only at an OOM and at the end.
    """

    def __init__(self, accelerator: Accelerator, cpp_stacks: bool) -> None:
        self._accelerator, self._cpp_stacks = accelerator, cpp_stacks
        self._lock = threading.RLock()
        self._ours = not accelerator.history_is_on()
        self._read_until_us = 0
        self._undo: list[_torch.Undo] = accelerator.after_history_change(self._lose_ownership)
        accelerator.on_out_of_memory(self._out_of_memory)

    def _lose_ownership(self) -> None:
        self._ours = False

    def _out_of_memory(self) -> None:
        with harmless("record a failed allocation"):
            self.drain(thorough=True)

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
                self._accelerator.restart_history(self._cpp_stacks, _MAX_ENTRIES)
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
