"""The latest events, kept in memory for a snapshot. Every kind of window stands on this."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from memgauge import _native
from memgauge._guard import harmless
from memgauge._record.recorder import recorder

Why = Literal["end", "oom", "exception"]


class History:
    """It calls `dump` when it ends, or the process does, and at the first few failed requests."""

    def __init__(
        self,
        max_events: int | None,
        cpp_stacks: bool,
        dump: Callable[[Why], None],
        wants_cycles: bool = False,
    ):
        self._dump, self._ooms = dump, _native.OomDumps()
        self._unwatch = recorder.feeds.watch_ooms(self.look_for_oom)
        try:
            limit = min(max_events or sys.maxsize, sys.maxsize)
            self.recording = recorder.open_in_memory(limit, cpp_stacks, wants_cycles)
        except BaseException:
            self._unwatch()
            raise
        recorder.at_exit.append(self.finish)

    def look_for_oom(self) -> None:
        """CUDA and NPUs call this at the failure. For the others, call it after each step."""
        if self._ooms.is_due(self.recording.handle.ooms()):
            self._dump("oom")

    def save(self, path: Path) -> bool:
        """Whether it could. If not, it has warned."""
        recorder.catch_up()
        with harmless(f"write a snapshot into {path.parent}"):
            self.recording.handle.save(path)
            return True
        return False

    def finish(self, error: BaseException | None = None) -> None:
        """Dumps, unless that was done at the very failure that ends it, and stops."""
        try:
            if not recorder.is_open(self.recording):
                return
            if error is None or isinstance(error, SystemExit):
                self._dump("end")
            elif not (_is_oom(error) and self._ooms.covers(self.recording.handle.ooms())):
                self._dump("exception")
        finally:
            self.close()

    def close(self) -> None:
        if self.finish in recorder.at_exit:
            recorder.at_exit.remove(self.finish)
        self._unwatch()
        self.recording.release()


def _is_oom(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "out of memory" in str(error).lower()
