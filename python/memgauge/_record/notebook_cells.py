"""Records the names and the code of a notebook's cells, which are in no file."""

from __future__ import annotations

import linecache
import sys

from memgauge import _native
from memgauge._adapters import ipython

# These facts are written again in each part of a capture, so they must stay small.
_MAX_LINES = 500
_MAX_LINE_LENGTH = 200


class NotebookCells:
    """Only lines that are on a recorded stack are kept, as any other may hold a password."""

    def __init__(self) -> None:
        self._known_frames = 0
        self._lines_left = _MAX_LINES

    def record_new_lines(self) -> None:
        if "IPython" not in sys.modules:
            return
        lines, self._known_frames = _native.recorded_lines(self._known_frames)
        for file, line in lines:
            if self._lines_left > 0 and (name := ipython.cell_name(file)):
                self._lines_left -= 1
                code = linecache.getline(file, line).rstrip()[:_MAX_LINE_LENGTH]
                _native.set_fact(None, f"cell/{file}", name)
                _native.set_fact(None, f"cell_line/{file}:{line}", code)
