"""`warn_cycles`."""

from __future__ import annotations

import logging
from pathlib import Path

from memgauge import _native
from memgauge._guard import harmless
from memgauge._record.recorder import recorder
from memgauge.compat._log import log


class CycleReport:
    """One warning, and a file that says the same."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._done = False

    def update(self, final: bool) -> None:
        freed, loops = recorder.gc_listener.findings()
        if self._done or not (loops or (final and freed >= _native.ENOUGH_GARBAGE)):
            return
        self._done = True
        text = f"Reference cycles kept {freed:,} bytes of tensors alive until a collection."
        text += "".join(f" One is {words}." for words, _ in loops) or " Their loop was not seen."
        log(f"{text} This is also in {self._path}", logging.WARNING)
        with harmless(f"write {self._path}"):
            self._path.write_text(text + "\n", encoding="utf-8")
