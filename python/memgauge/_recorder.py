"""The Python side of the process's one recorder: its recordings, and the hooks that they share."""

from __future__ import annotations

import atexit
import contextlib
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
from dataclasses import dataclass
from pathlib import Path

from memgauge import _milestones, _native, _proofs, _torch
from memgauge._feeds import Feeds
from memgauge._guard import harmless

# Where tensors have to be counted, that may take about this share of the job's time.
_COUNTING_SHARE = 0.02


@dataclass(eq=False)
class Recording:
    """An open capture. Everyone who asks for the same folder shares one."""

    folder: Path
    handle: _native.Recording
    users: int = 0
    # Hears the number of each step.
    on_step: Callable[[int], None] | None = None

    def step(self) -> dict[str, float]:
        step = recorder.step(manual=True).get(self.handle)
        if step is None:
            return {}
        return recorder.feeds.metrics(*step.accelerator) if step.accelerator else step.cpu_metrics()

    def release(self, error: BaseException | None) -> None:
        self.users -= 1
        if self.users <= 0:
            recorder.close(self, _outcome(error))


class Recorder(_milestones.Listener):
    def __init__(self) -> None:
        self._recordings: dict[Path, Recording] = {}
        self._lock = threading.RLock()
        self._next_count = 0.0
        self.feeds = Feeds()
        atexit.register(self._close_all)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_all)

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
        """With a `launch`, `rank` is taken as given and the file is made only when needed.

        `fresh` says that torch has only just been imported, so there are no tensors to look for.
        """
        with self._lock:
            folder = Path(os.path.realpath(folder))
            if folder not in self._recordings:
                facts = _facts(size_cap, launch or _own_launch())
                if launch is None:
                    rank = _native.Recording.rank_from_environment()
                rank = _torch.group_rank() or rank
                with contextlib.ExitStack() as held:
                    live = [] if fresh else held.enter_context(_torch.live_cpu_blocks())
                    handle = _native.Recording(folder, facts, rank, launch is not None, live)
                self._recordings[folder] = Recording(folder, handle)
                self._hook()
                self.feeds.follow(cpp_stacks)
            self._recordings[folder].users += 1
            return self._recordings[folder]

    def close(self, recording: Recording, outcome: _native._Outcome) -> None:
        with self._lock:
            if self._recordings.get(recording.folder) is not recording:
                return
            with harmless("count tensors"):
                self._count_tensors(now=True)
            self.feeds.catch_up(closing=True)
            del self._recordings[recording.folder]
            if not self._recordings:
                self.feeds.stop()
                self._unhook()
        recording.handle.stop(outcome)

    def step(self, manual: bool) -> dict[_native.Recording, _native.Step]:
        self._count_tensors(now=False)
        self.feeds.catch_up(closing=False)
        steps = _native.step(manual)
        for recording in list(self._recordings.values()):
            if recording.on_step and recording.handle in steps:
                recording.on_step(steps[recording.handle].number)
        return steps

    def optimizer_updated(self) -> None:
        self.step(manual=False)

    def joined_group(self, rank: int, world_size: int) -> None:
        _native.set_rank(rank, world_size)

    def _count_tensors(self, now: bool) -> None:
        """Stands in for the allocator hooks where they cannot be used."""
        if _proofs.doubt_about_cpu_hooks() and (now or time.monotonic() >= self._next_count):
            start = time.monotonic()
            with _torch.live_cpu_blocks() as live:
                _native.count_cpu_tensors(live)
            self._next_count = start + (time.monotonic() - start) / _COUNTING_SHARE

    def _hook(self) -> None:
        _milestones.subscribe(self)
        if _native.on_gc not in gc.callbacks:
            gc.callbacks.append(_native.on_gc)
        if multiprocessing.parent_process() is not None:
            # Such a process ends in `os._exit`, and never runs `atexit`.
            multiprocessing.util.Finalize(None, self._close_all, exitpriority=-100)

    def _unhook(self) -> None:
        _milestones.unsubscribe(self)
        if _native.on_gc in gc.callbacks:
            gc.callbacks.remove(_native.on_gc)

    def _close_all(self) -> None:
        # Python leaves an uncaught exception here before it runs `atexit`.
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        try:
            for recording in list(self._recordings.values()):
                with harmless("close the capture"):
                    self.close(recording, _outcome(error))
        finally:
            _native.shut_down()

    def _forget_all(self) -> None:
        """In a forked child. The native side has let go of the parent's files already."""
        self._recordings = {}
        self._lock = threading.RLock()
        self.feeds.abandon()
        self._unhook()


def _outcome(error: BaseException | None) -> _native._Outcome:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return "finished" if error is None or isinstance(error, SystemExit) else "raised"


def _own_launch() -> str:
    """Processes that one parent started belong together. Any other session is a run of its own."""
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
        "torch": _torch.VERSION,
        "program": spec.name if spec else "".join(sys.argv[:1]),
        "directory": directory,
        "launch": launch,
        "library_roots": sorted({*roots, os.path.dirname(__file__)}),
        "size_cap": size_cap,
        "missing": _proofs.missing(),
    }
    # A path need not be valid Unicode, and JSON must.
    return json.dumps(facts, ensure_ascii=False).encode(errors="replace").decode()


recorder = Recorder()
