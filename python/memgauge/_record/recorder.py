"""The Python side of the process's single recorder: the open recordings and their shared hooks."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import json
import multiprocessing
import multiprocessing.util
import os
import platform
import sys
import sysconfig
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from torch.optim import Optimizer

from memgauge import _native
from memgauge._adapters import pytorch, training_hooks
from memgauge._guard import catch_errors
from memgauge._heap import cycles
from memgauge._paths import Path
from memgauge._record import fork_warning, self_tests
from memgauge._record.accelerator_recorders import AcceleratorRecorders
from memgauge._record.generated_code import GeneratedCode
from memgauge._record.inspector import Inspector
from memgauge._record.notebook_cells import NotebookCells
from memgauge._record.step_statistics import StepStatistics

# Without allocator hooks, counting live tensors may take about this share of the job's time.
_COUNTING_SHARE = 0.02


@dataclass(eq=False)
class Recording:
    """An open recording. All callers that ask for a capture in the same folder share one."""

    handle: _native.Recording
    # None if the recording is kept in memory.
    folder: Path | None = None
    records_accelerators: bool = True
    wants_cycles: bool = False
    users: int = 0
    # These are called after each step of a capture, with its number and whether the user marked it.
    on_step: list[Callable[[int, bool], None]] = field(default_factory=list)
    has_manual_steps: bool = False
    holder_search: _native.HolderSearch = field(default_factory=lambda: _native.HolderSearch(True))

    def release(self, error: BaseException | None = None) -> None:
        recorder.release(self, error)


class Recorder(training_hooks.Listener):
    def __init__(self) -> None:
        self._recordings: list[Recording] = []
        self._lock = threading.RLock()
        self._next_count = 0.0
        self.accelerators = AcceleratorRecorders()
        self._step_statistics = StepStatistics(self.accelerators)
        self.gc_listener = _native.GcListener(cycles)
        self._inspector = Inspector()
        self._generated_code = GeneratedCode()
        self._cells = NotebookCells()
        self._stop_watching_ooms: pytorch.Undo = lambda: None
        # The capture of `memgauge run`, and the one session whose `step()` calls also end its
        # steps.
        self._launched: Recording | None = None
        self._step_source: Recording | None = None
        # These are called at process exit, while recordings are still open, with the uncaught
        # exception if there is one.
        self.at_exit: list[Callable[[BaseException | None], None]] = []
        atexit.register(self._close_all)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_all)
        fork_warning.install()

    def open(
        self,
        folder: Path,
        size_cap: int,
        cpp_stacks: bool,
        *,
        launch: str | None = None,
        rank: tuple[int, int | None] | None = None,
        fresh: bool = False,
    ) -> Recording:
        """Opens a capture in `folder`, or shares the one that is already open there.

        `launch` is the ID of a `memgauge run`. With it, `rank` is not read from the environment,
        and the file is not created until there is something to write. `fresh` means that torch has
        only just been imported, so there are no existing tensors to search for.
        """
        with self._lock:
            folder = Path(_native.real_path(folder))
            recording = next((it for it in self._recordings if it.folder == folder), None)
            if recording is None:
                facts = _facts(size_cap, launch or _default_launch_id())
                if launch is None:
                    rank = _native.Recording.rank_from_environment()
                rank = pytorch.group_rank() or rank
                with contextlib.ExitStack() as held:
                    live = [] if fresh else held.enter_context(pytorch.live_cpu_blocks())
                    handle = _native.Recording(folder, facts, rank, launch is not None, live)
                recording = self._add(Recording(handle, folder, wants_cycles=True))
                self._inspector.capture_opened()
                self._generated_code.start(size_cap)
                self._cells = NotebookCells()
                self._watch_captures()
                self.accelerators.start(cpp_stacks)
            if launch:
                self._launched = recording
            recording.users += 1
            return recording

    def open_in_memory(
        self, max_events: int, cpp_stacks: bool = False, wants_cycles: bool = False
    ) -> Recording:
        """Opens a recording that keeps the latest `max_events` events in memory.

        If `max_events` is 0, it only counts the bytes of CPU tensors.
        """
        with self._lock:
            if missing := self_tests.missing_features():
                _native.warn_once(" ".join(missing))
            with pytorch.live_cpu_blocks() as live:
                handle = _native.Recording.in_memory(max_events, live)
            recording = self._add(Recording(handle, None, max_events > 0, wants_cycles, users=1))
            if recording.records_accelerators:
                self.accelerators.start(cpp_stacks, max_events)
            return recording

    def _add(self, recording: Recording) -> Recording:
        if recording.wants_cycles:
            # Use a new listener, because the new recording does not have the cycles found so far.
            self._remove_gc_listener()
            self.gc_listener = _native.GcListener(cycles)
        self._recordings = [*self._recordings, recording]
        self._hook()
        return recording

    def _captures(self) -> list[_native.Recording]:
        return [it.handle for it in self._recordings if it.folder]

    def _watch_captures(self) -> None:
        """Points the inspector at the oldest capture. What it finds goes into all of them."""
        capture = next(iter(self._captures()), None)
        self._inspector.watch_calls(capture)
        self._stop_watching_ooms()
        if capture is not None:
            failed = functools.partial(self._inspector.allocation_failed, capture)
            self._stop_watching_ooms = self.accelerators.watch_ooms(
                pytorch.uncompiled_callback(failed)
            )

    def is_open(self, recording: Recording) -> bool:
        """In a forked child, this is False for the parent's recordings."""
        return recording in self._recordings

    def release(self, recording: Recording, error: BaseException | None) -> None:
        """Closes the recording if nobody else uses it.

        `error` is the exception, if any, that ends this caller's use of it.
        """
        with self._lock:
            recording.users -= 1
            if recording.users <= 0:
                self.close(recording, _outcome(error), error)

    def close(
        self,
        recording: Recording,
        outcome: _native._Outcome,
        error: BaseException | None = None,
        ends_process: bool = False,
    ) -> None:
        with self._lock:
            if not self.is_open(recording):
                return
            self.catch_up()
            if recording.folder and outcome == "finished" and training_hooks.is_step_open():
                with catch_errors("record the last step"):
                    self._step_statistics.step(recording.handle, manual=False)
            if recording.folder and recording.handle.has_memory():
                self._inspector.capture_ends(recording.handle, error, failed=outcome == "raised")
            self._recordings = [it for it in self._recordings if it is not recording]
            if recording.folder:
                self._watch_captures()
            if not any(it.records_accelerators for it in self._recordings):
                self.accelerators.stop()
            if not any(it.folder for it in self._recordings):
                self._step_statistics.stop()
                self._generated_code.stop()
            self.gc_listener.set_finds_cycles(any(it.wants_cycles for it in self._recordings))
            if not self._recordings:
                self._unhook()
        recording.handle.stop(outcome, _exit_code(error), ends_process)

    def catch_up(self, thorough: bool = True) -> None:
        """Collects the events that have to be polled, because no hook reports them."""
        if self_tests.cpu_hooks_problem():
            with catch_errors("count tensors"):
                self._count_tensors(now=thorough)
        self.accelerators.catch_up(thorough)
        self._generated_code.record_new_files()
        with catch_errors("record the notebook's cells"):
            self._cells.record_new_lines()

    def step(self, recording: Recording) -> _native.Readings:
        """Ends a step that the user marks."""
        self.catch_up(thorough=False)
        if not self._inspector.has_seen_an_optimizer:
            self._inspector.updated(None, bool(self._captures()))
        readings = self._end_step(recording, manual=True)
        if self._launched:
            if not (self._step_source and self.is_open(self._step_source)):
                self._step_source = recording
            if self._step_source is recording and self._launched is not recording:
                self._end_step(self._launched, manual=True)
        return readings

    def optimizer_updated(self, optimizer: Optimizer) -> None:
        self.catch_up(thorough=False)
        self._inspector.updated(optimizer, bool(self._captures()))

    def step_ended(self) -> None:
        # The capture of `memgauge run` comes last, as `--steps` may end the job there.
        for recording in reversed(self._recordings):
            if recording.folder and not recording.has_manual_steps:
                self._end_step(recording, manual=False)
            elif not recording.folder:
                recording.handle.step(False)

    def _end_step(self, recording: Recording, manual: bool) -> _native.Readings:
        if not self.is_open(recording):
            return _native.Readings()
        recording.has_manual_steps = manual
        number, readings = self._step_statistics.step(recording.handle, manual)
        if number is None:
            return readings
        if recording.holder_search.is_due(recording.handle, number):
            self._inspector.take_census(recording.handle, recording.holder_search, False, number)
        for listener in tuple(recording.on_step):
            listener(number, manual)
        return readings

    def joined_group(self, rank: int, world_size: int) -> None:
        _native.set_rank(rank, world_size)

    def _count_tensors(self, now: bool) -> None:
        """Counts the live CPU tensors. This replaces the allocator hooks where they do not work."""
        if now or time.monotonic() >= self._next_count:
            start = time.monotonic()
            with pytorch.live_cpu_blocks() as live:
                _native.count_cpu_tensors(live)
            self._next_count = start + (time.monotonic() - start) / _COUNTING_SHARE

    def _hook(self) -> None:
        training_hooks.subscribe(self)
        self.gc_listener.set_finds_cycles(any(it.wants_cycles for it in self._recordings))
        if self.gc_listener not in gc.callbacks:
            gc.callbacks.append(self.gc_listener)
        if multiprocessing.parent_process() is not None:
            # A `multiprocessing` child exits through `os._exit`, so it never runs `atexit`.
            multiprocessing.util.Finalize(None, self._close_all, exitpriority=-100)

    def _unhook(self) -> None:
        training_hooks.unsubscribe(self)
        self._remove_gc_listener()

    def _remove_gc_listener(self) -> None:
        if self.gc_listener in gc.callbacks:
            gc.callbacks.remove(self.gc_listener)

    def _close_all(self) -> None:
        error = _uncaught_exception()
        try:
            for finish in self.at_exit[::-1]:
                with catch_errors("finish recording"):
                    finish(error)
            for recording in self._recordings:
                with catch_errors("close the capture"):
                    self.close(recording, _outcome(error), error, ends_process=True)
        finally:
            _native.shut_down()

    def _forget_all(self) -> None:
        """Runs in a forked child. The Rust side has already released the parent's files."""
        self._recordings, self._launched = [], None
        self._lock = threading.RLock()
        self.at_exit.clear()
        self._watch_captures()
        self._step_statistics.stop()
        self._generated_code.stop()
        self.accelerators.abandon()
        self._unhook()


