"""Keeps memgauge's threads from causing Python's warning about forking a process with threads.

Our threads hold no lock that a child needs. A job that has threads of its own still gets the
warning.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import warnings
from typing import Any

from memgauge._paths import Path

THREAD_NAME = "memgauge"

# The warning filter that we have inserted before the job's own filters.
_added: list[tuple[Any, ...]] = []


def install() -> None:
    if sys.version_info >= (3, 12) and sys.platform == "linux":
        os.register_at_fork(
            before=lambda: _set_filter(_WarningCausedByUs()),
            after_in_parent=_after_in_parent,
            after_in_child=lambda: _set_filter(None),
        )


class _WarningCausedByUs:
    """Acts as the filter's regex during the fork, and counts the threads when the warning occurs.

    Counting earlier would be wrong, because libraries like OpenBLAS stop their threads for a fork.
    """

    def match(self, message: str) -> bool:
        return bool(_pattern().match(message)) and _only_we_have_threads()


def _after_in_parent() -> None:
    """Installs the filter again, because some Python releases warn only after this hook.

    This filter stays installed, so it must hold an ordinary regex.
    """
    _set_filter(_pattern() if _only_we_have_threads() else None)


def _pattern() -> re.Pattern[str]:
    return re.compile(rf"This process \(pid={os.getpid()}\) is multi-threaded")


def _set_filter(pattern: object) -> None:
    filters: Any = warnings.filters
    with contextlib.suppress(IndexError, ValueError):
        filters.remove(_added.pop())
    if pattern:
        _added.append(entry := ("ignore", pattern, DeprecationWarning, None, 0))
        filters.insert(0, entry)


def _only_we_have_threads() -> bool:
    """Whether there are threads besides this one, and all of them are ours."""
    names = {str(it.native_id): it.name for it in threading.enumerate()}
    others = []
    for task in Path("/proc/self/task").glob("*"):
        # A thread may exit while we read its name.
        with contextlib.suppress(OSError):
            if task.name != str(threading.get_native_id()):
                others.append(names.get(task.name) or (task / "comm").read_text(errors="replace"))
    return bool(others) and all(name.startswith(THREAD_NAME) for name in others)
