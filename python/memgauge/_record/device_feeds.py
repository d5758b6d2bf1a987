"""Gets each accelerator's events into the recordings: natively, or from PyTorch's own history."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable

from memgauge import _native
from memgauge._adapters import pytorch, simulated_gpu
from memgauge._adapters.accelerators import KINDS, Accelerator
from memgauge._boot._memgauge_watch import after_import
from memgauge._guard import harmless
from memgauge._record import proofs
from memgauge._record.event_sources import MAX_ENTRIES, TorchHistory, Tracker


class Feeds:
    """None of this initialises a device: it waits for the job to do so."""

    def __init__(self) -> None:
        self._feeds: dict[str, _Feed] = {}
        self._cpp_stacks: bool | None = None
        self._watching = False
        self._max_entries = MAX_ENTRIES
        self._oom_watchers: list[Callable[[], None]] = []

    def follow(self, cpp_stacks: bool, max_events: int = 0) -> None:
        """Called for each new recording. The first one decides about C++ stacks."""
        self._max_entries = max(self._max_entries, max_events)
        if self._cpp_stacks is None:
            self._cpp_stacks = cpp_stacks
        elif cpp_stacks and not self._cpp_stacks and Accelerator.in_use():
            _native.warn_once("C++ stacks are left out, as a recording without them is open")
        if not self._watching and importlib.util.find_spec("torch_npu"):
            self._watching = True
            after_import("torch_npu", functools.partial(self._follow, "npu"))
        for kind in KINDS:
            self._follow(kind)

    def _follow(self, kind: str) -> None:
        with harmless(f"record {kind} memory"):
            if self._cpp_stacks is not None and (accelerator := Accelerator.find(kind)):
                feed = self._feeds.setdefault(kind, _Feed(accelerator, self._oom_watchers))
                feed.follow(self._cpp_stacks, self._max_entries)

    def watch_ooms(self, callback: Callable[[], None]) -> pytorch.Undo:
        """Calls back when a request has failed, before its exception. It must precede `follow`."""
        watchers = self._oom_watchers
        watchers.append(callback)
        return lambda: watchers.remove(callback) if callback in watchers else None

    def catch_up(self, thorough: bool) -> None:
        """Called before the end of a step is written, and thoroughly before a dump or the end."""
        if not _native.is_listening():
            return self.stop()
        for kind, feed in self._feeds.copy().items():
            with harmless(f"record {kind} memory"):
                feed.catch_up(thorough)
                continue
            with harmless(None):
                feed.stop()
        if thorough:
            with harmless("hear from the simulated GPU"):
                simulated_gpu.record_facts()

    def accelerator(self, kind: str) -> Accelerator:
        return self._feeds[kind].accelerator

    def stop(self) -> None:
        self._cpp_stacks, self._max_entries = None, MAX_ENTRIES
        for kind, feed in self._feeds.copy().items():
            with harmless(f"stop recording {kind} memory"):
                feed.stop()

    def abandon(self) -> None:
        """In a forked child, which must not touch its parent's devices."""
        self._cpp_stacks = None
        self._oom_watchers.clear()
        for feed in self._feeds.values():
            feed.abandon()


class _Feed:
    def __init__(self, accelerator: Accelerator, oom_watchers: list[Callable[[], None]]) -> None:
        self.accelerator, self._oom_watchers = accelerator, oom_watchers
        self._wanted = self._waiting = self._cpp_stacks = self._observing = False
        self._max_entries = MAX_ENTRIES
        self._source: Tracker | TorchHistory | None = None

    def follow(self, cpp_stacks: bool, max_entries: int) -> None:
        self._wanted, self._cpp_stacks, self._max_entries = True, cpp_stacks, max_entries
        if not self._waiting:
            self._waiting = True
            self.accelerator.when_initialised(self._connect)

    def _connect(self) -> None:
        self._waiting = False
        # This may run inside the job's first use of the device, which an exception would spoil.
        with harmless(f"record {self.accelerator.kind} memory"):
            if self._wanted:
                self._begin(self._source or self._choose())
                self._describe_devices()

    def _begin(self, source: Tracker | TorchHistory) -> None:
        if isinstance(source, TorchHistory):
            source.max_entries = self._max_entries
        source.begin()
        self._source = source
        # An observer cannot be detached, so there is one at most.
        if not self._observing:
            self._observing = True
            self.accelerator.on_out_of_memory(self._out_of_memory)

    def _out_of_memory(self, index: int, allowed_bytes: int) -> None:
        with harmless("record a failed allocation"):
            device = (self.accelerator.kind, index)
            _native.set_fact(device, "allowed_at_failure", str(allowed_bytes))
            if isinstance(self._source, TorchHistory):
                self._source.drain(thorough=True)
            for watcher in list(self._oom_watchers):
                watcher()

    def _choose(self) -> Tracker | TorchHistory:
        accelerator = self.accelerator
        if not accelerator.has_history:
            raise RuntimeError("its allocator keeps no history")
        if accelerator.is_nvidia and not self._cpp_stacks and not proofs.doubt_about_stacks():
            if not (doubt := accelerator.attach_tracker()):
                return Tracker(accelerator)
            self._say_so(doubt)
        return TorchHistory(accelerator, self._cpp_stacks)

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
        _native.set_fact(None, "allocator_variable", self.accelerator.settings_variable())
        simulated_gpu.record_facts()

    def catch_up(self, thorough: bool) -> None:
        if isinstance(self._source, TorchHistory):
            self._source.drain(thorough)
        elif self._source and self._source.is_disproven():
            self._say_so("the native recorder's count so far disagrees with PyTorch's")
            _native.set_fact(
                None, "gap", "The CUDA events of the first step are not to be trusted."
            )
            self._source = None
            self._begin(TorchHistory(self.accelerator, self._cpp_stacks))

    def stop(self) -> None:
        source = self._source
        self.abandon()
        if isinstance(source, TorchHistory):
            source.stop()

    def abandon(self) -> None:
        self._wanted, self._source = False, None
