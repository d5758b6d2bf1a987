"""Records a session's window of steps, and writes the session's snapshots."""

from __future__ import annotations

import threading

from memgauge import _native
from memgauge._adapters import pytorch, training_hooks
from memgauge._guard import catch_errors
from memgauge._paths import Path
from memgauge._record.recorder import Recording, recorder
from memgauge._window import Window
from memgauge._windows.history import History


class Snapshots(training_hooks.Listener):
    """A session's snapshots. Without a window, one is written only when `dump` is called."""

    def __init__(self, capture: Recording, out: Path, window: Window | None, cpp_stacks: bool):
        self._capture, self._window, self._cpp_stacks = capture, window, cpp_stacks
        self._folder = out / "snapshots"
        self._dumper: _native.Dumper | None = _native.Dumper(self._folder)
        self._schedule = window and _native.Window(window.first, window.last)
        self._history: History | None = None
        self._end_snapshot: Path | None = None
        # Steps may end on several threads.
        self._step_lock = threading.RLock()
        if window and window.signal is not None:
            # Install the handler on every rank. A scheduler sends the signal to all ranks, and its
            # default action would kill those without a handler.
            with catch_errors("listen for the window's signal"):
                self._dumper.listen(window.signal)
        if window:
            capture.on_step.append(self._step)
            training_hooks.subscribe(self)
            self._update_history()

    def joined_group(self, rank: int, world_size: int) -> None:
        if recorder.is_open(self._capture):
            self._update_history()

    def dump(self, why: str) -> Path | None:
        with catch_errors(f"write a snapshot into {self._folder}"):
            if self._dumper and recorder.is_open(self._capture):
                recorder.catch_up()
                self._update_dumper()
                path = self._dumper.dump(why)
                return Path(path) if path else None
        return None

    def _step(self, number: int, manual: bool) -> None:
        with catch_errors("record the window"), self._step_lock:
            assert self._schedule
            if self._history:
                self._history.dump_if_oom()
            retract, forget, dump = self._schedule.step(number, manual)
            if retract and self._end_snapshot:
                self._end_snapshot.unlink(missing_ok=True)
            if forget:
                self._drop_history()
            if dump:
                self._end_snapshot = self.dump("end")
            self._update_history()

    def _rank(self) -> int | None:
        """Returns this process's rank, or None if it is not in the window's `ranks`."""
        rank, chosen = pytorch.rank(), self._window.ranks if self._window else None
        return rank if chosen is None or rank in chosen else None

    def _update_history(self) -> None:
        """Starts or drops the in-memory history, depending on whether this rank should record."""
        assert self._window
        assert self._schedule
        if not self._schedule.is_recording() or self._rank() is None:
            self._drop_history()
        elif not self._history:
            self._history = History(self._window.max_events, self._cpp_stacks, self._dump_if_open)
        self._update_dumper()

    def _dump_if_open(self, why: str) -> None:
        if self._schedule and self._schedule.is_open():
            self.dump(why)

    def _update_dumper(self) -> None:
        if self._dumper:
            history = self._history.recording.handle if self._history else None
            self._dumper.aim(self._rank(), self._capture.handle, history)

    def _drop_history(self) -> None:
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
