"""Carries out a session's window, and writes its snapshots."""

from __future__ import annotations

import threading
from pathlib import Path

from memgauge import _native
from memgauge._adapters import pytorch, training_hooks
from memgauge._guard import harmless
from memgauge._record.recorder import Recording, recorder
from memgauge._window import Window
from memgauge._windows.history import History


class Snapshots(training_hooks.Listener):
    """With no window, there are only those that are asked for."""

    def __init__(self, capture: Recording, out: Path, window: Window | None, cpp_stacks: bool):
        self._capture, self._window, self._cpp_stacks = capture, window, cpp_stacks
        self._folder = out / "snapshots"
        self._dumper: _native.Dumper | None = _native.Dumper(self._folder)
        self._schedule = window and _native.Window(window.first, window.last)
        self._history: History | None = None
        self._at_its_end: Path | None = None
        # Steps may end on several threads.
        self._step_lock = threading.RLock()
        if window and window.signal is not None:
            # On every rank: a scheduler sends it to all, and by default it would end the others.
            with harmless("listen for the window's signal"):
                self._dumper.listen(window.signal)
        if window:
            capture.on_step.append(self._step)
            training_hooks.subscribe(self)
            self._follow()

    def joined_group(self, rank: int, world_size: int) -> None:
        if recorder.is_open(self._capture):
            self._follow()

    def dump(self, why: str) -> Path | None:
        with harmless(f"write a snapshot into {self._folder}"):
            if self._dumper and recorder.is_open(self._capture):
                recorder.catch_up()
                self._aim()
                return self._dumper.dump(why)
        return None

    def _step(self, number: int, manual: bool) -> None:
        with harmless("record the window"), self._step_lock:
            assert self._schedule
            if self._history:
                self._history.look_for_oom()
            retract, forget, dump = self._schedule.step(number, manual)
            if retract and self._at_its_end:
                self._at_its_end.unlink(missing_ok=True)
            if forget:
                self._forget()
            if dump:
                self._at_its_end = self.dump("end")
            self._follow()

    def _rank(self) -> int | None:
        """None if it is not among those chosen."""
        rank, chosen = pytorch.rank(), self._window.ranks if self._window else None
        return rank if chosen is None or rank in chosen else None

    def _follow(self) -> None:
        """Has a history exactly while it should."""
        assert self._window
        assert self._schedule
        if not self._schedule.is_recording() or self._rank() is None:
            self._forget()
        elif not self._history:
            self._history = History(self._window.max_events, self._cpp_stacks, self._dump_if_open)
        self._aim()

    def _dump_if_open(self, why: str) -> None:
        if self._schedule and self._schedule.is_open():
            self.dump(why)

    def _aim(self) -> None:
        if self._dumper:
            history = self._history.recording.handle if self._history else None
            self._dumper.aim(self._rank(), self._capture.handle, history)

    def _forget(self) -> None:
        history, self._history = self._history, None
        if history:
            history.close()

    def close(self, error: BaseException | None) -> None:
        if self._window:
            self._capture.on_step.remove(self._step)
            training_hooks.unsubscribe(self)
        try:
            if self._history:
                self._history.finish(error)
        finally:
            self._history = self._dumper = None
