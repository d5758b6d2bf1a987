"""`torch.multiprocessing.spawn`, for only those of its processes that are played."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.multiprocessing.spawn import ProcessContext, start_processes
from torch.utils._pytree import tree_leaves

from memgauge._adapters import simulated_gpu
from memgauge._dry_run.ranks import processes
from memgauge._paths import Path

# If the first process has joined no group by then, the processes are taken to be plain workers.
_PATIENCE_SECONDS = 60


def start_ranks(
    fn: Callable[..., Any], args: Any = (), nprocs: int = 1, join: bool = True, **options: Any
) -> ProcessContext | None:
    # A caller may wait for all of its processes in a way of its own. Lightning never does.
    is_lightning = "lightning" in (getattr(fn, "__module__", None) or "").partition(".")[0]
    needs_all = not is_lightning and (not join or any(map(_connects, tree_leaves(tuple(args)))))
    start = functools.partial(_start, fn, args, nprocs, options)
    context = _Context(start, nprocs, nprocs if needs_all else min(nprocs, 2))
    if not join:
        return context
    while not context.join():
        pass
    return None


def _connects(argument: object) -> bool:
    """Whether it is a queue, a pipe, a barrier, a shared list or the like."""
    return any(it.__module__.startswith("multiprocessing.") for it in type(argument).__mro__)


def _start(
    function: Callable[..., Any], args: Any, count: int, options: Any, job: Path, index: int
) -> Any:
    changes = {processes.FOLDER: str(job), **simulated_gpu.variables_for_devices(count)}
    with _environment(changes):
        call = functools.partial(_call_with_index, function, index)
        return start_processes(call, args, nprocs=1, join=False, **options)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(changes)
    os.environ.pop(processes.PER_MACHINE, None)
    try:
        yield
    finally:
        os.environ.update(before)
        for name in changes.keys() - before:
            del os.environ[name]


def _call_with_index(function: Callable[..., Any], index: int, _: int, *args: Any) -> None:
    function(index, *args)


class _Context(ProcessContext):
    def __init__(self, start: Callable[[Path, int], Any], count: int, at_once: int) -> None:
        super().__init__([], [])  # type: ignore[no-untyped-call]
        self._start, self._count, self._job = start, count, Path(processes.new_job())
        self._indices: set[int] = set()
        self._deadline = time.monotonic() + _PATIENCE_SECONDS
        for index in range(at_once):
            self._add(index)

    def _add(self, index: int) -> None:
        self._indices.add(index)
        if index >= self._count:
            # It is on another machine. No process has the id 0, so nobody waits for it.
            return processes.set_pid(self._job, index, 0)
        (self._job / "started" / str(index)).touch()
        started = self._start(self._job, index)
        self.sentinels[started.processes[0].sentinel] = len(self.processes)
        self.processes += started.processes
        self.error_files += started.error_files
        processes.set_pid(self._job, index, started.processes[0].pid)

    def _start_wanted(self) -> None:
        wanted = set(map(int, os.listdir(self._job / "started")))
        has_ended = any(it.exitcode == 0 for it in self.processes)
        if not (self._job / "has-group").exists() and (
            has_ended or time.monotonic() > self._deadline
        ):
            wanted = set(range(self._count))
        for index in sorted(wanted - self._indices):
            self._add(index)

    def join(self, timeout: float | None = None, *args: Any, **kwargs: Any) -> bool:
        deadline = time.monotonic() + (sys.maxsize if timeout is None else timeout)
        while self.sentinels:
            # `--steps` wraps this method, and must not see the job end while a rank is to start.
            inspect.unwrap(ProcessContext.join)(self, 0.05, *args, **kwargs)
            self._start_wanted()
            if self.sentinels and time.monotonic() >= deadline:
                return False
        return bool(super().join(0))