def _outcome(error: BaseException | None) -> _native._Outcome:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return "finished" if error is None or isinstance(error, SystemExit) else "raised"


def _exit_code(error: BaseException | None) -> int:
    """The code that Python exits with if `error` is a `SystemExit`, and otherwise 0."""
    if not isinstance(error, SystemExit) or error.code is None:
        return 0
    return error.code % 256 if isinstance(error.code, int) else 1


def _uncaught_exception() -> BaseException | None:
    """Returns the exception that is ending the process, if Python makes it available."""
    if multiprocessing.parent_process() is not None and (in_flight := sys.exc_info()[1]):
        # `multiprocessing` calls us from a `finally` block.
        return in_flight
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _default_launch_id() -> str:
    """Returns the ID of the run for a session that `memgauge run` did not start.

    The `multiprocessing` children of one parent share an ID. Any other session gets its own.
    """
    parent = multiprocessing.parent_process()
    return f"children of {parent.pid}" if parent else uuid.uuid4().hex


def _facts(size_cap: int, launch: str) -> str:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    roots = {sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")}
    try:
        directory = os.getcwd()
    except OSError:
        directory = ""
    facts = {
        "python": platform.python_version(),
        "torch": pytorch.VERSION,
        "program": spec.name if spec else "".join(sys.argv[:1]),
        "directory": directory,
        "launch": launch,
        "library_roots": sorted({*roots, str(Path(__file__).parents[1])}),
        "size_cap": size_cap,
        "missing": self_tests.missing_features(),
    }
    # A path may not be valid Unicode, but JSON must be.
    return json.dumps(facts, ensure_ascii=False).encode(errors="replace").decode()


recorder = Recorder()
